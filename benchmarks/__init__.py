"""Benchmarks of fusegen beside eager PyTorch and Inductor. Start with `python -m benchmarks --help`."""
