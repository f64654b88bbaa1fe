"""Whether a merge pays when it makes one program see whole rows. Other legal merges only save traffic, and so pay."""

from collections.abc import Sequence

from fusegen.ir.index import volume
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.profile import COLS, ROWS, Access, Profile, Work
from fusegen.scheduler.fusion.groups import Group, Refused, fastest_axes
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.plans import Layout
from fusegen.scheduler.target import Cpu, Gpu, Target
from fusegen.scheduler.tiling import cpu_reductions
from fusegen.scheduler.tiling.candidates import estimate, held_limit
from fusegen.scheduler.tiling.cpu_reductions import REPEATED, RowShape
from fusegen.scheduler.tiling.nests import estimate_loop

SHORT_ROW = 2048  # elements; a shorter one repays its launch even if each needs a division


class Deferred(Exception):
    """The pair should be tried again in the next round."""


def _row_shape(group: Group, hints: Hints) -> RowShape:
    every = frozenset(group.axes)
    written = {buffer for member in group.members for buffer, _ in member.writes}
    streams = dict.fromkeys(
        (buffer, index)
        for member in group.members
        for buffer, index in member.reads
        if buffer not in written
        and member.visits == every
        and (index is None or index.axes == every)
        and hints(buffer.span) * REPEATED >= hints(volume(every))
    )
    return RowShape(
        rows=max(hints(volume(every - group.inner)), 1),
        cols=max(hints(volume(group.inner)), 1),
        along=not fastest_axes(group.members) - group.inner,
        itemsizes=tuple(buffer.dtype.itemsize for buffer, _ in streams) or (4,),
        passes=1 + group.broadcasts,
        column_sums=sum(member.combines == every - group.inner for member in group.members) * group.sums_rows,
    )


def _profile(shape: RowShape) -> Profile:
    """Of a kernel that sums its rows, and then stores a value for each element. The group's own is not built yet."""
    rows, cols = extents = shape.rows, shape.cols
    steps, axis = ((cols, 1), COLS) if shape.along else ((1, rows), ROWS)
    loads = [
        Access(False, size, rows * cols * size, steps, extents, axis, extents[axis] & -extents[axis], passes=2)
        for size in sorted(shape.itemsizes)
    ]
    accesses, layout = (
        (*loads, loads[0]._replace(is_store=True, passes=1)),
        Layout.ALONG if shape.along else Layout.ACROSS,
    )
    work = Work(len(accesses))
    return Profile(
        layout, extents, accesses, work, work, ("sum",), (), shape.column_sums, 2, len(loads), storing_passes=1
    )


def _is_faster_merged(merged: Profile, gpu: Gpu) -> bool:
    """Than a reduction that may be split between programs, followed by a pointwise kernel."""
    once = tuple(access._replace(passes=1) for access in merged.accesses)
    reduction = merged._replace(accesses=once[:-1], passes=1, kept_words=0, storing_passes=0)
    count = merged.extents[ROWS] * merged.extents[COLS]
    flat = tuple(a._replace(steps=(None, 1), runs=(1, count), axis=COLS, alignment=gpu.vector_bytes) for a in once)
    pointwise = Profile(Layout.FLAT, (1, count), flat, merged.held)
    return estimate(merged, gpu) <= estimate(reduction, gpu, may_split=True) + estimate(pointwise, gpu)


def check_column_sums(group: Group, parts: Sequence[Group], hints: Hints, target: Target) -> None:
    """To sum rows and columns at once pays by reading a matrix once. If they sum different ones, it may well lose."""
    first, second = ({buffer for buffer, _ in part.accesses()} for part in parts)
    size = hints(volume(group.axes))
    if not isinstance(target, Gpu) or any(hints(buffer.span) * REPEATED >= size for buffer in first & second):
        return
    merged, *apart = (estimate_loop(normalize(each.as_loop(), hints), hints, target) for each in (group, *parts))
    if merged > sum(apart):
        raise Refused(f"one kernel would take {merged:.1f} us, and two take {sum(apart):.1f}")


def check_rows(group: Group, hints: Hints, target: Target, is_first_round: bool) -> None:
    shape = _row_shape(group, hints)
    if isinstance(target, Cpu):
        can_hold, is_short = (
            shape.cols <= cpu_reductions.held_limit(shape, target),
            cpu_reductions.is_held_or_short(shape, target),
        )
    else:
        assert isinstance(target, Gpu)
        can_hold = is_short = shape.cols <= held_limit(_profile(shape), target)
    if group.sums_rows and not (shape.along and can_hold):
        raise Refused("a row and its share of the column sums do not fit in registers")
    if len(group.inner) > 1 and any(type(axis.extent) is not int for axis in group.inner) and shape.cols > SHORT_ROW:
        raise Refused("each element would need a division by a size that is known only at the call")
    if is_short:  # the second pass then loads nothing
        return
    if is_first_round:  # a second pass over long rows may rather join a column reduction, which reads them anyway
        raise Deferred
    pays = (
        cpu_reductions.fits_one_program(shape, target)
        if isinstance(target, Cpu)
        else _is_faster_merged(_profile(shape), target)
    )
    if not pays:
        raise Refused("the reduction is faster when split between programs, and its result is then known too late")
