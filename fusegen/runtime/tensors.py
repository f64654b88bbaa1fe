"""Allocation, views and streams for wrappers, by the cheapest calls that PyTorch has."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fusegen.torch_internals.cuda import current_device
from fusegen.torch_internals.tensors import (
    backward_retains_graph,
    set_lazy_bits,
    storage_id_of,
    storage_use_count,
    without_autograd_tracking,
)


def on_device(index: int, call: Callable[[list[Any]], Any], args: list[Any]) -> Any:
    with torch.cuda.device(index):
        return call(args)


def seed(device: torch.device) -> torch.Tensor:
    """From PyTorch's generator, so it follows torch.manual_seed and advances in CUDA graphs."""
    return torch.empty((), dtype=torch.int64, device=device).random_()


def view(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> torch.Tensor:
    """Strided access to a tensor's memory, from `offset` elements after its first."""
    if offset:
        return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
    return tensor.as_strided(shape, strides)


def span_of(tensor: torch.Tensor) -> int:
    """How many elements lie from its first to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy of the memory that it spans, at an address that is a multiple of 16."""
    return tensor.as_strided((span_of(tensor),), (1,)).clone() if tensor.data_ptr() % 16 else tensor


def recycle(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """A new tensor on the memory of a dead one. Autograd does not see it as a view."""
    return tensor.as_strided(shape, strides).data


def recycle_saved(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """Recycles a tensor that was saved for this backward pass. If it may be needed again, allocates instead."""
    is_shared = storage_use_count(storage_id_of(tensor)) > 2  # the tensor itself, and its storage's Python object
    if is_shared or tensor.data_ptr() % 16 or backward_retains_graph():  # tensor descriptors rely on aligned results
        return tensor.new_empty_strided(shape, strides)
    return recycle(tensor, shape, strides)


def below_autograd(call: Callable[..., Any]) -> Callable[..., Any]:
    """Views and library calls cost less when autograd does not track them, and it has no need to in a wrapper."""

    @functools.wraps(call)
    def untracked(args: list[Any], **named: Any) -> Any:
        with without_autograd_tracking():
            return call(args, **named)

    return untracked


def checked(tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, op: str) -> None:
    """Raises if a fallback's result differs from its fake one. A kernel is about to read it by address."""
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise RuntimeError(
            f"{op} returned a {tensor.dtype} tensor of shape {tuple(tensor.shape)}, "
            f"but its fake implementation predicted {dtype} and {shape}"
        )


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The result of a call in the layout that tracing predicted, which is not always the one that it has."""
    if tensor is None or (actual := tensor.stride()) == strides:
        return tensor
    if len(actual) != len(strides):  # a placeholder that only the library's own backward reads
        return tensor
    if not tensor.numel() or all(n == 1 or a == b for n, a, b in zip(tensor.shape, actual, strides, strict=True)):
        return tensor.as_strided(tensor.shape, strides)
    return strided_copy(tensor, strides, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())


def strided_copy(
    tensor: torch.Tensor, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device, conj: bool, neg: bool
) -> torch.Tensor:
    """The same values in another layout. Where the strides overlap, the values that share an address must be equal."""
    copy = torch.empty_strided(tensor.shape, strides, dtype=dtype, device=device)
    set_lazy_bits(copy, conj, neg)
    distinct = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
    copy[distinct].copy_(tensor.detach()[distinct])
    return copy


def random_state(state: torch.Tensor) -> torch.Tensor:
    """Attention's seed or offset where its backward reads it: on the GPU during a capture, and else on the host."""
    return moved_to_gpu(state, current_device()) if torch.cuda.is_current_stream_capturing() else state.cpu()


def moved_to_gpu(number: torch.Tensor, device: int) -> torch.Tensor:
    """By a kernel, which unlike a copy neither waits nor reads the host's memory later."""
    return number if number.is_cuda else torch.full((), number.item(), dtype=number.dtype, device=device)
