"""Events for `torch.profiler`. The public `record_function` costs microseconds even while nothing is profiled."""

import functools

import torch

is_profiling = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
event = torch._C._profiler._RecordFunctionFast  # a context manager, given the name
