"""Checks that a kernel uses only what it has bound, and that its values fit in tiles."""

from collections.abc import Iterable

from fusegen.ir.expr import WALKS, Expr, walk
from fusegen.ir.index import Axis
from fusegen.ir.kernel.statements import PROGRAM, Body, For, If, Kernel, Tile, Unpack, values_of
from fusegen.ir.verify import InvalidProgram

Bound = dict[Axis | Expr, int | None]  # axes and variables. An axis that is held has the size of its block
_OVER_WHOLE_AXES = ("read", "reduce", "scan", "dot", *WALKS)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise InvalidProgram(fault)


def _held(axes: Iterable[Axis], bound: Bound) -> set[Axis]:
    return {axis for axis in axes if bound.get(axis)}


def _check_values(roots: Iterable[Expr], bound: Bound) -> None:
    for node in walk(roots):
        _require(node.op not in _OVER_WHOLE_AXES, f"a kernel has no {node.op}")
        _require(node.op != "var" or node in bound, f"nothing binds the variable {node.data}")
        _require(node.axes <= bound.keys(), f"nothing binds {set(node.axes) - bound.keys()} for a {node.op}")
        _require(len(_held(node.axes, bound)) <= 2, f"a {node.op} has more axes than a tile")
        if node.op in ("fold", "matmul", "relabel", "fill", "spread", "inside"):
            _require(_held(node.combined_axes, bound) == node.combined_axes, f"a {node.op}'s axis is not held")
        if node.op == "matmul":
            left, right = (_held(operand.axes, bound) for operand in node.args[:2])
            is_product = len(left) == len(right) == 2 and left & right == node.combined_axes
            _require(is_product, "a matmul's operands must share its axis, and each have one more")
            _require(node.args[0].dtype is node.args[1].dtype, "a matmul's operands differ in type")
        if node.op == "relabel":
            (old,), (new,) = node.combined_axes, node.args[1].axes
            _require(bound[old] == bound[new], "a relabel's axes differ in their blocks")


def _check_scalars(roots: Iterable[Expr], bound: Bound) -> None:
    _check_values(roots := list(roots), bound)
    _require(not any(_held(root.axes, bound) for root in roots), "a range or a condition is not a scalar")


def _check_loop(loop: For, bound: Bound, kernel: Kernel) -> None:
    _check_scalars((loop.start, loop.stop), bound)
    _check_values((carry.start for carry in loop.carries), bound)
    _require(loop.axis not in bound, f"the loop over {loop.name} hides another binding")
    inside = _check_body(loop.body, bound | dict.fromkeys((loop.axis, *(c.var for c in loop.carries))), kernel)
    _check_values((carry.next for carry in loop.carries), inside)
    for carry in loop.carries:
        is_alike = all(part.dtype is carry.var.dtype and _held(part.axes, inside) <= carry.var.axes for part in carry)
        _require(is_alike and carry.result.axes == carry.var.axes, f"{carry.var.data} changes its type or its axes")


def _check_body(body: Body, outer: Bound, kernel: Kernel) -> Bound:
    bound = dict(outer)
    for statement in body:
        if isinstance(statement, For):
            _check_loop(statement, bound, kernel)
            bound |= dict.fromkeys(carry.result for carry in statement.carries)
        elif isinstance(statement, If):
            _check_scalars([statement.condition], bound)
            for branch in (statement.then, statement.otherwise):
                _check_body(branch, bound, kernel)
        elif isinstance(statement, Tile):
            axis, size = statement.axis, statement.size
            _check_scalars(values_of(statement), bound)
            _require(size is None or (axis in kernel.order and size.bit_count() == 1), f"{axis} cannot be held")
            _require(axis not in bound or (size and bound[axis]), f"only a block may hide another binding of {axis}")
            # Variables along the axis belong to its earlier block.
            bound = {key: n for key, n in bound.items() if not (isinstance(key, Expr) and axis in key.axes)}
            bound[axis] = size
        else:
            _check_values(values_of(statement), bound)
            bound |= dict.fromkeys(statement.results if isinstance(statement, Unpack) else ())
    return bound


def verify_kernel(kernel: Kernel) -> Kernel:
    _check_body(kernel.body, {PROGRAM: None}, kernel)
    return kernel
