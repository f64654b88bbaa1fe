"""Streams, memory pools and library settings on GPUs. A build of torch for CPUs lacks most of these."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # by device index, as an address
keep_gpu_busy = torch.cuda._sleep  # for a number of clock cycles


@contextlib.contextmanager
def allocating_from(pool: Any, device: int, keeps_pool: bool = False) -> Iterator[None]:
    """This thread's allocations come from a CUDA graph pool. If it `keeps_pool`, the pool is never released."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)
        if not keeps_pool:
            torch._C._cuda_releasePool(device, pool)


def library_settings() -> tuple[Any, ...]:
    """The settings by which cuBLAS and cuDNN choose kernels. Dynamo guards some, and none for a backward pass."""
    precisions = (torch._C._get_fp32_precision_getter("cuda", op) for op in ("matmul", "conv"))
    return *precisions, torch._C._get_cudnn_deterministic(), torch.are_deterministic_algorithms_enabled()


def group_of(collective: Any, args: Any, kwargs: Any) -> Any:
    """The process group of a call, or its name."""
    names = (formal.name for formal in getattr(collective, "default", collective)._schema.arguments)
    return (dict(zip(names, args)) | kwargs)["group_name"]


def nccl_ranks(group: Any) -> int | None:
    """Of a process group, or of its name. None unless NCCL serves its tensors on a GPU."""
    found = torch.distributed.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
    return found.size() if "nccl" in torch.distributed.get_backend(found) else None
