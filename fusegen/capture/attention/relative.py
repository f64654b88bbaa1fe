"""Makes a large bias that is looked up by relative position into a vector, with one entry for each diagonal.

Attention then reads the vector in place, and the bias's gradient is summed into one of the same shape.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from fusegen.capture.attention.formulas import Facts, Formula, formula_of, plain
from fusegen.capture.attention.ops import order_of
from fusegen.capture.nodes import (
    Add,
    bytes_of,
    can_spell,
    example,
    hint,
    insert_with_sizes,
    is_elementwise,
    is_pure,
    is_tensor,
    is_view,
    shape_of,
    with_sources,
)
from fusegen.capture.own_ops import own
from fusegen.ir.sizes import Size, canon, contiguous_strides
from fusegen.torch_internals.operators import OpOverload, base_name

aten = torch.ops.aten

LARGE_BYTES = 2**27  # of a bias or its gradient, beyond which it is not stored

_RESHAPES = ("view", "_unsafe_view", "unsqueeze", "squeeze", "alias", "detach")
_LINEAR = (*_RESHAPES, "permute", "transpose", "clone", "_to_copy", "sum")


class _Diagonals(NamedTuple):
    """Diagonal number `j - i + rows - 1` holds the element (i, j)."""

    rows: Size
    cols: Size
    lines: dict[fx.Node, tuple[int, Size]]  # the slope and the start, of values that are linear in that number
    steps: list[fx.Node]  # in order, from those to the positions in the table

    @property
    def count(self) -> Size:
        return canon(self.rows + self.cols - 1)


def _sides(node: fx.Node) -> list[Size]:
    return [size for size in shape_of(node) if size != 1]


def _formulas(positions: fx.Node) -> dict[fx.Node, Formula | None]:
    found: dict[fx.Node, Formula | None] = {}
    for node in with_sources([positions], lambda node: is_tensor(node) and isinstance(node.target, OpOverload)):
        if all(found.get(source) for source in filter(is_tensor, node.all_input_nodes)):
            given = fx.map_arg((node.args, node.kwargs), lambda arg: found.get(arg) or plain(example(arg)))
            found[node] = formula_of(node.target, example(node), *given)
    return found


def _line(formula: Formula, rows: Size, cols: Size) -> tuple[int, Size] | None:
    facts = Facts()
    i, j = facts.below(rows), facts.below(cols)
    coords = iter((i, j))
    try:
        element = formula.at(facts, [0 if size == 1 else next(coords) for size in formula.shape])
    except (RecursionError, RuntimeError, OverflowError):  # too long a chain, or a constant beyond its type
        return None
    if formula.dtype is not torch.int64 or element is None:
        return None
    slope = sympy.diff(element, j)
    start = sympy.expand(element - slope * (j - i + rows - 1))
    return (int(slope), canon(start)) if slope.is_Integer and not start.has(i, j) else None


def _diagonals_of(positions: fx.Node) -> _Diagonals | None:
    """If the positions are a matrix, and provably a function of its column less its row."""
    sides, formulas = _sides(positions), _formulas(positions)
    if len(sides) != 2 or not can_spell(positions.graph, sides):
        return None
    lines, steps, pending = dict[fx.Node, tuple[int, Size]](), set[fx.Node](), [positions]
    while pending:
        if (node := pending.pop()) in steps or node in lines or not is_tensor(node) or not _sides(node):
            continue
        if _sides(node) != sides:
            return None
        if (formula := formulas.get(node)) and (line := _line(formula, *sides)) and can_spell(node.graph, line):
            lines[node] = line
        elif is_elementwise(node) or (base_name(node.target) in _RESHAPES and node.target is not aten.view.dtype):
            steps.add(node)
            pending += node.all_input_nodes
        else:
            return None
    return _Diagonals(sides[0], sides[1], lines, sorted(steps)) if lines else None


def _on_diagonals(add: Add, positions: fx.Node, diagonals: _Diagonals) -> fx.Node:
    """The same ops on one element of each diagonal. Every value keeps its rank, on which type promotion depends."""
    made: dict[fx.Node, fx.Node] = {}
    for node in (*diagonals.lines, *diagonals.steps):
        shape = [*[1] * (example(node).dim() - 1), diagonals.count]
        if node in diagonals.lines:
            slope, start = diagonals.lines[node]
            numbers = add(aten.arange.default, diagonals.count, device=example(node).device)
            value = add(aten.add.Tensor, add(aten.mul.Tensor, numbers, slope), start)
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: made.get(arg, arg))
            value = add(node.target, *args, **kwargs) if is_elementwise(node) else args[0]
        made[node] = add(aten.view.default, value, shape)
    return add(aten.view.default, made[positions], [diagonals.count])


def _positions_of(node: fx.Node) -> tuple[fx.Node, int] | None:
    """Of a look-up or of its gradient: the index tensor, and where its dimensions start among the values'."""
    is_plain_gradient = node.target is aten.embedding_dense_backward.default and not node.args[4]
    if node.target is aten.embedding.default or is_plain_gradient:
        return node.args[1], 0
    if node.target is aten.index.Tensor or (node.target is aten.index_put.default and node.args[3:] == (True,)):
        *skipped, last = node.args[1]
        if last and not any(skipped) and example(last).dtype in (torch.int32, torch.int64):
            return last, len(skipped)
    return None


def _copy_in_order(add: Add, x: fx.Node, order: Sequence[int]) -> fx.Node:
    copy = add(aten.clone.default, add(aten.permute.default, x, order), memory_format=torch.contiguous_format)
    return add(aten.permute.default, copy, [order.index(dim) for dim in range(len(order))])


def _spread(add: Add, vector: fx.Node, dim: int, diagonals: _Diagonals) -> fx.Node:
    """With rows and columns in the place of that dimension, which is made the innermost in memory."""
    shape = shape_of(vector)
    vector = _copy_in_order(add, vector, [*(d for d in range(len(shape)) if d != dim), dim])
    strides = contiguous_strides([*shape[:dim], *shape[dim + 1 :], shape[dim]])[:-1]
    sizes = [*shape[:dim], diagonals.rows, diagonals.cols, *shape[dim + 1 :]]
    windows = add(aten.as_strided.default, vector, sizes, [*strides[:dim], 1, 1, *strides[dim:]])
    return add(aten.flip.default, windows, [dim])


def _linear_operand(node: fx.Node) -> fx.Node | None:
    """The operand in which it is linear, for the ops that bring the scores' gradient to a bias."""
    name = base_name(node.target)
    if name == "where":
        others = [x for x in node.args[1:] if x.target is not aten.scalar_tensor.default or x.args != (0,)]
        return others[0] if len(others) == 1 else None
    is_masked = node.target is aten.masked_fill.Scalar and node.args[2] == 0
    return node.args[0] if (name in _LINEAR or is_masked) and example(node.args[0]).is_floating_point() else None


def _terms(add: Add, grad: fx.Node) -> list[fx.Node]:
    """One for each layer that shares the bias, since a kernel works out the scores of only one."""
    if grad.target is aten.add.Tensor and not grad.kwargs and grad.all_input_nodes == [*grad.args]:
        is_alike = all((shape_of(x), example(x).dtype) == (shape_of(grad), example(grad).dtype) for x in grad.args)
        return [term for x in grad.args for term in _terms(add, x)] if is_alike else [grad]
    if not (operand := _linear_operand(grad)) or not (terms := _terms(add, operand))[1:]:
        return [grad]
    terms = [_copy_in_order(add, term, order_of(example(operand))) for term in terms]  # so that views still apply
    return [add(grad.target, *(term if x is operand else x for x in grad.args), **grad.kwargs) for term in terms]


def _summed(add: Add, grad: fx.Node, positions: fx.Node, dim: int, diagonals: _Diagonals) -> fx.Node:
    """Along each diagonal, in float32."""
    shape, like, rank = shape_of(grad), example(grad), example(positions).dim()
    others, dtype = [*shape[:dim], *shape[dim + rank :]], torch.promote_types(like.dtype, torch.float32)
    i, j = (add(aten.arange.default, size, device=like.device) for size in (diagonals.rows, diagonals.cols))
    numbers = add(aten.add.Tensor, add(aten.sub.Tensor, j, add(aten.unsqueeze.default, i, 1)), diagonals.rows - 1)
    indices = [*[None] * len(others), add(aten.view.default, numbers, shape_of(positions))]
    order = [*range(dim), *range(dim + rank, len(shape)), *range(dim, dim + rank)]
    total = add(aten.zeros.default, [*others, diagonals.count], dtype=dtype, device=like.device)
    is_stored = hint(like.numel()) * dtype.itemsize <= LARGE_BYTES or torch.are_deterministic_algorithms_enabled()
    for term in [grad] if is_stored else _terms(add, grad):
        term = add(aten._to_copy.default, add(aten.permute.default, term, order), dtype=dtype)
        total = add(aten._unsafe_index_put.default, total, indices, term, True)
    total = add(aten.permute.default, total, [*range(dim), len(others), *range(dim, len(others))])
    return add(aten._to_copy.default, total, dtype=like.dtype)


def _replace(node: fx.Node, positions: fx.Node, dim: int, diagonals: _Diagonals) -> None:
    add = functools.partial(insert_with_sizes, node)
    new: dict[fx.Node, Any] = {positions: _on_diagonals(add, positions, diagonals)}
    grad = {aten.embedding_dense_backward.default: node.args[0], aten.index_put.default: node.args[-2]}.get(node.target)
    if grad:
        gathered = *shape_of(node)[:dim], *shape_of(positions), *shape_of(node)[dim + 1 :]
        if shape_of(grad) != gathered or not example(grad).is_floating_point():  # a scatter of the program's own
            return
        new[grad] = _summed(add, grad, positions, dim, diagonals)
    result = add(node.target, *fx.map_arg(node.args, lambda arg: new.get(arg, arg)), **node.kwargs)
    if not grad:
        result = add(aten.view.default, _spread(add, result, dim, diagonals), shape_of(node))
        result = _copy_in_order(add, result, order_of(example(node)))
    node.replace_all_uses_with(result)
    for source in reversed(with_sources([node], is_pure)):
        if not source.users:
            source.graph.erase_node(source)


def _is_large_bias(look_up: fx.Node, positions: fx.Node) -> bool:
    """Its gradient would be stored in float32."""
    values = example(look_up)
    return values.is_floating_point() and max(bytes_of(positions), hint(values.numel()) * 4) > LARGE_BYTES


def look_up_by_diagonal(graph: fx.Graph) -> None:
    calls = graph.find_nodes(op="call_function", target=own.attend.default)
    logits = with_sources((call.args[0] for call in calls), lambda node: is_view(node) or is_elementwise(node))
    for look_up in sorted({source for node in logits for source in node.all_input_nodes}):
        found = look_up.users and _positions_of(look_up)  # an earlier turn may have replaced it
        if found and _is_large_bias(look_up, found[0]) and (diagonals := _diagonals_of(found[0])):
            for node in [user for user in found[0].users if _positions_of(user) == found]:
                if node.args[0] is not found[0]:  # as a table, the positions must stay whole
                    _replace(node, *found, diagonals)
