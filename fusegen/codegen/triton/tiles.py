"""Prints the values of the kernel IR. A value's layout follows from its axes, and from the kernel's order of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusegen.codegen.expressions import COMPARE, INFIX, SUM, Code, call, infix
from fusegen.codegen.triton import spelling
from fusegen.codegen.triton.layouts import Frame, Layout, dims_along, names_of, oriented
from fusegen.codegen.triton.values import Emitter, Scope, all_of
from fusegen.ir.expr import Expr, as_index, pick, walk
from fusegen.ir.index import Axis, Index
from fusegen.ir.kernel.statements import Descriptor, Kernel, Tile
from fusegen.ir.kernel.values import TILE_OPS

_ON_POSITIONS = {"minimum": "tl.minimum", "maximum": "tl.maximum", "ceil_div": "tl.cdiv", "where": "tl.where"}
_EVICTIONS = {None: "", True: "evict_last", False: "evict_first"}


@dataclass
class _Printed:
    """What a walk need not enter."""

    scope: Scope

    def __contains__(self, node: Any) -> bool:
        return node.op in TILE_OPS or node in self.scope.known


class ValuePrinter:
    def __init__(self, kernel: Kernel, emit: Emitter) -> None:
        self.kernel, self.emit, self.lines, self.frame = kernel, emit, emit.lines, Frame({})
        self.descriptors: dict[Descriptor, str] = {}
        self.coordinates: list[str] = []  # and masks. A layout binds them, whether its values need them or not

    # Layouts

    def layout(self, axes: Iterable[Axis]) -> Layout:
        """For a value with these axes. Where a block's lanes differ from row to row, it has the rows too."""
        tiles = self.frame.tiles
        limits = (
            limit for axis in axes if axis in tiles for limit in (tiles[axis][0].stop, *(tiles[axis][0].gap or ()))
        )
        held = sorted(tiles.keys() & set(axes).union(*(n.axes for n in limits if n)), key=self.kernel.order.index)
        padding = [None] * (self.kernel.rank - len(held))
        return (*held, *padding) if held[:1] == [*self.kernel.order[:1]] else (*padding, *held)

    def _arange(self, tile: Tile, dim: str, type_: str) -> Code:
        text = f"tl.arange(0, {self.emit.size(tile.size).text})"
        if tile.vector:  # Triton's vectors are as wide as the known alignment
            text = f"tl.max_contiguous(tl.multiple_of({text}, {tile.vector}), {max(tile.vector, 2)})"
        text += f".to({type_})" * (type_ != "tl.int32")
        return Code(text + ("[:, None]" if dim == "row" else "[None, :]") * (self.kernel.rank == 2), frozenset({dim}))

    def _lanes(self, axis: Axis, dim: str, layout: Layout) -> tuple[Code, Code | None]:
        """Their coordinates, and which of them lie before the stop."""
        (tile, first), emit = self.frame.tiles[axis], self.emit
        if (axis, dim) not in self.frame.lanes:
            at = self._arange(tile, dim, emit.index_type)
            at = at if first.text == "0" else infix(first, "+", at, SUM)
            if tile.gap:
                at = emit.assign(f"{tile.name}_lane", at)
                before, length = (self.position(n, layout) for n in tile.gap)
                later = infix(at, "+", length, SUM)
                at = later if before.text == "0" else call("tl.where", infix(at, "<", before, COMPARE), at, later)
            at = emit.assign(tile.name, at)
            mask = infix(at, "<", self.position(tile.stop, layout), COMPARE) if tile.stop else None
            self.frame.lanes[axis, dim] = at, mask and emit.assign(f"{tile.name}_ok", mask)
            self.coordinates += [code.text for code in self.frame.lanes[axis, dim] if code]
        return self.frame.lanes[axis, dim]

    def scope(self, layout: Layout) -> Scope:
        frame = self.frame
        if layout not in frame.scopes:
            held = {dim: frame.tiles[axis] for dim, axis in zip(names_of(layout), layout) if axis}
            scope = frame.scopes[layout] = Scope(
                frame.known_in(layout),
                shape={dim: self.emit.size(held[dim][0].size).text if dim in held else "1" for dim in names_of(layout)},
                blocks={
                    tile.axis: (dim, first, tile.size if tile.is_aligned else None)
                    for dim, (tile, first) in held.items()
                },
                eviction="".join(_EVICTIONS[tile.is_reread] for tile, _ in held.values()),
                is_strided=any(tile.gap for tile, _ in held.values()),
            )
            for value in frame.placed:
                frame.reveal(value, layout)
            for dim, (tile, _) in held.items():
                scope.known[tile.axis.id], mask = self._lanes(tile.axis, dim, layout)
                scope.masks.update({dim: mask} if mask else {})
        return frame.scopes[layout]

    # Values

    def prepared(self, roots: Sequence[Expr], layout: Layout) -> Scope:
        """The layout's scope, with the tile ops beneath the roots printed. The emitter can do the rest."""
        scope = self.scope(layout)
        sources = (source for node in walk(roots, _Printed(scope)) for source in node.inputs)
        for node in (*sources, *roots):
            if node.op in TILE_OPS and node not in scope.known:
                scope.known[node] = getattr(self, f"_{node.op}")(node, layout)
        return scope

    def value(self, value: Expr, layout: Layout | None = None) -> Code:
        return self.emit.value(value, self.prepared([value], layout or self.layout(value.axes)))

    def whole(self, value: Expr, layout: Layout) -> Code:
        """As a block along each of the layout's axes."""
        scope, dims = self.scope(layout), dims_along(layout, layout)
        if value.op == "const":
            return Code(spelling.constant(value.data, value.dtype, scope.block(dims) if dims else "[]"), dims)
        return scope.spread(self.value(value, layout), dims)

    def index(self, index: Index, layout: Layout) -> Code:
        return self.emit.index(index, self.prepared(index.values, layout))

    def position(self, value: Expr, layout: Layout | None = None) -> Code:
        """With no conversion to int64. A comparison of positions is printed so too."""
        layout, op = layout or self.layout(value.axes), value.op
        if index := as_index(value):
            return self.index(index, layout)
        if op == "cast" and (value.dtype, value.args[0].dtype) == (torch.int64, torch.int32):
            return self.value(value.args[0], layout)
        if not (op in INFIX or op in _ON_POSITIONS) or value.args[-1].dtype is not torch.int64:
            return self.value(value, layout)
        codes = [self.position(arg, layout) for arg in value.args]
        if op in _ON_POSITIONS:
            return call(_ON_POSITIONS[op], *codes)
        symbol, binds = INFIX[op]
        return infix(codes[0], symbol, codes[1], binds)

    def _named(self, node: Expr, wish: str, code: Code) -> Code:
        return self.emit.assign(self.emit.labels.get(node, wish), code)

    def _narrow(self, node: Expr, layout: Layout) -> Code:
        return self._named(node, "place", self.position(node.args[0], layout))

    def _spread(self, node: Expr, layout: Layout) -> Code:
        return self.scope(layout).spread(self.value(node.args[0], layout), dims_along(layout, node.axes))

    def _inside(self, node: Expr, layout: Layout) -> Code:
        scope, dims = self.scope(layout), dims_along(layout, node.axes)
        return all_of(scope.mask(dims)) or Code(spelling.constant(True, torch.bool, scope.block(dims)), dims)

    def _lane(self, node: Expr, layout: Layout) -> Code:
        (axis,), (dim,) = node.axes, dims_along(layout, node.axes)
        return self._arange(self.frame.tiles[axis][0], dim, "tl.int32")

    def _fill(self, node: Expr, layout: Layout) -> Code:
        (value, otherwise), emit, scope = node.args, self.emit, self.prepared(node.args, layout)
        dims, is_zero = dims_along(layout, node.combined_axes), str(otherwise.data) in ("0", "0.0")
        if otherwise.op == "const" and is_zero and emit.can_fill(value, dims, scope):
            code = scope.known[value] = emit.value(value, scope.child(fills_zero=True))
        elif mask := all_of(scope.mask(dims)):
            literal = spelling.literal(otherwise.data, node.dtype) if otherwise.op == "const" else None
            kept = emit.value(value, scope)
            code = call("tl.where", mask, kept, Code(literal) if literal else emit.value(otherwise, scope))
        else:
            code = emit.value(value, scope)
        code = scope.spread(code, dims_along(layout, node.axes))
        return self._named(node, "block", code) if emit.uses[node] > 1 else code

    def _tf32(self, node: Expr, layout: Layout) -> Code:
        return self._named(node, "block", call("fg.to_tf32", self.value(node.args[0], layout)))

    def _fold(self, node: Expr, layout: Layout) -> Code:
        source, name = self.layout(node.args[0].axes), spelling.REDUCTIONS[node.data]
        block, (dim,) = self.whole(node.args[0], source), dims_along(source, node.combined_axes)
        if block.dims == {dim}:
            text = f"{name}({block.text}, 0)" if len(source) == 1 else f"{name}({name}({block.text}, 1), 0)"
        else:
            text = f"{name}({block.text}, {names_of(source).index(dim)}, keep_dims=True)"
        return oriented(self._named(node, f"{dim}s_{node.data}", Code(text, block.dims - {dim})), source, layout)

    def _pick(self, node: Expr, layout: Layout) -> Code:
        """Prints the whole scan, and binds all its parts."""
        scan, source = node.args[0], self.layout(node.axes)
        dims, (dim,) = dims_along(source, source), dims_along(source, scan.combined_axes)
        if scan.data == "sort":
            keys = Code(f"fg.sort({self.whole(scan.args[0], source).text}, {scan.args[1].data})", dims)
            return oriented(self.emit.assign("keys", keys), source, layout)
        elements = [self.whole(element, source).text for element in scan.args]
        names, operand = [self.emit.names.fresh("scanned") for _ in elements], ", ".join(elements)
        args = [
            f"({operand})" if elements[1:] else operand,
            str(names_of(source).index(dim)),
            spelling.SCANS[scan.data],
        ]
        self.lines.add_call(f"{', '.join(names)} = tl.associative_scan(", args, ")")
        for number, name in enumerate(names):
            self.frame.place(pick(scan, number), Code(name, dims), source)
        return self.scope(layout).known[node]

    def _operand(self, value: Expr, target: Layout, wish: str) -> str:
        source = self.layout(value.axes)
        code = self.scope(source).known[value] = self._named(value, wish, self.whole(value, source))
        return oriented(code, source, target).text

    def _matmul(self, node: Expr, layout: Layout) -> Code:
        (left, right, *totals), (inner,) = node.args, node.combined_axes
        rows, cols = ((self.frame.tiles.keys() & side.axes - {inner}).pop() for side in (left, right))
        args = [self._operand(left, (rows, inner), "left"), self._operand(right, (inner, cols), "right")]
        args += [self.whole(total, (rows, cols)).text for total in totals]
        if node.data == "infinite":
            text = " + ".join([*args[2:], f"fg.infinite_product({args[0]}, {args[1]})"])
        else:
            settings = spelling.dot_settings(left.dtype, node.data, self.frame.tiles[inner][0].size)
            text = f"tl.dot({', '.join(args + settings)})"
        return oriented(self._named(node, "product", Code(text, frozenset(names_of(layout)))), (rows, cols), layout)

    def _relabel(self, node: Expr, layout: Layout) -> Code:
        (old,), (new,), source = node.combined_axes, node.args[1].axes, self.layout(node.args[0].axes)
        return oriented(self.value(node.args[0]), tuple(new if axis == old else axis for axis in source), layout)

    def copied(self, node: Expr) -> tuple[Layout, str]:
        """Of a copy in or out: the layout in which memory has its tile, and the tile's corner."""
        (slow,), (fast,) = (index.axes for index in node.indices[-2:])
        corner = [self.index(index, self.layout(())) for index in node.indices[:-2]]
        corner += [self.frame.tiles[axis][1] for axis in (slow, fast)]
        is_narrow = self.emit.index_type == "tl.int32"
        return (slow, fast), f"[{', '.join(n.text if is_narrow else f'tl.cast({n.text}, tl.int32)' for n in corner)}]"

    def _copy(self, node: Expr, layout: Layout) -> Code:
        (source, corner), box = self.copied(node), node.data.box
        text = f"{self.descriptors[node.data]}.load({corner})"
        text = f"tl.reshape({text}, {list(box[-2:])})" if len(box) > 2 else text
        block = Code(text, dims_along(source, source))
        return self.emit.assign(node.data.buffer.label, oriented(block, source, layout))
