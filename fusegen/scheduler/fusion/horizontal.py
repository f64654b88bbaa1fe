"""Horizontal fusion: turns independent nests into as few launches as the argument limit allows."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import sympy

from fusegen.config import Options
from fusegen.ir.index import magnitude
from fusegen.ir.sizes import Hints, Size, canon, largest
from fusegen.scheduler.cost.counts import arguments, least_microseconds, traffic
from fusegen.scheduler.fusion.templates import Pattern, pattern_of, template_of
from fusegen.scheduler.loops.normal_form import used_indices
from fusegen.scheduler.plans import Launch, Layout, Member, Nest, Part, Table
from fusegen.scheduler.target import Cpu, Gpu, Target
from fusegen.scheduler.tiling import cpu, gpu
from fusegen.scheduler.tiling.proposals import peel_of

TABLE_MEMBERS = 8  # fewer are cheaper to pass as arguments
LOOPED_LOADS = 64  # in one kernel
SHORT_LAUNCHES, FEW_PROGRAMS = 5, 8  # times an empty launch, and for each processor

Item = TypeVar("Item")


def partition(needs: Sequence[tuple[Item, set[object]]], limit: int) -> Iterator[list[Item]]:
    """Runs of items whose arguments together stay within the limit. One that alone exceeds it stands alone."""
    run: list[Item] = []
    taken: set[object] = set()
    for item, needed in needs:
        if run and len(taken) + len(needed - taken) > limit:
            yield run
            run, taken = [], set()
        run.append(item)
        taken |= needed
    if run:
        yield run


def _elements(nests: Sequence[Nest], hints: Hints) -> int:
    return sum(hints(nest.rows.extent) * hints(nest.cols.extent) for nest in nests)


def launch_of(parts: Sequence[Part], nests: Sequence[Nest], target: Target, **fields: Any) -> Launch:
    """Its reach is a bound on every index that the nests compute, which decides between 32 and 64 bits."""
    bounds: dict[Size, None] = {}
    for nest in nests:
        inner = (axis for whole in (*nest.dots, *nest.walks) for axis in whole.combined_axes)
        bounds.update(dict.fromkeys(map(magnitude, used_indices(nest))))
        bounds.update(dict.fromkeys(2 * axis.extent for axis in (nest.rows, nest.cols, *inner)))  # blocks overshoot
    fixed = max((bound for bound in bounds if type(bound) is int), default=0)
    varying = [bound for bound in bounds if type(bound) is not int]
    reach = largest(varying + [fixed] * (fixed >= 2**30 or not varying))
    starts_early = isinstance(target, Gpu) and target.overlapped_cycles > 0
    return Launch(tuple(parts), reach, target.language, starts_early=starts_early, **fields)


def tile(nest: Nest, hints: Hints, target: Target, other_elements: int = 0, warps: Size = 0) -> Part:
    if isinstance(target, Cpu):
        return cpu.tile(nest, hints, target)
    assert isinstance(target, Gpu)
    return gpu.tile(nest, hints, target, other_elements, warps)


def _table(nests: Sequence[Nest], patterns: Sequence[Pattern], hints: Hints, target: Target) -> Launch:
    template = template_of(nests, patterns, hints)
    part = tile(template.nest, template.hints, target, _elements(nests, hints))
    if isinstance(target, Gpu) and part.peel is None and template.nest.rows.extent == 1:
        # The largest member may be a multiple of the vector width where others are not.
        odd = (peel_of(nest, hints, target) for nest in nests if hints(nest.cols.extent) % target.vector_bytes)
        peel = next(filter(None, odd), None)
        part = replace(part, peel=peel if peel and not peel.row_start.const else None)
    members = []
    programs = part.programs
    for position, nest in enumerate(nests):
        numbers = tuple(column[position] for column in template.numbers.values())
        own = dict(zip(template.numbers, map(sympy.sympify, numbers), strict=True))
        count = programs if type(programs) is int else canon(programs.xreplace(own))
        members.append(Member(nest, tuple(column[position] for column in template.buffers.values()), numbers, count))
    table = Table(tuple(template.buffers), tuple(template.numbers), tuple(members))
    note = f"{len(nests)} members share one body, and differ only in addresses and numbers"
    return launch_of([part], nests, target, table=table, note=note)


def _alone(nest: Nest, hints: Hints, target: Target) -> Launch:
    part = tile(nest, hints, target)
    is_dynamic = nest.combines and type(nest.cols.extent) is not int and nest.col_span is None
    if not (is_dynamic and isinstance(target, Gpu) and (found := gpu.at_any_length(part, hints, target))):
        return launch_of([part], [nest], target)
    held, limit, looped = found
    return launch_of([looped], [nest], target, if_short=(nest.cols.extent, limit, launch_of([held], [nest], target)))


def _stores_then_folds(nest: Nest) -> bool:
    """Such bodies must not lie side by side. LLVM merges their last folds, and ptxas 12.8 then enters that shared
    code straight from a masked store's branch, so that a warp shuffles while it is diverged."""
    return nest.combines and any(nest.cols in store.axes for store in nest.stores)


def _is_short(part: Part, gpu: Target) -> bool:
    """True if a product's start, or attention's last wave, is much of its time."""
    if type(part.programs) is not int or not isinstance(gpu, Gpu):
        return False
    if part.nest.walks:
        return part.nest.walks[0].op == "mix" and part.programs <= FEW_PROGRAMS * gpu.processors
    is_plain = not (part.tiling.copies_loads or part.tiling.copies_stores or part.nest.segment)
    return is_plain and part.candidates[0].microseconds < SHORT_LAUNCHES * least_microseconds(0, gpu)


def _kind(part: Part, target: Target) -> Hashable:
    """Parts of one kind can share a kernel."""
    nest, tiling = part.nest, part.tiling
    if nest.multiplies:
        return (tiling.warps, tiling.inner_block and tiling.stages) if _is_short(part, target) else nest
    return tiling.warps, nest.layout is Layout.TRANSPOSED, nest.combines


def _needs(part: Part) -> set[object]:
    needed = arguments(part.nest)
    if any(isinstance(size, sympy.Basic) for size in needed):
        needed |= {"index width", ("end of range", part.nest)}
    return needed


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return [*groups.values()]


def _quick_to_build(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """Triton's time grows with the square of a kernel's loads, and those in loops are unrolled."""
    copies = (len(part.nest.loads) * part.tiling.unroll * part.tiling.is_looped for part in parts)
    return partition(
        [(part, {(part.nest, n) for n in range(count)}) for part, count in zip(parts, copies)], LOOPED_LOADS
    )


def _side_by_side(parts: Iterable[Part], options: Options, target: Target, reason: str) -> Iterator[Launch]:
    kinds = _grouped(parts, lambda part: _kind(part, target))
    for alike in (run for kind in kinds for run in (_quick_to_build(kind) if isinstance(target, Gpu) else [kind])):
        for run in partition([(part, _needs(part) if alike[1:] else set()) for part in alike], options.max_kernel_args):
            note = f"{len(run)} independent members {reason}" * bool(run[1:])
            yield launch_of(run, [part.nest for part in run], target, note=note)


def _tables(nests: Sequence[Nest], hints: Hints, target: Target) -> list[Launch]:
    patterns = {nest: pattern_of(nest) for nest in nests} if len(nests) >= TABLE_MEMBERS else {}
    lists = (alike for alike in _grouped(patterns, lambda nest: patterns[nest].key) if len(alike) >= TABLE_MEMBERS)
    return [_table(alike, [patterns[nest] for nest in alike], hints, target) for alike in lists]


def pack(nests: Sequence[Nest], options: Options, hints: Hints, target: Target) -> Iterator[Launch]:
    """The nests must be independent of each other, and on one device."""
    yield from (_alone(nest, hints, target) for nest in nests if nest.sorts)
    products = (tile(nest, hints, target) for nest in nests if nest.multiplies)
    longest_first = sorted(products, key=lambda part: -part.candidates[0].microseconds)
    yield from _side_by_side(longest_first, options, target, "would each leave much of the card idle")

    plain = [nest for nest in nests if not (nest.multiplies or nest.sorts)]
    yield from (tables := _tables(plain, hints, target) if options.foreach_tables else [])
    members = {nest for table in tables for nest in table.nests}
    rest = [nest for nest in plain if nest not in members]

    sharing, elements = list[Nest](), _elements(rest, hints)
    for nest in rest:
        has_choice = nest.combines and type(nest.cols.extent) is not int and len(rest) < TABLE_MEMBERS
        if has_choice or (target.language == "triton" and _stores_then_folds(nest)):
            yield _alone(nest, hints, target)
        else:
            sharing.append(nest)
    largest = max(sharing, key=lambda nest: traffic(nest, hints)) if sharing[1:] and sharing[0].combines else None
    warps = tile(largest, hints, target, elements).tiling.warps if largest else 0
    parts = (tile(nest, hints, target, elements, warps) for nest in sharing)
    reason = "too few share a body to need a table" if options.foreach_tables else "tables are off"
    yield from _side_by_side(parts, options, target, f"are tiled alike; {reason}")
