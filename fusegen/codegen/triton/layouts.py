"""What is bound in one body of a kernel, and how its axes lie on a tile's rows and columns."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from fusegen.codegen.expressions import Code, Dims
from fusegen.codegen.triton.values import Scope
from fusegen.ir.expr import Expr
from fusegen.ir.index import Axis, index_of
from fusegen.ir.kernel.statements import Tile

Layout = tuple[Axis | None, ...]  # the axis along each of a tile's dims


def names_of(layout: Layout) -> tuple[str, ...]:
    return ("row", "col")[-len(layout) :]


def dims_along(layout: Layout, axes: Iterable[Axis | None]) -> Dims:
    return frozenset(dim for dim, axis in zip(names_of(layout), layout) if axis and axis in axes)


def _axes_of(code: Code, layout: Layout) -> list[Axis | None]:
    return [axis for dim, axis in zip(names_of(layout), layout) if dim in code.dims]


def oriented(code: Code, source: Layout, target: Layout) -> Code:
    """A value that was printed in one layout, for use in another."""
    axes = _axes_of(code, source)
    is_turned = any(source.index(axis) != target.index(axis) for axis in axes)
    return Code(f"tl.trans({code.text})", dims_along(target, axes)) if is_turned else code


class Known(ChainMap[Any, Code]):
    """Keeps scalars in the last of its maps, which all the layouts share."""

    def __setitem__(self, key: Any, code: Code) -> None:
        self.maps[0 if code.dims else -1][key] = code


def _depends_on(key: Any, axis: Axis) -> bool:
    return type(key) is not int and axis in (key if isinstance(key, Expr) else index_of(key)).axes


@dataclass
class Frame:
    scalars: dict[Any, Code]  # by expression, by atom, and by axis id
    tiles: dict[Axis, tuple[Tile, Code]] = field(default_factory=dict)  # of the axes that are held, with their starts
    lanes: dict[tuple[Axis, str], tuple[Code, Code | None]] = field(default_factory=dict)  # coordinates and masks
    placed: dict[Expr, tuple[Code, Layout]] = field(default_factory=dict)  # variables, and the values of each Let
    values: dict[Layout, dict[Any, Code]] = field(default_factory=dict)  # all else that has been printed
    scopes: dict[Layout, Scope] = field(default_factory=dict)
    results: set[Expr] = field(default_factory=set)  # of this body's own loops

    def child(self) -> Frame:
        values = {layout: dict(codes) for layout, codes in self.values.items()}
        return Frame(dict(self.scalars), dict(self.tiles), dict(self.lanes), dict(self.placed), values)

    def known_in(self, layout: Layout) -> Known:
        """A tile also knows what has been computed along its rows alone, or along its columns."""
        sides = [(layout[0], None), (None, layout[1])] if len(layout) == 2 and all(layout) else []
        return Known(*(self.values.setdefault(each, {}) for each in (layout, *sides)), self.scalars)

    def hold(self, tile: Tile, first: Code) -> None:
        """Forgets what was computed for the axis's earlier block."""
        axis, earlier = tile.axis, self.tiles.get(tile.axis)
        self.tiles[axis] = tile, first
        if earlier:
            keeps_lanes = earlier[0].size == tile.size
            self.placed = {
                v: at for v, at in self.placed.items() if axis not in v.axes or (v.op == "var" and keeps_lanes)
            }
            self.lanes = {key: found for key, found in self.lanes.items() if key[0] != axis}
            self.values = {layout: codes for layout, codes in self.values.items() if axis not in layout}
            self.scopes = {layout: scope for layout, scope in self.scopes.items() if axis not in layout}
            for key in [key for key in self.scalars if _depends_on(key, axis)]:
                del self.scalars[key]

    def reveal(self, value: Expr, layout: Layout) -> None:
        code, source = self.placed[value]
        if all(axis in layout for axis in _axes_of(code, source)):
            self.scopes[layout].known[value] = oriented(code, source, layout)

    def place(self, value: Expr, code: Code, source: Layout) -> None:
        self.placed[value] = code, source
        for layout in self.scopes:
            self.reveal(value, layout)
