"""Finds attention in Dynamo's graph, in its three spellings, and replaces what is to be generated."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fusegen.capture.attention.calls import example_of, is_plain_tensor, name_of, shape_of
from fusegen.capture.attention.einsum import as_matmul
from fusegen.capture.attention.flex import flex, unit_of_statistics
from fusegen.capture.attention.ops import order_of
from fusegen.capture.attention.simplify import is_attention, operands_of
from fusegen.capture.attention.softmax import CASTS, Softmax, softmax_beneath
from fusegen.capture.boundary.global_state import makes_dual_tensors, modules_in
from fusegen.capture.nodes import hint
from fusegen.capture.own_ops import own
from fusegen.torch_internals.operators import FakeTensor
from fusegen.torch_internals.tensors import is_overwritten

HALVES = (torch.bfloat16, torch.float16)
WIDEST_HEAD = 256  # that leaves room for tiles of a good size
WIDEST_HALF_HEAD, LARGE_SCORES = 1024, 2**29  # a wider head is generated only in place of so many scores
LEAST_ROWS = 16  # with fewer queries or keys, most of a tile would be idle

_PRODUCTS = ("matmul", "bmm")
_RESHAPES = ("view", "reshape")
_SCORE_OPS = {*CASTS, *_RESHAPES, *"add sub mul div truediv neg tanh clamp where masked_fill maximum max".split()}
_SCORE_OPS |= {*"iadd isub imul itruediv gt ge lt le and or invert abs relu sigmoid exp minimum clamp_min".split()}
_ASK_SIZES = ("size", "getattr", "dim")


class Readiness(IntEnum):
    """When attention on a device is generated."""

    NEVER = 0
    IF_TALL = 1  # as the next, but only with queries enough to fill a CPU's vectors
    IF_NEEDED = 2  # for flex_attention, behind which there is no library
    IF_FASTER = 3
    ALWAYS = 4


class AttentionSupport(NamedTuple):
    readiness: Callable[[torch.device], Readiness]
    may_draw: bool  # for dropout, other numbers than eager would


def _is_generated(tensors: list[Any], result: Tensor, is_faster: bool | None, support: AttentionSupport) -> bool:
    """For the examples of the query, key and value. `is_faster` is None if there is nothing to compare with."""
    if any(type(tensor) is not FakeTensor or tensor.dim() < 2 for tensor in tensors):
        return False
    sizes, dtype = [hint(size) for tensor in tensors for size in tensor.shape], result.dtype
    widths, lengths = ([hint(tensor.shape[dim]) for tensor in tensors] for dim in (-1, -2))
    # With few queries it is bound by reading the keys, in any precision.
    if is_decoding := lengths[0] < LEAST_ROWS and not result.requires_grad:
        del lengths[0]
    if dtype not in (*HALVES, torch.float32) or 0 in sizes or 1 in (*widths, *lengths):
        return False
    if max(widths) > (WIDEST_HALF_HEAD if dtype in HALVES else WIDEST_HEAD):
        return False
    pays = is_faster and (dtype in HALVES or is_decoding) and min(lengths) >= LEAST_ROWS
    pays = pays and (max(widths) <= WIDEST_HEAD or hint(result.numel()) // widths[-1] * lengths[-1] >= LARGE_SCORES)
    if is_faster is None:
        return support.readiness(tensors[0].device) >= (Readiness.IF_NEEDED if is_decoding else Readiness.IF_TALL)
    return support.readiness(tensors[0].device) >= (Readiness.IF_FASTER if pays else Readiness.ALWAYS)


def _is_probability(dropout: Any, support: AttentionSupport) -> bool:
    return isinstance(dropout, int | float) and (dropout == 0 or (0 < dropout < 1 and support.may_draw))


def _become(node: fx.Node, target: Any, *args: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", target, args, {}


def _apart_from_writes(call: fx.Node) -> None:
    """Our gradient reads operands and results that eager's may not need, and that the program may so overwrite.
    Autograd then saves copies, which cost nothing once writes have been made functional."""

    def copy_of(node: fx.Node) -> fx.Node:
        copy = node.graph.call_function(torch.clone, (node,))
        copy.meta = dict(node.meta)
        return copy

    with call.graph.inserting_before(call):
        call.args = fx.map_arg(call.args, lambda arg: copy_of(arg) if is_overwritten(example_of(arg)) else arg)
    if is_overwritten(example_of(call)):
        with call.graph.inserting_after(call):
            copy = copy_of(call)
        call.replace_all_uses_with(copy, lambda user: user is not copy)


def _replace_flex(call: fx.Node, support: AttentionSupport) -> None:
    *tensors, score_mod, block_mask, scale, kernel_options, score_captures, mask_captures = call.args
    if all(map(is_plain_tensor, tensors)):
        result, (_, _, *lists, row_block, col_block, mask_mod) = example_of(call)[0], block_mask
        mods, blocks = ((score_mod, score_captures), (mask_mod, mask_captures)), (lists[:4], (row_block, col_block))
        settings = scale, result.dtype, order_of(result), unit_of_statistics(kernel_options)
        _become(
            call,
            flex,
            tensors,
            *mods,
            blocks,
            *settings,
            _is_generated([*map(example_of, tensors)], result, None, support),
        )


def _replace_scaled_dot_product(call: fx.Node, support: AttentionSupport) -> None:
    """With no mask, or a causal one, the library's kernels are faster than Triton's can be."""
    tensors, result, given = operands_of(call), example_of(call), call.kwargs.get
    mask, dropout, is_causal, scale = given("attn_mask"), given("dropout_p", 0.0), given("is_causal"), given("scale")
    if not (_is_probability(dropout, support) and isinstance(scale, int | float | None) and result.dim() >= 3):
        return
    if isinstance(is_causal, fx.Node) or (mask is not None and (is_causal or not is_plain_tensor(mask))):
        return
    examples = [*map(example_of, tensors)]
    is_alike = all(x.dim() == result.dim() for x in examples) and hint(examples[0].shape[-3]) == hint(result.shape[-3])
    if is_alike and _is_generated(examples, result, mask is not None, support):
        settings = mask, float(dropout), bool(is_causal), scale, result.dtype, order_of(result)
        _become(call, own.scaled_dot_product.default, *tensors, *settings)
        if result.requires_grad:
            _apart_from_writes(call)


def _data_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if name_of(user) not in _ASK_SIZES or shape_of(user) is not None]


def _may_autocast(node: fx.Node) -> bool:
    result = example_of(node)
    is_switched = any("autocast" in getattr(other.target, "__name__", "") for other in node.graph.nodes)
    return result.dtype in HALVES and (is_switched or torch.is_autocast_enabled(result.device.type))


def _is_product(node: fx.Node) -> bool:
    """Of two plain tensors, which eager would not refuse for their dtypes."""
    if name_of(node) not in _PRODUCTS or len(node.args) != 2 or node.kwargs or not all(map(is_plain_tensor, node.args)):
        return False
    left, right = map(example_of, node.args)
    return min(left.dim(), right.dim()) >= 2 and (left.dtype is right.dtype or _may_autocast(node))


def _is_score_op(node: fx.Node, matrix: list[Any]) -> bool:
    return name_of(node).strip("_") in _SCORE_OPS and (shape_of(node) or [])[-2:] == matrix


def _reachable(
    start: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]], goes_on: Callable[[fx.Node], bool]
) -> list[fx.Node]:
    """The nodes at which walks from the start end."""
    seen, ends, pending = set[fx.Node](), list[fx.Node](), list(start)
    while pending:
        if (node := pending.pop(0)) not in seen:
            seen.add(node)
            if goes_on(node):
                pending += neighbours(node)
            else:
                ends.append(node)
    return ends


def _leads_only_to(product: fx.Node, softmax: Softmax) -> bool:
    matrix = (shape_of(softmax.logits) or [])[-2:]
    ends = _reachable(_data_users(product), _data_users, lambda n: n not in softmax.readers and _is_score_op(n, matrix))
    return (shape_of(product) or [])[-2:] == matrix and {*ends} == {*softmax.readers}


def _before(softmax: Softmax) -> list[fx.Node]:
    """The nodes from which pointwise ops lead to its logits."""
    matrix = (shape_of(softmax.logits) or [])[-2:]
    return _reachable([softmax.logits], lambda node: node.all_input_nodes, lambda node: _is_score_op(node, matrix))


def _replace_written_out(second: fx.Node, support: AttentionSupport) -> None:
    (weights, value), dtype = second.args, example_of(second).dtype
    softmax = softmax_beneath(weights, dtype) if weights is not value else None
    if not softmax or not _is_probability(softmax.dropout, support):
        return
    first = next((node for node in _before(softmax) if _is_product(node) and _leads_only_to(node, softmax)), None)
    if first is None or example_of(first).dtype is not dtype:
        return
    query, turned_key, values = map(example_of, (*first.args, value))
    is_alike = (shape_of(second) or [])[:-1] == (shape_of(softmax.logits) or [])[:-1]
    if is_alike and _is_generated([query, turned_key.mT, values], example_of(second), True, support):
        _become(first, own.score_product.default, *first.args, dtype)
        # Copies, because either may be overwritten before the second product.
        logits, sink = (
            x and _copy_before(softmax.readers[-1], x, softmax.dtype) for x in (softmax.logits, softmax.sink)
        )
        _become(second, own.softmax_product.default, logits, value, float(softmax.dropout), dtype, sink)
        for step in reversed(softmax.steps):
            step.graph.erase_node(step)
        for product in (first, second) if example_of(second).requires_grad else ():
            _apart_from_writes(product)


def _copy_before(reader: fx.Node, x: fx.Node, dtype: torch.dtype) -> fx.Node:
    with reader.graph.inserting_before(reader):
        copy = reader.graph.call_function(torch.ops.aten._to_copy.default, (x,), {"dtype": dtype})
    copy.meta = reader.meta | {"example_value": example_of(x).to(dtype, copy=True)}
    return copy


def _spell_einsums(graph: fx.Graph) -> None:
    """Those on either side of a softmax."""
    for node in list(graph.nodes):
        is_second = name_of(node) in ("einsum", *_PRODUCTS) and is_plain_tensor(node)
        found = [s for x in node.all_input_nodes if is_second and (s := softmax_beneath(x, example_of(node).dtype))]
        for each in dict.fromkeys(n for softmax in found for n in (*_before(softmax), node)):
            if name_of(each) == "einsum" and is_plain_tensor(each):
                as_matmul(each)


def follow_block_lists(graph: fx.Graph) -> None:
    """Eager's flex_attention reads no lists. This puts the same in plain PyTorch in its place."""
    for node in [node for node in graph.nodes if name_of(node) == "flex_attention"]:
        _replace_flex(node, AttentionSupport(lambda _: Readiness.NEVER, may_draw=False))


def generate_attention(graph: fx.Graph, support: AttentionSupport) -> None:
    has_tangents = makes_dual_tensors(graph.owning_module)
    for module in modules_in(graph.owning_module):
        targets = [node.target for node in module.graph.nodes]
        if has_tangents:
            follow_block_lists(module.graph)
        _spell_einsums(module.graph)
        for node in () if has_tangents else list(module.graph.nodes):
            if name_of(node) == "flex_attention":
                _replace_flex(node, support)
            elif is_attention(node):
                _replace_scaled_dot_product(node, support)
            elif _is_product(node):
                _replace_written_out(node, support)
        if targets != [node.target for node in module.graph.nodes]:
            module.recompile()
