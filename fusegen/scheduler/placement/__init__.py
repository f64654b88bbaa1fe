"""Computes a value inside the loops that read it, wherever the cost model says that this beats storing it."""
