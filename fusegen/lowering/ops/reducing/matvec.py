"""Products of a matrix and one vector, as in decoding at batch 1.

They are bound by reading the matrix, so a reduction does as well as the library, and takes in the ops around it:
quantised weights are then unpacked in registers, and an expert's are read where they lie.
"""

import functools
from typing import Any

import sympy

from fusegen.ir.buffers import axes_of
from fusegen.ir.expr import Expr, apply, walk
from fusegen.ir.index import Index, index_of
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.movement.views import reshaped
from fusegen.lowering.registry import Unsupported, aten, lowers
from fusegen.lowering.values import Value, combine_values, number

FEW_TERMS = 4  # of each sum, which are then written out. A tile would pad them to sixteen


def _written_out(left: Value, right: Value) -> Value:
    def element(at: list[Index]) -> Expr:
        steps = map(index_of, range(left.shape[-1]))
        first, *others = ((left.at([*at[:-1], k]).widen(), right.at([*at[:-2], k, at[-1]]).widen()) for k in steps)
        return functools.reduce(lambda total, pair: apply("fma", *pair, total), others, apply("fma", *first, 0))

    return Value.build([*left.shape[:-1], right.shape[-1]], element)


def _product(builder: Builder, left: Value, right: Value) -> Value:
    (*batch, rows, inner), cols = left.shape, right.shape[-1]
    if not builder.out.dtype.is_floating_point or left.dtype is not builder.out.dtype:
        raise Unsupported
    is_short = type(inner) is int and 0 < inner <= FEW_TERMS
    if builder.generates_products and builder.runs_triton(builder.device) and is_short:
        return _written_out(left, right)
    if 1 not in (rows, cols):
        raise Unsupported
    matrix = right if rows == 1 else left
    is_computed = any(node.op == "read" and node.buffer in builder.computed for node in walk([matrix.expr]))
    if not (builder.generates_products and (builder.runs_triton(builder.device) or is_computed)):
        raise Unsupported  # on a CPU a call costs little
    if not index_of(axes_of(matrix.shape)[0]).axes <= matrix.expr.axes:  # one matrix serves a whole batch of vectors
        raise Unsupported
    factors = reshaped(left, [*batch, rows, inner, 1]), reshaped(right, [*batch, 1, inner, cols])
    terms = combine_values(lambda a, b: a.widen() * b.widen(), *factors)
    return reshaped(builder.reduce("sum", [terms], [len(batch) + 1], ["dot"])[0], [*batch, rows, cols])


@lowers(aten.mm.default, aten.bmm.default)
def mm(builder: Builder, left: Value, right: Value) -> Value:
    return _product(builder, left, right)


def _may_be_zero(factor: Any) -> bool:
    return sympy.sympify(factor).is_zero is not False


def with_bias(dot: Expr, bias: Expr, beta: Any, alpha: Any) -> Expr:
    """An alpha of 0 is left to the library, where some kernels pass on a NaN in the operands and some do not."""
    if _may_be_zero(alpha) or (beta != 0 and _may_be_zero(beta)):
        raise Unsupported
    scaled = dot * number(alpha, dot.dtype)
    # With a beta of 0 the bias is not read, and may hold NaN.
    return scaled if beta == 0 else scaled + bias.to(dot.dtype) * number(beta, dot.dtype)


@lowers(aten.addmm.default)
def addmm(builder: Builder, bias: Value, left: Value, right: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    return combine_values(lambda dot, b: with_bias(dot, b, beta, alpha), _product(builder, left, right), bias)
