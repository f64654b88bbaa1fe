"""What runs between PyTorch and a wrapper: it switches autocast off, and makes inputs what the wrapper assumes.

Dynamo guards the inputs of a forward graph. Nothing guards those of a backward graph: hooks, `.data` assignments and
autograd's own formulas can hand it tensors with other strides, dtypes or dispatch bits than were traced.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusegen.runtime.tensors import strided_copy
from fusegen.torch_internals.tensors import guard_on, has_tangent, is_autocast_enabled, is_zero_tensor, without_autocast

Wrapper = Callable[[list[Any]], Any]
MAX_REMEMBERED = 64  # sets of sizes


class Expected(NamedTuple):
    """One input tensor, as it was traced."""

    position: int
    description: str
    dtype: torch.dtype
    device: torch.device
    is_conj: bool
    is_neg: bool
    is_addressed: bool  # a kernel or a view relies on its layout; otherwise it only goes to a call, which checks it
    is_written: bool
    if_missing: str = ""  # "zeros", or one "row" of them, if it is a gradient that may be None


class Entry(NamedTuple):
    has_calls: bool = False
    tensors: Sequence[Expected] = ()  # those to check
    sizes: Sequence[int] = ()  # the positions of the dynamic sizes
    layouts: str = ""  # the source of `layouts(*inputs)`, which gives the shape and the strides of each of `tensors`

    def around(self, call: Wrapper) -> Wrapper:
        call = _InputCheck(self, call) if self.tensors else call
        call = _without_autocast(call) if self.has_calls else call
        if any(tensor.if_missing for tensor in self.tensors):
            call.takes_none = True  # type: ignore[attr-defined]
        return call


def _without_autocast(call: Wrapper) -> Wrapper:
    """The graph already holds autocast's casts. More of them would change the dtypes that kernels read."""

    def run(args: list[Any]) -> Any:
        if not is_autocast_enabled():
            return call(args)
        with without_autocast():
            return call(args)

    return run


def _mismatch(expected: Expected, found: str, traced: object) -> RuntimeError:
    return RuntimeError(
        f"fusegen: {expected.description} reached the backward pass {found}, but was traced with {traced}. "
        "Was it changed after the forward pass, or by a saved-tensor hook?"
    )


def _conformed(tensor: Any, expected: Expected, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """The tensor itself if the wrapper can use it, or else a copy that it can."""
    is_as_traced = isinstance(tensor, Tensor) and tensor.shape == shape
    if not expected.is_addressed and not (is_as_traced and (tensor.is_floating_point() or tensor.is_complex())):
        return tensor  # tracing only guesses at a library's workspaces and random state
    if not is_as_traced:
        found = f"with shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else f"as {tensor!r}"
        raise _mismatch(expected, found, f"shape {shape}")
    if tensor.device != expected.device and tensor.dim():
        raise _mismatch(expected, f"on device {tensor.device}", f"device {expected.device}")
    if not torch.can_cast(tensor.dtype, expected.dtype):
        raise _mismatch(expected, f"as {tensor.dtype}", expected.dtype)
    if (
        tensor.layout is torch.strided
        and (tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()) == expected[2:6]
        and not is_zero_tensor(tensor)
        and (tensor.stride() == strides or all(n < 2 or a == b for n, a, b in zip(shape, tensor.stride(), strides)))
    ):
        return tensor
    if expected.is_written:
        raise _mismatch(expected, f"as {tensor.dtype} with strides {tensor.stride()}", f"{expected.dtype}, {strides}")
    return strided_copy(tensor.to_dense(), strides, *expected[2:6])


def _zeros(expected: Expected, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    if expected.if_missing == "row":
        row = [size if stride == 1 else 1 for size, stride in zip(shape, strides, strict=True)]
        return torch.zeros(row, dtype=expected.dtype, device=expected.device).expand(shape)
    return strided_copy(
        torch.zeros((), dtype=expected.dtype, device=expected.device).expand(shape), strides, *expected[2:6]
    )


class _InputCheck:
    """Checks in Python until a call's inputs pass. PyTorch's native guards then recognise inputs like those."""

    def __init__(self, entry: Entry, call: Wrapper) -> None:
        self.entry, self.call = entry, call
        scope: dict[str, Any] = {"math": math, "torch": torch}
        exec(compile(entry.layouts, "<layouts of a backward graph>", "exec"), scope)
        self.layouts = scope["layouts"]
        self.tensors_in, self.sizes_in = picker([tensor.position for tensor in entry.tensors]), picker(entry.sizes)
        self.optional = [tensor.position for tensor in entry.tensors if tensor.if_missing]
        # By the sizes and the missing gradients: a guard, and what makes zeros for each of those.
        self.passed: dict[tuple[Any, ...], tuple[Callable[..., bool], list[Callable[[], Tensor]]]] = {}

    def __call__(self, args: list[Any]) -> Any:
        if has_tangent(args):
            raise RuntimeError("fusegen: a compiled backward pass cannot carry the tangents of forward-mode AD")
        missing = tuple(position for position in self.optional if args[position] is None)
        check, makers = self.passed.get((self.sizes_in(args), missing), (None, ()))
        for position, make in zip(missing, makers):
            args[position] = make()
        if check is None or not check(*self.tensors_in(args)):
            self._conform(args, missing)
        return self.call(args)

    def _conform(self, args: list[Any], missing: tuple[int, ...]) -> None:
        is_unchanged, makers = True, list[Callable[[], Tensor]]()
        for expected, layout in zip(self.entry.tensors, self.layouts(*args), strict=True):
            if expected.position in missing:
                makers.append(functools.partial(_zeros, expected, *layout))
                args[expected.position] = makers[-1]()
                continue
            given = args[expected.position]
            args[expected.position] = _conformed(given, expected, *layout)
            is_unchanged &= args[expected.position] is given and isinstance(given, Tensor)
        if is_unchanged:
            if len(self.passed) >= MAX_REMEMBERED:
                self.passed.clear()
            self.passed[self.sizes_in(args), missing] = guard_on(self.tensors_in(args)), makers


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """A fast function that gives the items at these positions, always as a tuple."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return functools.partial(_pick_one, positions[0]) if positions else _pick_none  # a lambda could not be pickled


def _pick_one(position: int, items: Sequence[Any]) -> tuple[Any, ...]:
    return (items[position],)


def _pick_none(_: Sequence[Any]) -> tuple[Any, ...]:
    return ()
