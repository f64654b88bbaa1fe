"""Prints the statements of the kernel IR as C++. Neighbouring statements on the held axis share one sweep of vectors.

What a statement places for a later sweep, and what a loop carries along that axis, lies in an array.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from fusegen.codegen.cpp import spelling
from fusegen.codegen.cpp.spelling import braces, lane_name, type_name, vector_name
from fusegen.codegen.cpp.values import Emitter, Scope
from fusegen.codegen.expressions import PRODUCT, SUM, Code, call, infix, label_of
from fusegen.codegen.kernels import Parameters
from fusegen.codegen.text import Lines
from fusegen.ir.combiners import COMBINERS, identity
from fusegen.ir.expr import Expr, as_index, atoms_of, pick, var, walk
from fusegen.ir.index import Axis, Div, Mod, index_of
from fusegen.ir.kernel.statements import (
    PROGRAM,
    Barrier,
    Body,
    Fetch,
    For,
    Kernel,
    Let,
    Statement,
    Tile,
    statements_in,
    values_of,
)
from fusegen.ir.kernel.values import position
from fusegen.scheduler.kernels.lanes import Lanes, run_length

Range = tuple[Code, Code]
_ON_POSITIONS = {"minimum": "fg::min", "maximum": "fg::max", "ceil_div": "fg::ceil_div"}


def _from(first: Code, position: Code) -> Code:
    return position if first.text == "0" else infix(position, "-", first, SUM)


def _widened_term(fold: Expr) -> Expr | None:
    """Of a sum of float32 values in float64, which the runtime has a quicker way to add up."""
    term = fold.args[0]
    while term.op in ("fill", "spread"):
        term = term.args[0]
    is_widened = term.op == "cast" and (term.args[0].dtype, term.dtype) == (torch.float32, torch.float64)
    return term.args[0] if is_widened and fold.data == "sum" else None


class KernelPrinter:
    def __init__(self, kernel: Kernel, lines: Lines, parameters: Parameters, index_type: torch.dtype) -> None:
        (self.axis,), self.kernel, self.lines, self.fresh = kernel.order, kernel, lines, parameters.names.fresh
        self.whole = Lanes(kernel.nodes, self.axis)
        self.lanes = Lanes(kernel.nodes, self.axis, run_length(kernel.nodes, self.axis))
        self.emit, self.top = Emitter(lines, parameters, kernel.nodes, self.lanes, index_type), Lines(lines.depth)
        blocks = (each for each in statements_in(kernel.body) if isinstance(each, Tile) and each.size)
        self.tile = next(blocks, Tile("col", self.axis, position(0), 1))
        self.at, self.range = Code(self.fresh(self.tile.name)), (Code("0"), Code("1"))
        self.is_in_run = False  # of the held axis, so that sweeps need not look for theirs
        self.arrays: dict[Expr, str] = {}  # of the carries, by the value that each is to be given

    def write(self) -> None:
        (scope := Scope()).known[PROGRAM.id] = Code("program")
        for node in self.kernel.nodes:
            if node.op == "random" and self.lanes.step(node.indices[0]) == 1 and not node.args[0].axes:
                self.emit.streams[node] = self.fresh("draws")
                self.lines.add(f"fg::RandomBits {self.emit.streams[node]};")
        self._body(self.kernel.body, scope)
        self.top.add(*["if (fg::fault) return;"] * bool(self.top.lines))
        self.lines.lines[:0] = self.top.lines

    # Positions and loops

    def _position(self, value: Expr, scope: Scope) -> Code:
        if value.op == "narrow":
            return scope.known[value]
        if index := as_index(value):
            return self.emit.index(index, scope)
        left, right = (self._position(arg, scope) for arg in value.args)
        if value.op in _ON_POSITIONS:
            return call(_ON_POSITIONS[value.op], left, right)
        symbol, binds = spelling.INFIX[value.op]
        return infix(left, symbol, right, binds)

    def _range(self, tile: Tile, scope: Scope) -> Range:
        if tile not in scope.known:
            first = scope.known[tile] = self.emit.named(
                "Index", f"first_{tile.name}", self._position(tile.first, scope)
            )
            size = self.emit.size(tile.size)
            stop = size if first.text == "0" else infix(first, "+", size, SUM)
            if tile.stop:
                limit = self._position(tile.stop, scope)
                is_fixed = stop.text.isdigit() and limit.text.isdigit()
                stop = min(stop, limit, key=lambda code: int(code.text)) if is_fixed else call("fg::min", stop, limit)
            scope.known[tile, "stop"] = self.emit.named("Index", f"stop_{tile.name}", stop)
        return scope.known[tile], scope.known[tile, "stop"]

    @contextlib.contextmanager
    def _runs(self, lanes: Lanes, at: Code, extent: Range, parent: Scope) -> Iterator[tuple[Range, Scope]]:
        """Cuts the range at the multiples of the run's length. Within a run, remainders just count up."""
        if lanes.run is None or self.is_in_run:
            yield extent, parent
            return
        emit, scope, axis = self.emit, parent.child(), lanes.axis
        first, stop, length = Code(self.fresh("run")), Code(self.fresh("run_end")), emit.size(lanes.run)
        head = f"for (Index {first.text} = {extent[0].text}, {stop.text}; {first.text} < {extent[1].text}; "
        with braces(self.lines, f"{head}{first.text} = {stop.text})"):
            scope.known[axis.id] = first
            number = emit.index(index_of(Div(index_of(axis), lanes.run)), scope)
            end = infix(infix(number, "+", Code("1"), SUM), "*", length, PRODUCT)
            self.lines.add(f"{stop.text} = {call('fg::min', end, extent[1]).text};")
            for atom in atoms_of(self.kernel.nodes):
                if isinstance(atom, Mod) and lanes.atom_step(atom) == 1:
                    base = emit.index(index_of(Div(atom.index, atom.by)) * atom.by, scope)
                    scope.known[atom] = infix(at, "-", base, SUM)
            yield (first, stop), scope

    def _stage(self, fetch: Fetch, down: Axis, row: Code, rows: Range, scope: Scope) -> None:
        """Copies the loads' tiles, transposed, ahead of the loop that steps through their rows."""
        emit, cols = self.emit, self._range(self.tile, scope)
        for load in fetch.values:
            name, corner = self.fresh(f"{load.buffer.label}_tile"), Scope()
            corner.known.update({down.id: rows[0], self.axis.id: cols[0]})
            place = emit.address(load, corner), emit.size(self.whole.step(load.indices[0]))
            shape = f"{type_name(load.dtype)}, {fetch.rows}, {self.tile.size}"
            self.lines.add(f"fg::Tile<{shape}> {call(name, *place, _from(*rows), _from(*cols)).text};")
            emit.staged[load] = call(f"{name}.at", _from(rows[0], row), _from(cols[0], self.at))

    def _loop(self, loop: For, outer: Scope) -> None:
        at, nodes = Code(self.fresh(loop.name)), self.kernel.nodes
        for carry in loop.carries:
            array = self.arrays[carry.next] = self._array(carry.var.data.partition(".")[0], carry.var)
            outer.known[carry.var] = outer.known[carry.result] = self._element(array)
        with self._sweeping(self.range, outer) if loop.carries else contextlib.nullcontext():
            for carry in loop.carries:
                self._put(self.arrays[carry.next], self.emit.value(carry.start, outer))
        staged = [each for each in loop.body if isinstance(each, Fetch) and each.rows and each.values]
        down = Lanes(nodes, loop.axis, run_length(nodes, loop.axis)) if staged else Lanes((), loop.axis)
        extent = self._position(loop.start, outer), self._position(loop.stop, outer)
        with self._runs(down, at, extent, outer) as ((first, stop), run):
            for fetch in staged:
                self._stage(fetch, loop.axis, at, (first, stop), run)
            (scope := run.child()).known[loop.axis.id] = at
            assert loop.step.is_const(1)
            with braces(self.lines, f"for (Index {at.text} = {first.text}; {at.text} < {stop.text}; {at.text}++)"):
                placed = {each.value for each in loop.body if isinstance(each, Let)}
                self._body((*loop.body, *(Let(c.next) for c in loop.carries if c.next not in placed)), scope)
        self.emit.staged.clear()

    def _body(self, body: Body, scope: Scope) -> None:
        group: list[Let | Expr] = []

        def flush(later: Sequence[Statement]) -> None:
            if group:
                self._sweep(group, later, scope) if self._is_wide(group[0]) else self._compute(group, scope)
            group.clear()

        for number, statement in enumerate(body):
            if isinstance(statement, Let | Expr) and values_of(statement)[0].op != "narrow":
                if group and not self._joins(body[number:], group, scope):
                    flush(body[number:])
                group.append(statement)
            elif not isinstance(statement, Fetch | Barrier):  # a task has one thread, which loads before it stores
                flush(body[number:])
                self._bind(statement, scope)
                if statement is self.tile and self.kernel.is_column_major:
                    return self._run_by_run(body[number + 1 :], scope)
        return flush(())

    def _run_by_run(self, body: Body, scope: Scope) -> None:
        """No lane needs another. Each run's memory lies together, and so stays in the cache through all its loops."""
        with self._runs(self.lanes, self.at, self.range, scope) as (self.range, run):
            self.is_in_run = True
            self._body(body, run)

    def _bind(self, statement: Statement, scope: Scope) -> None:
        match statement:
            case Let(value, name):
                scope.known[value] = self.emit.named("Index", name, self._position(value.args[0], scope))
            case Tile(name, axis, first, None):
                scope.known[axis.id] = self.emit.named("Index", name, self._position(first, scope))
            case Tile():
                self.range = self._range(statement, scope)
            case For():
                self._loop(statement, scope)
            case _:
                raise NotImplementedError(f"C++ has no {type(statement).__name__} statement")

    # Sweeps

    def _is_wide(self, statement: Let | Expr) -> bool:
        (value,) = values_of(statement)
        varies = value in self.lanes.varying if self.is_in_run else self.axis in value.axes
        return varies or value.op == "fold" or value in self.arrays

    def _joins(self, rest: Sequence[Any], group: Sequence[Let | Expr], scope: Scope) -> bool:
        """A fold's result is known only when its sweep has ended. Stores that follow each other stay in one sweep,
        since one may overwrite what the next reads."""
        is_wide = self._is_wide(group[0])
        if self._is_wide(rest[0]) != is_wide:
            return False
        stores = itertools.takewhile(lambda each: isinstance(each, Expr) and self._is_wide(each) == is_wide, rest)
        sources = [source for each in [*stores] or rest[:1] for source in values_of(each)[0].inputs]
        folds = {each.value for each in group if isinstance(each, Let) and each.value.op == "fold"}
        return not (folds and folds.intersection(walk(sources, scope.known)))

    def _array(self, wish: str, like: Expr) -> str:
        name = self.fresh(wish)
        self.top.add(f"fg::Kept<{lane_name(like.dtype)}> {name}({self.emit.size(self.tile.size).text});")
        return name

    def _element(self, array: str) -> Code:
        return call(f"{array}.get", _from(self.range[0], self.at))

    def _put(self, array: str, value: Code) -> None:
        # A partial store stalls the next load. It is needed only where another run's values follow in the array.
        lanes = ["lanes"] if self.lanes.run is not None and not self.is_in_run else []
        self.lines.add(f"{call(f'{array}.put', _from(self.range[0], self.at), value, *lanes).text};")

    def _compute(self, group: Sequence[Let | Expr], scope: Scope) -> None:
        """All loads come first, since a store may overwrite what they read."""
        emit, stores = self.emit, [each for each in group if isinstance(each, Expr)]
        for value, name in (each for each in group if isinstance(each, Let)):
            scope.known[value] = emit.named(vector_name(value.dtype), name or label_of(value), emit.value(value, scope))
        emit.values([source for store in stores for source in store.inputs], scope)
        for store in stores:
            emit.store(store, scope)

    @contextlib.contextmanager
    def _sweeping(self, extent: Range, parent: Scope) -> Iterator[Scope]:
        (inside := parent.child(lanes=Code("lanes"))).known[self.axis.id] = self.at
        head = f"fg::sweep({extent[0].text}, {extent[1].text}, [&](Index {self.at.text}, auto lanes)"
        with braces(self.lines, head, "});"):
            yield inside

    def _is_due(self, statement: Let | Expr, scope: Scope) -> bool:
        """A value that is the same all over a run gets no array. Each sweep that needs it works it out for the run."""
        (value,) = values_of(statement)
        has_lanes = value in self.lanes.varying or value.op in ("fold", "store")
        return value in self.arrays or (has_lanes and value not in scope.known)

    def _sweep(self, group: Sequence[Let | Expr], later: Sequence[Statement], scope: Scope) -> None:
        emit, due = self.emit, {values_of(each)[0]: each for each in group if self._is_due(each, scope)}
        if not (roots := [*due]):
            return
        folds, others = [root for root in due if root.op == "fold"], [due[root] for root in due if root.op != "fold"]
        wanted = [value for each in statements_in(later) for value in values_of(each)]
        needed = {*wanted, *self.arrays}
        needed.update(source for node in walk(wanted, {*roots, *scope.known}) for source in node.inputs)
        kept = (each.value for each in others if isinstance(each, Let) and each.value in needed)
        arrays = {value: self.arrays.get(value) or self._array(f"kept_{label_of(value)}", value) for value in kept}
        emit.hoist(roots, scope, self.whole)
        states = {n: self._state(n) for n in (*(n for n in walk(roots, scope.known) if n.op == "scan"), *folds)}
        with self._runs(self.lanes, self.at, self.range, scope) as (extent, run):
            emit.hoist(roots, run, self.lanes)
            with self._sweeping(extent, run) as inside:
                for whole, state in states.items():
                    (self._scan if whole.op == "scan" else self._add)(whole, state, inside)
                self._compute(others, inside)
                for value, array in arrays.items():
                    self._put(array, inside.known[value])
        for fold in folds:
            (lanes,), by = states[fold], f"fg::by_{fold.data}"
            total = call(f"{lanes.text}.total") if _widened_term(fold) else call("fg::fold", lanes, by)
            scope.known[fold] = emit.declare(vector_name(fold.dtype), f"row_{fold.data}", total)
        scope.known.update({value: self._element(array) for value, array in arrays.items()})

    # Folds and scans

    def _neutral(self, whole: Expr) -> list[Code]:
        return [spelling.constant(part.data, part.dtype) for part in identity(whole.data, whole.args)]

    def _declare_state(self, whole: Expr, wish: str, codes: Iterable[Code]) -> list[Code]:
        return [self.emit.declare(vector_name(like.dtype), wish, code) for like, code in zip(whole.args, codes)]

    def _state(self, whole: Expr) -> list[Code]:
        if whole.op == "fold" and _widened_term(whole):
            return [self.emit.declare("fg::Sum", "sum", Code("{}"))]
        return self._declare_state(whole, "carry" if whole.op == "scan" else f"lane_{whole.data}", self._neutral(whole))

    def _merge(self, whole: Expr, state: list[Code], earlier: list[Code], later: list[Code], scope: Scope) -> None:
        named = [[var(code.text, like.dtype) for code, like in zip(codes, whole.args)] for codes in (earlier, later)]
        (inner := scope.child()).known.update(zip([*named[0], *named[1]], [*earlier, *later], strict=True))
        new = self.emit.values(COMBINERS[whole.data].merge(*named), inner)
        new = self._declare_state(whole, "next", new) if state[1:] else new  # each part needs all the old ones
        self.lines.add(*(f"{old.text} = {code.text};" for old, code in zip(state, new, strict=True)))

    def _add(self, fold: Expr, state: list[Code], scope: Scope) -> None:
        if term := _widened_term(fold):
            self.lines.add(f"{state[0].text}.add({self.emit.value(term, scope).text}, lanes);")
        else:
            self._merge(fold, state, state, self.emit.values(fold.args, scope), scope)

    def _scan(self, scan: Expr, carry: list[Code], scope: Scope) -> None:
        running = self._declare_state(scan, "running", self.emit.values(scan.args, scope))
        with braces(self.lines, "fg::doubling([&](auto distance)", "});"):
            shifted = (call("fg::shifted", code, "distance", n) for code, n in zip(running, self._neutral(scan)))
            self._merge(scan, running, self._declare_state(scan, "earlier", shifted), running, scope)
        self._merge(scan, running, carry, running, scope)
        self.lines.add(*(f"{old.text} = fg::last({new.text});" for old, new in zip(carry, running, strict=True)))
        scope.known.update({pick(scan, number): code for number, code in enumerate(running)})
