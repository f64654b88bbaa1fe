"""Decides for each product between its library call and a generated kernel, which can take in the loops around it."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from fusegen.errors import blame
from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr
from fusegen.ir.program import Call, Loop, Operation, Origin
from fusegen.ir.sizes import Hints
from fusegen.scheduler.collectives.ties import Ties
from fusegen.scheduler.cost.counts import arguments, buffer_bytes
from fusegen.scheduler.cost.product_profile import product_profile
from fusegen.scheduler.cost.products import (
    least_product_microseconds,
    library_microseconds,
    loop_microseconds,
    product_microseconds,
)
from fusegen.scheduler.plans import Context, Nest, Schedule
from fusegen.scheduler.products.chunks import spans_for_readers, split_into_readers
from fusegen.scheduler.products.merges import joined, with_epilogue, with_prologue
from fusegen.scheduler.products.nests import fastest, product_nests
from fusegen.scheduler.products.placement import Order
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.tiling.origins import makers_of

# The library stays unless a kernel is predicted to win by this factor and this time.
MODEL_ERROR, LEAST_GAIN = 1.05, 1.0
LARGE_BYTES = 2**29
SIZE_RANGE = 16  # how many times larger or smaller than the example's a dynamic size may well be
MAX_DOTS = 4  # in one kernel; each needs registers for its sums
NEAREST_READERS = 4


class _Offer(NamedTuple):
    """Operations, and the loops that could replace them."""

    old: Sequence[Operation]
    new: dict[Loop, Fraction]  # with their ranks


class _Verdict(NamedTuple):
    offer: _Offer  # with its products tiled, if it may pay
    before: float  # microseconds
    after: float
    frees_memory: bool = False  # the loops no longer store a large result, so a doubtful case goes their way

    @property
    def gain(self) -> float:
        return self.before - self.after * MODEL_ERROR ** (-1 if self.frees_memory else 1) - LEAST_GAIN


def _as_plain_loop(loop: Loop) -> Loop:
    batch = [loop.batch] if isinstance(loop, Nest) and loop.batch.extent != 1 else []
    return Loop((*batch, *loop.outer), loop.inner, loop.stores, loop.origins, loop.position, loop.fences)


class _Chooser:
    def __init__(self, schedule: Schedule, context: Context) -> None:
        self.program, self.hints, self.context = schedule.program, schedule.program.hints, context
        self.is_forced = context.options.products == "generated"
        # The library adapts to each call's sizes, and a tiling does not. It must not lose there what it gains here.
        self.other_sizes = [
            Hints({symbol: max(int(value * factor), 2) for symbol, value in self.hints.values.items()})
            for factor in (SIZE_RANGE, 1 / SIZE_RANGE)
            if self.hints.values
        ]
        self.order, self.makers = Order(self.program.operations), makers_of(self.program)
        self.ties = Ties(self.program.operations, context.options.overlap_collectives)
        self.reasons: dict[Origin, str] = {}
        self.calls: dict[Operation, Nest] = {}  # those that may be generated, each with its bare product
        for call in self.program.operations:
            if isinstance(call, Call) and call.as_loop and self._may_generate(call.as_loop):
                with blame("the choice of products", call.origins):
                    if bare := product_nests(replace(call.as_loop, position=call.position), self.hints):
                        self.calls[call] = bare[0]

    def _may_generate(self, loop: Loop) -> bool:
        target = self.context.target_of(loop.device)
        return isinstance(target, Gpu) and (self.is_forced or target.has_product_rates)

    def _gpu(self, loop: Loop) -> Gpu:
        target = self.context.target_of(loop.device)
        assert isinstance(target, Gpu)
        return target

    def _loop(self, operation: Operation) -> Loop:
        loop = self.calls.get(operation, operation)
        assert isinstance(loop, Loop)
        return _as_plain_loop(loop)

    def _is_product(self, operation: Operation) -> bool:
        return operation in self.calls or (isinstance(operation, Nest) and bool(operation.dots) and not operation.walks)

    def _is_bare(self, operation: Operation) -> bool:
        """Whether it is a product that fills one new buffer."""
        is_plain = (
            isinstance(operation, Nest) and len(operation.stores) == 1 and not (operation.combines or operation.merges)
        )
        return operation in self.calls or (
            is_plain and self._is_product(operation) and not operation.writes[0].previous
        )

    def _is_private(self, buffer: Buffer) -> bool:
        return not (self.program.is_visible(buffer) or buffer.previous or self.order.later_versions[buffer])

    # Weighing

    def _microseconds(self, operation: Operation, hints: Hints) -> float:
        """Of a product that is not tiled yet, the least that it could take."""
        if isinstance(operation, Call):
            return library_microseconds(product_profile(bare := self.calls[operation], hints), self._gpu(bare))
        if not isinstance(operation, Nest):
            return loop_microseconds(operation, hints, self._gpu(operation))
        profile, gpu = product_profile(operation, hints), self._gpu(operation)
        if not operation.candidates:
            return least_product_microseconds(profile, gpu)
        return product_microseconds(profile, operation.candidates[0].tiling, gpu)

    def _timed(self, offer: _Offer, hints: Hints) -> _Verdict:
        before, after = (sum(self._microseconds(operation, hints) for operation in some) for some in offer)
        results = {buffer for call in offer.old if call in self.calls for buffer in call.writes}
        freed = sum(buffer_bytes(buffer, hints) for buffer in results.difference(*(loop.writes for loop in offer.new)))
        return _Verdict(offer, before, after, freed > LARGE_BYTES)

    def _judged(self, offer: _Offer) -> _Verdict | None:
        """None if no kernel has the form of one of its products. They are tiled only if a gain is possible."""
        if any(self.ties.of([old]) != self.ties.of(offer.old) for old in offer.old if self._is_product(old)):
            return None  # it would wait for a collective that it can hide
        limit = self.context.options.max_kernel_args
        if any(len(loop.dots) > MAX_DOTS or len(arguments(loop)) > limit for loop in offer.new):
            return None
        forms = {loop: product_nests(loop, self.hints) for loop in offer.new if loop.dots}
        if not all(forms.values()):
            return None
        untiled = {forms[loop][0] if loop.dots else loop: rank for loop, rank in offer.new.items()}
        hope = self._timed(offer._replace(new=untiled), self.hints)
        if hope.gain <= 0 and not self.is_forced:
            return hope
        new: dict[Loop, Fraction] = {}
        for loop, rank in offer.new.items():
            if (tiled := fastest(forms[loop], self.hints, self._gpu(loop)) if loop.dots else loop) is None:
                return None
            new[tiled] = rank
        verdict = self._timed(offer._replace(new=new), self.hints)
        for hints in self.other_sizes if verdict.gain > 0 else ():
            with contextlib.suppress(ZeroDivisionError):  # guards rule those sizes out, as where one divides another
                if (other := self._timed(verdict.offer, hints)).after - other.before > verdict.gain:
                    return other
        return verdict

    def _settle(self, offers: Iterable[_Offer | None]) -> None:
        """Takes the best offer if it pays, and notes why."""
        if not (verdicts := [verdict for offer in offers if offer and (verdict := self._judged(offer))]):
            return
        best = verdicts[0] if self.is_forced else max(verdicts, key=lambda verdict: verdict.gain)
        (old, new), is_taken = best.offer, self.is_forced or best.gain > 0
        ops = ", ".join(dict.fromkeys(origin.node for operation in old for origin in operation.origins))
        after, before = (f"{time:.1f} us" for time in (best.after, best.before))
        reason = f"generated: {after}, against {before}" if is_taken else f"called: {before}, against {after} or more"
        for call in old:
            if call in self.calls and (is_taken or call.origins[0] not in self.reasons):
                self.reasons[call.origins[0]] = f"{reason}, for {ops}"
        if is_taken:
            for operation in old:
                self.order.remove(operation)
            for loop, rank in new.items():
                self.order.add(loop, rank)
                self.ties.waits[loop] = self.ties.of(old)

    # Offers

    def _with_epilogue(self, calls: Sequence[Operation], reader: Loop) -> _Offer | None:
        loop, served = reader, dict[Loop, Loop]()
        for call in calls:
            (buffer,) = call.writes
            others = [other for other in self.order.readers[buffer] if other is not reader]
            plain = [other for other in others if type(other) is Loop and other not in served and buffer in other.reads]
            may_drop = self._is_private(buffer) and plain == others
            if not (merged := with_epilogue(self._loop(call), loop, plain if may_drop else None, self.hints)):
                return None
            loop = merged[0]
            served |= zip(plain, merged[1], strict=False)
        ranks, rank = self.order.rank, self.order.place([*calls, reader], loop)
        if rank is None or any(ranks[other] <= rank for other in served):
            return None
        return _Offer([*calls, reader, *served], {loop: rank} | {served[other]: ranks[other] for other in served})

    def _with_prologue(self, source: Expr, writer: Loop) -> _Offer | None:
        readers, ranks = self.order.readers[source.buffer], self.order.rank
        if not readers or not all(map(self._is_product, readers)) or self.order.writers[source.buffer] != [writer]:
            return None
        if not self._is_private(source.buffer) or any(buffer.previous for buffer in writer.writes):
            return None
        if any(buffer.aliases or buffer.device != writer.device for buffer in writer.reads):
            return None
        rest = tuple(store for store in writer.stores if store is not source)
        new = {replace(writer, stores=rest): ranks[writer]} if rest else {}
        for reader in readers:
            loop = source.buffer in reader.reads and with_prologue(source, writer, self._loop(reader), self.hints)
            if not loop or self.order.place([reader], loop) != ranks[reader]:
                return None
            if not {buffer.storage for buffer in writer.reads}.isdisjoint(buffer.storage for buffer in loop.writes):
                return None
            new[loop] = ranks[reader]
        return _Offer([writer, *readers], new)

    def _paired(self, pair: Sequence[Operation]) -> _Offer | None:
        first, second = map(self._loop, pair)
        operands = [{operand for dot in loop.dots for operand in dot.args[:2]} for loop in (first, second)]
        if (first.outer, first.inner) != (second.outer, second.inner) or operands[0].isdisjoint(operands[1]):
            return None
        loop = joined([first, second], first, first.stores + second.stores)
        return None if (rank := self.order.place(pair, loop)) is None else _Offer(pair, {loop: rank})

    def _split(self, product: Operation, nest: Nest, span: int) -> _Offer | None:
        ranks = self.order.rank
        readers = [*dict.fromkeys(reader for buffer in nest.writes for reader in self.order.readers[buffer])]
        loops = [reader for reader in readers if type(reader) is Loop and reader.device == nest.device]
        if loops != readers or not (split := split_into_readers(nest, span, loops, self.hints, self.makers)):
            return None
        new = {_as_plain_loop(split[0]): ranks[product]}
        for reader, loop in zip(loops, split[1], strict=True):
            moved = set(loop.reads).difference(reader.reads)  # with what the product's own epilogue read
            if any(buffer.aliases or self.order.later_versions[buffer] for buffer in moved):
                return None
            new[loop] = ranks[reader]
        return _Offer([product, *readers], new)

    # Rounds. Each is given every operation in turn.

    def fuse_epilogue(self, reader: Operation) -> None:
        if type(reader) is Loop:
            writers = (writer for buffer in reader.reads for writer in self.order.writers[buffer])
            calls = [call for call in writers if self._is_bare(call) and call.writes[0].device == reader.device]
            choices = [calls] * (1 < len(calls) <= MAX_DOTS) + [[call] for call in calls[:MAX_DOTS]]
            self._settle(self._with_epilogue(some, reader) for some in choices)

    def fuse_prologue(self, writer: Operation) -> None:
        if type(writer) is Loop and not writer.is_unrolled:
            self._settle(self._with_prologue(source, writer) for source in writer.stores)

    def fuse_sibling(self, product: Operation) -> None:
        """With an earlier product that shares an operand."""
        if self._is_product(product):
            ranks, readers = self.order.rank, (r for buffer in product.reads for r in self.order.readers[buffer])
            earlier = dict.fromkeys(r for r in readers if self._is_product(r) and ranks[r] < ranks[product])
            nearest = sorted(earlier, key=ranks.__getitem__)[-NEAREST_READERS:]
            self._settle(self._paired([other, product]) for other in nearest)

    def generate_alone(self, call: Operation) -> None:
        if call in self.calls:
            self._settle([_Offer([call], {self._loop(call): self.order.rank[call]})])

    def split_for_readers(self, product: Operation) -> None:
        """A product that would leave the card idle, or would need a launch to add up its chunks."""
        nest = self.calls.get(product, product)
        if not isinstance(nest, Nest) or not self._is_product(product) or not all(map(self._is_private, nest.writes)):
            return
        if product in self.calls:
            least = least_product_microseconds(product_profile(nest, self.hints), self._gpu(nest))
            may_gain = _Verdict(_Offer([product], {}), self._microseconds(product, self.hints), least).gain > 0
        else:
            may_gain = nest.candidates[0].tiling.span is not None
        if may_gain:
            self._settle(self._split(product, nest, span) for span in spans_for_readers(nest, self.hints))


ROUNDS: tuple[Callable[[_Chooser, Operation], None], ...] = (
    _Chooser.fuse_epilogue,
    _Chooser.fuse_prologue,
    _Chooser.fuse_epilogue,  # again, for the products that only their prologues have made worth generating
    _Chooser.fuse_sibling,
    _Chooser.generate_alone,
    _Chooser.split_for_readers,
)


def choose_products(schedule: Schedule, context: Context) -> Schedule:
    if context.options.products == "library" or not (chooser := _Chooser(schedule, context)).calls:
        return schedule
    for visit in ROUNDS:
        for operation in chooser.order.operations():
            if operation in chooser.order.rank:
                with blame("the choice of products", operation.origins):
                    visit(chooser, operation)
    return replace(schedule.with_operations(chooser.order.operations()), verdicts=tuple(chooser.reasons.items()))
