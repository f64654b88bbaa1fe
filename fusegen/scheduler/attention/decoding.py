"""Attention with few queries, as in decoding. Heads that share their keys share a tile, and the keys are split."""

import math
from dataclasses import replace

import torch

from fusegen.ir.buffers import dense_buffer
from fusegen.ir.expr import (
    SOFTMAX_WALKS,
    TRUE,
    WALKS,
    Expr,
    apply,
    combine,
    load,
    node,
    rewrite,
    store,
    value_of,
    where,
)
from fusegen.ir.index import Axis, flatten, index_of, unflatten
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints, canon, ceil_quotient, larger, product
from fusegen.scheduler.cost.attention import ranges_of
from fusegen.scheduler.plans import BATCH, Nest


def is_softmax(loop: Loop) -> bool:
    return all(each.op in SOFTMAX_WALKS for each in loop.walks)


def sharing_keys(loop: Loop, batch: list[Axis]) -> list[Axis]:
    """Those of the batch's axes along which the keys and the values stay the same."""
    (walked,) = loop.walks[0].combined_axes
    keys = (arg for dot in loop.dots for arg in dot.args if walked in arg.axes)
    values = (each.args[1] for each in loop.walks if each.op == "attend")
    used = frozenset[Axis]().union(*(operand.axes for operand in (*keys, *values)))
    return [axis for axis in batch if axis not in used]


def _within(each: Expr, ranges: tuple[Expr, ...]) -> Expr:
    return node(each.op, each.dtype, (*each.args[: WALKS[each.op]], *ranges), each.indices, each.data)


def split_keys(nest: Nest, name: str, hints: Hints) -> list[Loop]:
    """A nest in which each program walks one chunk of the keys, and a loop that merges the chunks' softmaxes."""
    tiling, (walked,) = nest.candidates[0].tiling, nest.walks[0].combined_axes
    assert tiling.span
    # The number of chunks stays as the length changes. No block lies in two of them.
    chunks = Axis(3, -(-hints(walked.extent) // tiling.span))
    step = tiling.span & -tiling.span
    span = canon(larger(ceil_quotient(walked.extent, chunks.extent * step), 1) * step)
    item, rows, cols = Axis(2, nest.batch.extent), nest.rows, nest.cols
    start = index_of(chunks) * span
    low, high, length = (value_of(at).to(torch.int32) for at in (start, start + span, walked.extent))
    first, stop, is_solid = ranges_of(nest) or (low, length, TRUE)
    ranges = apply("maximum", first, low), apply("minimum", stop, high), is_solid

    like = nest.walks[0]
    scale = like.args[WALKS[like.op] - 1]
    peak, total = (node(op, torch.float32, (like.args[0], scale, *ranges), like.indices) for op in ("peak", "total"))
    partials = {"peak": where(total.eq(0), -math.inf, peak), "total": total}
    partials |= {each.op: _within(each, ranges) for each in nest.walks if each.op == "attend"}
    stores, loads = [], {}
    for op, value in partials.items():
        axes = [item, rows, chunks, *[cols] * (op == "attend")]
        buffer = dense_buffer(f"{name}_{op}", torch.float32, nest.device, [product(a.extent for a in axes)], "partial")
        stores.append(store(buffer, flatten(axes), value))
        loads[op] = load(buffer, flatten(axes))

    (largest,) = combine("reduce", "max", [loads["peak"]], [chunks])
    merged = {"peak": where(largest.eq(-math.inf), 0, largest)}
    rescale = apply("quick_exp", (loads.pop("peak") - merged["peak"]) * scale)
    merged |= {op: combine("reduce", "sum", [partial * rescale], [chunks])[0] for op, partial in loads.items()}
    to_item = {nest.batch: index_of(item)}
    results = rewrite(nest.stores, axes=to_item, known={each: merged[each.op] for each in nest.walks})
    outer = tuple(axis for axis in (item, rows, cols) if axis.extent != 1)
    batch = Axis(BATCH, canon(item.extent * chunks.extent))
    moved = dict(zip((item, chunks), unflatten(index_of(batch), (item.extent, chunks.extent)), strict=True))
    walking = replace(nest, stores=rewrite(rewrite(stores, axes=to_item), axes=moved), batch=batch)
    return [walking, Loop(outer, (chunks,), results, nest.origins, nest.position, nest.fences)]
