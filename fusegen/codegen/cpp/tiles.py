"""Prints a kernel that holds tiles of two axes. Vectors run along its rows, and a loop steps through the other axis.

Every value that is placed, folded or multiplied lies in an array.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fusegen.codegen.cpp import spelling
from fusegen.codegen.cpp.spelling import add_call, braces, lane_name, vector_name
from fusegen.codegen.cpp.values import ALL, ValuePrinter
from fusegen.codegen.expressions import ATOM, Code, call, label_of
from fusegen.codegen.text import Lines
from fusegen.ir.combiners import identity
from fusegen.ir.expr import Expr, walk
from fusegen.ir.index import Axis
from fusegen.ir.kernel.statements import PROGRAM, Body, For, If, Let, Tile, Unpack
from fusegen.ir.sizes import Size
from fusegen.scheduler.kernels.lanes import SHORTEST_RUN, Lanes, run_length


class _Block(NamedTuple):
    size: Size
    first: Code
    length: Code  # up to its stop
    at: Code  # the variable that counts its positions from 0


class _Array(NamedTuple):
    name: str
    axes: tuple[Axis, ...]  # vectors run along the last


class TilePrinter(ValuePrinter):
    def write(self) -> None:
        self.top, self.blocks, self.lanes_of = Lines(self.lines.depth), dict[Axis, _Block](), dict[Axis, Lanes]()
        self.counters = {axis: Code(self.fresh("lane" if axis == self.axis else "place")) for axis in self.kernel.order}
        for axis in self.kernel.order:
            run = run_length(self.kernel.nodes, axis)  # a block starts at a multiple of the longest vector
            is_aligned = type(run) is int and run % SHORTEST_RUN == 0
            self.lanes_of[axis] = Lanes(self.kernel.nodes, axis, run if is_aligned else None)
        self.lanes, self.known[PROGRAM.id] = self.lanes_of[self.axis], Code("program")
        self._body(self.kernel.body)
        self.lines.lines[:0] = [*self.top.lines, "    if (fg::fault) return;"]

    # Positions

    def position(self, value: Expr) -> Code:
        if ("position", value) in self.known:
            return self.known["position", value]
        if value.op in ("index", "const", *self.operators, *self.on_positions) and value.dtype is torch.int64:
            return super().position(value)
        self._prepare([value])
        return Code(f"{self.value(value).within(ATOM)}[0]")

    def _bind(self, value: Expr, name: str, code: Code) -> None:
        self.known["position", value] = code = self.named("Index", name, code)
        self.known[value] = call("Long", code)

    def _hold(self, tile: Tile) -> None:
        """Forgets what was computed for the axis's earlier block."""
        stale = {key for key in self.known if isinstance(key, Expr) and tile.axis in key.axes and key.op != "var"}
        self.known = {key: code for key, code in self.known.items() if key not in stale}
        first, length = self.named("Index", f"first_{tile.name}", self.position(tile.first)), self.size(tile.size)
        if tile.stop:
            length = call("fg::min", length, self.op("sub", self.position(tile.stop), first))
        length = self.named("Index", f"{tile.name}_count", length)
        self.blocks = self.blocks | {tile.axis: _Block(tile.size, first, length, self.counters[tile.axis])}

    # Arrays

    def _held(self, value: Expr) -> tuple[Axis, ...]:
        return tuple(sorted((a for a in self.kernel.order if a in value.axes), key=lambda axis: axis == self.axis))

    def _array(self, wish: str, dtype: torch.dtype, axes: Sequence[Axis]) -> _Array:
        array, sizes = _Array(self.fresh(wish), tuple(axes)), (str(self.blocks[axis].size) for axis in axes)
        self.top.add(f"fg::Kept<{lane_name(dtype)}> {array.name}({' * '.join(sizes)});")
        return array

    def _place(self, array: _Array) -> Code:
        *outer, last = (self.blocks[axis] for axis in array.axes)
        return self.sum([*((block.at, last.size) for block in outer), (last.at, 1)])

    def _element(self, array: _Array) -> Code:
        return call(f"{array.name}.get", self._place(array))

    def _put(self, array: _Array, value: Code) -> None:
        add_call(self.lines, f"{array.name}.put(", [self._place(array).text, value.text], ");")

    @contextlib.contextmanager
    def _sweeping(self, axes: Sequence[Axis]) -> Iterator[None]:
        *outer, last = (self.blocks[axis] for axis in axes)
        with contextlib.ExitStack() as stack, self.scope():
            for count, length in ((block.at.text, block.length.text) for block in outer):
                stack.enter_context(braces(self.lines, f"for (Index {count} = 0; {count} < {length}; {count}++)"))
            head = f"fg::sweep(0, {last.length.text}, [&](Index {last.at.text}, auto lanes)"
            stack.enter_context(braces(self.lines, head, "});"))
            for axis, (_, first, _, at) in zip(axes, (*outer, last), strict=True):
                self.known[axis.id] = at if first.text == "0" else self.op("add", first, at)
            self.active, self.lanes = Code("lanes"), self.lanes_of[axes[-1]]
            yield
        self.active, self.lanes = ALL, self.lanes_of[self.axis]

    def _fill(self, array: _Array, value: Expr) -> _Array:
        self._prepare([value])
        with self._sweeping(array.axes):
            self._put(array, self.value(value))
        return array

    def _stored(self, value: Expr, wish: str) -> _Array:
        self._prepare([value])
        name, _, place = self.known.get(value, ALL).text.partition(".get(")
        return _Array(name, axes) if (axes := self._held(value)) and place else self._new(wish, value, axes)

    def _new(self, wish: str, value: Expr, axes: Sequence[Axis]) -> _Array:
        return self._fill(self._array(wish, value.dtype, axes), value)

    def _prepare(self, roots: Sequence[Expr]) -> None:
        """Works out what takes a whole tile beneath them."""
        ways = {"fold": self._fold, "matmul": self._multiply, "relabel": self._relabel}
        for node in (node for node in walk(roots, self.known) if node.op in ways):
            self.known[node] = ways[node.op](node)

    def _relabel(self, node: Expr) -> Code:
        (old,), (new,), array = node.combined_axes, node.args[1].axes, self._stored(node.args[0], "tile")
        assert self.blocks[old].size == self.blocks[new].size and self.axis not in (old, new)
        return self._element(array._replace(axes=tuple(new if axis == old else axis for axis in array.axes)))

    def _fold(self, fold: Expr) -> Code:
        (term,), (neutral,), by = fold.args, identity(fold.data, fold.args), f"fg::by_{fold.data}"
        if self.axis in fold.axes:
            array = self._new(f"row_{fold.data}", neutral, [self.axis])
            with self._sweeping(self._held(term)):
                self._put(array, call(by, self._element(array), self.value(term)))
            return self._element(array)
        total = self.declare(vector_name(fold.dtype), fold.data, start := self.value(neutral))
        with self._sweeping(self._held(term)):
            merged = call(by, total, call("fg::where", self.active, self.value(term), start))
            self.lines.add(f"{total.text} = {merged.text};")
        return call("fg::fold", total, by)

    def _multiply(self, product: Expr) -> Code:
        (inner,), (cols, rows), (*sides, total) = product.combined_axes, self._held(product), (*product.args, None)[:3]
        left, right = (self._stored(side.widen(), name) for side, name in zip(sides, ("left", "right")) if side)
        result = self._array("product", product.dtype, [cols, rows])
        start = f"{self._stored(total, 'total').name}.values" if total else "nullptr"
        steps = [self.blocks[right.axes[1]].size if axis == right.axes[0] else 1 for axis in (inner, cols)]
        function = "add_infinite_terms" if product.data == "infinite" else "multiply"
        arrays = [f"{result.name}.values", start, f"{left.name}.values", f"{right.name}.values"]
        lengths = [self.blocks[axis].length.text for axis in (rows, inner, cols)]
        add_call(
            self.lines, f"fg::{function}<{self.blocks[rows].size}, {steps[0]}, {steps[1]}>(", arrays + lengths, ");"
        )
        return self._element(result)

    def print_inside(self, node: Expr) -> Code:
        return call("fg::where", self.active, *(spelling.constant(each, torch.bool) for each in (True, False)))

    # Statements

    def _body(self, body: Body) -> None:
        for statement in body:
            match statement:
                case Tile(name, axis, first, None):
                    self.known[axis.id] = self.named("Index", name, self.position(first))
                case Tile():
                    self._hold(statement)
                case Let(value, name) if value.op == "narrow":
                    self._bind(value, name, self.position(value.args[0]))
                case Let(value, name) if self.axis in value.axes:
                    self.known[value] = self._element(self._stored(value, name or label_of(value)))
                case Unpack():
                    self._unpack(statement)
                case For():
                    self._loop(statement)
                case If(condition, inside, otherwise, ()):
                    self._prepare([condition])
                    for head, own in ((f"if (fg::any({self.value(condition).text}))", inside), ("else", otherwise)):
                        with self._nested(head):
                            self._body(own)
                case Expr():
                    self._prepare(statement.inputs)
                    with self._sweeping(self._held(statement)):
                        self.store(statement)
                case _:
                    assert isinstance(statement, Let), f"C++ has no {type(statement).__name__} among tiles"

    def _unpack(self, unpack: Unpack) -> None:
        """The function takes vectors as arrays, and then their length."""
        args = [
            f"{self._stored(a, 'range').name}.values" if self._held(a) else self.position(a).text for a in unpack.args
        ]
        args += [self.blocks[self.axis].length.text] if any(map(self._held, unpack.args)) else []
        add_call(self.lines, f"auto {(found := self.fresh('found'))} = fg::{unpack.function}(", args, ");")
        for number, result in enumerate(unpack.results):
            self._bind(result, result.data.partition(".")[0], Code(f"{found}.at[{number}]"))

    @contextlib.contextmanager
    def _nested(self, head: str) -> Iterator[None]:
        blocks = self.blocks
        with braces(self.lines, head), self.scope():
            yield
        self.blocks = blocks

    def _loop(self, loop: For) -> None:
        start, stop, step = (self.position(each) for each in (loop.start, loop.stop, loop.step))
        arrays = [self._new(c.var.data.partition(".")[0], c.start, self._held(c.var)) for c in loop.carries]
        for carry, array in zip(loop.carries, arrays, strict=True):
            self.known[carry.var] = self.known[carry.result] = self._element(array)
        at, stop = self.fresh(loop.name), self.named("Index", f"stop_{loop.name}", stop)
        with self._nested(f"for (Index {at} = {start.text}; {at} < {stop.text}; {at} += {step.text})"):
            self.known[loop.axis.id] = Code(at)
            self._body(loop.body)
            nexts = [self._stored(carry.next, "next") for carry in loop.carries]
            self.lines.add(*(f"{old.name}.swap({new.name});" for old, new in zip(arrays, nexts, strict=True)))
