"""Whether a merge pays when it makes one program see whole rows. Other legal merges only save traffic, and so pay."""

from collections.abc import Sequence

from fusegen.ir.index import volume
from fusegen.ir.sizes import Hints
from fusegen.scheduler.fusion.groups import Group, Refused, fastest_axes
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.target import Cpu, Gpu, Target
from fusegen.scheduler.tiling import cpu_reductions
from fusegen.scheduler.tiling.nests import estimate_loop
from fusegen.scheduler.tiling.rows import REPEATED, RowShape, held_limit

# A merge may be predicted so many times slower. The model rates a row's second read about a fifth above its timings.
DOUBT, REREAD_DOUBT = 1.05, 1.25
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


def _check_time(group: Group, parts: Sequence[Group], hints: Hints, gpu: Gpu) -> None:
    merged, *apart = (estimate_loop(normalize(each.as_loop(), hints), hints, gpu) for each in (group, *parts))
    if merged > (DOUBT if group.sums_rows else REREAD_DOUBT) * sum(apart):
        raise Refused(f"one kernel would take {merged:.1f} us, and two take {sum(apart):.1f}")


def check_rows(group: Group, parts: Sequence[Group], hints: Hints, target: Target, is_first_round: bool) -> None:
    shape = _row_shape(group, hints)
    can_hold = shape.cols <= held_limit(shape, target)
    if group.sums_rows and not (shape.along and can_hold):
        raise Refused("a row and its share of the column sums do not fit in registers")
    if len(group.inner) > 1 and any(type(axis.extent) is not int for axis in group.inner) and shape.cols > SHORT_ROW:
        raise Refused("each element would need a division by a size that is known only at the call")
    is_short = cpu_reductions.is_held_or_short(shape, target) if isinstance(target, Cpu) else can_hold
    if is_first_round and not is_short:  # a second pass may rather join a column reduction, which reads the rows anyway
        raise Deferred
    if isinstance(target, Cpu) and not cpu_reductions.fits_one_program(shape, target):
        raise Refused("the reduction is faster when split between programs, and its result is then known too late")
    # To sum rows and columns at once pays by reading a matrix once. If they sum different ones, it may well lose.
    first, second = ({buffer for buffer, _ in part.accesses()} for part in parts)
    shares_matrix = any(hints(buffer.span) * REPEATED >= shape.rows * shape.cols for buffer in first & second)
    sums_two_matrices = group.sums_rows and all(part.inner for part in parts) and not shares_matrix
    is_new = not any(part.broadcasts for part in parts)
    if isinstance(target, Gpu) and (sums_two_matrices or (is_new and not is_short)):
        _check_time(group, parts, hints, target)
