"""Whether a merge pays when it makes one program see whole rows. Other legal merges only save traffic, and so pay."""

import copy
from collections.abc import Hashable, Sequence

from fusegen.ir.sizes import Hints
from fusegen.scheduler.fusion.groups import Group, Refused
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.structure import structure_of
from fusegen.scheduler.target import Cpu, Gpu, Target
from fusegen.scheduler.tiling import cpu_reductions
from fusegen.scheduler.tiling.nests import estimate_loop, usual_nest
from fusegen.scheduler.tiling.rows import REPEATED, held_limit, row_shape

# A merge may be predicted so many times slower. The model rates a row's second read about a fifth above its timings.
DOUBT, REREAD_DOUBT = 1.05, 1.25
SHORT_ROW = 2048  # elements; a shorter one repays its launch even if each needs a division


class Deferred(Refused):
    """The pair should be tried again in the next round."""


def _rereads_rows(group: Group, hints: Hints) -> bool:
    """A group may also broadcast a value that needs no reduction, such as a cast of each row's mean."""
    return group.broadcasts and row_shape(usual_nest(normalize(group.as_loop(), hints), hints), hints).passes > 1


class RowChecks:
    """Equal layers get the answer that the first one got."""

    def __init__(self, hints: Hints) -> None:
        self.hints, self.answers = hints, dict[Hashable, Refused | None]()

    def check(self, group: Group, parts: Sequence[Group], target: Target, is_first_round: bool) -> None:
        places = (tuple(member.axes.items()) for member in group.members)
        loops = structure_of(member.loop for member in group.members).key
        facts = group.axes, group.inner, group.broadcasts, group.sums_rows, len(parts[0].members), is_first_round
        if (key := (loops, *places, *facts)) not in self.answers:
            self.answers[key] = _refusal(group, parts, self.hints, target, is_first_round)
        if answer := self.answers[key]:
            raise copy.copy(answer)  # a kept one would keep its traceback


def _refusal(
    group: Group, parts: Sequence[Group], hints: Hints, target: Target, is_first_round: bool
) -> Refused | None:
    loop = normalize(group.as_loop(), hints)
    shape = row_shape(usual_nest(loop, hints), hints)
    can_hold = shape.cols <= held_limit(shape, target)
    if group.sums_rows and not (shape.along and can_hold):
        return Refused("a row and its share of the column sums do not fit in registers")
    if len(group.inner) > 1 and any(type(axis.extent) is not int for axis in group.inner) and shape.cols > SHORT_ROW:
        return Refused("each element would need a division by a size that is known only at the call")
    is_short = cpu_reductions.is_held_or_short(shape, target) if isinstance(target, Cpu) else can_hold
    if is_first_round and not is_short:  # a second pass may rather join a column reduction, which reads the rows anyway
        return Deferred()
    if isinstance(target, Cpu) and not cpu_reductions.fits_one_program(shape, target):
        return Refused("the reduction is faster when split between programs, and its result is then known too late")
    # To sum rows and columns at once pays by reading a matrix once. If they sum different ones, it may well lose.
    first, second = ({buffer for buffer, _ in part.accesses()} for part in parts)
    shares_matrix = any(hints(buffer.span) * REPEATED >= shape.rows * shape.cols for buffer in first & second)
    sums_two_matrices = group.sums_rows and all(part.inner for part in parts) and not shares_matrix
    may_lose = (not is_short or len(loop.inner) > 1) and not any(_rereads_rows(part, hints) for part in parts)
    if isinstance(target, Gpu) and (sums_two_matrices or may_lose):
        apart = sum(estimate_loop(normalize(part.as_loop(), hints), hints, target) for part in parts)
        if (merged := estimate_loop(loop, hints, target)) > (DOUBT if group.sums_rows else REREAD_DOUBT) * apart:
            return Refused(f"one kernel would take {merged:.1f} us, and two take {apart:.1f}")
    return None
