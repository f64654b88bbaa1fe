"""Fits the cost model to timings: `python -m benchmarks.fit --help`."""
