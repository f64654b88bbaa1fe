"""Prints one part: finds the program's tile, then sweeps vectors over it, once for each round of reductions."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fusegen.codegen.cpp import spelling
from fusegen.codegen.cpp.lanes import Lanes, run_length
from fusegen.codegen.cpp.passes import Pass, passes_of, worth_keeping
from fusegen.codegen.cpp.spelling import PRODUCT, SUM, Code, braces, call, infix, lane_name, type_name, vector_name
from fusegen.codegen.cpp.values import Emitter, Scope, label
from fusegen.codegen.text import Lines, Names
from fusegen.ir.combiners import COMBINERS, identity
from fusegen.ir.expr import Expr, atoms_of, const, pick, store, var, walk
from fusegen.ir.index import Axis, Div, Mod, index_of
from fusegen.ir.sizes import Size, canon
from fusegen.scheduler.plans import COL, COL_CHUNK, ROW, ROW_GROUP, Layout, Part

MAX_STAGED = 4  # tiles, which live on the stack
Range = tuple[Code, Code]


class Body:
    def __init__(
        self, part: Part, lines: Lines, names: Names, parameter: Callable[[Any], str], index_type: torch.dtype
    ) -> None:
        self.part, self.nest, self.lines = part, part.nest, lines
        nest = part.nest
        # A sum over rows builds up in the program's own partial result.
        self.column_sums = [
            s for s in nest.stores if s.args[0].op == "pick" and nest.rows in s.args[0].args[0].combined_axes
        ]
        self.stores = [
            store(s.buffer, s.indices[0], s.args[0].args[0].args[0], mode="sum") if s in self.column_sums else s
            for s in nest.stores
        ]
        self.nodes = nodes = walk(self.stores)
        axis = nest.rows if nest.layout is Layout.ACROSS else nest.cols
        self.whole, self.lanes = Lanes(nodes, axis), Lanes(nodes, axis, run_length(nodes, axis))
        self.emit = Emitter(lines, names, parameter, nodes, self.lanes, index_type)
        self.coords = {ROW: Code(names.fresh("row")), COL: Code(names.fresh("col"))}

    def write(self, in_place: bool) -> None:
        nest, scope = self.nest, Scope()
        self._find_tile(scope)
        for node in self.nodes:
            if node.op == "random" and self.lanes.step(node.indices[0]) == 1 and not node.args[0].axes:
                self.emit.streams[node] = self.emit.fresh("draws")
                self.lines.add(f"fg::RandomBits {self.emit.streams[node]};")
        if not nest.combines:
            self._write_pointwise(scope)
            return
        passes = passes_of(self.stores, nest.cols, in_place)
        narrow = [s for s in self.stores if nest.cols not in s.axes]
        (self._write_across if nest.layout is Layout.ACROSS else self._write_along)(passes, narrow, scope)

    # Loops

    def _find_tile(self, scope: Scope) -> None:
        part, nest, emit = self.part, self.nest, self.emit
        col_block = nest.col_span if nest.combines else part.tiling.col_block
        row_tile = col_tile = Code("program")
        if part.col_programs != 1 and part.row_programs != 1:
            count = emit.size(part.col_programs) if type(part.col_programs) is int else None
            if count is None:
                count = call("fg::ceil_div", emit.size(nest.cols.extent), emit.size(col_block))
                count = emit.named("Index", "tiles", call("fg::max", count, "2") if nest.col_span else count)
            row_tile, col_tile = (infix(row_tile, operator, count, PRODUCT) for operator in "/%")
        scope.known.update({ROW_GROUP: row_tile, COL_CHUNK: col_tile})
        self.rows = self._range(nest.rows, row_tile, nest.row_span or part.tiling.row_block, part.row_programs)
        self.cols = self._range(nest.cols, col_tile, col_block, part.col_programs)

    def _range(self, axis: Axis, tile: Code, block: Size, count: Size) -> Range:
        emit, name = self.emit, self.coords[axis.id].text
        if count == 1:
            return Code("0"), emit.size(axis.extent)
        if block == 1:
            return tile, infix(tile, "+", Code("1"), SUM)
        first = infix(tile, "*", emit.size(block), PRODUCT)
        if axis.id == COL and self.nest.col_span and canon(block * count) != axis.extent:  # a chunk may be empty
            first = call("fg::min", first, emit.size(axis.extent))
        first = emit.named("Index", f"first_{name}", first)
        stop = infix(first, "+", emit.size(block), SUM)
        if canon(block * count) != axis.extent:
            stop = call("fg::min", stop, emit.size(axis.extent))
        return first, emit.named("Index", f"stop_{name}", stop)

    @contextlib.contextmanager
    def _each(self, axis: Axis, extent: Range, parent: Scope) -> Iterator[Scope]:
        """A plain loop."""
        scope, name = parent.child(), self.coords[axis.id].text
        scope.known[axis.id] = Code(name)
        if axis.extent == 1:
            yield parent
        elif extent[1].text == f"{extent[0].text} + 1":
            self.lines.add(f"Index {name} = {extent[0].text};")
            yield scope
        else:
            with braces(self.lines, f"for (Index {name} = {extent[0].text}; {name} < {extent[1].text}; {name}++)"):
                yield scope

    @contextlib.contextmanager
    def _runs(self, lanes: Lanes, extent: Range, parent: Scope) -> Iterator[tuple[Range, Scope]]:
        """Cuts the range at the multiples of the run's length. Within a run, remainders just count up."""
        if lanes.run is None:
            yield extent, parent
            return
        emit, scope, axis = self.emit, parent.child(), lanes.axis
        first, stop, length = Code(emit.fresh("run")), Code(emit.fresh("run_end")), emit.size(lanes.run)
        head = f"for (Index {first.text} = {extent[0].text}, {stop.text}; {first.text} < {extent[1].text}; "
        with braces(self.lines, f"{head}{first.text} = {stop.text})"):
            scope.known[axis.id] = first
            number = emit.index(index_of(Div(index_of(axis), lanes.run)), scope)
            end = infix(infix(number, "+", Code("1"), SUM), "*", length, PRODUCT)
            self.lines.add(f"{stop.text} = {call('fg::min', end, extent[1]).text};")
            for atom in atoms_of(self.nodes):
                if isinstance(atom, Mod) and lanes.atom_step(atom) == 1:
                    base = emit.index(index_of(Div(atom.index, atom.by)) * atom.by, scope)
                    scope.known[atom] = infix(self.coords[axis.id], "-", base, SUM)
            yield (first, stop), scope

    @contextlib.contextmanager
    def _sweep(self, extent: Range, roots: Sequence[Expr], parent: Scope) -> Iterator[Scope]:
        """A loop of vectors, within one run."""
        self.emit.hoist(roots, parent, self.lanes)
        scope, position = parent.child(lanes=Code("lanes")), self.coords[self.lanes.axis.id]
        scope.known[self.lanes.axis.id] = position
        head = f"fg::sweep({extent[0].text}, {extent[1].text}, [&](Index {position.text}, auto lanes)"
        with braces(self.lines, head, "});"):
            yield scope

    @contextlib.contextmanager
    def _sweep_cols(self, roots: Sequence[Expr], scope: Scope) -> Iterator[Scope]:
        self.emit.hoist(roots, scope, self.whole)
        with self._runs(self.lanes, self.cols, scope) as (cols, run), self._sweep(cols, roots, run) as inside:
            yield inside

    def _store(self, stores: Sequence[Expr], scope: Scope) -> None:
        """All loads come first, since a store may overwrite what they read."""
        self.emit.values([source for each in stores for source in each.inputs], scope)
        for each in stores:
            self.emit.store(each, scope)

    # Pointwise

    def _write_pointwise(self, scope: Scope) -> None:
        nest = self.nest
        down = Lanes(self.nodes, nest.rows, run_length(self.nodes, nest.rows))
        turned = [load for load in nest.loads if nest.layout is Layout.TRANSPOSED and self._runs_down(load, down)]
        with self._runs(down if turned else Lanes((), nest.rows), self.rows, scope) as (rows, block):
            for load in turned[:MAX_STAGED]:
                self._stage(load, rows, block)
            with self._each(nest.rows, rows, block) as row, self._sweep_cols(self.stores, row) as inside:
                self._store(self.stores, inside)

    def _runs_down(self, load: Expr, down: Lanes) -> bool:
        offset = load.indices[0]
        is_plain = load.mask is None and not offset.values and down.step(offset) == 1
        return is_plain and self.whole.step(offset) not in (None, 0, 1)

    def _stage(self, load: Expr, rows: Range, scope: Scope) -> None:
        """Copy the load's tile, transposed, so that the sweep finds its elements side by side."""
        emit, name, corner = self.emit, self.emit.fresh(f"{load.buffer.label}_tile"), Scope()
        corner.known.update({ROW: rows[0], COL: self.cols[0]})
        arguments = [emit.address(load, corner), emit.size(self.whole.step(load.indices[0]))]
        arguments += [_from(first, stop) for first, stop in (rows, self.cols)]
        shape = f"{type_name(load.dtype)}, {self.part.tiling.row_block}, {self.part.tiling.col_block}"
        self.lines.add(f"fg::Tile<{shape}> {call(name, *arguments).text};")
        emit.staged[load] = call(f"{name}.at", _from(rows[0], self.coords[ROW]), _from(self.cols[0], self.coords[COL]))

    # Reductions and scans

    def _merged(self, whole: Expr, earlier: Sequence[Code], later: Sequence[Code], scope: Scope) -> list[Code]:
        def bind(codes: Sequence[Code]) -> list[Expr]:
            named = [var(code.text, like.dtype) for code, like in zip(codes, whole.args, strict=True)]
            inner.known.update(zip(named, codes, strict=True))
            return named

        inner = scope.child()
        return self.emit.values(COMBINERS[whole.data].merge(bind(earlier), bind(later)), inner)

    def _assign(self, whole: Expr, state: Sequence[Code], new: Sequence[Code]) -> None:
        if len(state) > 1:  # each part is worked out from all the old ones
            new = [self.emit.declare(vector_name(like.dtype), "next", code) for like, code in zip(whole.args, new)]
        self.lines.add(*(f"{old.text} = {code.text};" for old, code in zip(state, new, strict=True)))

    def _neutral(self, whole: Expr) -> list[Code]:
        return [spelling.constant(part.data, part.dtype) for part in identity(whole.data, whole.args)]

    def _scans(self, roots: Sequence[Expr], scope: Scope) -> list[Expr]:
        return [node for node in walk(roots, scope.known) if node.op == "scan"]

    @staticmethod
    def _bind(whole: Expr, codes: Sequence[Code], scope: Scope) -> None:
        scope.known.update({pick(whole, position): code for position, code in enumerate(codes)})

    # Vectors run along the columns that are combined

    def _write_along(self, passes: Sequence[Pass], narrow: Sequence[Expr], scope: Scope) -> None:
        emit, nest = self.emit, self.nest
        makers = {} if self.part.tiling.is_looped else worth_keeping(passes, self.lanes.varying)
        kept = {node: emit.fresh(f"kept_{label(node)}") for node in makers}
        for node, name in kept.items():
            self.lines.add(f"fg::Kept<{lane_name(node.dtype)}> {name}({_from(*self.cols).text});")
        if kept:
            self.lines.add("if (fg::fault) return;")
        if zeros := [store(s.buffer, s.indices[0], const(0, s.dtype)) for s in self.column_sums]:
            with self._sweep(self.cols, zeros, scope) as inside:
                self._store(zeros, inside)
        with self._each(nest.rows, self.rows, scope) as row:
            for number, each in enumerate(passes):
                made = {node: name for node, name in kept.items() if makers[node] == number}
                self._pass_along(each, made, row)
                position = _from(self.cols[0], self.coords[COL])
                row.known.update({node: call(f"{name}.get", position) for node, name in made.items()})
            self._store(narrow, row)

    def _pass_along(self, each: Pass, made: dict[Expr, str], row: Scope) -> None:
        emit = self.emit
        emit.hoist(each.roots, row, self.whole)
        scans = self._scans(each.roots, row)
        states = {
            whole: [
                emit.declare(vector_name(like.dtype), "carry" if whole in scans else f"row_{whole.data}", neutral)
                for like, neutral in zip(whole.args, self._neutral(whole), strict=True)
            ]
            for whole in (*scans, *each.reductions)
            if not _is_widened_sum(whole)
        }
        sums = {whole: emit.fresh("sum") for whole in each.reductions if whole not in states}
        self.lines.add(*(f"fg::Sum {name};" for name in sums.values()))
        with self._sweep_cols(each.roots, row) as inside:
            for scan in scans:
                self._scan_lanes(scan, states[scan], inside)
            for node, name in made.items():
                inside.known[node] = emit.named(vector_name(node.dtype), label(node), emit.value(node, inside))
                self.lines.add(f"{name}.put({_from(self.cols[0], self.coords[COL]).text}, {inside.known[node].text});")
            for whole in each.reductions:
                if whole in sums:
                    self.lines.add(f"{sums[whole]}.add({emit.value(whole.args[0].args[0], inside).text}, lanes);")
                else:
                    merged = self._merged(whole, states[whole], self._elements(whole, inside), inside)
                    self._assign(whole, states[whole], merged)
            self._store(each.stores, inside)
        for whole in each.reductions:
            if whole in sums:
                states[whole] = [emit.declare("Double", "row_sum", call(f"{sums[whole]}.total"))]
            else:
                self._assign(whole, states[whole], [call("fg::fold", *states[whole], f"fg::by_{whole.data}")])
            self._bind(whole, states[whole], row)

    def _elements(self, whole: Expr, scope: Scope) -> list[Code]:
        """Lanes beyond the row's end get the identity."""
        pairs = zip(self.emit.values(whole.args, scope), self._neutral(whole), strict=True)
        return [call("fg::where", scope.lanes, element, neutral) for element, neutral in pairs]

    def _scan_lanes(self, scan: Expr, carry: Sequence[Code], scope: Scope) -> None:
        emit, types = self.emit, [vector_name(like.dtype) for like in scan.args]
        running = [emit.declare(type_, "running", code) for type_, code in zip(types, self._elements(scan, scope))]
        with braces(self.lines, "fg::doubling([&](auto distance)", "});"):
            earlier = [
                emit.declare(type_, "earlier", call("fg::shifted", code, "distance", neutral))
                for type_, code, neutral in zip(types, running, self._neutral(scan), strict=True)
            ]
            self._assign(scan, running, self._merged(scan, earlier, running, scope))
        self._assign(scan, running, self._merged(scan, carry, running, scope))
        self.lines.add(*(f"{old.text} = fg::last({new.text});" for old, new in zip(carry, running, strict=True)))
        self._bind(scan, running, scope)

    # Vectors run along the rows, and each row has its own state

    def _write_across(self, passes: Sequence[Pass], narrow: Sequence[Expr], scope: Scope) -> None:
        with self._runs(self.lanes, self.rows, scope) as (rows, block):
            for each in passes:
                self._hoist_rows(each.roots, rows, block)
                self._pass_across(each, rows, block)
            if narrow:
                with self._sweep(rows, narrow, block) as inside:
                    self._store(narrow, inside)

    def _per_row(self, wish: str, dtype: torch.dtype, rows: Range, *initial: Code) -> Code:
        name = self.emit.fresh(wish)
        self.lines.add(
            f"fg::PerRow<{lane_name(dtype)}, {self.part.tiling.row_block}> {call(name, *rows, *initial).text};"
        )
        return Code(f"{name}[{self.coords[ROW].text}]")

    def _hoist_rows(self, roots: Sequence[Expr], rows: Range, scope: Scope) -> None:
        """Work out once for each row what all its columns need."""
        cols = self.nest.cols
        users = (node for node in walk(roots, scope.known) if cols in node.axes or node in roots)
        sources = dict.fromkeys(source for node in users for source in node.inputs if cols not in source.axes)
        fixed = [node for node in sources if node in self.lanes.varying and node not in scope.known]
        if fixed:
            places = [self._per_row(f"row_{label(node)}", node.dtype, rows) for node in fixed]
            with self._sweep(rows, fixed, scope) as inside:
                for place, code in zip(places, self.emit.values(fixed, inside), strict=True):
                    self.lines.add(f"{place.text} = {code.text};")
            scope.known.update(zip(fixed, places, strict=True))

    def _pass_across(self, each: Pass, rows: Range, block: Scope) -> None:
        states = {
            whole: [
                self._per_row(f"row_{whole.data}", like.dtype, rows, neutral)
                for like, neutral in zip(whole.args, self._neutral(whole), strict=True)
            ]
            for whole in (*self._scans(each.roots, block), *each.reductions)
        }
        with self._each(self.nest.cols, self.cols, block) as col, self._sweep(rows, each.roots, col) as inside:
            for whole, state in states.items():
                self._assign(whole, state, self._merged(whole, state, self.emit.values(whole.args, inside), inside))
                self._bind(whole, state, inside if whole.op == "scan" else block)
            self._store(each.stores, inside)


def _is_widened_sum(whole: Expr) -> bool:
    term = whole.args[0]
    is_widened = term.op == "cast" and (term.args[0].dtype, term.dtype) == (torch.float32, torch.float64)
    return is_widened and (whole.op, whole.data) == ("reduce", "sum")


def _from(first: Code, position: Code) -> Code:
    return position if first.text == "0" else infix(position, "-", first, SUM)
