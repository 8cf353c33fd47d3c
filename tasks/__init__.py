"""The Prefect tasks, the job scheduler and the local Prefect server."""
