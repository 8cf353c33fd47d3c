"""Persistent storage: the Zarr feature store, cached stage results and the model registry."""
