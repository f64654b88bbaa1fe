"""A broadcast multiplication that is then summed is a batch of matrix products, if it has rows, columns and depth."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusegen.capture.boundary.global_state import allows_tf32
from fusegen.capture.nodes import example, extents, hint, insert

aten = torch.ops.aten

LEAST_SIDE = 16  # with fewer rows, columns or terms, a reduction does as well, and fuses more
LEAST_TERMS = 2**22  # in all. Fewer take less time than the launches that a product may add


def _varies(tensor: Tensor, dim: int) -> bool:
    """The dimension counts from the end."""
    return -dim <= tensor.dim() and hint(extents(tensor)[dim]) > 1 and hint(tensor.stride(dim)) != 0


def _size(user: fx.Node, x: fx.Node, dims: Sequence[int]) -> Any:
    """The product of those extents."""
    shape = example(x).shape
    known = math.prod(shape[dim] for dim in dims if type(shape[dim]) is int)
    symbols = [insert(user, aten.sym_size.int, x, dim % len(shape)) for dim in dims if type(shape[dim]) is not int]
    return functools.reduce(lambda a, b: insert(user, operator.mul, a, b), [*symbols, *[known] * (known > 1)] or [1])


def _matrices(user: fx.Node, x: fx.Node, batch: list[int], rows: list[int], cols: list[int]) -> fx.Node:
    """Where a copy is needed, it runs through memory the way that the tensor does."""
    like = example(x)
    if min(hint(like.stride(dim)) for dim in rows) < min(hint(like.stride(dim)) for dim in cols):
        return insert(user, aten.transpose.int, _matrices(user, x, batch, cols, rows), 1, 2)
    shape, order = [_size(user, x, dims) for dims in (batch, rows, cols)], [*batch, *rows, *cols]
    repeated = [dim for dim in range(-like.dim(), 0) if dim not in order]
    x = insert(user, aten.permute.default, x, [dim % like.dim() for dim in (*repeated, *order)])
    for _ in repeated:
        x = insert(user, aten.select.int, x, 0, 0)
    x = insert(user, aten.clone.default, x, memory_format=torch.contiguous_format)
    return insert(user, aten.view.default, x, shape)


def _roles(total: fx.Node, left: Tensor, right: Tensor) -> list[list[int]] | None:
    """The dimensions of the batch, the rows, the columns and the terms."""
    shape, roles = extents(example(total.args[0])), [list[int]() for _ in range(4)]
    summed = {dim % len(shape) - len(shape) for dim in total.args[1]}
    wanted = [(True, True, False), (True, False, False), (False, True, False), (True, True, True)]
    for dim in (dim for dim in range(-len(shape), 0) if type(shape[dim]) is not int or shape[dim] != 1):
        if (role := (_varies(left, dim), _varies(right, dim), dim in summed)) not in wanted:
            return None
        roles[wanted.index(role)].append(dim)
    sides = [math.prod(hint(shape[dim]) for dim in dims) for dims in roles]
    return roles if min(sides[1:]) >= LEAST_SIDE and math.prod(sides) >= LEAST_TERMS else None


def _is_exact_enough(result: Tensor) -> bool:
    """TF32 is for the products that the user wrote as such."""
    return result.dtype.is_floating_point and not (result.dtype is torch.float32 and allows_tf32())


def find_summed_products(graph: fx.Graph) -> None:
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        terms, result = total.args[0], example(total)
        if (
            terms.target is not aten.mul.Tensor
            or len(terms.users) > 1
            or not total.args[1]
            or not result.is_contiguous()
        ):
            continue
        left, right = terms.args
        if not isinstance(right, fx.Node) or not all(isinstance(example(x), Tensor) for x in terms.args):
            continue
        is_plain = all(example(x).dtype is result.dtype and example(x).device == result.device for x in terms.args)
        is_plain &= example(terms).dim() >= 3
        if not (is_plain and _is_exact_enough(result) and (roles := _roles(total, example(left), example(right)))):
            continue
        batch, rows, cols, inner = roles
        operands = _matrices(total, left, batch, rows, inner), _matrices(total, right, batch, inner, cols)
        sizes = {dim: _size(total, right if dim in cols else left, [dim]) for dim in (*batch, *rows, *cols)}
        product = insert(total, aten.view.default, insert(total, aten.bmm.default, *operands), [*sizes.values()])
        product = insert(total, aten.permute.default, product, [[*sizes].index(dim) for dim in sorted(sizes)])
        product = insert(total, aten.clone.default, product, memory_format=torch.contiguous_format)
        for dim in (dim for dim, extent in enumerate(result.shape) if type(extent) is int and extent == 1):
            product = insert(total, aten.unsqueeze.default, product, dim)
        total.replace_all_uses_with(product)
        graph.erase_node(total)
        graph.erase_node(terms)
