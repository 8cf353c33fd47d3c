"""Metrics, statistical tests, the dataset audit and the model contract."""
