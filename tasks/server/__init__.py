"""The managed local Prefect server, and the connection to it or to an external server."""
