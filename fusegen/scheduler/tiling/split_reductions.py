"""Divides reductions and scans between programs: one nest stores partial states, and another merges them.

The division depends only on sizes, so results repeat from run to run.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from fusegen.errors import blame
from fusegen.ir.buffers import Buffer, dense_buffer
from fusegen.ir.combiners import COMBINERS, identity
from fusegen.ir.expr import (
    Expr,
    combine,
    is_negative,
    load,
    node,
    pick,
    rewrite,
    store,
    walk,
    where,
)
from fusegen.ir.index import Axis, Index, index_of
from fusegen.ir.program import Operation, Program
from fusegen.ir.row_passes import pass_count
from fusegen.ir.sizes import Hints, Size, canon, ceil_quotient, larger
from fusegen.scheduler.fusion.templates import pattern_of
from fusegen.scheduler.loops.dependencies import in_order, predecessors
from fusegen.scheduler.plans import COL, ROW, Context, Layout, Nest, Schedule
from fusegen.scheduler.target import Cpu, Gpu, Target
from fusegen.scheduler.tiling import cpu_reductions
from fusegen.scheduler.tiling.candidates import ranked, step_of
from fusegen.scheduler.tiling.gpu import profile_on
from fusegen.scheduler.tiling.origins import makers_of, with_own_origins
from fusegen.scheduler.tiling.split_k import split_inner_axis

FAMILY = 4  # this many independent reductions of one structure are divided alike, so that they can share launches


class _Workspace:
    """Partial states: a [partial, result] buffer for each part of the state. The nests of a family share them."""

    def __init__(self, name: str, nests: Sequence[Nest], partials: Sequence[Size], results: Sequence[Size]) -> None:
        self.name, self.device = name, nests[0].device
        starts = list(itertools.accumulate((canon(p * r) for p, r in zip(partials, results, strict=True)), initial=0))
        self.size, self.starts = canon(starts[-1]), dict(zip(nests, starts, strict=False))
        self.buffers: dict[int, Buffer] = {}

    def buffer(self, number: int, dtype: torch.dtype) -> Buffer:
        if number not in self.buffers:
            self.buffers[number] = dense_buffer(f"{self.name}_{number}", dtype, self.device, [self.size], "partial")
        return self.buffers[number]


def _two_steps(nest: Nest, first: Nest, kept: Axis, partials: Axis, workspace: _Workspace) -> list[Nest]:
    """The two nests of a split reduction: `first` stores partial states, and the second merges them."""
    gone = nest.cols if kept == nest.rows else nest.rows
    late = [s for s in nest.stores if gone not in s.axes]
    rows, cols = Axis(ROW, kept.extent), Axis(COL, partials.extent)
    states: list[Expr] = []
    merged: dict[Expr, Expr] = {}

    def offset(partial: Axis, result: Axis) -> Index:
        return index_of(partial) * kept.extent + index_of(result) + workspace.starts[nest]

    for whole in (n for n in walk(late) if n.op == "reduce" and gone in n.combined_axes):
        parts = [pick(whole, position) for position in range(len(whole.args))]
        buffers = [workspace.buffer(len(states) + number, part.dtype) for number, part in enumerate(parts)]
        states += [store(buffer, offset(partials, kept), part) for buffer, part in zip(buffers, parts, strict=True)]
        loads = [load(buffer, offset(cols, rows)) for buffer in buffers]
        totals = loads if cols.extent == 1 else combine("reduce", whole.data, loads, [cols])
        merged.update(zip(parts, totals, strict=True))

    # The two nests number their axes differently, so the totals go in by name, after the renumbering.
    names = {part: node("var", part.dtype, data=number) for number, part in enumerate(merged)}
    totals_by_name = {names[part]: total for part, total in merged.items()}
    finish = rewrite(rewrite(late, names.get), totals_by_name.get, {kept: index_of(rows)})
    first = replace(first, stores=(*(s for s in nest.stores if s not in late), *states))
    layout = Layout.ACROSS if kept.extent != 1 else Layout.ALONG
    second = replace(nest, outer=(rows,), inner=(cols,), stores=finish, rows=rows, cols=cols, layout=layout)
    return [first, second]


def _split_scan(nest: Nest, first: Nest, name: str) -> list[Nest]:
    """Each chunk's total, then the running totals, then each chunk's scan from the total before it."""
    (whole,) = (n for n in nest.nodes if n.op == "scan")
    rows, chunks, cols = nest.rows, first.col_chunks, Axis(COL, first.col_chunks.extent)
    totals, running = (
        [
            dense_buffer(f"{name}_{label}_{n}", part.dtype, nest.device, [canon(rows.extent * cols.extent)], label)
            for n, part in enumerate(whole.args)
        ]
        for label in ("total", "running")
    )

    def offset(chunk: Index) -> Index:
        return index_of(rows) * cols.extent + chunk

    def stores(buffers: list[Buffer], chunk: Axis, parts: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(store(buffer, offset(index_of(chunk)), part) for buffer, part in zip(buffers, parts, strict=True))

    scanned = combine("scan", whole.data, [load(buffer, offset(index_of(cols))) for buffer in totals], [cols])
    has_earlier = ~is_negative(index_of(chunks) - 1)
    carried = [
        where(has_earlier, load(buffer, offset(index_of(chunks) - 1), has_earlier), neutral)
        for buffer, neutral in zip(running, identity(whole.data, whole.args), strict=True)
    ]
    parts = [pick(whole, position) for position in range(len(whole.args))]
    complete = dict(zip(parts, COMBINERS[whole.data].merge(carried, parts), strict=True))
    return [
        replace(first, stores=stores(totals, chunks, combine("reduce", whole.data, whole.args, [nest.cols]))),
        replace(nest, inner=(cols,), stores=stores(running, cols, scanned), cols=cols, layout=Layout.ALONG),
        replace(first, stores=rewrite(nest.stores, complete.get)),
    ]


def _split_product(nest: Nest, name: str) -> list[Nest]:
    """By the span of the tiling that it was chosen with."""
    if (span := nest.candidates[0].tiling.span) is None:
        return [nest]
    if not nest.combines:
        return split_inner_axis(nest, span, name)
    first = replace(nest, col_span=span)
    workspace = _Workspace(name, [nest], [first.col_chunks.extent], [nest.rows.extent])
    return _two_steps(nest, first, nest.rows, first.col_chunks, workspace)


def _with_spans(nests: Sequence[Nest], hints: Hints, target: Target) -> list[Nest]:
    """The nests with each program's share of the reduction set, or none if they are better whole."""
    largest = max(nests, key=lambda nest: hints(nest.cols.extent))
    has_column_sums = _has_column_sums(largest)
    if isinstance(target, Cpu):
        if has_column_sums:
            return [replace(largest, row_span=cpu_reductions.row_span(largest, target))]
        span = cpu_reductions.col_span(nests, hints, target)
        return [replace(nest, col_span=span) for nest in nests if span is not None]
    assert isinstance(target, Gpu)
    profile = profile_on(target, largest, hints, sum(hints(nest.cols.extent) for nest in nests))
    is_fixed = type(largest.cols.extent) is int and len(nests) == 1
    candidates = tuple(ranked(profile, target, may_hold=is_fixed or has_column_sums, may_split=True))
    if (span := candidates[0].tiling.span) is None:
        return []
    extent, step = (largest.rows if has_column_sums else largest.cols).extent, step_of(profile, candidates[0].tiling)
    if len(nests) == 1 and type(extent) is not int:  # the number of programs stays as the size changes
        span = canon(larger(ceil_quotient(extent, -(-hints(extent) // span) * step), 1) * step)
    row_span, col_span = (span, None) if has_column_sums else (None, span)
    return [replace(nest, row_span=row_span, col_span=col_span, candidates=candidates) for nest in nests]


def _has_column_sums(nest: Nest) -> bool:
    return any(node.op == "reduce" and nest.rows in node.combined_axes for node in nest.nodes)


def _can_split(nest: Nest) -> bool:
    """Only if no column needs the result, or in a scan, if nothing else is combined."""
    combining = [node for node in nest.nodes if node.op in ("reduce", "scan")]
    is_lone_scan = len(combining) == 1 and all(nest.cols in store.axes for store in nest.stores) and not nest.sorts
    return bool(combining) and pass_count(nest.nodes, nest.cols) == 1 and (is_lone_scan or not nest.has("scan"))


def _split(nests: Sequence[Nest], name: str, hints: Hints, target: Target) -> dict[Operation, list[Nest]]:
    nest = nests[0]
    if nest.dots:
        return {nest: _split_product(nest, name)}
    if not (_has_column_sums(nest) or _can_split(nest)) or not (firsts := _with_spans(nests, hints, target)):
        return {}
    if (first := firsts[0]).row_span:
        workspace = _Workspace(name, nests, [first.row_groups.extent], [nest.cols.extent])
        return {nest: _two_steps(nest, first, nest.cols, first.row_groups, workspace)}
    if nest.has("scan"):
        return {nest: _split_scan(nest, replace(first, exact_chunks=True), name)}
    workspace = _Workspace(name, nests, [f.col_chunks.extent for f in firsts], [n.rows.extent for n in nests])
    return {n: _two_steps(n, f, n.rows, f.col_chunks, workspace) for n, f in zip(nests, firsts, strict=True)}


def _families(program: Program) -> list[list[Nest]]:
    """Reductions of one structure at one depth of the graph, which therefore do not depend on each other."""
    depths: dict[Operation, int] = {}
    levels: dict[int, list[Nest]] = {}
    for operation, before in predecessors(program.operations).items():
        depths[operation] = 1 + max((depths[other] for other in before), default=0)
        if isinstance(operation, Nest) and (operation.combines or operation.dots) and not operation.walks:
            levels.setdefault(depths[operation], []).append(operation)
    families: list[list[Nest]] = []
    for level in levels.values():
        alike: dict[object, list[Nest]] = {}
        for nest in level:
            is_plain = len(level) >= FAMILY and nest.rows.extent == 1 and not nest.has("scan")
            alike.setdefault((pattern_of(nest).key, nest.fences) if is_plain else nest, []).append(nest)
        for nests in alike.values():
            families += [nests] if len(nests) >= FAMILY else [[nest] for nest in nests]
    return families


def split_reductions(schedule: Schedule, context: Context) -> Schedule:
    program, target_of = schedule.program, context.target_of
    steps: dict[Operation, list[Nest]] = {}
    for number, nests in enumerate(_families(program)):
        with blame("tiling", nests[0].origins):
            steps |= _split(nests, f"_partial_{number}", program.hints, target_of(nests[0].device))
    makers = makers_of(program)
    steps = {nest: with_own_origins(own, makers) for nest, own in steps.items()}
    operations = [step for operation in program.operations for step in steps.get(operation, [operation])]
    return schedule.with_operations(in_order(operations))
