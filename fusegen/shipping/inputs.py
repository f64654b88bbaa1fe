"""Holds a call's flat inputs to what the wrapper assumes. Nothing else guards a saved model."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusegen.runtime.tensors import span_of
from fusegen.shipping.plain import from_json
from fusegen.torch_internals.tensors import has_tangent, is_zero_tensor

Bound = dict[str, tuple[int, str]]  # for each symbol, its value and where that was found


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """`order` lists the dimensions from the outermost to the innermost."""
    strides, step = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return strides


def order_of(example: Tensor) -> list[int]:
    """That of its dimensions in memory, such as channels last. A broadcast example says nothing of the order."""
    strides = [n if type(n) is int else n.node.hint for n in example.stride()]  # type: ignore[attr-defined]
    return sorted(range(example.dim()), key=lambda dim: -strides[dim] if all(strides) else 0)


def pattern_of(identities: Sequence[Hashable]) -> list[int]:
    """For each, the position of the first that equals it."""
    firsts: dict[Hashable, int] = {}
    return [firsts.setdefault(identity, position) for position, identity in enumerate(identities)]


def _overlap(first: Tensor, second: Tensor) -> bool:
    if first.device != second.device or not (first.numel() and second.numel()):
        return False
    start = max(first.data_ptr(), second.data_ptr())
    return all(start < tensor.data_ptr() + span_of(tensor) * tensor.itemsize for tensor in (first, second))


def holds(condition: Any, values: Mapping[str, int]) -> bool:
    """`condition` is one of a signature's, as text or compiled."""
    return bool(eval(condition, {**values, "math": math, "torch": torch}))


class Inputs:
    """A size is an int, or [symbol, factor, offset] for factor * symbol + offset."""

    def __init__(self, signature: Mapping[str, Any], names: Mapping[int, str]) -> None:
        self.ranges, self.specs, self.names = signature["symbols"], signature["inputs"], names
        self.kinds = [(from_json(s["dtype"]), torch.device(s["device"])) if "dtype" in s else None for s in self.specs]
        self.conditions = {text: compile(text, "<condition>", "eval") for text in signature["conditions"]}
        self.written = [slot for slot, spec in enumerate(self.specs) if spec.get("is_written")]
        self.identities = signature.get("identities")

    def _bind(self, bound: Bound, size: Any, actual: int, place: str) -> None:
        if type(size) is int:
            if actual != size:
                raise ValueError(f"fusegen: {place} must be {size}, not {actual}")
            return
        symbol, factor, offset = size
        if symbol in bound:
            value, origin = bound[symbol]
            if actual != (wanted := factor * value + offset):
                raise ValueError(f"fusegen: {place} must be {wanted} to match {origin}, not {actual}")
            return
        (low, high), (value, rest) = self.ranges[symbol], divmod(actual - offset, factor)
        if rest or value < low or (high is not None and value > high):
            least = factor * low + offset
            limits = f"at least {least}" if high is None else f"from {least} to {factor * high + offset}"
            raise ValueError(
                f"fusegen: {place} must be {limits}{f' in steps of {factor}' * (factor != 1)}, not {actual}"
            )
        bound[symbol] = value, place

    def _check(self, slot: int, given: Any, bound: Bound) -> None:
        spec, name, kind = self.specs[slot], self.names[slot], self.kinds[slot]
        if kind is None:
            if type(given) is not int:
                raise TypeError(f"fusegen: {name} must be an int, not a {type(given).__name__}")
            self._bind(bound, spec["size"], given, name)
            return
        if type(given) not in (Tensor, torch.nn.Parameter):
            raise TypeError(f"fusegen: {name} must be a plain tensor, not a {type(given).__name__}")
        if given.layout is not torch.strided or given.is_nested:
            raise TypeError(f"fusegen: {name} must be a dense tensor")
        if (given.dtype, given.device) != kind:
            raise TypeError(f"fusegen: {name} must be {kind[0]} on {kind[1]}, not {given.dtype} on {given.device}")
        if given.dim() != len(spec["shape"]):
            raise ValueError(f"fusegen: {name} must have {len(spec['shape'])} dimensions, not {given.dim()}")
        for dim, (size, actual) in enumerate(zip(spec["shape"], given.shape, strict=True)):
            if size != actual:
                self._bind(bound, size, actual, f"dimension {dim} of {name}")

    def _check_conditions(self, bound: Bound) -> None:
        values = {symbol: value for symbol, (value, _) in bound.items()}
        for text, code in self.conditions.items():
            if not holds(code, values):
                legend = ", ".join(f"{s} = {bound[s][0]} from {bound[s][1]}" for s in code.co_names if s in bound)
                raise ValueError(f"fusegen: the model was saved for sizes with {text}, but {legend}")

    def _check_identities(self, given: Sequence[Any], slots: Sequence[int], patterns: Sequence[list[int]]) -> None:
        def described(pattern: Sequence[int]) -> str:
            names = [self.names[slot] for slot in slots]
            pairs = [f"{names[first]} is {names[n]}" for n, first in enumerate(pattern) if first != n]
            return " and ".join(pairs) or f"{', '.join(names)} are distinct tensors"

        if (pattern := pattern_of([id(given[slot]) for slot in slots])) not in patterns:
            raise ValueError(
                f"fusegen: the model was saved for calls in which {described(patterns[0])}, "
                f"and may compute something else when {described(pattern)}"
            )

    def _check_overlaps(self, given: Sequence[Any], weights: Mapping[str, Tensor], changing: Sequence[str]) -> None:
        """Kernels take it that no other tensor sees a write."""
        tensors = {self.names[slot]: given[slot] for slot, kind in enumerate(self.kinds) if kind}
        pairs = [(self.names[slot], given[slot], {**tensors, **weights}) for slot in self.written]
        for name, tensor, others in (*pairs, *((name, weights[name], tensors) for name in changing)):
            for other_name, other in others.items():
                if other_name != name and _overlap(tensor, other):
                    raise ValueError(f"fusegen: the model writes to {name}, which overlaps {other_name} in memory")

    def conformed(self, given: Sequence[Any], weights: Mapping[str, Tensor], changing: Sequence[str]) -> list[Any]:
        """The inputs, with a copy of each that lies otherwise in memory. `changing` names the weights written to."""
        bound: Bound = {}
        for slot, value in enumerate(given):
            self._check(slot, value, bound)
        self._check_conditions(bound)
        if self.identities:
            self._check_identities(given, self.identities["slots"], self.identities["patterns"])
        if self.written or changing:
            self._check_overlaps(given, weights, changing)
        if has_tangent(given):
            raise TypeError("fusegen: a saved model cannot carry the tangents of forward-mode AD")
        return [_laid_out(x, spec["order"]) if "order" in spec else x for x, spec in zip(given, self.specs)]


def _laid_out(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Dense in this order, and aligned as the binaries in the file are."""
    strides = dense_strides(tensor.shape, order)
    if not (tensor.data_ptr() % 16 or tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor)):
        if list(tensor.stride()) == strides:
            return tensor
        if all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
            return tensor.as_strided(tensor.shape, strides)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
