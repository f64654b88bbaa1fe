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
from fusegen.codegen.cpp.values import ALL, ValuePrinter
from fusegen.codegen.expressions import SUM, Code, call, infix, label_of
from fusegen.codegen.text import Lines
from fusegen.ir.combiners import COMBINERS, identity
from fusegen.ir.expr import Expr, atoms_of, pick, var, walk
from fusegen.ir.index import Axis, Div, Mod, index_of
from fusegen.ir.kernel.statements import PROGRAM, Barrier, Fetch, For, Let, Statement, Tile, statements_in, values_of
from fusegen.ir.kernel.values import position
from fusegen.scheduler.kernels.lanes import Lanes, run_length

Range = tuple[Code, Code]


def _from(first: Code, position: Code) -> Code:
    return position if first.text == "0" else infix(position, "-", first, SUM)


def _widened_term(fold: Expr) -> Expr | None:
    """Of a sum of float32 values in float64, which the runtime has a quicker way to add up."""
    term = fold.args[0]
    while term.op in ("fill", "spread"):
        term = term.args[0]
    is_widened = term.op == "cast" and (term.args[0].dtype, term.dtype) == (torch.float32, torch.float64)
    return term.args[0] if is_widened and fold.data == "sum" else None


class KernelPrinter(ValuePrinter):
    def write(self) -> None:
        self.whole, self.top = Lanes(self.kernel.nodes, self.axis), Lines(self.lines.depth)
        blocks = (each for each in statements_in(self.kernel.body) if isinstance(each, Tile) and each.size)
        self.tile = next(blocks, Tile("col", self.axis, position(0), 1))
        self.at, self.range = Code(self.fresh(self.tile.name)), (Code("0"), Code("1"))
        self.is_in_run = False  # of the held axis, so that sweeps need not look for theirs
        self.arrays: dict[Expr, str] = {}  # of the carries, by the value that each is to be given
        self.known[PROGRAM.id] = Code("program")
        for node in self.kernel.nodes:
            if node.op == "random" and self.lanes.step(node.indices[0]) == 1 and not node.args[0].axes:
                self.streams[node] = self.fresh("draws")
                self.lines.add(f"fg::RandomBits {self.streams[node]};")
        self._body(self.kernel.body)
        self.top.add(*["if (fg::fault) return;"] * bool(self.top.lines))
        self.lines.lines[:0] = self.top.lines

    # Positions and loops

    def _range(self, tile: Tile) -> Range:
        if tile not in self.known:
            first = self.known[tile] = self.named("Index", f"first_{tile.name}", self.position(tile.first))
            stop = self.size(tile.size) if first.text == "0" else self.op("add", first, self.size(tile.size))
            if limit := tile.stop and self.position(tile.stop):
                is_fixed = stop.text.isdigit() and limit.text.isdigit()
                stop = min(stop, limit, key=lambda code: int(code.text)) if is_fixed else call("fg::min", stop, limit)
            self.known[tile, "stop"] = self.named("Index", f"stop_{tile.name}", stop)
        return self.known[tile], self.known[tile, "stop"]

    @contextlib.contextmanager
    def _runs(self, lanes: Lanes, at: Code, extent: Range) -> Iterator[Range]:
        """Cuts the range at the multiples of the run's length. Within a run, remainders just count up."""
        if lanes.run is None or self.is_in_run:
            yield extent
            return
        first, stop, length = Code(self.fresh("run")), Code(self.fresh("run_end")), self.size(lanes.run)
        head = f"for (Index {first.text} = {extent[0].text}, {stop.text}; {first.text} < {extent[1].text}; "
        with braces(self.lines, f"{head}{first.text} = {stop.text})"), self.scope():
            self.known[lanes.axis.id] = first
            end = self.op("mul", self.index(index_of(Div(index_of(lanes.axis), lanes.run)) + 1), length)
            self.lines.add(f"{stop.text} = {call('fg::min', end, extent[1]).text};")
            for atom in atoms_of(self.kernel.nodes):
                if isinstance(atom, Mod) and lanes.atom_step(atom) == 1:
                    self.known[atom] = self.op("sub", at, self.index(index_of(Div(atom.index, atom.by)) * atom.by))
            yield first, stop

    def _stage(self, fetch: Fetch, down: Axis, row: Code, rows: Range) -> None:
        """Copies the loads' tiles, transposed, ahead of the loop that steps through their rows."""
        cols = self._range(self.tile)
        for load in fetch.values:
            with self.scope():
                name, self.known = self.fresh(f"{load.buffer.label}_tile"), {down.id: rows[0], self.axis.id: cols[0]}
                place = self.address(load), self.size(self.whole.step(load.indices[0]))
            shape = f"{type_name(load.dtype)}, {fetch.rows}, {self.tile.size}"
            self.lines.add(f"fg::Tile<{shape}> {call(name, *place, _from(*rows), _from(*cols)).text};")
            self.staged[load] = call(f"{name}.at", _from(rows[0], row), _from(cols[0], self.at))

    def _loop(self, loop: For) -> None:
        at, nodes = Code(self.fresh(loop.name)), self.kernel.nodes
        for carry in loop.carries:
            array = self.arrays[carry.next] = self._array(carry.var.data.partition(".")[0], carry.var)
            self.known[carry.var] = self.known[carry.result] = self._element(array)
        with self._sweeping(self.range) if loop.carries else contextlib.nullcontext():
            for carry in loop.carries:
                self._put(self.arrays[carry.next], self.value(carry.start))
        staged = [each for each in loop.body if isinstance(each, Fetch) and each.rows and each.values]
        down = Lanes(nodes, loop.axis, run_length(nodes, loop.axis)) if staged else Lanes((), loop.axis)
        assert loop.step.is_const(1)
        with self._runs(down, at, (self.position(loop.start), self.position(loop.stop))) as (first, stop):
            for fetch in staged:
                self._stage(fetch, loop.axis, at, (first, stop))
            head = f"for (Index {at.text} = {first.text}; {at.text} < {stop.text}; {at.text}++)"
            with braces(self.lines, head), self.scope():
                self.known[loop.axis.id], placed = at, {each.value for each in loop.body if isinstance(each, Let)}
                self._body((*loop.body, *(Let(c.next) for c in loop.carries if c.next not in placed)))
        self.staged.clear()

    def _body(self, body: Sequence[Statement]) -> None:
        group: list[Let | Expr] = []

        def flush(later: Sequence[Statement]) -> None:
            if group:
                self._sweep(group, later) if self._is_wide(group[0]) else self._compute(group)
            group.clear()

        for number, statement in enumerate(body):
            if isinstance(statement, Let | Expr) and values_of(statement)[0].op != "narrow":
                if group and not self._joins(body[number:], group):
                    flush(body[number:])
                group.append(statement)
            elif not isinstance(statement, Fetch | Barrier):  # a task has one thread, which loads before it stores
                flush(body[number:])
                self._bind(statement)
                if statement is self.tile and self.kernel.is_column_major:
                    # No lane needs another. Each run's memory lies together, and stays cached through all its loops.
                    with self._runs(self.lanes, self.at, self.range) as self.range:
                        self.is_in_run = True
                        return self._body(body[number + 1 :])
        return flush(())

    def _bind(self, statement: Statement) -> None:
        match statement:
            case Let(value, name):
                self.known[value] = self.named("Index", name, self.position(value.args[0]))
            case Tile(name, axis, first, None):
                self.known[axis.id] = self.named("Index", name, self.position(first))
            case Tile():
                self.range = self._range(statement)
            case For():
                self._loop(statement)
            case _:
                raise NotImplementedError(f"C++ has no {type(statement).__name__} statement")

    # Sweeps

    def _is_wide(self, statement: Let | Expr) -> bool:
        (value,) = values_of(statement)
        varies = value in self.lanes.varying if self.is_in_run else self.axis in value.axes
        return varies or value.op == "fold" or value in self.arrays

    def _joins(self, rest: Sequence[Any], group: Sequence[Let | Expr]) -> bool:
        """A fold's result is known only when its sweep has ended. Stores that follow each other stay in one sweep,
        since one may overwrite what the next reads."""
        is_wide = self._is_wide(group[0])
        if self._is_wide(rest[0]) != is_wide:
            return False
        stores = itertools.takewhile(lambda each: isinstance(each, Expr) and self._is_wide(each) == is_wide, rest)
        sources = [source for each in [*stores] or rest[:1] for source in values_of(each)[0].inputs]
        folds = {each.value for each in group if isinstance(each, Let) and each.value.op == "fold"}
        return not (folds and folds.intersection(walk(sources, self.known)))

    def _array(self, wish: str, like: Expr) -> str:
        name = self.fresh(wish)
        self.top.add(f"fg::Kept<{lane_name(like.dtype)}> {name}({self.size(self.tile.size).text});")
        return name

    def _element(self, array: str) -> Code:
        return call(f"{array}.get", Code("0") if self.axis.extent == 1 else _from(self.range[0], self.at))

    def _put(self, array: str, value: Code) -> None:
        # A partial store stalls the next load. It is needed only where another run's values follow in the array.
        lanes = ["lanes"] if self.lanes.run is not None and not self.is_in_run else []
        self.lines.add(f"{call(f'{array}.put', _from(self.range[0], self.at), value, *lanes).text};")

    def _compute(self, group: Sequence[Let | Expr]) -> None:
        """All loads come first, since a store may overwrite what they read."""
        stores = [each for each in group if isinstance(each, Expr)]
        for value, name in (each for each in group if isinstance(each, Let)):
            self.known[value] = self.named(vector_name(value.dtype), name or label_of(value), self.value(value))
        self.values([source for store in stores for source in store.inputs])
        for store in stores:
            self.store(store)

    @contextlib.contextmanager
    def _sweeping(self, extent: Range) -> Iterator[None]:
        head = f"fg::sweep({extent[0].text}, {extent[1].text}, [&](Index {self.at.text}, auto lanes)"
        with braces(self.lines, head, "});"), self.scope():
            self.active, self.known[self.axis.id] = Code("lanes"), self.at
            yield
        self.active = ALL

    def _is_due(self, statement: Let | Expr) -> bool:
        """A value that is the same all over a run gets no array. Each sweep that needs it works it out for the run."""
        (value,) = values_of(statement)
        has_lanes = value in self.lanes.varying or value.op in ("fold", "store")
        return value in self.arrays or (has_lanes and value not in self.known)

    def _sweep(self, group: Sequence[Let | Expr], later: Sequence[Statement]) -> None:
        due = {values_of(each)[0]: each for each in group if self._is_due(each)}
        if not (roots := [*due]):
            return
        folds, others = [root for root in due if root.op == "fold"], [due[root] for root in due if root.op != "fold"]
        wanted = [value for each in statements_in(later) for value in values_of(each)]
        needed = {*wanted, *self.arrays}
        needed.update(source for node in walk(wanted, {*roots, *self.known}) for source in node.inputs)
        kept = (each.value for each in others if isinstance(each, Let) and each.value in needed)
        arrays = {value: self.arrays.get(value) or self._array(f"kept_{label_of(value)}", value) for value in kept}
        self.hoist(roots, self.whole)
        states = {n: self._state(n) for n in (*(n for n in walk(roots, self.known) if n.op == "scan"), *folds)}
        with self._runs(self.lanes, self.at, self.range) as extent:
            self.hoist(roots, self.lanes)
            with self._sweeping(extent):
                for whole, state in states.items():
                    (self._scan if whole.op == "scan" else self._add)(whole, state)
                self._compute(others)
                for value, array in arrays.items():
                    self._put(array, self.known[value])
        for fold in folds:
            (lanes,), by = states[fold], f"fg::by_{fold.data}"
            total = call(f"{lanes.text}.total") if _widened_term(fold) else call("fg::fold", lanes, by)
            self.known[fold] = self.declare(vector_name(fold.dtype), f"row_{fold.data}", total)
        self.known.update({value: self._element(array) for value, array in arrays.items()})

    # Folds and scans

    def _neutral(self, whole: Expr) -> list[Code]:
        return [spelling.constant(part.data, part.dtype) for part in identity(whole.data, whole.args)]

    def _declare_state(self, whole: Expr, wish: str, codes: Iterable[Code]) -> list[Code]:
        return [self.declare(vector_name(like.dtype), wish, code) for like, code in zip(whole.args, codes)]

    def _state(self, whole: Expr) -> list[Code]:
        if whole.op == "fold" and _widened_term(whole):
            return [self.declare("fg::Sum", "sum", Code("{}"))]
        return self._declare_state(whole, "carry" if whole.op == "scan" else f"lane_{whole.data}", self._neutral(whole))

    def _merge(self, whole: Expr, state: list[Code], earlier: list[Code], later: list[Code]) -> None:
        named = [[var(code.text, like.dtype) for code, like in zip(codes, whole.args)] for codes in (earlier, later)]
        with self.scope():
            self.known.update(zip([*named[0], *named[1]], [*earlier, *later], strict=True))
            new = self.values(COMBINERS[whole.data].merge(*named))
        new = self._declare_state(whole, "next", new) if state[1:] else new  # each part needs all the old ones
        self.lines.add(*(f"{old.text} = {code.text};" for old, code in zip(state, new, strict=True)))

    def _add(self, fold: Expr, state: list[Code]) -> None:
        if term := _widened_term(fold):
            self.lines.add(f"{state[0].text}.add({self.value(term).text}, lanes);")
        else:
            self._merge(fold, state, state, self.values(fold.args))

    def _scan(self, scan: Expr, carry: list[Code]) -> None:
        running = self._declare_state(scan, "running", self.values(scan.args))
        with braces(self.lines, "fg::doubling([&](auto distance)", "});"):
            shifted = (call("fg::shifted", code, "distance", n) for code, n in zip(running, self._neutral(scan)))
            self._merge(scan, running, self._declare_state(scan, "earlier", shifted), running)
        self._merge(scan, running, carry, running)
        self.lines.add(*(f"{old.text} = fg::last({new.text});" for old, new in zip(carry, running, strict=True)))
        self.known.update({pick(scan, number): code for number, code in enumerate(running)})
