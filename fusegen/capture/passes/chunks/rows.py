"""Follows a product's rows through ATen's ops: which dimensions of a result they are, if the op keeps them apart."""

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import fx

from fusegen.capture.nodes import example, is_elementwise, is_pure, shape_of
from fusegen.capture.own_ops import own
from fusegen.ir.sizes import Size, canon, product
from fusegen.torch_internals.operators import named_arguments

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.addmm.default)
PERMUTES = (aten.t.default, aten.transpose.int, aten.permute.default)
# Their results for chunks of the reduced dimension can be merged.
MERGED = (aten.sum.dim_IntList, aten.amax.default, aten.amin.default, aten.logsumexp.default, own.softmax_stats.default)
REDUCTIONS = (*MERGED, aten.mean.dim, aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim)
# Each works along its argument `dim`, and treats the other dimensions as a batch.
_ALONG = {
    *REDUCTIONS,
    *(
        op.default
        for op in (aten.gather, aten.scatter_add, aten.slice_backward, aten.cumsum, aten.topk, aten.linalg_vector_norm)
    ),
    *(aten.scatter.src, aten.scatter.value, aten.slice.Tensor, aten.var.correction, aten.var_mean.correction),
}
# Each only reshapes, if it keeps the number of elements.
_RESHAPES = {
    *(op.default for op in (aten.view, aten._unsafe_view, aten.unsqueeze, aten.alias, aten.detach, aten.expand)),
    *(aten.squeeze.dim, aten.squeeze.dims, aten.select.int, aten.select_backward.default),
    *(aten.slice.Tensor, aten.slice_backward.default),
}


class Rows(NamedTuple):
    """Where they lie in a tensor. In a chunk, the first of these dimensions has all its rows, and the others size 1."""

    dims: tuple[int, ...]  # the slowest first
    sizes: tuple[Size, ...]
    # If the tensor lacks some rows: the sizes that it was sliced from, which of them, and the margins that it lost.
    cut: tuple[tuple[Size, ...], int, int, int] | None = None

    def shifted(self, by: int) -> "Rows":
        return self._replace(dims=tuple(dim + by for dim in self.dims))


class Step(NamedTuple):
    given: Rows  # in the operands, once those are broadcast
    made: Rows | None  # in the result. None if it combines the rows


def is_reshape(node: fx.Node) -> bool:
    return node.target in _RESHAPES and product(shape_of(node)) == product(shape_of(node.args[0]))


def dims_of(node: fx.Node) -> list[int]:
    """Those that a reduction or the like works along."""
    dims, rank = named_arguments(node.target, node.args, node.kwargs).get("dim"), example(node.args[0]).dim()
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]


def picks_one(gather: fx.Node) -> bool:
    """Of each line of floats."""
    lines = tuple(1 if dim in dims_of(gather) else size for dim, size in enumerate(shape_of(gather.args[0])))
    return shape_of(gather) == lines and example(gather).is_floating_point()


def works_apart(node: fx.Node, rows: Rows) -> bool:
    """True for an op along other dimensions than those, all of whose tensors have every row."""
    if node.target is aten.constant_pad_nd.default:
        return not any(node.args[1][2 * (example(node).dim() - 1 - max(rows.dims)) :])
    if node.target not in _ALONG or not set(rows.dims).isdisjoint(dims_of(node)):
        return False
    shapes = (shape_of(source) for source in node.all_input_nodes if isinstance(example(source), torch.Tensor))
    return all(len(shape) > max(rows.dims) and tuple(shape[d] for d in rows.dims) == rows.sizes for shape in shapes)


def _reshaped(rows: Rows, old: Sequence[Size], new: Sequence[Size]) -> Rows | None:
    """Neighbouring dimensions of rows may be joined or divided, but not mixed with others."""
    spans: list[list[Size]] = []  # the number of elements before each run of row dimensions, and with it
    for dim in rows.dims:
        start, stop = product(old[:dim]), product(old[: dim + 1])
        spans[-1:] = [[spans[-1][0], stop]] if spans and spans[-1][1] == start else [*spans[-1:], [start, stop]]
    marks, dims = [product(new[:count]) for count in range(len(new) + 1)], list[int]()
    for start, stop in spans:
        if start not in marks or stop not in marks:
            return None
        dims += (dim for dim in range(marks.index(start), marks.index(stop)) if new[dim] != 1)
    return Rows(tuple(dims), tuple(new[dim] for dim in dims), rows.cut)


def _permuted(node: fx.Node, rows: Rows) -> Rows:
    order = [*range(rank := example(node).dim())]
    if node.target is aten.permute.default:
        order = [dim % rank for dim in node.args[1]]
    else:
        first, second = node.args[1:] or (0, -1)
        order[first], order[second] = order[second], order[first]
    return rows._replace(dims=tuple(map(order.index, rows.dims)))


def _sliced(node: fx.Node, rows: Rows) -> Rows | None:
    """Through a slice of the rows, as of logits that are shifted against their labels, or through its gradient."""
    named, (dim,) = named_arguments(node.target, node.args, node.kwargs), dims_of(node)
    is_gradient, place = node.target is aten.slice_backward.default, rows.dims.index(dim)
    new = tuple(shape_of(node)[each] for each in rows.dims)
    (whole, part), before = (new, rows.sizes) if is_gradient else (rows.sizes, new), named["start"] or 0
    if named["step"] != 1 or type(before) is not int or before < 0 or part[place] == 1:
        return None
    if type(after := canon(whole[place] - part[place] - before)) is not int:
        return None
    cuts = None, (whole, place, before, after)
    return Rows(rows.dims, new, cuts[not is_gradient]) if rows.cut == cuts[is_gradient] else None


def _of_product(node: fx.Node, known: Mapping[fx.Node, Rows]) -> Step | None:
    left, right = (known.get(operand) for operand in node.args)
    if (left and left.dims == (0,) and not right) or (right and right.dims == (1,) and not left):
        return Step(kept := left or right, kept)  # type: ignore[arg-type]
    turned = {rows._replace(dims=()) for rows in (left, right) if rows}
    is_inner = (not left or left.dims == (1,)) and (not right or right.dims == (0,))
    return Step(rows, None) if is_inner and len(turned) == 1 and not (rows := turned.pop()).cut else None


def step_of(node: fx.Node, known: Mapping[fx.Node, Rows]) -> Step | None:
    """For a node that reads a tensor whose rows are known. None if it cannot run a chunk at a time."""
    inside, op = [source for source in node.all_input_nodes if source in known], node.target
    rows = known[inside[0]]
    if op is operator.getitem:
        return Step(rows, rows)
    if not is_pure(node) or op is aten.mm.default:
        return _of_product(node, known) if is_pure(node) else None
    if op in PERMUTES or is_reshape(node):
        made = _permuted(node, rows) if op in PERMUTES else _reshaped(rows, shape_of(inside[0]), shape_of(node))
        return made and Step(rows, made)
    if op is aten.expand.default or (is_elementwise(node) and example(node).device == example(inside[0]).device):
        rows, *others = {known[source].shifted(example(node).dim() - example(source).dim()) for source in inside}
        return None if others else Step(rows, rows)
    if any(known[source] != rows for source in inside):
        return None
    if works_apart(node, rows):
        dropped = dims_of(node) if len(shape_of(node)) < len(shape_of(node.args[0])) else ()
        return Step(rows, rows._replace(dims=tuple(dim - sum(each < dim for each in dropped) for dim in rows.dims)))
    if op in (aten.slice.Tensor, aten.slice_backward.default):
        return (made := _sliced(node, rows)) and Step(rows, made)
    if op is aten.gather.default and inside == [node.args[0]] and picks_one(node):
        return Step(rows, None) if (*dims_of(node),) == rows.dims and not rows.cut else None
    is_total = op in MERGED and sorted(dims_of(node)) == sorted(rows.dims) and not rows.cut
    is_wide = op is own.softmax_stats.default or (is_total and example(node).dtype.itemsize >= 4)
    return Step(rows, None) if is_total and is_wide and len(shape_of(node)) == len(shape_of(inside[0])) else None
