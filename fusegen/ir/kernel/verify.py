"""Checks that a kernel uses only what it has bound, and that its values fit in tiles."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from fusegen.ir.expr import STEP, WALKS, Expr, walk
from fusegen.ir.index import Axis
from fusegen.ir.kernel.statements import GRID, Body, Descriptor, For, If, Kernel, Tile, Unpack, values_of
from fusegen.ir.sizes import Size, divides
from fusegen.ir.verify import InvalidProgram

_OVER_WHOLE_AXES = frozenset(("read", "reduce", "dot", "segment", *WALKS))
_OVER_BLOCKS = frozenset(("fold", "scan", "matmul", "relabel", "fill", "spread", "inside", "lane"))


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise InvalidProgram(fault)


@dataclass
class _Bound:
    kernel: Kernel
    any_block: bool
    fixed: set[int]  # the ids of the axes that have one position
    held: dict[Axis, Size] = field(default_factory=dict)  # with the sizes of their blocks
    known: set[Any] = field(default_factory=set)  # variables, and the values that have been checked

    def child(self) -> "_Bound":
        return replace(self, fixed=set(self.fixed), held=dict(self.held), known=set(self.known))

    def check_node(self, node: Expr) -> None:
        held = node.axes & self.held.keys()
        _require(node.op not in _OVER_WHOLE_AXES, f"a kernel has no {node.op}")
        if node.op in ("var", "copy", "copy_out"):
            _require(node.op != "var" and node.data in self.known, f"nothing binds {node.data}")
        if free := [axis for axis in node.axes if axis not in held and axis.id not in self.fixed]:
            raise InvalidProgram(f"nothing binds {free} for a {node.op}")
        _require(len(held) <= self.kernel.rank, f"a {node.op} has more axes than a tile")
        if node.op in _OVER_BLOCKS:
            _require(node.combined_axes <= self.held.keys(), f"a {node.op}'s axis is not held")
        if node.op == "matmul":
            left, right = (operand.axes & self.held.keys() for operand in node.args[:2])
            is_product = len(left) == len(right) == 2 and left & right == node.combined_axes
            _require(is_product, "a matmul's operands must share its axis, and each have one more")
            _require(node.args[0].dtype.itemsize == node.args[1].dtype.itemsize, "a matmul's operands differ in width")
        if node.op == "relabel":
            (old,), (new,) = node.combined_axes, node.args[1].axes
            _require(divides(self.held[old], self.held[new]), "a relabel cannot shorten a block")

    def check(self, roots: Iterable[Expr]) -> None:
        for node in walk(roots, self.known):
            self.check_node(node)
            self.known.add(node)

    def check_scalars(self, *roots: Expr) -> None:
        self.check(roots)
        _require(all(root.axes.isdisjoint(self.held) for root in roots), "a range or a condition is not a scalar")

    def check_tile(self, tile: Tile) -> None:
        axis, size = tile.axis, tile.size
        self.check_scalars(tile.first)
        self.check(values_of(tile))
        if size is None:
            _require(axis.id not in self.fixed, f"{tile.name} hides another binding")
            self.fixed.add(axis.id)
            return
        is_whole = self.any_block or type(size) is not int or size.bit_count() == 1
        _require(axis in self.kernel.order and is_whole, f"{axis} cannot be held")
        along = (value for value in self.known if isinstance(value, Expr) and axis in value.axes)
        self.known -= {value for value in along if value.op != "var" or self.held.get(axis) != size}
        self.held[axis] = size

    def check_turn(self, owner: For | If, inside: "_Bound") -> None:
        self.check(carry.start for carry in owner.carries)
        inside.known |= {carry.var for carry in owner.carries}
        inside.check_body(owner.body)
        inside.check(carry.next for carry in owner.carries)
        for carry in owner.carries:
            axes = carry.var.axes
            is_alike = all(part.dtype is carry.var.dtype and part.axes & inside.held.keys() <= axes for part in carry)
            is_kept = carry.result.axes == axes and all(self.held.get(axis) == inside.held[axis] for axis in axes)
            _require(is_alike and is_kept, f"{carry.var.data} changes its type or its axes")
            self.known.add(carry.result)

    def check_body(self, body: Body) -> None:
        for statement in body:
            match statement:
                case For():
                    self.check_scalars(statement.start, statement.stop, statement.step)
                    (inside := self.child()).check_tile(Tile(statement.name, statement.axis, statement.start))
                    self.check_turn(statement, inside)
                case If():
                    self.check_scalars(statement.condition)
                    self.child().check_body(statement.otherwise)
                    self.check_turn(statement, self.child())
                case Tile():
                    self.check_tile(statement)
                case Descriptor():
                    self.known.add(statement)
                case _:
                    self.check(values_of(statement))
                    self.known.update(statement.results if isinstance(statement, Unpack) else ())


def verify_kernel(kernel: Kernel, any_block: bool = False) -> Kernel:
    """A GPU holds only blocks whose sizes are powers of two."""
    _Bound(kernel, any_block, {STEP, *(axis.id for axis in GRID)}).check_body(kernel.body)
    return kernel
