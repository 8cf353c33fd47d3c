"""Scheduled retraining, and deployment files for an external Prefect server."""
