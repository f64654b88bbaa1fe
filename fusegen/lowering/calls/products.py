"""Spells each product or convolution that goes to a library as a loop too. The scheduler takes one or the other."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusegen.ir import dtypes
from fusegen.ir.buffers import Buffer, View, axes_of, coords_of
from fusegen.ir.expr import INNER, SEGMENT, Expr, const, dot_product, is_negative, load, node, segment_of, store, where
from fusegen.ir.index import ZERO, Axis, Index, Loaded, dot, index_of
from fusegen.ir.program import Call, Loop, views_in
from fusegen.ir.sizes import is_nonnegative
from fusegen.lowering.builder import Builder
from fusegen.lowering.calls.convolutions import convolved, gradient
from fusegen.lowering.ops.reducing.matvec import with_bias
from fusegen.lowering.registry import Unsupported, aten

Coords = Sequence[Index]
_OPERANDS = (torch.float32, *dtypes.NARROW_FLOATS, torch.int8)
MAX_SEGMENTS = 256  # a program holds all of their ends


def _at(view: View, coords: Coords, mask: Expr | None = None) -> Expr:
    """The view broadcasts to the coordinates."""
    own = [ZERO if extent == 1 else coord for extent, coord in zip(view.shape[::-1], coords[::-1])]
    return load(view.buffer, dot(own[::-1], view.strides, view.offset), mask)


def _dot(
    left: View, right: View, rows: Coords, cols: Coords, bounds: tuple[Expr, ...] = (), is_fast: bool = False
) -> Expr:
    """`rows` are the left's coordinates before its inner one, and `cols` are the right's around that."""
    inner, dtype = Axis(INNER, left.shape[-1]), left.buffer.dtype
    if dtype not in _OPERANDS or not is_nonnegative(inner.extent - 1) or inner.extent == 1:
        raise Unsupported
    if right.buffer.dtype is not dtype and not {dtype, right.buffer.dtype} <= set(dtypes.FP8):
        raise Unsupported
    operands = _at(left, [*rows, index_of(inner)]), _at(right, [*cols[:-1], index_of(inner), cols[-1]])
    return dot_product(*operands, inner, "fast" if is_fast else "exact", bounds)


def _plain(at: Coords, left: View, right: View, is_fast: bool = False) -> Expr:
    return _dot(left, right, at[:-1], [*at[:-2], at[-1]], is_fast=is_fast)


def _added(at: Coords, bias: View, left: View, right: View, beta: Any = 1, alpha: Any = 1) -> Expr:
    if bias.buffer.dtype is not left.buffer.dtype:
        raise Unsupported
    return with_bias(_plain(at, left, right), _at(bias, at), beta, alpha)


def _scaled(
    at: Coords,
    left: View,
    right: View,
    scale_a: View,
    scale_b: View,
    bias: View | None = None,
    scale_result: View | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Expr:
    """With one scale for each operand, or one for each row and column."""
    shapes = scale_a.shape, scale_b.shape
    is_whole = all(extent == 1 for shape in shapes for extent in shape)
    if not (is_whole or shapes == ((left.shape[0], 1), (1, right.shape[1]))):
        raise Unsupported
    if scale_result or {scale_a.buffer.dtype, scale_b.buffer.dtype} != {torch.float32}:
        raise Unsupported
    scaled = _plain(at, left, right, use_fast_accum) * _at(scale_a, at) * _at(scale_b, at)
    return scaled if bias is None else scaled + _at(bias, at[-1:]).widen()


def _grouped(
    at: Coords, left: View, right: View, offs: View | None = None, bias: View | None = None, out_dtype: Any = None
) -> Expr:
    """`offs` has the end of each group: of the rows, or of the inner axis if both operands are matrices."""
    ranks = len(left.shape), len(right.shape)
    if bias or ranks == (3, 2):
        raise Unsupported
    if offs is None:
        return _plain(at, left, right)
    if ranks == (2, 2):
        is_first = is_negative(at[0] - 1)
        start = where(is_first, const(0, offs.buffer.dtype), _at(offs, [at[0] - 1], ~is_first))
        return _dot(left, right, at[1:2], at[2:], (start, _at(offs, at[:1])))
    segments = Axis(SEGMENT, offs.shape[0])
    if type(segments.extent) is not int or not 1 < segments.extent <= MAX_SEGMENTS:
        raise Unsupported
    group = Loaded(segment_of(at[0], _at(offs, [index_of(segments)]), segments), segments.extent)
    return _dot(left, right, at[:1], [index_of(group), at[1]])


_CONVOLUTIONS: dict[Any, Callable[..., Expr]] = {
    aten.convolution.default: convolved,
    aten.convolution_backward.default: gradient,
}
# Each gives the result's element at some coordinates, before it is rounded.
_ELEMENTS: dict[Any, Callable[..., Expr]] = {
    **dict.fromkeys((aten.mm.default, aten.bmm.default, aten._int_mm.default), _plain),
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default), _added),
    aten._scaled_mm.default: _scaled,
    aten._grouped_mm.default: _grouped,
    **_CONVOLUTIONS,
}


def _is_plain(buffer: Buffer) -> bool:
    return buffer.is_strided and buffer.dtype in dtypes.SUPPORTED and not buffer.is_neg


def _in_precision(precision: str, old: Expr) -> Expr | None:
    is_single = old.op == "dot" and old.args[0].dtype is torch.float32
    return node("dot", old.dtype, old.args, old.indices, precision) if is_single else None


def with_loop(call: Call, op: Any, builder: Builder) -> Call:
    if op not in _ELEMENTS or call.awaits or len(call.writes) != 1:
        return call
    (result,), views = call.writes, list(views_in((call.args, call.kwargs)))
    buffers = [result, *call.reads]
    if not all(
        _is_plain(b) and b.device == result.device and builder.generates_for(b.device, b.dtype) for b in buffers
    ):
        return call
    is_empty = not all(is_nonnegative(extent - 1) for extent in result.shape)
    is_integer = result.dtype is not torch.int32 and not result.dtype.is_floating_point
    is_thin = op not in _CONVOLUTIONS and 1 in result.shape[-2:]
    if is_empty or is_integer or is_thin or any(view.dtype for view in views):
        return call
    if result.dtype in (torch.float64, *dtypes.FP8):  # the library saturates fp8, and our casts do as eager's
        return call
    at = coords_of(result.shape)
    try:
        element = _ELEMENTS[op](at, *call.args, **call.kwargs).to(result.dtype)
    except Unsupported:
        return call
    axes = tuple(axis for axis in axes_of(result.shape) if axis.extent != 1)
    loop = Loop(axes, (), (store(result, result.offset(at), element),), call.origins, call.position, call.fences)
    # Tensor cores truncate their terms. In split precision that shows in a sum over all pixels, as a batch norm's is.
    uses_tf32, otherwise = (
        (builder.support.convolves_in_tf32, "plain") if op in _CONVOLUTIONS else (builder.uses_tf32, "exact")
    )
    precision = "tf32" if uses_tf32(result.device) else otherwise
    return replace(call, as_loop=loop.rewritten(functools.partial(_in_precision, precision)))
