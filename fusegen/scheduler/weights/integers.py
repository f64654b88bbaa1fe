"""Turns small integers into floats without the GPU's converter, which takes eight times as long as an add.

An integer that is put into the mantissa of 2^23 needs only a subtraction. Every rewrite here is exact.
"""

from typing import NamedTuple

import torch

from fusegen.ir.expr import FALSE, TRUE, Expr, bitcast, node
from fusegen.ir.program import Loop

_TWO_TO_23 = 0x4B000000
_WHOLE_UP_TO = {torch.bfloat16: 256, torch.float16: 2048, torch.float32: 2**22}

Bounds = tuple[int, int]  # inclusive


def _bounds_by_op(value: Expr) -> Bounds | None:
    if value.op in ("const", "cast"):
        is_whole = value.op == "cast" and not value.args[0].dtype.is_floating_point
        return bounds_of(value.args[0]) if is_whole else (value.data, value.data) if value.op == "const" else None
    if value.op not in ("and", "shift_right", "add", "sub"):
        return None
    (low, high), (least, most) = map(bounds_of, value.args)
    if value.op == "and":
        limits = [top for bottom, top in ((low, high), (least, most)) if bottom >= 0]
        return (0, min(limits)) if limits else None
    if value.op == "shift_right":
        return (low >> least, high >> least) if 0 <= least == most < 8 * value.dtype.itemsize else None
    return (low + least, high + most) if value.op == "add" else (low - most, high - least)


def bounds_of(value: Expr) -> Bounds:
    """Of an integer, whatever the memory holds."""
    low, high = (0, 1) if value.dtype is torch.bool else (torch.iinfo(value.dtype).min, torch.iinfo(value.dtype).max)
    found = _bounds_by_op(value)
    return found if found and low <= found[0] and found[1] <= high else (low, high)


def _fits(value: Expr, low: int, high: int) -> bool:
    return low <= bounds_of(value)[0] and bounds_of(value)[1] <= high


def _is_small(value: Expr) -> bool:
    return _fits(value, -(2**16), 2**16)


def _without_widening(value: Expr) -> Expr:
    while (
        value.op == "cast"
        and not value.args[0].dtype.is_floating_point
        and bounds_of(value) == bounds_of(value.args[0])
    ):
        value = value.args[0]
    return value


def _byte_field(value: Expr) -> tuple[Expr, int, int, int] | None:
    """A loaded byte, and a shift, a mask and bits to flip that give the value plus those bits."""
    mask, shift = 0xFF, 0
    if value.op == "and" and value.args[1].op == "const" and 0 <= value.args[1].data <= 0xFF:
        value, mask = _without_widening(value.args[0]), value.args[1].data
    elif value.op == "load" and value.dtype is torch.int8:
        return value, 0, mask, 0x80
    is_masked = mask != 0xFF
    if value.op == "shift_right" and value.args[1].op == "const" and 0 <= value.args[1].data < 8:
        value, shift = _without_widening(value.args[0]), value.args[1].data
    has_no_sign = value.dtype is torch.uint8 or (value.dtype is torch.int8 and is_masked and mask << shift <= 0xFF)
    return (value, shift, mask & 0xFF >> shift, 0) if value.op == "load" and has_no_sign else None


class _Whole(NamedTuple):
    """A float that is a small whole number: `biased` less `bias`."""

    biased: Expr
    bias: int
    bounds: Bounds

    def plus(self, step: int) -> "_Whole":
        return _Whole(self.biased, self.bias - step, (self.bounds[0] + step, self.bounds[1] + step))

    def fits(self, dtype: torch.dtype) -> bool:
        return max(map(abs, self.bounds)) <= _WHOLE_UP_TO.get(dtype, -1)


def _whole(value: Expr) -> _Whole:
    value, (low, _) = _without_widening(value), (bounds := bounds_of(value))
    is_stepped = value.op in ("add", "sub") and value.args[1].op == "const"
    if is_stepped and _is_small(value.args[0]) and _bounds_by_op(value) == bounds:
        return _whole(value.args[0]).plus(value.args[1].data * (1 if value.op == "add" else -1))
    if field := _byte_field(value):
        return _Whole(node("field", torch.float32, field[:1], data=field[1:]), 2**23 + field[3], bounds)
    bits = value.to(torch.int32) | _TWO_TO_23 if low >= 0 else value.to(torch.int32) + (_TWO_TO_23 - low)
    return _Whole(bitcast(bits, torch.float32), 2**23 - min(low, 0), bounds)


def _in_pairs(whole: _Whole, scale: Expr, half: torch.dtype) -> Expr | None:
    """Their product, rounded to the half type, if the field and its bias are both exact in that."""
    if whole.biased.op != "field" or scale.op != "cast" or scale.args[0].dtype is not half or half.itemsize != 2:
        return None
    (byte,), (_, mask, flipped), zero = whole.biased.args, whole.biased.data, whole.bias - 2**23
    base = _WHOLE_UP_TO[half] // 2
    fits = (mask | flipped < base and abs(base + zero) <= 2 * base) or (mask, zero) == (0xFF, 128)
    is_exact = fits and whole.fits(half) and scale.axes <= byte.axes
    return node("scaled_field", half, (byte, scale.args[0]), data=(*whole.biased.data, zero)) if is_exact else None


def with_quick_integers(loop: Loop) -> Loop:
    """Also drops the roundings that change no small whole number, and the checks that no small index can fail."""
    wholes: dict[Expr, _Whole] = {}

    def as_whole(old: Expr) -> _Whole | None:
        source = old.args[0]
        if old.op == "cast" and source.op == "cast" and (whole := wholes.get(source.args[0])):
            return whole if whole.fits(source.dtype) else None
        if old.op == "cast" and not source.dtype.is_floating_point and source.dtype is not torch.bool:
            return _whole(source) if len(source.axes) > 1 and _is_small(source) else None
        if old.op in ("add", "sub") and source in wholes and old.args[1].op == "const" and old.args[1].data % 1 == 0:
            return wholes[source].plus(int(old.args[1].data) * (1 if old.op == "add" else -1))
        return None

    def quicker(old: Expr) -> Expr | None:
        if old.op == "checked" and type(extent := old.indices[0].const) is int and _fits(old.args[0], 0, extent - 1):
            return old.args[0]
        if old.op == "lt" and old.dtype is torch.bool and old.args[1].is_const(0) and old.args[0].dtype is torch.int64:
            low, high = bounds_of(old.args[0])
            return FALSE if low >= 0 else TRUE if high < 0 else None
        if old.op == "cast" and old.dtype in _WHOLE_UP_TO and (factors := old.args[0]).op == "mul":
            pairs = (_in_pairs(wholes[a], b, old.dtype) for a, b in (factors.args, factors.args[::-1]) if a in wholes)
            if paired := next(filter(None, pairs), None):
                return paired
        if old.dtype is torch.float32 and old.args and (whole := as_whole(old)) and whole.fits(torch.float32):
            wholes[new := whole.biased - float(whole.bias)] = whole
            return new
        return None

    return loop.rewritten(quicker)
