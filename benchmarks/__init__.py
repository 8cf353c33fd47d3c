"""Benchmarks of phmr against baseline implementations. Run `python -m benchmarks --help` in the checkout."""
