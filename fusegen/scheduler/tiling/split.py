"""Divides the axis that a nest combines between programs. Each stores its partial state, and a later loop merges those.

It serves reductions, column sums, scans, a dot's inner axis and a softmax's keys. The division depends only on sizes,
so results repeat from run to run.
"""

import functools
import math
import operator
from collections.abc import Container, Sequence
from dataclasses import replace

import torch

from fusegen.ir.buffers import Buffer, dense_buffer
from fusegen.ir.combiners import COMBINERS, identity
from fusegen.ir.expr import (
    SOFTMAX_WALKS,
    TRUE,
    WALKS,
    Expr,
    apply,
    combine,
    is_negative,
    load,
    node,
    pick,
    rewrite,
    store,
    substitute,
    value_of,
    walk,
    where,
)
from fusegen.ir.index import Axis, Index, flatten, index_of, unflatten, volume
from fusegen.ir.program import Loop, Origin
from fusegen.ir.row_passes import pass_count
from fusegen.ir.sizes import Hints, Size, canon, ceil_quotient
from fusegen.scheduler.cost.counts import WORD_BYTES
from fusegen.scheduler.kernels.attention import ranges_of
from fusegen.scheduler.kernels.products import inner_loops
from fusegen.scheduler.plans import BATCH, Nest

MAX_UNROLLED = 8  # chunks of a dot that are added up without a reduction, so that any loop can do it
ITEM, CHUNK = 2, 3  # the ids that the batch's axis and the chunks' have in the merge


class Workspace:
    """A buffer for each part of the partial states. Nests of one structure may share them, each from its own start."""

    def __init__(self, name: str, device: torch.device, size: Size | None = None) -> None:
        self.name, self.device, self.size, self.start = name, device, size, 0
        self.buffers: dict[int, Buffer] = {}

    def place(self, number: int, dtype: torch.dtype, axes: Sequence[Axis], label: str) -> tuple[Buffer, Index]:
        new = dense_buffer(f"{self.name}_{number}", dtype, self.device, [self.size or volume(axes)], label)
        return self.buffers.setdefault(number, new), flatten(axes) + self.start


def split_axis(nest: Nest) -> Axis | None:
    """The one that may be divided: no element along it needs the result, unless that is the nest's only scan."""
    if nest.walks:
        is_one_softmax = all(each.op in SOFTMAX_WALKS and not ranges_of(each)[3:] for each in nest.walks)
        return next(iter(nest.walks[0].combined_axes)) if is_one_softmax else None
    if nest.segment or nest.is_chain or any(dot.args[2:] for dot in nest.dots if nest.batch.extent != 1):
        return None
    if nest.dots and not nest.combines:
        is_one_loop = len(inner_loops(nest.dots)) == 1 and not nest.dots[0].args[2:]
        return next(iter(nest.dots[0].combined_axes)) if is_one_loop else None
    if nest.column_sums:
        return nest.rows
    combining = [each for each in nest.nodes if each.op in ("reduce", "scan")]
    is_lone_scan = len(combining) == 1 and all(nest.cols in each.axes for each in nest.stores)
    is_lone_scan &= not (nest.sorts or nest.recurs)
    is_one_pass = bool(combining) and pass_count(nest.nodes, nest.cols) == 1 and nest.col_span is None
    return nest.cols if is_one_pass and (is_lone_scan or not nest.has("scan")) else None


def _wholes(nest: Nest, axis: Axis | None) -> list[Expr]:
    return [each for each in nest.nodes if each.op in ("reduce", "scan", "dot", *WALKS) and axis in each.combined_axes]


def state_bytes(nest: Nest, hints: Hints) -> int:
    """That each chunk stores."""
    wholes = _wholes(nest, axis := split_axis(nest))
    parts = (hints(volume(w.axes - {axis})) * (len(w.args) if w.op in ("reduce", "scan") else 1) for w in wholes)
    return WORD_BYTES * sum(parts)


def _partial_states(wholes: Sequence[Expr], start: Index, span: Size) -> dict[Expr | str, Expr]:
    """What one chunk comes to. A nest's own span bounds its reductions, and dots and walks take a range."""
    like = wholes[0]
    if like.op in ("reduce", "scan"):
        totals = (combine("reduce", whole.data, whole.args, whole.combined_axes) for whole in wholes)
        return {pick(whole, n): part for whole, total in zip(wholes, totals) for n, part in enumerate(total)}
    low, high, length = map(value_of, (start, start + span, volume(like.combined_axes)))
    if like.op == "dot":
        return {dot: node("dot", dot.dtype, (*dot.args, low, high), dot.indices, dot.data) for dot in wholes}
    low, high, length = (position.to(torch.int32) for position in (low, high, length))
    first, stop, is_solid = ranges_of(like) or (low, length, TRUE)
    ranges = apply("maximum", first, low), apply("minimum", stop, high), is_solid
    logit, scale = like.args[0], like.args[WALKS[like.op] - 1]
    peak, total = (node(op, torch.float32, (logit, scale, *ranges), like.indices) for op in ("peak", "total"))
    states: dict[Expr | str, Expr] = {"peak": where(total.eq(0), -math.inf, peak), "total": total}
    for each in (each for each in wholes if each.op == "attend"):
        states[each] = node(each.op, each.dtype, (*each.args[: WALKS[each.op]], *ranges), each.indices, each.data)
    return states


def _merged(wholes: Sequence[Expr], partials: dict[Expr | str, Expr], chunks: Axis) -> dict[Expr, Expr]:
    """Each whole's results, from the loads of the chunks' states."""
    like, merged = wholes[0], dict[Expr, Expr]()
    if like.op in SOFTMAX_WALKS:
        (largest,) = combine("reduce", "max", [partials["peak"]], [chunks])
        peak = where(largest.eq(-math.inf), 0, largest)
        rescale = apply("quick_exp", (partials["peak"] - peak) * like.args[WALKS[like.op] - 1])
        terms = {whole: partials.get(whole, partials["total"]) * rescale for whole in wholes}
        return {w: peak if w.op == "peak" else combine("reduce", "sum", [terms[w]], [chunks])[0] for w in wholes}
    if like.op == "dot" and type(chunks.extent) is int and chunks.extent <= MAX_UNROLLED:
        places = [{chunks: index_of(chunk)} for chunk in range(chunks.extent)]
        return {dot: functools.reduce(operator.add, (substitute(partials[dot], at) for at in places)) for dot in wholes}
    for whole in wholes:
        parts = [whole] if whole.op == "dot" else [pick(whole, number) for number in range(len(whole.args))]
        op, name = ("reduce", "sum") if whole.op == "dot" else (whole.op, whole.data)
        loads = [partials[part] for part in parts]
        merged.update(zip(parts, loads if chunks.extent == 1 else combine(op, name, loads, [chunks]), strict=True))
    return merged


def _scanning_on(first: Nest, merge: Loop, running: dict[Expr, Expr], workspace: Workspace) -> list[Loop]:
    """A loop that stores the chunks' running totals, and the scan of each chunk from the total before it."""
    (whole,), before = _wholes(first, first.cols), index_of(first.col_chunks) - 1
    stores, earlier, has_earlier = [], [], ~is_negative(before)
    for total, neutral in zip(running.values(), identity(whole.data, whole.args), strict=True):
        buffer, offset = workspace.place(len(workspace.buffers), total.dtype, merge.axes, "running")
        stores.append(store(buffer, offset, total))
        previous = load(buffer, offset.substitute({merge.inner[0]: before}), has_earlier)
        earlier.append(where(has_earlier, previous, neutral))
    complete = dict(zip(running, COMBINERS[whole.data].merge(earlier, list(running)), strict=True))
    return [replace(merge, stores=tuple(stores)), replace(first, stores=rewrite(first.stores, known=complete))]


def with_own_origins(steps: Sequence[Loop], combining: Container[Origin]) -> list[Loop]:
    """So that each kernel is named after what it computes: the first step what leads to the ops that combine, and the
    last what follows from them. A scan's last step works out its input again."""
    origins = steps[0].origins
    own = tuple(origin for origin in origins if origin in combining)
    if not (own and steps[1:]):  # without any, the scheduler itself has made the reduction
        return list(steps)
    end = origins.index(own[-1]) + 1
    shares = (origins[:end], own, origins) if steps[2:] else (origins[:end], own + origins[end:])
    return [replace(step, origins=share) for step, share in zip(steps, shares, strict=True)]


def split(nest: Nest, span: Size, workspace: Workspace, count: int | None = None) -> list[Loop]:
    """The nest that stores the partial states, and the loop that merges them. A scan has a third step.

    `count` fixes the number of a dot's or a walk's chunks, if the span grows with a dynamic size.
    """
    axis, is_scan = split_axis(nest), nest.has("scan")
    assert axis
    if axis in (nest.rows, nest.cols):
        first = (
            replace(nest, row_span=span) if axis == nest.rows else replace(nest, col_span=span, exact_chunks=is_scan)
        )
        own = first.row_groups if axis == nest.rows else first.col_chunks
        chunks, item = Axis(CHUNK, own.extent), Axis(ITEM, nest.batch.extent)
        moved = {chunks: index_of(own), item: index_of(nest.batch)}
    else:  # the chunks join the batch
        chunks, item = Axis(CHUNK, count or ceil_quotient(axis.extent, span)), Axis(ITEM, nest.batch.extent)
        first = replace(nest, batch=Axis(BATCH, canon(item.extent * chunks.extent)))
        moved = dict(zip((item, chunks), unflatten(index_of(first.batch), (item.extent, chunks.extent)), strict=True))
    nest = nest.rewritten(axes={nest.batch: index_of(item)}) if item.extent != 1 else nest
    late, wholes = [each for each in nest.stores if axis not in each.axes], _wholes(nest, axis)
    # The states lie in memory as the results do.
    kept = [each for each in (item, nest.rows, nest.cols) if each != axis and each.extent != 1]
    kept.sort(key=lambda each: bool(late) and not nest.walks and late[0].indices[0].coefficient(each) == 1)
    stores, partials = [each for each in nest.stores if each not in late and not is_scan], dict[Expr | str, Expr]()
    for number, (key, state) in enumerate(_partial_states(wholes, index_of(chunks) * span, span).items()):
        axes = [each for each in kept if each != nest.cols or not isinstance(key, str)]
        order, label = ([*axes, chunks], "total") if is_scan else ([chunks, *axes], "partial")
        buffer, offset = workspace.place(number, state.dtype, order, label)
        stores.append(store(buffer, offset, state))
        partials[key] = load(buffer, offset)
    workspace.start = canon(workspace.start + volume([chunks, *kept])) if workspace.size else 0
    merged = _merged(wholes, partials, chunks)
    inner = (chunks,) * any(
        chunks in each.combined_axes for each in walk(merged.values()) if each.op in ("reduce", "scan")
    )
    merge = Loop(tuple(kept), inner, rewrite(late, known=merged), nest.origins, nest.position, nest.fences)
    storing = replace(first, stores=rewrite(stores, axes=moved))
    return [storing, *_scanning_on(first, merge, merged, workspace)] if is_scan else [storing, merge]
