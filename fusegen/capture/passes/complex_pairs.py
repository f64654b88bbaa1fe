"""Rewrites complex ops as real ops on (real, imaginary) pairs, which fuse.

A complex tensor that is returned, or that an op without a rule reads, is left to ATen with all that leads to it. So no
complex tensor is ever put together again, and those that the caller sees have eager's strides and aliasing.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from fusegen.capture.nodes import contiguous, example, hint, insert, is_tensor, is_view

aten = torch.ops.aten

Pair = tuple[Any, Any]  # two nodes of one shape, or two numbers
Call = Callable[..., fx.Node]  # adds a node

_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_ON_NUMBERS = {aten.add.Tensor: operator.add, aten.sub.Tensor: operator.sub, aten.mul.Tensor: operator.mul}


def _is_complex(node: fx.Node) -> bool:
    return is_tensor(node) and example(node).is_complex()


def _arithmetic(call: Call, op: Any, a: Any, b: Any) -> Any:
    if isinstance(a, fx.Node):
        return call(op, a, b)
    return call(op, b, a) if isinstance(b, fx.Node) else _ON_NUMBERS[op](a, b)  # a difference never mixes the two


def _multiply(call: Call, z: Pair, w: Pair) -> Pair:
    ac, ad, bc, bd = (_arithmetic(call, aten.mul.Tensor, x, y) for x in z for y in w)
    return _arithmetic(call, aten.sub.Tensor, ac, bd), _arithmetic(call, aten.add.Tensor, ad, bc)


def _add(call: Call, z: Pair, w: Pair, alpha: complex = 1, sign: int = 1) -> Pair:
    """Eager multiplies by alpha even if it is 1, so an infinity in one part of `w` makes the other NaN."""
    scaled = _multiply(call, w, (sign * alpha.real, sign * alpha.imag))
    return _arithmetic(call, aten.add.Tensor, z[0], scaled[0]), _arithmetic(call, aten.add.Tensor, z[1], scaled[1])


def _complex(call: Call, real: Pair, imaginary: Pair) -> Pair:
    a, b = real[0], imaginary[0]
    ones = [call(aten.full_like.default, part, 1) for part in (a, b)]  # to broadcast, whatever the sizes are
    return call(aten.mul.Tensor, a, ones[1]), call(aten.mul.Tensor, b, ones[0])


def _polar(call: Call, radius: Pair, angle: Pair) -> Pair:
    cos, sin = call(aten.cos.default, angle[0]), call(aten.sin.default, angle[0])
    return call(aten.mul.Tensor, radius[0], cos), call(aten.mul.Tensor, radius[0], sin)


def _sign(call: Call, z: Pair) -> Pair:
    length = call(aten.hypot.default, *z)
    divisor = call(aten.masked_fill.Scalar, length, call(aten.eq.Scalar, length, 0), 1)
    return call(aten.div.Tensor, z[0], divisor), call(aten.div.Tensor, z[1], divisor)


# Each operand arrives as a pair of the result's precision. As in eager, a real one has an imaginary part of zero.
_FORMULAS: dict[Any, Callable[..., Pair]] = {
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _multiply),
    aten.add.Tensor: _add,
    aten.sub.Tensor: functools.partial(_add, sign=-1),
    aten._conj.default: lambda call, z: (z[0], call(aten.neg.default, z[1])),
    aten._to_copy.default: lambda call, z, **_: z,
    aten.complex.default: _complex,
    aten.polar.default: _polar,
    aten.sgn.default: _sign,  # in the gradient of polar
}
# These do the same to each part.
_INDEXING = {aten.index.Tensor, aten.index_select.default, aten.gather.default, aten.index_put.default}
_RESHAPES = {aten.view.default, aten._unsafe_view.default}
_PARTWISE = {
    *_INDEXING, *_RESHAPES, aten.alias.default, aten.detach.default, aten.clone.default, aten.expand.default,
    aten.permute.default, aten.transpose.int, aten.t.default, aten.unsqueeze.default, aten.squeeze.dim,
    aten.squeeze.dims, aten.slice.Tensor, aten.select.int, aten.slice_backward.default, aten.select_backward.default,
    aten.cat.default, aten.stack.default, aten.neg.default, aten.sum.default, aten.sum.dim_IntList,
    aten.new_zeros.default,
}  # fmt: skip


def _has_rule(node: fx.Node) -> bool:
    if node.target in (aten.view_as_real.default, aten.sym_size.int):
        return _is_complex(node.args[0])
    if not (node.all_input_nodes and _is_complex(node)):
        return False
    result, given = example(node), [source.meta.get("val") for source in node.all_input_nodes]
    tensors = [result, *(value for value in given if isinstance(value, torch.Tensor))]
    for t in tensors:
        is_plain = t.layout is torch.strided and t.device == result.device and not t.is_neg()
        if not is_plain or (t.is_complex() and t.dtype not in _REAL) or free_unbacked_symbols(t):
            return False
    if node.target in _PARTWISE:
        return node.target in _INDEXING or all(t.dtype is result.dtype for t in tensors)
    is_formula = node.target in _FORMULAS or node.target is aten.view_as_complex.default
    return is_formula and len(tensors) == len(given) + 1  # no symbolic number is among the operands


def _owner(z: fx.Node) -> fx.Node:
    while _is_complex(z) and is_view(z):
        z = z.args[0]
    return z


def _memory_order(z: fx.Node) -> list[int]:
    return sorted(range(example(z).dim()), key=lambda dim: -hint(example(z).stride(dim)))


def _spans(z: fx.Node, owner: fx.Node) -> bool:
    """Whether the view has each of its owner's elements once, so that a new tensor can have its strides."""
    is_as_large = statically_known_true(example(z).numel() == example(owner).numel())
    return is_as_large and example(z).permute(_memory_order(z)).is_contiguous()


def _rewritable(graph: fx.Graph) -> list[fx.Node]:
    chosen = dict.fromkeys(filter(_has_rule, graph.nodes))
    viewed: dict[fx.Node, set[fx.Node]] = defaultdict(set)  # the views of each tensor that are read as real
    for node in graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        viewed[_owner(node.args[0])].add(node.args[0])

    def may_go(node: fx.Node) -> bool:
        if _is_complex(node):
            return all(user in chosen for user in node.users)
        z, owner = node.args[0], _owner(node.args[0])
        if node.target is aten.sym_size.int:
            return z in chosen
        return owner in chosen and _is_complex(owner) and viewed[owner] == {z} and _spans(z, owner)

    count = None
    while count != (count := len(chosen)):
        for node in reversed(list(chosen)):
            if not may_go(node):
                del chosen[node]
    return list(chosen)


def _parts(call: Call, interleaved: fx.Node) -> Pair:
    return call(aten.select.int, interleaved, -1, 0), call(aten.select.int, interleaved, -1, 1)


def _read(call: Call, z: fx.Node) -> Pair:
    """The parts of a tensor that ATen made. With the conjugate bit, its memory holds the opposite imaginary part."""
    if example(z).is_conj():
        return _FORMULAS[aten._conj.default](call, _read(call, call(aten._conj.default, z)))
    # An input's bit is guarded, but tracing may miss one that an op sets. Without the bit, resolving it does nothing.
    z = z if z.op == "placeholder" else call(aten.resolve_conj.default, z)
    return _parts(call, call(aten.view_as_real.default, z))


def _interleaved(call: Call, pair: Pair, order: list[int]) -> fx.Node:
    stacked = call(aten.stack.default, [call(aten.permute.default, part, order) for part in pair], -1)
    return call(aten.permute.default, contiguous(call, stacked), [*map(order.index, range(len(order))), len(order)])


def _operand(call: Call, arg: Any, pairs: dict[fx.Node, Pair], dtype: torch.dtype) -> Pair:
    if not isinstance(arg, fx.Node):
        return float(arg.real), float(arg.imag)
    parts = pairs[arg] if _is_complex(arg) else (arg, call(aten.full_like.default, arg, 0))
    a, b = (x if example(x).dtype is dtype else call(aten._to_copy.default, x, dtype=dtype) for x in parts)
    return a, b


def _pair_of(call: Call, node: fx.Node, pairs: dict[fx.Node, Pair]) -> Pair:
    dtype = _REAL[example(node).dtype]
    if node.target is aten.view_as_complex.default:
        return _parts(call, node.args[0])
    if node.target in _FORMULAS:
        return _FORMULAS[node.target](call, *(_operand(call, arg, pairs, dtype) for arg in node.args), **node.kwargs)

    def part(which: int) -> fx.Node:
        first, *others = fx.map_arg(node.args, lambda arg: pairs[arg][which] if arg in pairs else arg)
        first = contiguous(call, first) if node.target in _RESHAPES else first  # a part has strides of its own
        return call(node.target, first, *others, **{k: dtype if k == "dtype" else v for k, v in node.kwargs.items()})

    return part(0), part(1)


def split_complex(graph: fx.Graph) -> None:
    nodes = _rewritable(graph)
    pairs: dict[fx.Node, Pair] = {}
    joined: dict[fx.Node, fx.Node] = {}
    for node in nodes:
        call, z = functools.partial(insert, node), node.args[0]
        pairs |= {arg: _read(call, arg) for arg in filter(_is_complex, node.all_input_nodes) if arg not in pairs}
        if _is_complex(node):
            pairs[node] = _pair_of(call, node, pairs)
        elif node.target is aten.sym_size.int:
            node.replace_all_uses_with(call(node.target, pairs[z][0], node.args[1]))
        else:
            joined[z] = joined.get(z) or _interleaved(call, pairs[z], _memory_order(z))
            node.replace_all_uses_with(joined[z])
    for node in reversed(nodes):
        graph.erase_node(node)
