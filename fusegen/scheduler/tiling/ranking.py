"""Ranks a nest's tilings, whole and split, by the time that the cost model gives their kernels."""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import where

from fusegen.ir.index import volume
from fusegen.ir.sizes import Hints, next_power_of_2
from fusegen.scheduler.cost.counts import loaded_bytes, traffic
from fusegen.scheduler.cost.model import Usage, microseconds
from fusegen.scheduler.cost.profile import profile_of
from fusegen.scheduler.cost.usage import usage_of
from fusegen.scheduler.kernels import kernel_of
from fusegen.scheduler.kernels.descriptors import SMALLEST_BLOCK
from fusegen.scheduler.kernels.prefetch import swept_bytes
from fusegen.scheduler.kernels.rows import threads_span_rows
from fusegen.scheduler.plans import Candidate, Launch, Nest, Part, Tiling
from fusegen.scheduler.structure import pattern_of, structure_of
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.tiling.proposals import LEAST_STEPS, STAGES, peel_of, proposals
from fusegen.scheduler.tiling.rows import row_shape
from fusegen.scheduler.tiling.split import Workspace, split, split_axis, state_bytes
from fusegen.scheduler.weights.packing import unpacking_loads, unpacks

KEPT = 8  # candidates, for the dump and the tuner
PROGRAMS_PER_PROCESSOR = (1, 2, 3, 4, 6, 8, 12, 16, 32)  # that a split aims at
SPLIT_MARGIN = 1.02  # by which a split must win, since it also takes memory, and the host a launch
REREAD_MARGIN = 1.03  # by which a loop that reads a row twice must win, since its second read may miss the cache
MERGED_RESULTS = 8  # of one program of a merge, at least


def _split_setting(nest: Nest) -> str:
    return "row_block" if nest.column_sums else "col_block" if nest.combines or nest.walks else "inner_block"


def span_step(nest: Nest, tiling: Tiling) -> int:
    """A program's share of the split axis is a multiple of this."""
    setting = _split_setting(nest)
    return getattr(tiling, setting) * {"col_block": tiling.unroll, "inner_block": LEAST_STEPS}.get(setting, 1)


def _forms(nest: Nest, tilings: Tiling, hints: Hints) -> Tiling:
    """For each tiling, one that stands for all whose kernels differ from its own only in what a profile leaves open."""
    cols, has_column_sums = tilings.col_block, bool(nest.column_sums)
    warps, least = (where(threads_span_rows(tilings), 1, 2), 256) if has_column_sums else (1, SMALLEST_BLOCK)
    unmasked = math.gcd(hints(nest.cols.extent), 2**30) if nest.dots and nest.combines else 2**30  # the widest block
    cols = where((tilings.is_looped > 0) & (cols == 1), 1, where(cols > unmasked, max(2 * unmasked, least), least))
    form = Tiling(SMALLEST_BLOCK, cols, warps, STAGES, tilings.is_looped, is_peeled=tilings.is_peeled)
    form = form._replace(prefetches=(tilings.is_looped == 0) & (not has_column_sums))
    if not nest.dots or nest.walks:
        return form
    longest = max(hints(volume(dot.combined_axes)) for dot in nest.dots)
    inner = where(tilings.inner_block >= longest, next_power_of_2(longest), 32)
    if not unpacks(nest):
        return form._replace(inner_block=inner, copies_loads=True, copies_stores=True)
    # Packed weights and their scales are loaded in other ways by the step and by the copy engine.
    inner = tilings.inner_block if any(unpacking_loads(nest, axis).scales for axis in nest.dot_axes) else inner
    return form._replace(inner_block=inner, copies_loads=tilings.copies_loads, copies_stores=True)


def _with_splits(nest: Nest, table: np.ndarray, hints: Hints, gpu: Gpu, copies: int) -> np.ndarray:
    """A table has a row for each tiling. Column sums are always split."""
    tilings, setting, axis = Tiling(*table.T), _split_setting(nest), split_axis(nest)
    if not axis or (nest.combines and not nest.column_sums and not np.any(tilings.is_looped)):
        return table
    rows, cols = (np.ceil(max(hints(a.extent), 1) / n) for a, n in ((nest.rows, tilings[0]), (nest.cols, tilings[1])))
    tiles = {"row_block": 1, "col_block": rows, "inner_block": rows * cols}[setting]
    programs = tiles * max(hints(nest.batch.extent), 1) * copies
    length, step, found = max(hints(axis.extent), 1), span_step(nest, tilings), [table] * (not nest.column_sums)
    counts = np.maximum(np.array(PROGRAMS_PER_PROCESSOR)[:, None] * gpu.processors // programs, 1)
    spans = np.ceil(length / (counts * step)) * step * np.ones(len(table))  # a row for each aim
    is_new = (np.diff(spans, axis=0, prepend=0) != 0) & ((spans < length) | bool(nest.column_sums))
    aims, numbers = np.nonzero(is_new & ((setting != "inner_block") | (tilings.is_flat == 0)))
    return np.concatenate([*found, np.column_stack([table[numbers, :-1], spans[aims, numbers]])])


def _usage(nest: Nest, form: Tiling, table: np.ndarray, hints: Hints, gpu: Gpu, copies: int) -> Usage:
    """With the launches that a split adds."""
    tilings, setting, axis = Tiling(*table.T), _split_setting(nest), split_axis(nest)
    first = split(nest, SMALLEST_BLOCK, Workspace("", nest.device))[0] if nest.column_sums else nest
    assert isinstance(first, Nest)
    part = Part(first, form, peel_of(nest, hints, gpu) if form.is_peeled else None)
    usage = usage_of(profile_of(kernel_of(part, Launch((part,), 0, gpu.language)), hints), tilings, setting, gpu)
    if nest.segment:  # each ends in a tile that is half empty
        rows = np.ceil(max(hints(nest.rows.extent), 1) / tilings.row_block)
        usage.programs *= 1 + hints(volume(nest.segment.combined_axes)) // 2 / rows
    is_split = tilings.span > 0
    chunks = is_split * np.ceil(hints(axis.extent) / np.maximum(tilings.span, 1)) if axis else 0
    partial_bytes, is_scan = chunks * state_bytes(nest, hints), nest.has("scan")
    results = hints(volume(each for each in (nest.rows, nest.cols, nest.batch) if each != axis))
    merging = np.clip(results / MERGED_RESULTS, 1, gpu.processors)  # the processors that the merge keeps busy
    usage.add({"bytes": traffic(nest, hints) / usage.programs, "launches": 1})
    usage.add({"merges": is_split * (1 + is_scan), "merged_chunks": partial_bytes / merging})
    rescanned = is_split * is_scan * loaded_bytes(nest.loads, hints)  # a scan first reads each chunk for its total
    usage.add({"merged_bytes": partial_bytes * copies, "scanned_bytes": rescanned})
    usage.programs = usage.programs * copies
    return usage


def usages(
    nest: Nest, tilings: Sequence[Tiling], hints: Hints, gpu: Gpu, copies: int = 1, may_split: bool = False
) -> Iterator[tuple[np.ndarray, Usage]]:
    """For each form of kernel: a table of its tilings, and what they use. So many copies share the launch."""
    whole = np.array(tilings, dtype=float).reshape(-1, len(Tiling(0, 0)))
    forms = np.column_stack(np.broadcast_arrays(*_forms(nest, Tiling(*whole.T), hints)))
    for form in dict.fromkeys(map(tuple, forms.tolist())):
        table = whole[(forms == form).all(1)]
        table = _with_splits(nest, table, hints, gpu, copies) if may_split else table
        yield table, _usage(nest, tiling_in(form), table, hints, gpu, copies)


def tiling_in(row: Iterable[float]) -> Tiling:
    numbers: Iterable[Any] = (type(like)(number) for like, number in zip(Tiling(0, 0), row, strict=True))
    return Tiling(*numbers)


def time_of(nest: Nest, tiling: Tiling, hints: Hints, gpu: Gpu) -> float:
    ((_, usage),) = usages(nest, [tiling], hints, gpu)
    return float(microseconds(usage, gpu)[0])


@dataclass(frozen=True)
class _Job:
    """Equal for the nests of equal layers, and for many of a tensor's slices, so that those are ranked once."""

    structure: tuple[object, ...]
    nest: Nest = field(compare=False)
    hints: Hints = field(compare=False)


def _job(nest: Nest, hints: Hints) -> _Job:
    settings = nest.axes, nest.layout, nest.vector_limit, nest.exact_chunks, *hints.values.items()
    return _Job((pattern_of(nest), *settings, *swept_bytes(nest).values()), nest, hints)


@functools.lru_cache(maxsize=1024)
def _proposed(job: _Job, gpu: Gpu, _structure: Hashable) -> tuple[Tiling, ...]:
    """What is legal may depend on the exact offsets, which a job leaves out. Slices share only predicted times."""
    return tuple(proposals(job.nest, job.hints, gpu))


@functools.lru_cache(maxsize=1024)
def _ranked(job: _Job, tilings: Sequence[Tiling], gpu: Gpu, copies: int) -> list[tuple[np.ndarray, np.ndarray]]:
    found = usages(job.nest, tilings, job.hints, gpu, copies, may_split=True)
    return [(table, microseconds(usage, gpu)) for table, usage in found]


def ranked(nest: Nest, hints: Hints, gpu: Gpu, copies: int = 1, **settings: int) -> list[Candidate]:
    """The best few with those settings, fastest first. There are none if a row must be held and is too long."""
    job = _job(nest, hints)
    if not (found := _ranked(job, _proposed(job, gpu, structure_of([nest]).key), gpu, copies)):
        return []
    table, times = map(np.concatenate, zip(*found, strict=True))
    for name, value in settings.items():
        table, times = table[is_wanted := getattr(Tiling(*table.T), name) == value], times[is_wanted]
    tilings = Tiling(*table.T)
    rereads = np.any(tilings.is_looped) and not nest.multiplies and row_shape(nest, hints).passes > 1
    margins = where(tilings.span, SPLIT_MARGIN, 1) * where(tilings.is_looped * rereads, REREAD_MARGIN, 1)
    # Tilings of one time are the same kernel. If none is expected to fit, the smallest is tried.
    _, best = np.unique((times * margins).round(6), return_index=True)
    return [Candidate(float(times[n]), tiling_in(table[n])) for n in best[:KEPT] if n == best[0] or times[n] < np.inf]
