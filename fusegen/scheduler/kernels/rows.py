"""Builds the kernel of a pointwise nest, a reduction or a scan: a pass over the columns for each round of folds."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import sympy
import torch

from fusegen.ir.combiners import COMBINERS, PRIMITIVE, State, add_later, add_observation, add_term, flushed, identity
from fusegen.ir.dtypes import limits
from fusegen.ir.expr import Expr, apply, as_index, const, node, pick, rewrite, walk, where
from fusegen.ir.index import Axis, Loaded, index_of
from fusegen.ir.kernel.statements import Barrier, Carry, Fetch, For, If, Kernel, Tile
from fusegen.ir.kernel.values import count_of, fill, fold, lane, position, relabel, spread
from fusegen.ir.row_passes import passes_before, picked_column
from fusegen.scheduler.kernels.prefetch import prefetches
from fusegen.scheduler.kernels.tiles import EDGE, Columns, TileBuilder
from fusegen.scheduler.plans import Launch, Layout, Part, Tiling
from fusegen.scheduler.weights.packing import unpacking_loads


def threads_span_rows(tiling: Tiling) -> bool:
    """True if a tile is so wide that each thread has all of its rows."""
    return not isinstance(tiling.col_block, sympy.Basic) and tiling.col_block >= 8 * 32 * tiling.warps


class RowBuilder(TileBuilder):
    turns_back = True  # a later pass starts where the one before it ended, whose data are likeliest to be in the cache

    def __init__(self, part: Part, launch: Launch) -> None:
        super().__init__(part, launch)
        self.passes = passes_before(self.nest.nodes, self.nest.cols)
        self.stores: Sequence[Expr] = self.nest.stores  # that the passes make
        self.held: list[Columns] = []
        self.sums: dict[tuple[Expr, tuple[Axis, ...]], Carry] = {}  # over rows, by store and block of columns
        self.overlapping: set[Expr] = set()
        self.is_later_row: Expr | None = None

    def kernel(self) -> Kernel:
        with self._only_if(self.nest.guard if self.nest.is_rare else None):
            self.build()
        zipped, looked_up = dict[Expr, Sequence[Expr]](), set[Expr]()
        for axis in {axis for dot in self.nest.dots for axis in dot.combined_axes} or [self.nest.cols]:
            groups, coarse, _ = unpacking_loads(self.nest, axis)
            for cols in (*self.held, None) if groups or coarse else ():
                looked_up.update(self.at(list(coarse), cols))
                for group in dict.fromkeys(map(tuple, groups.values())):
                    zipped |= dict.fromkeys(moved := self.at(group, cols), moved)
        rank = 2 if self.rows and self.nest.cols.extent != 1 and not self.tiling.is_stepped else 1
        order = sorted(self.order, key=lambda axis: (axis not in self.rows, axis == self.nest.cols))
        is_across = self.nest.layout is Layout.ACROSS
        accesses = frozenset(looked_up), frozenset(self.overlapping), self.part.ragged, zipped
        return Kernel(tuple(order), tuple(self.body), rank, is_across, *accesses)

    def build(self) -> None:
        self.body += prefetches(self.part) if self.tiling.prefetches and not self.launch.table else ()
        row_program = self.find_tile()
        if self.nest.row_span is not None:
            return self.sum_over_rows(row_program)
        self.hold_rows(row_program * position(self.tiling.row_block))
        with self._only_if(self.guard_in(None) if self.nest.combines else None):
            return self.each_pass()

    # Passes

    def each_pass(self) -> None:
        nest, cols = self.nest, self.nest.cols
        if self.part.peel:
            self.find_peel()
        wide = [store for store in self.stores if cols in store.axes or not nest.combines]
        reductions = [node for node in nest.nodes if node.op == "reduce" and cols in node.combined_axes]
        last = max([self.passes[r] - 1 for r in reductions] + [self.passes[store] for store in wide], default=-1)
        for number in range(last + 1):
            # Memory that is overwritten must stay intact until its last reader is done.
            stores = [store for store in wide if (last if self.launch.in_place else self.passes[store]) == number]
            due = [reduction for reduction in reductions if self.passes[reduction] == number + 1]
            self.hoist([*stores, *due])
            if not nest.combines:
                self._pointwise_pass(stores)
            elif self.tiling.is_looped:
                if (others := self._without_picks(due)) or stores:
                    self._looped_pass(others, stores, number, last)
            else:
                later = [each for each in (*reductions, *wide) if self.passes[each] - (each.op == "reduce") > number]
                self._held_pass(due, stores, [*later, *wide] if self.launch.in_place and number < last else later)
        self._store([store for store in self.stores if store not in wide], None)

    def any_lane(self, condition: Expr) -> Expr:
        held = [axis for axis in reversed(self.order) if axis in condition.axes]
        return fold("max", condition.to(torch.int32), *held).ne(0) if held else condition

    def guard_in(self, cols: Columns | None) -> Expr | None:
        """True at run time if any lane of the block has something to store."""
        guard = self.nest.guard
        if guard is None or self.nest.is_rare or (self.nest.cols in guard.axes and (cols is None or self.part.peel)):
            return None
        return self.any_lane(self.at([guard], cols)[0])

    @contextlib.contextmanager
    def _only_if(self, condition: Expr | None) -> Iterator[None]:
        with self.nested() as body:
            yield
        self.body += [If(condition, tuple(body))] if condition else body

    def hoist(self, roots: Sequence[Expr]) -> None:
        """Places what is the same all along a row ahead of the row's blocks."""
        if self.tiling.is_looped or self.part.peel:
            cols, others = self.nest.cols, set(self.nest.axes) - {self.nest.cols}
            users = [node for node in walk(roots, self.known) if cols in node.axes or node in roots]
            fixed = dict.fromkeys(source for node in users for source in node.inputs if source.axes <= others)
            for value in self.at(
                [n for n in fixed if n not in self.known and not (self._sums_rows(n) or self.is_chained(n))]
            ):
                self.let(value)

    def is_chained(self, value: Expr) -> bool:
        """True if it can be worked out only where a dot's axis is held."""
        bound = (node.combined_axes for node in walk([value], self.known) if node.op in ("dot", "reduce"))
        return self.nest.is_chain and not all(map(self.nest.dot_axes.isdisjoint, bound))

    def _sums_rows(self, node: Expr) -> bool:
        whole = node.args[0] if node.op == "pick" else node
        return whole.op == "reduce" and self.nest.rows in whole.combined_axes

    def _store(self, stores: Sequence[Expr], cols: Columns | None) -> None:
        for store in (store for store in stores if self._sums_rows(store.args[0])):
            assert cols
            self._add_to_column_sums(store, cols)
        plain = self.at([self.as_made(store) for store in stores if not self._sums_rows(store.args[0])], cols)
        is_edge = bool(cols and any(axis.id == EDGE for axis in cols.axes))
        # Another thread may be the one that loads what this one overwrites.
        has_barrier = self.launch.needs_barrier or (self.launch.in_place and is_edge)
        # A load cannot move ahead of a store, and would have to wait for an atomic.
        if has_barrier or len(self.nest.merges) > 1 or self.nest.is_unrolled:
            self.body.append(Fetch(tuple(source for store in plain for source in store.inputs)))
        self.body += [Barrier()] * bool(plain and has_barrier) + list(plain)

    def as_made(self, store: Expr) -> Expr:
        return store

    def _pointwise_pass(self, stores: Sequence[Expr]) -> None:
        cols = self.columns(self.col_program * position(self.tiling.col_block))
        with self._only_if(self.guard_in(cols)):
            self._store(stores, cols)
        if self.part.peel:
            with self._only_if(self.col_program.eq(0) if self.part.col_programs != 1 else None):
                self._store(stores, self.edges())

    def keep(self, roots: Sequence[Expr], later: Sequence[Expr], cols: Columns) -> None:
        """Places those of a pass's values that later ones should not compute again. Registers keep them unasked."""

    def _held_pass(self, reductions: Sequence[Expr], stores: Sequence[Expr], later: Sequence[Expr]) -> None:
        if not self.held:
            self.held = [*self.whole_row(), *([self.edges()] if self.part.peel else [])]
            # Where two layouts meet, Triton converts to that of the later load. So the edges are loaded first.
            for edge in self.held[self.segments :]:
                loads = self.at([load for load in self.nest.loads if self._is_plain(load)], edge)
                self.body.append(Fetch(tuple(loads)))
            if early := self.early_loads():
                self.body += [Fetch(tuple(self.at(early, cols))) for cols in self.held[: self.segments]]
        for cols in self.held:
            for scan in self._scans([*reductions, *stores], cols):
                cols.known.update({pick(scan, n): part for n, part in enumerate(self.scanned(scan, cols))})
            self.keep([*reductions, *stores], later, cols)
        for reduction in reductions:
            blocks, edges = self.held[: self.segments], self.held[self.segments :]
            self._finish(reduction, [[self._fold_blocks(reduction, alike)] for alike in (blocks, edges) if alike])
        for cols in self.held:
            self._store(stores, cols)

    def early_loads(self) -> list[Expr]:
        """No load passes the barrier of a fold, so one trip to memory serves all of them only if it comes first."""
        nest, folds = self.nest, [node for node in self.nest.nodes if node.op == "reduce"]
        single = (load for load in nest.loads if nest.cols not in load.axes and load.buffer.device == nest.device)
        loads = (*(node for node in walk(folds) if node.op == "load"), *single) if folds and not nest.dots else ()
        return [x for x in loads if not any(n.op in ("reduce", "scan", "state") for n in walk([x]))]

    def _is_plain(self, load: Expr) -> bool:
        return self.nest.cols in load.axes and not any(node.op in ("reduce", "scan", "state") for node in walk([load]))

    def turns(self) -> Expr:
        nest, block = self.nest, self.tiling.col_block
        turns = count_of(nest.col_span or nest.cols.extent, block)
        if self.ends_early():
            return self.named("turns", apply("minimum", turns, nest.cols.extent // block - self.col_program * turns))
        return turns

    def _looped_pass(self, reductions: Sequence[Expr], stores: Sequence[Expr], number: int, last: int) -> None:
        nest, turn, turns = self.nest, self.counter(), self.turns()
        scans = self._scans([*reductions, *stores], None)
        lanes = self.lanes() if any(map(self.is_per_lane, reductions)) and not self.tiling.is_stepped else ()
        states = {
            whole: self._carried(whole, lanes if self.is_per_lane(whole) else ()) for whole in (*scans, *reductions)
        }
        backwards = self.turns_back and number % 2 == 1 and not scans
        first = (turns - 1 - position(turn) if backwards else position(turn)) * position(self.tiling.col_block)
        first = first if nest.col_span is None else self.col_program * position(nest.col_span) + first
        with self.nested() as body:
            cols, nexts = self.columns(first, is_reread=number != last if last else None), dict[Expr, State]()
            if self.tiling.is_stepped:  # before any store, which may overwrite what only a later step's result needs
                loads = (n for n in walk([*stores, *reductions], self.known) if n.op == "load" and self._is_plain(n))
                self.fetch(self.at([*loads]))
            is_stored_first = bool(nest.dots) and not self.launch.in_place  # the copy then overlaps the folds
            self._store(stores if is_stored_first else (), cols)
            for whole, carries in states.items():
                old = [carry.var for carry in carries]
                if whole.data == "steps":
                    nexts[whole] = self._step(whole, old, cols)
                elif whole.op == "scan":
                    nexts[whole] = self._scan_on(whole, old, cols)
                else:
                    nexts[whole] = self.update(whole, old, cols, turn, backwards)
            self._store(() if is_stored_first else stores, cols)
        carries = [c._replace(next=new) for whole in states for c, new in zip(states[whole], nexts[whole], strict=True)]
        name = "col" if self.tiling.col_block == 1 and nest.col_span is None else "turn"
        loop = For(name, turn, position(0), turns, position(1), tuple(body), tuple(carries))
        self.body += self._in_batches(loop) if self.tiling.is_stepped and self.tiling.unroll > 1 else [self.tuned(loop)]
        edges = self.edges() if self.part.peel else None
        for reduction in reductions:
            state: State = [carry.result for carry in states[reduction]]
            totals = [self._collapse(reduction.data, state, lanes) if self.is_per_lane(reduction) else state]
            totals += [self._collapse(reduction.data, self.at(reduction.args, edges), edges.axes)] if edges else []
            self._finish(reduction, totals)
        if edges:
            self._store(stores, edges)

    def fetch(self, loads: Sequence[Expr]) -> None:
        self.body.append(Fetch(tuple(loads), self.tiling.unroll))

    def lanes(self) -> tuple[Axis, ...]:
        """Holds the columns' axis outside their loop, for values that are carried in each lane."""
        with self.nested():
            (axis,) = TileBuilder.columns(self, position(0)).axes
        return (self.hold(Tile("col", axis, position(0), self.tiling.col_block)),)

    def tuned(self, loop: For) -> For:
        return loop._replace(stages=self.tiling.stages if self.tiling.stages != 1 else None, unroll=self.tiling.unroll)

    # Reductions

    def is_per_lane(self, whole: Expr) -> bool:
        """True if each lane has its own accumulator until the loop ends. Otherwise every block is reduced at once."""
        if whole.op == "scan":
            return False
        if whole.data == "moments":  # lanes can share a count only if each sees one value a turn
            return whole.args[2].is_const(1)
        return whole.data in PRIMITIVE or self.nest.layout is Layout.ACROSS

    def _without_picks(self, reductions: Sequence[Expr]) -> list[Expr]:
        """Works out those that pick one column of each row at that column alone, and gives the others."""
        nest, others = self.nest, []
        for reduction in reductions:
            column = picked_column(reduction, nest.cols)
            if column is None or nest.col_span or nest.dots or nest.has("scan"):
                others.append(reduction)
                continue
            (column, *choices), extent = self.at([column, *reduction.args[0].args[1:]]), nest.cols.extent
            is_inside = (column >= 0) & (column < position(extent).to(column.dtype))
            there = index_of(Loaded(self.let(where(is_inside, column, 0).to(torch.int64), "picked_col"), extent))
            known = {result: result for result in self.known.values()}
            (picked,) = rewrite([where(is_inside, *choices)], axes={nest.cols: there}, known=known)
            self.known[pick(reduction, 0)] = self.let(picked, "picked")
        # Another thread is going to overwrite that column.
        self.body += [Barrier()] * (self.launch.in_place and len(others) < len(reductions))
        return others

    def _carried(self, whole: Expr, lanes: Sequence[Axis]) -> list[Carry]:
        """For each part of its state, a carry that is yet to be given its next value."""
        name = "carry" if whole.op == "scan" else f"running_{whole.data}"
        count = len(whole.args) // 3
        starts = self.at(whole.args[count:-count]) if whole.data == "steps" else identity(whole.data, whole.args)
        if self._finds_column(whole):  # if no element beats the identity, they all equal it, and the first one wins
            starts = starts[0], const(0, starts[1].dtype)
        return [self.carry(name, start, (*self.rows, *lanes)) for start in starts]

    def carry(self, name: str, start: Expr, axes: Sequence[Axis]) -> Carry:
        current, result = (self.variable(name, start.dtype, axes) for _ in range(2))
        return Carry(current, start, current, result)

    def _filled(self, combiner: str, element: Expr, axes: Sequence[Axis]) -> Expr:
        """A peeled row's stop depends on the row, and so does whatever is filled beyond that."""
        return fill(spread(element, self.rows if self.part.peel else ()), identity(combiner, [element])[0], axes)

    def _fold_blocks(self, reduction: Expr, blocks: Sequence[Columns]) -> Expr:
        """A primitive reduction over blocks of one shape, which are first merged lane by lane."""
        name, (axis,) = reduction.data, blocks[0].axes
        elements = (self._filled(name, self.at(reduction.args, cols)[0], cols.axes) for cols in blocks)
        lanes: list[State] = [[relabel(x, cols.axes[0], axis)] for x, cols in zip(elements, blocks, strict=True)]
        return self.let(fold(name, functools.reduce(COMBINERS[name].merge, lanes)[0], axis), f"row_{name}")

    def _collapse(self, combiner: str, state: State, axes: Sequence[Axis]) -> State:
        folds: list[Expr] = []

        def folded(primitive: str, element: Expr) -> Expr:
            element = flushed(element) if (combiner, primitive) == ("exponentials", "sum") else element
            folds.append(fold(primitive, self._filled(primitive, element, axes), *axes))
            return self.let(folds[-1], f"row_{primitive}")

        return [
            part if part in folds else self.let(part, combiner) for part in COMBINERS[combiner].collapse(state, folded)
        ]

    def _finds_column(self, whole: Expr) -> bool:
        """True for an argmax or argmin whose positions are the columns' own numbers."""
        if whole.data not in ("argmax", "argmin"):
            return False
        return as_index(place.args[0] if (place := whole.args[1]).op == "cast" else place) == index_of(self.nest.cols)

    def update(self, reduction: Expr, old: State, cols: Columns, turn: Axis, backwards: bool) -> State:
        name, element = reduction.data, self.at(reduction.args, cols)
        if not self.is_per_lane(reduction):
            merged = COMBINERS[name].merge(old, self._collapse(name, element, cols.axes))
            return [self.let(part, f"next_{name}") for part in merged]
        if name == "moments":
            merged = add_observation(old, element[0], self.let(position(index_of(turn) + 1).to(old[0].dtype), "seen"))
        elif self._finds_column(reduction) and not backwards:
            merged = add_later(name, old, element)
        else:
            merged = [add_term(old[0], element[0])] if name == "sum" else COMBINERS[name].merge(old, element)
        return [self.let(fill(new, kept, cols.axes), f"next_{name}") for new, kept in zip(merged, old, strict=True)]

    def _finish(self, reduction: Expr, totals: Sequence[State]) -> None:
        """A reduction's results are the merge of its blocks' totals."""
        result = functools.reduce(COMBINERS[reduction.data].merge, totals)
        for number, part in enumerate(result):
            self.known[pick(reduction, number)] = self.let(part, f"row_{reduction.data}") if totals[1:] else part

    # Scans

    def _scans(self, roots: Sequence[Expr], cols: Columns | None) -> list[Expr]:
        return [node for node in walk(roots, self.known | (cols.known if cols else {})) if node.op == "scan"]

    def scanned(self, scan: Expr, cols: Columns) -> State:
        """Within the block."""
        if not cols.axes:
            return self.at(scan.args, cols)
        count = 1 if scan.data == "sort" else len(scan.args)  # a sort's second part only says how many keys are needed
        pairs = zip(self.at(scan.args[:count], cols), identity(scan.data, scan.args), strict=False)
        elements = [spread(fill(element, neutral, cols.axes), self.rows) for element, neutral in pairs]
        whole = node("scan", scan.dtype, (*elements, *scan.args[count:]), tuple(map(index_of, cols.axes)), scan.data)
        return [self.let(pick(whole, number), "scanned") for number in range(count)]

    def _scan_on(self, scan: Expr, earlier: State, cols: Columns) -> State:
        """Goes on from the earlier blocks' state, and gives that after this block."""
        result = [self.let(part, "running") for part in COMBINERS[scan.data].merge(earlier, self.scanned(scan, cols))]
        cols.known.update({pick(scan, number): part for number, part in enumerate(result)})
        if not cols.axes:
            return result
        is_last = lane(*cols.axes).eq(self.tiling.col_block - 1)
        alone = (where(is_last, part, limits(part.dtype)[0]) for part in result)  # a sum would lose the sign of a zero
        return [self.let(fold("max", part, *cols.axes), "last") for part in alone]

    def _step(self, whole: Expr, carries: State, cols: Columns) -> State:
        """Of a recurrence. Each carry gets a next value of its own, even where two are equal."""
        for number, (state, carry) in enumerate(zip(whole.args[-len(carries) :], carries, strict=True)):
            cols.known[state] = cols.known[pick(whole, number)] = carry
        nexts = enumerate(self.at(whole.args[: len(carries)], cols))
        return [node("spread", new.dtype, (new,), tuple(map(index_of, self.rows)), number) for number, new in nexts]

    def _in_batches(self, loop: For) -> list[For]:
        """Whole batches of turns, each of which first makes all its loads, and then the turns that are left."""
        size, batch = position(self.tiling.unroll), self.counter()
        first = position(batch)
        stop = position(index_of(self.nest.cols.extent) // self.tiling.unroll * self.tiling.unroll)
        outer = [self.carry("carry", carry.start, self.rows) for carry in loop.carries]
        inner = [
            c._replace(start=o.var, result=self.variable("carry", o.var.dtype, o.var.axes))
            for c, o in zip(loop.carries, outer)
        ]
        turns = loop._replace(start=first, stop=first + size, carries=tuple(inner))
        carries = [own._replace(next=carry.result) for own, carry in zip(outer, inner, strict=True)]
        batches = For("first_col", batch, position(0), stop, size, (turns,), tuple(carries))
        if stop is loop.stop:
            finals = (own._replace(result=carry.result) for own, carry in zip(carries, loop.carries, strict=True))
            return [batches._replace(carries=tuple(finals))]
        rest = loop._replace(
            start=stop,
            body=tuple(each._replace(rows=0) if isinstance(each, Fetch) else each for each in loop.body),
            carries=tuple(carry._replace(start=own.result) for carry, own in zip(loop.carries, outer, strict=True)),
        )
        return [batches, rest]

    # Sums over rows, beside the work on each row

    def sum_over_rows(self, group: Expr) -> None:
        nest, start, span = self.nest, self.counter(), position(self.nest.row_span)
        self.body.append(Tile("group", nest.row_groups, group := self.named("group", group)))
        first = self.named("first_row", group * span)
        stop = self.named("stop_row", apply("minimum", first + span, position(nest.rows.extent)))
        is_looped, stores = self.tiling.is_looped, [s for s in nest.stores if self._sums_rows(s.args[0])]
        if self.rows:  # for the sums that are carried in each lane
            self.hold(Tile("row", nest.rows, position(0), self.tiling.row_block))
        blocks = [] if is_looped else self.whole_row()
        rows = () if threads_span_rows(self.tiling) else self.rows  # such a thread adds them up without the others
        for store in stores:
            zero = const(0, store.args[0].dtype)
            self.sums |= {(store, cols.axes): self.carry("running_sum", zero, (*rows, *cols.axes)) for cols in blocks}
        with self.nested() as body:
            self.hold_rows(position(start), stop)
            self.is_later_row = self.named("rows_done", position(start) - first) > 0 if is_looped else None
            self.each_pass()
            self.body += [Barrier()] * is_looped  # the next row adds to what this one stored
        step, carries = position(self.tiling.row_block), tuple(self.sums.values())
        loop = For("row_start" if self.rows else "row", start, first, stop, step, tuple(body), carries)
        self.body.append(self.tuned(loop)._replace(unroll=1))
        for cols in blocks:
            for store in stores:
                cols.known[store.args[0]] = fold("sum", self.sums[store, cols.axes].result, *rows)
            self.body += self.at(stores, cols)

    def _add_to_column_sums(self, store: Expr, cols: Columns) -> None:
        (term,) = self.at(store.args[0].args[0].args, cols)
        term = fill(spread(term, cols.axes), 0, self.rows)
        if carry := self.sums.get((store, cols.axes)):
            term = fold("sum", term, *(axis for axis in self.rows if axis not in carry.var.axes))
            self.sums[store, cols.axes] = carry._replace(next=self.let(carry.var + term, "next_sum"))
            return
        # The sums of a row too long to hold are kept in memory.
        assert self.is_later_row
        earlier = node("load", store.dtype, (self.is_later_row,), store.indices[:1], store.buffer)
        total = where(self.is_later_row, earlier, 0) + fold("sum", term, *self.rows)
        self.body += rewrite([store], known={store.args[0]: total})
