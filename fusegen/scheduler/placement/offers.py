"""Offers each stored value to its readers: to recompute it, as a prologue or an epilogue, or as a product's chunks.

A product that takes part in no offer that pays stays a library call.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction

from fusegen.errors import blame
from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr, divisions_in, rewrite, walk
from fusegen.ir.index import MAX_DIVISIONS, volume
from fusegen.ir.program import Call, Loop, Operation
from fusegen.ir.sizes import next_power_of_2
from fusegen.scheduler.collectives.ties import Ties
from fusegen.scheduler.cost.counts import arguments, buffer_bytes, least_microseconds, traffic
from fusegen.scheduler.fusion import groups
from fusegen.scheduler.fusion.vertical import MAX_NODES
from fusegen.scheduler.loops.dependencies import without_dead_code
from fusegen.scheduler.loops.guards import rare_operations
from fusegen.scheduler.loops.inline import LARGE_BYTES, would_hold_memory
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.loops.split_ranges import cuts_of, piece
from fusegen.scheduler.placement.order import Order
from fusegen.scheduler.placement.prices import Offer, Prices
from fusegen.scheduler.placement.values import beneath, chained, joined, placed, with_epilogue
from fusegen.scheduler.placement.windows import MOST_COLUMNS
from fusegen.scheduler.plans import Context, Nest, Schedule
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.tiling.product_nests import product_nests
from fusegen.scheduler.tiling.proposals import powers
from fusegen.scheduler.tiling.split import MAX_UNROLLED, Workspace, split, split_axis, with_own_origins
from fusegen.scheduler.weights.packing import interleaved_operands, staged

MAX_DOTS = 4  # in one kernel; each needs registers for its sums
LONGEST_CHAIN = 8
NEAREST_READERS = 4
LEAST_SPAN = 256  # of a product's chunks that its readers add up
SHORT = 1.8  # times an empty launch: a loop that mostly waits to be launched


def _is_too_large(loop: Loop) -> bool:
    """True if it has too many nodes or dots. One product, as a pooled convolution is, may have more dots."""
    products = {frozenset(n.buffer for n in walk([dot]) if n.op == "load") for dot in loop.outer_dots}
    return bool(
        (len(products) > 1 and loop.outer_dots[MAX_DOTS:]) or loop.dots[LONGEST_CHAIN:] or loop.nodes[MAX_NODES:]
    )


class _Placer:
    def __init__(self, schedule: Schedule, context: Context, is_final: bool) -> None:
        self.program, self.hints, self.context = schedule.program, schedule.program.hints, context
        self.is_final, self.is_forced = is_final, context.options.products == "generated"
        self.order, self.reasons = Order(self.program.operations), dict(schedule.verdicts)
        self.ties = Ties(self.program.operations, context.options.overlap_collectives)
        self.pending: list[Operation] = []  # for this round
        self.stored = dict(schedule.stored)
        self.rare = {buffer for op in rare_operations(self.program, context.target_of) for buffer in op.writes}
        self.calls: dict[Operation, Nest] = {}  # those that may be generated, each with its bare product
        for call in self.program.operations if is_final else ():
            if isinstance(call, Call) and call.as_loop:
                with blame("placement", call.origins):
                    self._admit(call, replace(call.as_loop, position=call.position))
        self.prices = Prices(self.hints, context, self.calls)

    def _admit(self, call: Call, product: Loop) -> None:
        target = self.context.target_of(product.device)
        if self.context.options.products == "library":
            reason = 'the option products is "library"'
        elif not isinstance(target, Gpu):
            reason = "the C++ target generates no products"
        elif not (self.is_forced or target.has_product_rates or self.rare.issuperset(call.writes)):
            reason = f"the cost model has no rates for products on {target.name}"
        elif bare := product_nests(product, self.hints):
            self.calls[call] = bare[0]
            return
        else:
            reason = "an operand is the same along all of its rows or columns, which no tile is made for"
        self.reasons[call.origins[0]] = f"called: {reason}"

    def _loop(self, operation: Operation) -> Loop:
        loop = self.calls.get(operation, self.prices.unshared.get(operation, operation))
        assert isinstance(loop, Loop)
        return loop.plain() if isinstance(loop, Nest) else loop

    def _as_stored(self, product: Operation) -> Loop:
        """A call's loop has the axes of its result, which a nest's rows may mix."""
        return (
            replace(product.as_loop, position=product.position)
            if isinstance(product, Call) and product.as_loop
            else self._loop(product)
        )

    def _is_product(self, operation: Operation) -> bool:
        is_generated = isinstance(operation, Nest) and bool(operation.dots) and not operation.walks
        return operation in self.calls or (is_generated and self.is_final)

    def _is_bare(self, operation: Operation) -> bool:
        """True for a product that fills one new buffer."""
        if not isinstance(operation, Nest) or not self._is_product(operation):
            return operation in self.calls
        nest = self.prices.unshared.get(operation, operation)
        return not (nest.stores[1:] or nest.combines or nest.merges or nest.writes[0].previous)

    def _is_private(self, buffer: Buffer) -> bool:
        is_versioned = buffer.previous or self.order.later_versions[buffer]
        return not (self.program.is_visible(buffer) or is_versioned or self.order.writers[buffer][1:])

    def _is_short(self, loop: Operation) -> bool:
        gpu = self.context.target_of(loop.writes[0].device)
        if not isinstance(gpu, Gpu) or not isinstance(loop, Loop):
            return False
        return least_microseconds(traffic(loop, self.hints), gpu) < SHORT * least_microseconds(0, gpu)

    def _leaves_room(self, product: Nest) -> bool:
        tiling, gpu = product.candidates[0].tiling, self.context.target_of(product.device)
        tiles = self.hints(volume(product.axes)) / self.hints(tiling.row_block * tiling.col_block)
        return bool(tiling.span) or (isinstance(gpu, Gpu) and tiles < gpu.processors)

    def _is_allowed(self, offer: Offer) -> bool:
        if any(self.ties.of([old]) != self.ties.of(offer.old) for old in offer.old if self._is_product(old)):
            return False  # it would wait for a collective that it can hide
        dropped = {b for old in offer.old for b in old.writes}.difference(*(new.writes for new in offer.new))
        if any(not dropped.isdisjoint((read, *read.aliases)) for new in offer.new for read in new.reads):
            return False  # as where a value gives the positions at which it is read itself
        limit = self.context.options.max_kernel_args
        if any(map(_is_too_large, offer.new)):
            return False
        return all(len(arguments(new)) <= limit and divisions_in(new.nodes) <= MAX_DIVISIONS for new in offer.new)

    def _settle(self, offers: Iterable[Offer | None], is_forced: bool = False) -> None:
        """Takes the best offer if it pays, and notes why."""
        allowed = [offer for offer in offers if offer and self._is_allowed(offer)]
        is_forced |= self.is_forced and all(any(loop.dots for loop in offer.new) for offer in allowed)
        calls = [old for offer in allowed for old in offer.old if old in self.calls]
        # A kernel's step can call nothing, and a call cannot test a guard.
        is_forced |= any(not self.context.has_library or self.rare.issuperset(call.writes) for call in calls)
        if not (verdicts := [verdict for offer in allowed if (verdict := self.prices.judged(offer, is_forced))]):
            return
        best = verdicts[0] if is_forced else max(verdicts, key=lambda verdict: verdict.gain)
        (old, new), is_taken = best.offer, is_forced or best.gain > 0
        ops = ", ".join(dict.fromkeys(origin.node for operation in old for origin in operation.origins))
        after, before = (f"{time:.1f} us" for time in (best.after, best.before))
        reason = f"generated: {after}, against {before}" if is_taken else f"called: {before}, against {after} or more"
        for call in old:
            if call in self.calls and (is_taken or call.origins[0] not in self.reasons):
                self.reasons[call.origins[0]] = f"{reason}, for {ops}"
        if is_taken:
            self.order.replace(old, new)
            self.pending += [loop for loop in new if not loop.dots]  # each may now have more to offer
            self.ties.waits |= dict.fromkeys(new, self.ties.of(old))
            return
        for buffer in {b for each in old for b in each.writes}.intersection(b for each in old for b in each.reads):
            self.stored.setdefault(buffer, f"fused they would take {after} or more, against {before} apart")

    # Offers

    def _into_readers(self, writer: Loop, stores: Sequence[Expr]) -> Offer | None:
        """Every reader computes what these stores would have left in memory. The offer leaves the writer out."""
        buffers, ranks = [store.buffer for store in stores], self.order.rank
        readers = [*dict.fromkeys(reader for buffer in buffers for reader in self.order.readers[buffer])]
        is_open = all(type(reader) is Loop or self._is_product(reader) for reader in readers)
        if not (readers and is_open and all(map(self._is_private, buffers))):
            return None
        nodes = walk(store.args[0] for store in stores)
        sources = [node.buffer for node in nodes if node.op == "load"]
        if any(source.aliases or source.device != writer.device for source in sources):
            return None
        if would_hold_memory(writer, max(reader.position for reader in readers), self.program):
            return None
        # To repeat a reduction saves little but a launch.
        is_bound = self.is_final and len(stores) == len(writer.stores) and any(map(self._is_short, (writer, *readers)))
        if not is_bound and any(node.op == "reduce" for node in nodes):
            return None
        new = {}
        for reader in readers:
            loop = placed(writer, stores, self._loop(reader), self.hints)
            if not loop or loop.device != writer.device or self.order.place([reader], loop) != ranks[reader]:
                return None
            if not {source.storage for source in sources}.isdisjoint(buffer.storage for buffer in loop.writes):
                return None  # other programs may still need what it overwrites
            new[loop] = ranks[reader]
        return Offer(readers, new)

    def _recomputed(self, writer: Loop, stores: Sequence[Expr]) -> Offer | None:
        if not (offer := self._into_readers(writer, stores)):
            return None
        rest = tuple(store for store in writer.stores if store not in stores)
        kept = {replace(writer, stores=rest): self.order.rank[writer]} if rest else {}
        return Offer([writer, *offer.old], kept | offer.new)

    def _repeated(self, writer: Operation) -> Offer | None:
        """Each reader of its one result runs it, products included."""
        readers = (r for r in self.order.readers[writer.writes[0]] if type(r) is Loop or self._is_product(r))
        loop = beneath(self._loop(writer), [*map(self._loop, readers)])
        offer = None if loop.inner or loop.stores[1:] else self._into_readers(loop, loop.stores)
        return offer and Offer([writer, *offer.old], offer.new)

    def _chained(self, product: Operation, reader: Operation) -> Offer | None:
        kept = {b for b in product.writes if not self._is_private(b) or self.order.readers[b] not in ([], [reader])}
        loop = chained(self._loop(product), self._loop(reader), kept, self.hints)
        if not loop or not {b.storage for b in product.reads}.isdisjoint(b.storage for b in reader.writes):
            return None
        return (
            None
            if (rank := self.order.place([product, reader], loop)) is None
            else Offer([product, reader], {loop: rank})
        )

    def _with_epilogue(self, calls: Sequence[Operation], reader: Loop) -> Offer | None:
        loop, served = reader, dict[Loop, Loop]()
        for call in calls:
            (buffer,) = call.writes
            others = [other for other in self.order.readers[buffer] if other is not reader]
            plain = [other for other in others if type(other) is Loop and other not in served and buffer in other.reads]
            may_drop = self._is_private(buffer) and plain == others
            if not (merged := with_epilogue(self._as_stored(call), loop, plain if may_drop else None, self.hints)):
                return None
            loop = merged[0]
            served |= zip(plain, merged[1], strict=False)
        widest = max(self.hints(nest.cols.extent) for c in calls if isinstance(nest := self.calls.get(c, c), Nest))
        if loop.outer_dots[MAX_DOTS:] and len(loop.outer_dots) * widest > MOST_COLUMNS:
            return None  # each tile of columns would load all the windows again
        ranks, rank = self.order.rank, self.order.place([*calls, reader], loop)
        if rank is None or any(ranks[other] <= rank for other in served):
            return None
        return Offer([*calls, reader, *served], {loop: rank} | {served[other]: ranks[other] for other in served})

    def _taking_part(self, writer: Loop, part: Loop, rest: Sequence[Loop], join: Loop) -> Offer | None:
        """The writer also does one part of the join, and stores only what others still read."""
        try:
            both = groups.joined(groups.Group.of(writer), groups.Group.of(part)).as_loop()
        except groups.Refused:
            return None
        wanted = {b for b in both.writes if not self._is_private(b) or self.order.readers[b] != [join]}
        wanted.update(join.writes)
        both = normalize(replace(both, stores=tuple(s for s in both.stores if s.buffer in wanted)), self.hints)
        rank, last = self.order.place([writer, join], both), self.order.rank[join]
        if rank is None or any(buffer in other.reads for other in rest for buffer in writer.writes):
            return None
        return Offer([writer, join], {both: rank} | dict.fromkeys(rest, last))

    def _paired(self, pair: Sequence[Operation]) -> Offer | None:
        first, second = map(self._loop, pair)
        operands = [{operand for dot in loop.dots for operand in dot.args[:2]} for loop in (first, second)]
        is_large = any(buffer_bytes(buffer, self.hints) >= LARGE_BYTES for buffer in first.writes)
        are_chunks = is_large and {*first.reads} == {*second.reads}  # of one product, which are apart to save memory
        if are_chunks or first.is_chain or second.is_chain or self.rare.intersection(first.writes):
            return None
        if (first.outer, first.inner) != (second.outer, second.inner) or operands[0].isdisjoint(operands[1]):
            return None
        loop = joined([first, second], first, first.stores + second.stores)
        return None if (rank := self.order.place(pair, loop)) is None else Offer(pair, {loop: rank})

    def _in_chunks(self, product: Operation, nest: Nest, span: int) -> Offer | None:
        steps = split(nest, span, Workspace(f"_{nest.writes[0].name}_partial", nest.device))
        first = with_own_origins(steps, self.program.combining)[0]
        assert isinstance(first, Nest)
        total = replace(steps[1], origins=tuple(origin for origin in nest.origins if origin not in first.origins))
        if not (offer := self._into_readers(total, total.stores)) or any(loop.dots for loop in offer.new):
            return None
        return Offer([product, *offer.old], {first.plain(): self.order.rank[product]} | offer.new)

    # Rounds. Each is given every operation in turn.

    def take_in_products(self, reader: Operation) -> None:
        if type(reader) is Loop:
            writers = (writer for buffer in reader.reads for writer in self.order.writers[buffer])
            calls = [call for call in writers if self._is_bare(call) and call.writes[0].device == reader.device]
            choices = [calls] * (1 < len(calls) <= MAX_DOTS) + [[call] for call in calls[:MAX_DOTS]]
            self._settle(self._with_epilogue(some, reader) for some in choices)

    def recompute(self, writer: Operation) -> None:
        """All of its values, or else one."""
        if type(writer) is Loop and not writer.is_unrolled:
            choices = dict.fromkeys([writer.stores, *((store,) for store in writer.stores)])
            self._settle(self._recomputed(writer, stores) for stores in choices)

    def store_into_parts(self, join: Operation) -> None:
        """A reduction along rows or a scan writes its results where a cat would copy them to."""
        if type(join) is not Loop or join.inner or any(buffer.previous for buffer in join.writes):
            return
        writers = dict.fromkeys(w for buffer in join.reads for w in self.order.writers[buffer] if type(w) is Loop)
        by_rows = [
            w for w in writers if w.inner and all(s.axes >= set(w.outer) for s in w.stores) and not w.is_unrolled
        ]
        if by_rows and (cut := next(cuts_of(join, self.hints), None)):
            axis, ranges = cut
            parts = [piece(join, axis, [start], length, self.hints) for start, length in ranges]
            pairs = ((w, part) for w in by_rows for part in parts if set(w.writes) & set(part.reads))
            self._settle(self._taking_part(w, part, [p for p in parts if p is not part], join) for w, part in pairs)

    def chain(self, reader: Operation) -> None:
        """A product takes in one that makes its operand."""
        if self._is_product(reader):
            writers = dict.fromkeys(writer for buffer in reader.reads for writer in self.order.writers[buffer])
            self._settle(self._chained(writer, reader) for writer in writers if self._is_product(writer))

    def repeat_rare(self, writer: Operation) -> None:
        """What rarely runs may take any time, but should need no memory."""
        if (type(writer) is Loop or self._is_product(writer)) and self.rare.intersection(writer.writes):
            self._settle([self._repeated(writer)], is_forced=True)

    def pair_with_sibling(self, product: Operation) -> None:
        """With an earlier product that shares an operand."""
        if self._is_product(product):
            ranks, readers = self.order.rank, (r for buffer in product.reads for r in self.order.readers[buffer])
            earlier = dict.fromkeys(r for r in readers if self._is_product(r) and ranks[r] < ranks[product])
            nearest = sorted(earlier, key=ranks.__getitem__)[-NEAREST_READERS:]
            self._settle(self._paired([other, product]) for other in nearest)

    def generate_alone(self, call: Operation) -> None:
        if call in self.calls:
            self._settle([Offer([call], {self._loop(call): self.order.rank[call]})])

    def stage_operands(self, product: Operation) -> None:
        """For all the products that would each take them apart."""
        if not isinstance(product, Nest) or not (operands := interleaved_operands(product)):
            return
        ranks, readers = self.order.rank, self.order.readers[operands[0].buffer]
        alike = [reader for reader in readers if isinstance(reader, Nest) and interleaved_operands(reader) == operands]
        if product is min(alike, key=ranks.__getitem__) and len({operand.axes for operand in operands}) == 1:
            copying, loads = staged(operands, product, [o for o in product.origins if o in self.program.combining])
            new = {replace(self._loop(each), stores=rewrite(each.stores, known=loads)): ranks[each] for each in alike}
            self._settle([Offer(alike, {normalize(copying, self.hints): self.order.just_before(product)} | new)])

    def split_for_readers(self, product: Operation) -> None:
        """A product that would leave the card idle, or would need a launch to add up its chunks."""
        nest = self.calls.get(product, product)
        if not isinstance(nest, Nest) or not self._is_product(product) or nest.combines or nest.is_unrolled:
            return
        if nest.batch.extent != 1:  # its chunks would be taken for items
            return
        length, alone = volume([axis]) if (axis := split_axis(nest)) else None, Offer([product], {nest: Fraction()})
        may_gain = self._leaves_room(nest) if nest is product else self.prices.weighed(alone, self.hints).gain > 0
        if type(length) is int and may_gain:  # spans are powers of two, so that any tiling's steps divide them
            spans = powers(max(next_power_of_2(length) // MAX_UNROLLED, LEAST_SPAN), next_power_of_2(length))
            self._settle(self._in_chunks(product, nest, span) for span in spans if span < length)


Round = Callable[[_Placer, Operation], None]
ROUNDS: tuple[Round, ...] = (
    _Placer.take_in_products,
    _Placer.generate_alone,  # so that a prologue must beat the better of the library and the plain kernel
    _Placer.recompute,
    _Placer.take_in_products,  # again, for the products that only their prologues have made worth generating
    _Placer.chain,  # once each product has its epilogue, which a chain could not take
    _Placer.pair_with_sibling,
    _Placer.stage_operands,
    _Placer.split_for_readers,
)


def _place(schedule: Schedule, placer: _Placer, rounds: Iterable[Round], order: int = 1) -> Schedule:
    for visit in rounds:
        placer.pending = placer.order.operations()[::order]
        for operation in placer.pending:
            if operation in placer.order.rank:
                with blame("placement", operation.origins):
                    visit(placer, operation)
    program = without_dead_code(schedule.program.with_operations(placer.order.operations()))
    return replace(
        schedule, program=program, verdicts=tuple(placer.reasons.items()), stored=tuple(placer.stored.items())
    )


def place_rare_values(schedule: Schedule, context: Context) -> Schedule:
    if not any(isinstance(op, Call) for op in rare_operations(schedule.program, context.target_of)):
        return schedule
    return _place(schedule, _Placer(schedule, context, is_final=True), [_Placer.repeat_rare], order=-1)


def place_pointwise_values(schedule: Schedule, context: Context) -> Schedule:
    return _place(schedule, _Placer(schedule, context, is_final=False), [_Placer.recompute, _Placer.store_into_parts])


def place_values(schedule: Schedule, context: Context) -> Schedule:
    rounds = ROUNDS if context.has_library else (_Placer.generate_alone, *ROUNDS)
    return _place(schedule, _Placer(schedule, context, is_final=True), rounds)
