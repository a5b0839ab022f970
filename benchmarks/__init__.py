"""Benchmarks that need the development dependencies. Run each with `python -m`."""
