"""Prints one part: a pass over the columns for each round of reductions."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from fusegen.codegen.triton import spelling
from fusegen.codegen.triton.coordinates import EDGE, Coordinates
from fusegen.codegen.triton.spelling import COMPARE, PRODUCT, SUM
from fusegen.codegen.triton.values import SCALAR, Code, Dims, Emitter, Scope, all_of, function, infix
from fusegen.ir.combiners import COMBINERS, PRIMITIVE, add_later, add_observation, add_term, identity
from fusegen.ir.expr import Expr, as_index, pick, value_of, var, walk, where
from fusegen.ir.index import index_of
from fusegen.ir.row_passes import passes_before, picked_column
from fusegen.ir.sizes import ceil_quotient
from fusegen.scheduler.plans import (
    COL,
    ROW_GROUP,
    Held,
    Launch,
    Layout,
    Looped,
    Part,
    Pointwise,
)

_ROW: Dims = frozenset({"row"})
_COL: Dims = frozenset({"col"})


class Body(Coordinates):
    """`program` is the program's number within the part; `y` is its block of rows, if the grid gives that apart."""

    def __init__(self, part: Part, emit: Emitter, blocks: Sequence[str], launch: Launch) -> None:
        super().__init__(part, emit, blocks)
        self.in_place, self.needs_barrier = launch.in_place, launch.needs_barrier
        self.passes = passes_before(self.nest.nodes, self.nest.cols)
        emit.fast_dim = int(self.nest.layout is not Layout.ACROSS)
        self.held: list[Scope] = []
        self.sums: dict[Expr, list[Code]] = {}  # by store: each segment's running sum over rows
        self.is_later_row: Code | None = None

    def write(self, program: Code, y: Code | None) -> None:
        scope = Scope(shape={"row": self.row_block} if self.has_row_block else {})
        row_program = self._find_tile(program, y, scope)
        if self.nest.row_span is None:
            self._find_rows(scope, row_program and self._scaled(row_program, self.row_block))
            with self._guarded(scope) if self.nest.combines else contextlib.nullcontext():
                self._write_rows(scope)
        else:
            self._write_row_loop(scope, row_program or Code("0"))

    # Passes

    def _write_rows(self, scope: Scope) -> None:
        nest, cols = self.nest, self.nest.cols
        if self.part.peel:
            self._find_peel(scope)
        is_wide = {s: cols in s.axes or not nest.combines for s in nest.stores}
        reductions = [node for node in nest.nodes if node.op == "reduce" and cols in node.combined_axes]
        # Memory that is overwritten must stay intact until its last reader is done.
        last = max(
            [self.passes[r] - 1 for r in reductions] + [self.passes[s] for s in nest.stores if is_wide[s]], default=-1
        )
        for number in range(last + 1):
            stores = [s for s in nest.stores if is_wide[s] and (last if self.in_place else self.passes[s]) == number]
            due = [reduction for reduction in reductions if self.passes[reduction] == number + 1]
            self._hoist([*stores, *due], scope)
            match self.part.kind:
                case Pointwise():
                    self._write_pointwise(stores, scope)
                case Held():
                    self._write_held(due, stores, scope)
                case Looped(unroll):
                    self._write_looped(due, stores, scope, number, last, unroll)
        self._store([s for s in nest.stores if not is_wide[s]], scope)

    def _guarded(self, scope: Scope) -> contextlib.AbstractContextManager[object]:
        if (guard := self.nest.guard) is None or any(axis.id not in scope.known for axis in guard.axes):
            return contextlib.nullcontext()
        holds = self.emit.value(guard, scope)
        return self.lines.block(f"if tl.max({holds.to('tl.int32').text}) != 0:" if holds.dims else f"if {holds.text}:")

    def _hoist(self, roots: Sequence[Expr], scope: Scope) -> None:
        if isinstance(self.part.kind, Looped) or self.part.peel:
            cols = self.nest.cols
            users = [node for node in walk(roots, scope.known) if cols in node.axes or node in roots]
            others = set(self.nest.axes) - {cols}
            fixed = (source for node in users for source in node.inputs if source.axes <= others)
            self.emit.hoist([node for node in dict.fromkeys(fixed) if not self._sums_rows(node)], scope)

    def _sums_rows(self, node: Expr) -> bool:
        whole = node.args[0] if node.op == "pick" else node
        return whole.op == "reduce" and self.nest.rows in whole.combined_axes

    def _store(self, stores: Sequence[Expr], scope: Scope) -> None:
        plain = [store for store in stores if not self._sums_rows(store.args[0])]
        for store in stores:
            if store not in plain:
                self._add_to_column_sums(store, scope)
        # Another thread may be the one that loads what this one overwrites.
        has_barrier = plain and (self.needs_barrier or (self.in_place and EDGE in scope.known))
        # A load cannot move ahead of a store, and would have to wait for an atomic.
        if has_barrier or len(self.nest.merges) > 1 or self.nest.is_unrolled:
            self.emit.values([source for store in plain for source in store.inputs], scope)
        if has_barrier:
            self.lines.add("tl.debug_barrier()")
        for store in plain:
            self._store_one(store, scope)

    def _store_one(self, store: Expr, scope: Scope) -> None:
        self.emit.store(store, scope)

    def _write_pointwise(self, stores: Sequence[Expr], scope: Scope) -> None:
        has_tiles = self.part.col_programs != 1
        tile = self._columns(scope, self._scaled(self.col_program, self.col_block) if has_tiles else None)
        with self._guarded(tile):
            self._store(stores, tile)
        if self.part.peel:
            with self.lines.block(f"if {self.col_program.text} == 0:") if has_tiles else contextlib.nullcontext():
                self._store(stores, self._edges(scope))

    def _write_held(self, reductions: Sequence[Expr], stores: Sequence[Expr], scope: Scope) -> None:
        if not self.held:
            self.held = [*self._segments(scope), *([self._edges(scope)] if self.part.peel else [])]
            # Where two layouts meet, Triton converts to that of the later load. So the edges are loaded first.
            for edge in self.held[self.segments :]:
                self.emit.values([load for load in self.nest.loads if self._is_plain(load)], edge)
        for segment in self.held:
            for scan in self._scans([*reductions, *stores], segment):
                self._scan(scan, segment)
        for reduction in reductions:
            blocks, edges = self.held[: self.segments], self.held[self.segments :]
            totals = [[self._fold(reduction.data, reduction.args[0], *alike)] for alike in (blocks, edges) if alike]
            self._finish(reduction, totals, scope)
        for segment in self.held:
            self._store(stores, segment)

    def _is_plain(self, load: Expr) -> bool:
        return self.nest.cols in load.axes and not any(node.op in ("reduce", "scan") for node in walk([load]))

    def _write_looped(
        self, reductions: Sequence[Expr], stores: Sequence[Expr], scope: Scope, number: int, last: int, unroll: int
    ) -> None:
        nest, emit, reductions = self.nest, self.emit, self._pick(reductions, scope)
        tile = scope.child()
        tile.shape["col"] = self.col_block
        rows = _ROW if self.has_row_block else SCALAR
        scans = self._scans([*reductions, *stores], scope)
        states = {
            whole: self._new_state(whole, tile, rows | _COL if self._is_per_lane(whole) else rows)
            for whole in (*scans, *reductions)
        }
        span = nest.col_span or nest.cols.extent
        turns = self._count(ceil_quotient(span, self.part.col_block), span, Code(self.col_block))
        if self._ends_early():
            left = f"{nest.cols.extent // self.part.col_block} - {self.col_program.text} * {turns.text}"
            turns = emit.assign("turns", function("tl.minimum", turns, Code(left)))
        turn = Code(emit.names.fresh("turn"))
        # A later pass starts where the one before it ended, whose data are the likeliest to be in the cache.
        backwards = number % 2 == 1 and not scans
        block = infix(Code(f"{turns.text} - 1", binds=SUM), "-", turn, SUM) if backwards else turn
        first = self._scaled(
            block if emit.index_type == "tl.int32" else emit.as_tensor(block, emit.index_type), self.col_block
        )
        if nest.col_span is not None:
            first = infix(infix(self.col_program, "*", emit.size(nest.col_span), PRODUCT), "+", first, SUM)
        ahead = self._loop_options(unroll)
        with self.lines.block(f"for {turn.text} in {'tl.' * bool(ahead)}range({', '.join([turns.text, *ahead])}):"):
            inside = self._columns(scope, first, "" if last == 0 else "evict_first" if number == last else "evict_last")
            for scan in scans:
                self._scan(scan, inside, states[scan])
            for reduction in reductions:
                self._update(reduction, states[reduction], inside, turn, backwards)
            self._store(stores, inside)
        edges = self._edges(scope) if self.part.peel else None
        for reduction in reductions:
            state = self._bind(states[reduction], reduction, tile)
            totals = [
                self._collapse(reduction.data, state, tile) if self._is_per_lane(reduction) else states[reduction]
            ]
            if edges:
                totals.append(self._collapse(reduction.data, reduction.args, edges))
            self._finish(reduction, totals, scope)
        if edges:
            self._store(stores, edges)

    def _loop_options(self, unroll: int) -> list[str]:
        return [f"num_stages={self.stages}"] * (self.part.stages != 1) + [f"loop_unroll_factor={unroll}"] * (
            unroll != 1
        )

    # Reductions

    def _is_per_lane(self, whole: Expr) -> bool:
        """Whether each lane has its own accumulator until the loop ends. Otherwise every block is reduced at once."""
        if whole.op == "scan":
            return False
        if whole.data == "moments":  # lanes can share a count only if each sees one value a turn
            return whole.args[2].is_const(1)
        return whole.data in PRIMITIVE or self.nest.layout is Layout.ACROSS

    def _pick(self, reductions: Sequence[Expr], scope: Scope) -> list[Expr]:
        """Works out those that pick one column of each row at that column alone, and gives the others."""
        nest, emit, others = self.nest, self.emit, []
        for reduction in reductions:
            if (
                (column := picked_column(reduction, nest.cols)) is None
                or nest.col_span
                or nest.dots
                or nest.has("scan")
            ):
                others.append(reduction)
                continue
            there, is_inside = scope.child(), (column >= 0) & (column < value_of(nest.cols.extent).to(column.dtype))
            there.known[COL] = emit.assign("picked_col", emit.value(where(is_inside, column, 0), scope))
            picked = emit.value(where(is_inside, *reduction.args[0].args[1:]), there)
            scope.known[pick(reduction, 0)] = emit.assign("picked", picked)
        if self.in_place and len(others) < len(reductions):  # another thread is going to overwrite that column
            self.lines.add("tl.debug_barrier()")
        return others

    def _counts_columns(self, position: Expr) -> bool:
        return as_index(position.args[0] if position.op == "cast" else position) == index_of(self.nest.cols)

    def _new_state(self, whole: Expr, scope: Scope, dims: Dims) -> list[Code]:
        shape = scope.block(dims) if dims else "[]"
        wish = "carry" if whole.op == "scan" else f"running_{whole.data}"
        neutral = identity(whole.data, whole.args)
        return [self.emit.assign(wish, Code(spelling.constant(c.data, c.dtype, shape), dims)) for c in neutral]

    def _var(self, code: Code, dtype: torch.dtype, scope: Scope) -> Expr:
        named = var(code.text, dtype)
        scope.known[named] = code
        return named

    def _bind(self, codes: Sequence[Code], whole: Expr, scope: Scope) -> list[Expr]:
        return [self._var(code, like.dtype, scope) for code, like in zip(codes, whole.args, strict=True)]

    def _masked(self, code: Code, otherwise: Code, scope: Scope, dim: str) -> Code:
        return function("tl.where", scope.masks[dim], code, otherwise) if dim in scope.masks else code

    def _neutral(self, combiner: str, like: Sequence[Expr]) -> list[Code]:
        neutral = identity(combiner, like)
        return [Code(spelling.literal(c.data, c.dtype) or spelling.constant(c.data, c.dtype)) for c in neutral]

    def _reduce_block(self, combiner: str, block: Code, scope: Scope, dim: str) -> Code:
        whole = frozenset(name for name, size in scope.shape.items() if size != "1")
        if block.dims == {dim} != whole and dim == "col" and not self.part.multiply:  # it is the same for every row
            return Code(f"{spelling.REDUCTIONS[combiner]}({spelling.REDUCTIONS[combiner]}({block.text}, 1), 0)")
        block = scope.spread(block, whole)
        axis = f"{list(scope.shape).index(dim)}{', keep_dims=True' if len(scope.shape) > 1 else ''}"
        return Code(f"{spelling.REDUCTIONS[combiner]}({block.text}, {axis})", whole - {dim})

    def _fold(self, combiner: str, element: Expr, *scopes: Scope) -> Code:
        """A primitive reduction over blocks of one shape, which are first merged lane by lane."""
        scope, neutral = scopes[0], self._neutral(combiner, [element])[0]
        block, *others = (self._masked(self.emit.value(element, each), neutral, each, "col") for each in scopes)
        for other in others:
            pair = ([self._var(self.emit.assign("lanes", code), element.dtype, scope)] for code in (block, other))
            (block,) = self.emit.values(COMBINERS[combiner].merge(*pair), scope)
        return self.emit.assign(f"row_{combiner}", self._reduce_block(combiner, block, scope, "col"))

    def _collapse(self, combiner: str, state: Sequence[Expr], scope: Scope) -> list[Code]:
        def fold(primitive: str, element: Expr) -> Expr:
            return self._var(self._fold(primitive, element, scope), element.dtype, scope)

        return [
            self.emit.assign(combiner, code)
            for code in self.emit.values(COMBINERS[combiner].collapse(state, fold), scope)
        ]

    def _set_state(self, state: Sequence[Code], new: Sequence[Code], scope: Scope) -> None:
        values = (scope.spread(code, old.dims).text for code, old in zip(new, state, strict=True))
        self.lines.add(f"{', '.join(old.text for old in state)} = {', '.join(values)}")

    def _update(self, reduction: Expr, state: list[Code], scope: Scope, turn: Code, backwards: bool) -> None:
        name, emit = reduction.data, self.emit
        old = self._bind(state, reduction, scope)
        if not self._is_per_lane(reduction):
            emit.values(reduction.args, scope)
            inside = scope.child(sums_exponentials=name == "exponentials")
            block = self._bind(self._collapse(name, reduction.args, inside), reduction, scope)
            self._set_state(state, emit.values(COMBINERS[name].merge(old, block), scope), scope)
            return
        if name == "moments":
            dtype = reduction.args[0].dtype
            count = emit.assign("seen", Code(f"tl.cast({turn.text} + 1, {spelling.type_name(dtype)})"))
            merged = add_observation(old, reduction.args[0], self._var(count, dtype, scope))
        elif name in ("argmax", "argmin") and not backwards and self._counts_columns(reduction.args[1]):
            is_first = self._var(
                emit.assign("is_first", Code(f"tl.cast({turn.text}, tl.int32) == 0")), torch.bool, scope
            )
            merged = add_later(name, old, reduction.args, is_first)
        elif name == "sum":
            merged = [add_term(old[0], reduction.args[0])]
        else:
            merged = COMBINERS[name].merge(old, reduction.args)
        new = [
            self._masked(code, kept, scope, "col") for code, kept in zip(emit.values(merged, scope), state, strict=True)
        ]
        self._set_state(state, new, scope)

    def _finish(self, reduction: Expr, totals: Sequence[Sequence[Code]], scope: Scope) -> None:
        """Bind the reduction's results: the merge of its segments' totals."""
        result = list(totals[0])
        for other in totals[1:]:
            merged = COMBINERS[reduction.data].merge(
                *(self._bind(codes, reduction, scope) for codes in (result, other))
            )
            result = [self.emit.assign(f"row_{reduction.data}", code) for code in self.emit.values(merged, scope)]
        scope.known.update({pick(reduction, position): code for position, code in enumerate(result)})

    # Scans

    def _scans(self, roots: Sequence[Expr], scope: Scope) -> list[Expr]:
        return [node for node in walk(roots, scope.known) if node.op == "scan"]

    def _scan(self, scan: Expr, scope: Scope, carry: list[Code] | None = None) -> None:
        emit, whole = self.emit, frozenset(name for name, size in scope.shape.items() if size != "1")
        elements = [
            scope.spread(self._masked(code, neutral, scope, "col"), whole).text
            for code, neutral in zip(emit.values(scan.args, scope), self._neutral(scan.data, scan.args), strict=True)
        ]
        if scan.data == "sort":
            scope.known[pick(scan, 0)] = emit.assign(
                "keys", Code(f"fg.sort({elements[0]}, {scan.args[1].data})", whole)
            )
            return
        names = [emit.names.fresh("scanned") for _ in elements]
        operand = elements[0] if len(elements) == 1 else f"({', '.join(elements)})"
        axis = list(scope.shape).index("col")
        self.lines.add(f"{', '.join(names)} = tl.associative_scan({operand}, {axis}, {spelling.SCANS[scan.data]})")
        result = [Code(name, whole) for name in names]
        if carry:
            merged = COMBINERS[scan.data].merge(self._bind(carry, scan, scope), self._bind(result, scan, scope))
            result = [emit.assign("running", code) for code in emit.values(merged, scope)]
            is_last = infix(self._lanes("col", self.col_block), "==", Code(f"{self.col_block} - 1", binds=SUM), COMPARE)
            ends = [
                self._reduce_block("sum", function("tl.where", is_last, code, Code("0")), scope, "col")
                for code in result
            ]
            self._set_state(carry, ends, scope)
        scope.known.update({pick(scan, position): code for position, code in enumerate(result)})

    # Sums over rows, beside the work on each row

    @contextlib.contextmanager
    def _row_loop(self, scope: Scope, group: Code) -> Iterator[Scope]:
        emit, span = self.emit, self.emit.size(self.nest.row_span)
        first = emit.assign("first_row", infix(group, "*", span, PRODUCT))
        stop = emit.assign(
            "stop_row", function("tl.minimum", infix(first, "+", span, SUM), emit.size(self.nest.rows.extent))
        )
        start = Code(emit.names.fresh("row_start" if self.has_row_block else "row"))
        stages = f", num_stages={self.stages}" if self.part.stages != 1 else ""
        with self.lines.block(f"for {start.text} in tl.range({first.text}, {stop.text}, {self.row_block}{stages}):"):
            inside = scope.child()
            self._find_rows(inside, start, stop)
            self.is_later_row = infix(first, "<", start, COMPARE)
            yield inside

    def _write_row_loop(self, scope: Scope, group: Code) -> None:
        scope.known[ROW_GROUP] = group = self.emit.assign("group", group)
        tile = scope.child()
        tile.shape["col"] = self.col_block
        stores = [store for store in self.nest.stores if self._sums_rows(store.args[0])]
        if not isinstance(self.part.kind, Looped):
            dims = _COL if self._threads_span_rows() else frozenset(tile.shape)
            for store in stores:
                self.sums[store] = [self._new_state(store.args[0].args[0], tile, dims)[0] for _ in range(self.segments)]
        with self._row_loop(scope, group) as inside:
            self._write_rows(inside)
            if isinstance(self.part.kind, Looped):
                self.lines.add("tl.debug_barrier()")  # the next row adds to what this one stored
        for number, columns in enumerate(self._segments(scope) if self.sums else ()):
            for store, totals in self.sums.items():
                total = totals[number]
                self.emit.store(store, columns, self._sum_of_rows(total, columns) if "row" in total.dims else total)

    def _threads_span_rows(self) -> bool:
        """Whether each thread has all of a tile's rows, so that it can add them up without the others."""
        part = self.part
        return type(part.col_block) is int and part.col_block >= 8 * 32 * part.warps

    def _sum_of_rows(self, block: Code, scope: Scope) -> Code:
        return self._reduce_block("sum", block, scope, "row") if self.has_row_block else block

    def _add_to_column_sums(self, store: Expr, scope: Scope) -> None:
        term = self._masked(self.emit.value(store.args[0].args[0].args[0], scope), Code("0"), scope, "row")
        if store in self.sums:
            total = next(total for total, segment in zip(self.sums[store], self.held) if segment is scope)
            self.lines.add(f"{total.text} += {(term if 'row' in total.dims else self._sum_of_rows(term, scope)).text}")
            return
        # The sums of a row too long to hold are kept in memory.
        assert self.is_later_row
        address = self.emit.address(store.buffer, store.indices[0], _COL, scope)
        mask = all_of([*scope.mask(_COL), self.is_later_row])
        assert mask
        earlier = self.emit.assign("earlier", Code(f"tl.load({address.text}, mask={mask.text}, other=0)", _COL))
        self.emit.store(store, scope, infix(earlier, "+", self._sum_of_rows(term, scope), SUM))
