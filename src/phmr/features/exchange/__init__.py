"""Import of precomputed features into the store, and export of stored features."""
