"""Weighs operations against the loops that could replace them."""

import contextlib
import functools
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from fusegen.ir.program import Call, Loop, Operation
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.counts import buffer_bytes
from fusegen.scheduler.cost.untiled import least_microseconds_of, library_events, spread_microseconds
from fusegen.scheduler.placement.windows import sharing_windows
from fusegen.scheduler.plans import Context, Nest
from fusegen.scheduler.structure import structure_of
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.tiling.nests import estimate_loop
from fusegen.scheduler.tiling.product_nests import fastest, on_tensor_cores, product_nests
from fusegen.scheduler.tiling.ranking import time_of
from fusegen.scheduler.tiling.split_reductions import span_of

# The library stays unless a kernel is predicted to win by this factor, and outside of CUDA graphs by this time too.
MODEL_ERROR, LEAST_GAIN = 1.05, 1.0
LARGE_BYTES = 2**29  # if a change spares a result this large, a doubtful case goes its way
SLOW = 2  # times the least possible: to beat a library call that takes longer says little
SIZE_RANGE = 16  # how many times larger or smaller than the example's a dynamic size may well be


class Offer(NamedTuple):
    old: Sequence[Operation]
    new: dict[Loop, Fraction]  # with their ranks


class Verdict(NamedTuple):
    offer: Offer  # with its products tiled, if it may pay
    before: float  # microseconds
    after: float
    gain: float  # beyond the margin


class Prices:
    def __init__(self, hints: Hints, context: Context, bare: dict[Operation, Nest]) -> None:
        self.hints, self.target_of, self.bare = hints, context.target_of, bare  # each call's product as a nest
        self.refused: dict[Hashable, Verdict | None] = {}
        self.unshared: dict[Operation, Nest] = {}  # for each product that shares windows: the form that offers take
        # The library adapts to each call's sizes, and a tiling does not. It must not lose there what it gains here.
        self.other_sizes = [
            Hints(
                {symbol: max(int(value * factor), 2) if value > 1 else value for symbol, value in hints.values.items()}
            )
            for factor in (SIZE_RANGE, 1 / SIZE_RANGE)
            if any(value > 1 for value in hints.values.values())
        ]

    def _microseconds(self, operation: Operation, hints: Hints, is_exact: bool) -> float:
        """Unless it is exact, a loop that is not tiled yet takes the least that it could."""
        loop = self.bare[operation] if isinstance(operation, Call) else operation
        target = self.target_of(loop.device)
        if isinstance(target, Gpu) and isinstance(operation, Call):
            events = library_events(self.bare[operation], operation.function, operation.args, hints, target)
            return spread_microseconds(*events, target)
        if isinstance(target, Gpu) and isinstance(loop, Nest) and loop.candidates:
            taken, tiling = loop.candidates[0]
            tiling = tiling._replace(span=tiling.span and hints(span_of(loop, self.hints)[0]))
            return taken if hints is self.hints else time_of(loop, tiling, hints, target)
        is_exact = is_exact and isinstance(target, Gpu)
        return estimate_loop(loop, hints, target) if is_exact else least_microseconds_of(loop, hints, target)  # type: ignore[arg-type]

    def _gain_alone(self, call: Operation) -> float:
        """What a slow call would gain by being generated as it is. An offer must gain more."""
        library, least = (self._microseconds(each, self.hints, False) for each in (call, self.bare[call]))
        alone = library > SLOW * least and self.judged(Offer([call], {self.bare[call].plain(): Fraction()}), False)
        return max(alone.gain, 0) if alone else 0

    def weighed(self, offer: Offer, hints: Hints, is_exact: bool = False) -> Verdict:
        before, after = (sum(self._microseconds(each, hints, is_exact) for each in some) for some in offer)
        gpu = self.target_of(offer.old[0].writes[0].device)
        hidden = gpu.overlapped_cycles / gpu.cycles_per_microsecond if isinstance(gpu, Gpu) else 0
        if not any(isinstance(each, Call) for each in offer.old):  # too short a kernel hides no launch behind it
            doubt = MODEL_ERROR if any(new.dots for new in offer.new) else 1
            return Verdict(offer, before, after, before - after * doubt + hidden * (len(offer.old) - len(offer.new)))
        results = {buffer for call in offer.old if isinstance(call, Call) for buffer in call.writes}
        freed = sum(buffer_bytes(buffer, hints) for buffer in results.difference(*(loop.writes for loop in offer.new)))
        doubt = MODEL_ERROR ** (-1 if freed > LARGE_BYTES else 1)
        return Verdict(offer, before, after, before - after * doubt - LEAST_GAIN * (not hidden))

    def judged(self, offer: Offer, is_forced: bool) -> Verdict | None:
        """None if no kernel has the form of one of its products. What did not pay in an equal layer is not tried."""
        loops = [self.bare[each] if isinstance(each, Call) else each for each in offer.old]
        key = structure_of([*loops, *offer.new]).key, *map(type, offer.old)
        if key in self.refused and not is_forced:
            return (earlier := self.refused[key]) and earlier._replace(offer=offer)
        if not (verdict := self._judged(offer, is_forced)) or (verdict.gain <= 0 and not is_forced):
            self.refused[key] = verdict
        return verdict

    def _forms(self, product: Loop) -> list[Nest]:
        nests = product_nests(on_tensor_cores(product, self.hints, self.target_of(product.device)), self.hints)
        shared = sharing_windows(nests[0], self.hints) if nests else ()
        return nests + [nest for loop in shared for nest in product_nests(loop, self.hints)]

    def _judged(self, offer: Offer, is_forced: bool) -> Verdict | None:
        """Nothing is tiled unless a gain is possible."""
        forms = {loop: self._forms(loop) for loop in offer.new if loop.dots}
        if not all(forms.values()):
            return None
        least = functools.partial(self._microseconds, hints=self.hints, is_exact=False)
        new = {loop: min(forms[loop], key=least) if loop.dots else loop for loop in offer.new}

        def as_it_stands(is_exact: bool) -> Verdict:
            return self.weighed(Offer(offer.old, {new[n]: rank for n, rank in offer.new.items()}), self.hints, is_exact)

        for loop, nests in forms.items():
            if (hope := as_it_stands(is_exact=False)).gain <= 0 and not is_forced:
                return hope
            if not (tiled := fastest(nests, self.hints, self.target_of(loop.device))):  # type: ignore[arg-type]
                return None
            new[loop] = tiled
            self.unshared |= {tiled: nests[0]} if tiled.dots[len(nests[0].dots) :] else {}
        if not forms and (hope := as_it_stands(is_exact=False)).gain <= 0 and not is_forced:
            return hope
        verdict = as_it_stands(is_exact=True)
        if verdict.gain > 0 and offer.old[1:] and not is_forced:
            anyway = sum(self._gain_alone(each) for each in offer.old if isinstance(each, Call))
            verdict = verdict._replace(before=verdict.before - anyway, gain=verdict.gain - anyway)
        for hints in self.other_sizes if forms and verdict.gain > 0 else ():
            with contextlib.suppress(ZeroDivisionError):  # guards rule those sizes out, as where one divides another
                if (other := self.weighed(verdict.offer, hints)).after - other.before > verdict.gain:
                    return other
        return verdict
