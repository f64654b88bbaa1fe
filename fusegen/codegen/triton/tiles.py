"""Prints the kernel IR. It decides nothing: a value's layout follows from its axes and the kernel's order of them."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fusegen.codegen.triton import spelling
from fusegen.codegen.triton.spelling import COMPARE, SUM
from fusegen.codegen.triton.values import Code, Dims, Emitter, Scope, all_of, function, infix
from fusegen.ir.expr import Expr, as_index, walk
from fusegen.ir.index import Axis
from fusegen.ir.kernel.statements import PROGRAM, Body, For, If, Kernel, Let, Tile, Unpack, statements_in, values_of
from fusegen.ir.kernel.values import TILE_OPS

DIMS = ("row", "col")
Layout = tuple[Axis | None, ...]  # the axis on each of those dims


def _dims(layout: Layout, axes: Iterable[Axis | None]) -> Dims:
    return frozenset(DIMS[layout.index(axis)] for axis in axes if axis and axis in layout)


def _oriented(code: Code, source: Layout, target: Layout) -> Code:
    """A value that was printed in one layout, for use in another."""
    dims = _dims(target, axes := [axis for axis, dim in zip(source, DIMS) if dim in code.dims])
    is_turned = any(source.index(axis) != target.index(axis) for axis in axes)
    return Code(f"tl.trans({code.text})", dims) if is_turned else code


class _Block(NamedTuple):
    name: str
    first: Code
    size: int
    stop: Code | None
    lanes: dict[str, tuple[Code, Code | None]]  # by dim: its coordinates, and which of them are inside


class _Known(ChainMap[Any, Code]):
    """Keeps scalars in the last of its maps, which all the layouts share."""

    def __setitem__(self, key: Any, code: Code) -> None:
        self.maps[0 if code.dims else -1][key] = code


@dataclass
class _Printed:
    """What a walk need not enter."""

    scope: Scope

    def __contains__(self, node: Any) -> bool:
        return node.op in TILE_OPS or node in self.scope.known


@dataclass
class _Frame:
    """What is bound in one body."""

    scalars: dict[Any, Code]
    blocks: dict[Axis, _Block] = field(default_factory=dict)
    placed: dict[Expr, tuple[Code, Layout]] = field(default_factory=dict)  # variables, and the values of each Let
    scopes: dict[Layout, Scope] = field(default_factory=dict)
    results: set[Expr] = field(default_factory=set)  # of this body's own loops

    def child(self) -> _Frame:
        blocks = {axis: block._replace(lanes=dict(block.lanes)) for axis, block in self.blocks.items()}
        return _Frame(dict(self.scalars), blocks, dict(self.placed))


class TilePrinter:
    def __init__(self, kernel: Kernel, emit: Emitter) -> None:
        self.kernel, self.emit, self.lines, self.frame = kernel, emit, emit.lines, _Frame({})
        self.reads = Counter(value for statement in statements_in(kernel.body) for value in values_of(statement))
        emit.looked_up |= kernel.looked_up
        emit.labels |= {let.value: let.name for let in statements_in(kernel.body) if isinstance(let, Let) and let.name}

    def write(self, program: Code) -> None:
        self.frame.scalars[PROGRAM.id] = program
        self._body(self.kernel.body)
        for pattern in (" < ", r"tl\.arange"):  # a layout binds its masks and coordinates, needed or not
            self.lines.drop_unused(pattern)

    # Layouts

    def _layout(self, axes: Iterable[Axis]) -> Layout:
        held = sorted(self.frame.blocks.keys() & set(axes), key=self.kernel.order.index)
        if len(held) == 1:
            return (held[0], None) if held[0] == self.kernel.order[0] else (None, held[0])
        return tuple(held) or (None, None)

    def _lanes(self, axis: Axis, dim: str) -> tuple[Code, Code | None]:
        block, emit = self.frame.blocks[axis], self.emit
        if dim not in block.lanes:
            text = f"tl.arange(0, {block.size})" + f".to({emit.index_type})" * (emit.index_type != "tl.int32")
            at = Code(text + ("[:, None]" if dim == "row" else "[None, :]"), frozenset({dim}))
            at = emit.assign(block.name, at if block.first.text == "0" else infix(block.first, "+", at, SUM))
            block.lanes[dim] = at, block.stop and emit.assign(f"{block.name}_ok", infix(at, "<", block.stop, COMPARE))
        return block.lanes[dim]

    def _scope(self, layout: Layout) -> Scope:
        frame = self.frame
        if layout not in frame.scopes:
            scope = frame.scopes[layout] = Scope(_Known({}, frame.scalars))
            for axis, dim in zip(layout, DIMS):
                scope.shape[dim] = str(frame.blocks[axis].size) if axis else "1"
                if axis:
                    scope.known[axis.id], mask = self._lanes(axis, dim)
                    scope.masks.update({dim: mask} if mask else {})
            for value in frame.placed:
                self._reveal(value, layout)
        return frame.scopes[layout]

    def _reveal(self, value: Expr, layout: Layout) -> None:
        code, source = self.frame.placed[value]
        if all(axis in layout for axis in source if axis):
            self.frame.scopes[layout].known[value] = _oriented(code, source, layout)

    def _place(self, value: Expr, code: Code) -> None:
        self.frame.placed[value] = code, self._layout(value.axes)
        for layout in self.frame.scopes:
            self._reveal(value, layout)

    # Values

    def _prepared(self, roots: Sequence[Expr], layout: Layout) -> Scope:
        """The layout's scope, with the tile ops among the roots printed. The emitter can do the rest."""
        scope = self._scope(layout)
        sources = (source for node in walk(roots, _Printed(scope)) for source in node.inputs)
        for node in (*sources, *roots):
            if node.op in TILE_OPS and node not in scope.known:
                scope.known[node] = getattr(self, f"_{node.op}")(node, layout)
        return scope

    def _value(self, value: Expr, layout: Layout | None = None) -> Code:
        return self.emit.value(value, self._prepared([value], layout or self._layout(value.axes)))

    def _position(self, value: Expr) -> Code:
        """An integer that needs no type of its own."""
        if value.op == "const" and type(value.data) is int:
            return self.emit.size(value.data)
        if index := as_index(value.args[0] if value.op == "cast" else value):
            return self.emit.index(index, self._prepared(index.values, self._layout(index.axes)))
        return self._value(value)

    def _whole(self, value: Expr, layout: Layout) -> Code:
        """As a block along each of the layout's axes."""
        scope, dims = self._scope(layout), _dims(layout, layout)
        if value.op == "const":
            return Code(spelling.constant(value.data, value.dtype, scope.block(dims) if dims else "[]"), dims)
        return scope.spread(self._value(value, layout), dims)

    def _spread(self, node: Expr, layout: Layout) -> Code:
        return self._scope(layout).spread(self._value(node.args[0], layout), _dims(layout, node.axes))

    def _inside(self, node: Expr, layout: Layout) -> Code:
        scope, dims = self._scope(layout), _dims(layout, node.axes)
        return all_of(scope.mask(dims)) or Code(spelling.constant(True, torch.bool, scope.block(dims)), dims)

    def _fill(self, node: Expr, layout: Layout) -> Code:
        (value, otherwise), scope = node.args, self._prepared(node.args[:1], layout)
        masks = scope.mask(_dims(layout, node.combined_axes))
        is_fresh_load = value.op == "load" and not (value.mask or value in scope.known or value in self.emit.looked_up)
        is_masked_anyway = is_fresh_load and scope.mask(_dims(layout, value.axes)) == masks
        if masks and is_masked_anyway and otherwise.is_const(0):
            code, masks = self.emit.value(value, scope.child(fills_zero=True)), []
        else:
            code = self.emit.value(value, scope)
        if mask := all_of(masks):
            beyond = spelling.literal(otherwise.data, node.dtype) if otherwise.op == "const" else None
            code = function("tl.where", mask, code, Code(beyond) if beyond else self.emit.value(otherwise, scope))
        return self.emit.assign(self.emit.labels.get(node, "block"), scope.spread(code, _dims(layout, node.axes)))

    def _tf32(self, node: Expr, layout: Layout) -> Code:
        return self.emit.assign("block", function("fg.to_tf32", self._value(node.args[0], layout)))

    def _fold(self, node: Expr, layout: Layout) -> Code:
        source, name = self._layout(node.args[0].axes), spelling.REDUCTIONS[node.data]
        block, (dim,) = self._whole(node.args[0], source), _dims(source, node.combined_axes)
        if block.dims == {dim}:
            return self.emit.assign(node.data, Code(f"{name}({name}({block.text}, 1), 0)"))
        folded = Code(f"{name}({block.text}, {DIMS.index(dim)}, keep_dims=True)", block.dims - {dim})
        return _oriented(self.emit.assign(f"row_{node.data}", folded), source, layout)

    def _operand(self, value: Expr, target: Layout, wish: str) -> str:
        source = self._layout(value.axes)
        return _oriented(self.emit.assign(wish, self._whole(value, source)), source, target).text

    def _matmul(self, node: Expr, layout: Layout) -> Code:
        (left, right, *totals), (inner,) = node.args, node.combined_axes
        rows, cols = ((self.frame.blocks.keys() & side.axes - {inner}).pop() for side in (left, right))
        args = [self._operand(left, (rows, inner), "left"), self._operand(right, (inner, cols), "right")]
        args += [self._whole(total, (rows, cols)).text for total in totals]
        if node.data == "infinite":
            text = " + ".join([*args[2:], f"fg.infinite_product({args[0]}, {args[1]})"])
        else:
            text = f"tl.dot({', '.join(args + spelling.dot_settings(left.dtype, node.data))})"
        product = self.emit.assign(self.emit.labels.get(node, "product"), Code(text, frozenset(DIMS)))
        return _oriented(product, (rows, cols), layout)

    def _relabel(self, node: Expr, layout: Layout) -> Code:
        (old,), (new,), source = node.combined_axes, node.args[1].axes, self._layout(node.args[0].axes)
        return _oriented(self._value(node.args[0]), tuple(new if axis == old else axis for axis in source), layout)

    # Statements

    def _body(self, body: Body) -> None:
        for statement in body:
            match statement:
                case Tile():
                    self._tile(statement)
                case Let(value):
                    self._place(value, self.emit.assign(self.emit.label(value), self._value(value)))
                case Unpack(results, callee, args):
                    texts, names = [self._position(arg).text for arg in args], [self._declare(var) for var in results]
                    self.lines.add_call(f"{', '.join(names)} = fg.{callee}(", texts, ")")
                case For():
                    self._loop(statement)
                case If():
                    self._branch(statement)
                case _:
                    self.emit.store(statement, self._prepared(statement.inputs, self._layout(statement.axes)))

    def _fresh(self, var: Expr) -> str:
        return self.emit.names.fresh(var.data.partition(".")[0])  # what follows a dot only tells variables apart

    def _declare(self, var: Expr, name: str = "") -> str:
        layout = self._layout(var.axes)
        self._place(var, Code(name := name or self._fresh(var), _dims(layout, layout)))
        return name

    def _index_typed(self, code: Code) -> Code:
        return code if self.emit.index_type == "tl.int32" else self.emit.as_tensor(code, self.emit.index_type)

    def _tile(self, tile: Tile) -> None:
        frame, axis, first = self.frame, tile.axis, self._position(tile.first)
        if tile.size is None:
            frame.scalars[axis.id] = self.emit.assign(tile.name, self._index_typed(first))
            return
        first = first if first.text.isdigit() else self.emit.assign(f"first_{tile.name}", first)
        frame.blocks[axis] = _Block(tile.name, first, tile.size, self._position(tile.stop) if tile.stop else None, {})
        frame.placed = {value: found for value, found in frame.placed.items() if axis not in value.axes}
        frame.scopes = {layout: scope for layout, scope in frame.scopes.items() if axis not in layout}

    def _carried(self, var: Expr, start: Expr) -> str:
        """The name that a carry has in the loop and after it. It takes over that of a result which only it reads."""
        if start in self.frame.results and start.axes == var.axes and self.emit.uses[start] + self.reads[start] == 1:
            self.frame.results.remove(start)
            return self.frame.placed[start][0].text
        name, code = self._fresh(var), self._whole(start, self._layout(var.axes))
        self.lines.add(f"{name} = {code.text}")
        return name

    def _loop(self, loop: For) -> None:
        outer, counter = self.frame, self.emit.names.fresh(loop.name)
        limits = [self._position(loop.start).text, self._position(loop.stop).text, *[str(loop.step)] * (loop.step != 1)]
        names = [self._carried(carry.var, carry.start) for carry in loop.carries]
        with self.lines.block(f"for {counter} in tl.range({', '.join(limits)}, num_stages={loop.stages}):"):
            self.frame = outer.child()
            self.frame.scalars[loop.axis.id] = self._index_typed(Code(counter))
            for carry, name in zip(loop.carries, names):
                self._declare(carry.var, name)
            self._body(loop.body)
            if nexts := [self._whole(carry.next, self._layout(carry.var.axes)).text for carry in loop.carries]:
                self.lines.add(f"{', '.join(names)} = {', '.join(nexts)}")
        self.frame = outer
        for carry, name in zip(loop.carries, names):
            self._declare(carry.result, name)
            outer.results.add(carry.result)

    def _branch(self, branch: If) -> None:
        outer, head = self.frame, f"if {self._value(branch.condition).text}:"
        for line, body in ((head + f"  # {branch.note}" * bool(branch.note), branch.then), ("else:", branch.otherwise)):
            if body:
                with self.lines.block(line):
                    self.frame = outer.child()
                    self._body(body)
        self.frame = outer
