"""The workloads on which fusegen's speed is stated. Importing this package fills `WORKLOADS`, in report order."""

# isort: skip_file
from benchmarks.workload import WORKLOADS
from benchmarks.workloads import pointwise, reduction, drawn, cliffs, reported, products, chains, attention  # noqa: F401
from benchmarks.workloads import foreach, latency, decode, serving, models, finetuning, recurrences  # noqa: F401
from benchmarks.workloads import convolutions, convnets  # noqa: F401

__all__ = ["WORKLOADS"]
