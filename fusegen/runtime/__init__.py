"""All that generated code imports. Dumped wrappers rely on these names, so they do not change."""

from fusegen.runtime.control_flow import cond, recur, region, scan, while_loop
from fusegen.runtime.cuda_graphs.numbers import Numbers
from fusegen.runtime.cuda_graphs.segments import custom, finish, may_wait, start
from fusegen.runtime.loader import Kernels
from fusegen.runtime.table import Table
from fusegen.runtime.tensors import (
    below_autograd,
    checked,
    on_device,
    random_state,
    recycle,
    recycle_saved,
    seed,
    view,
    with_strides,
)
from fusegen.runtime.triton.launch import kernel
from fusegen.torch_internals.cuda import current_device, current_stream
from fusegen.torch_internals.tensors import empty_cpu, empty_cuda

__all__ = [
    "Kernels", "Numbers", "Table", "below_autograd", "checked", "cond", "current_device", "current_stream", "custom",
    "empty_cpu", "empty_cuda", "finish", "kernel", "may_wait", "on_device", "random_state", "recur",
    "recycle", "recycle_saved", "region", "scan", "seed", "start", "view", "while_loop", "with_strides",
]  # fmt: skip
