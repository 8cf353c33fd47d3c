"""Read and write the files of a dataset directory."""
