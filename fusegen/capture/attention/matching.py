"""Finds attention in Dynamo's graph, in its three spellings, and replaces what is to be generated."""

import operator
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fusegen.capture.attention import spellings
from fusegen.capture.attention.formulas import plain
from fusegen.capture.attention.masks import example_of
from fusegen.capture.attention.ops import order_of
from fusegen.capture.attention.simplify import is_attention, name_of, operands_of
from fusegen.capture.boundary.global_state import modules_in
from fusegen.capture.nodes import hint
from fusegen.capture.own_ops import own
from fusegen.torch_internals.operators import FakeTensor

HALVES = (torch.bfloat16, torch.float16)
WIDEST_HEAD = 256
LEAST_ROWS = 16  # with fewer queries or keys, most of a tile would be idle

_PRODUCTS = ("matmul", "bmm")
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_RESHAPES = ("view", "reshape")
_SCORE_OPS = {*_CASTS, *_RESHAPES, *"add sub mul div truediv neg tanh clamp where masked_fill maximum max".split()}
_SCORE_OPS |= {*"iadd isub imul itruediv gt ge lt le and or invert abs relu sigmoid exp minimum clamp_min".split()}
_ASK_SIZES = ("size", "getattr", "dim")


class Readiness(IntEnum):
    """When attention on a device is generated."""

    NEVER = 0
    IF_NEEDED = 1  # for flex_attention, behind which there is no library
    IF_FASTER = 2
    ALWAYS = 3


class AttentionSupport(NamedTuple):
    readiness: Callable[[torch.device], Readiness]
    may_draw: bool  # for dropout, other numbers than eager would


def _arguments(node: fx.Node, *names: str) -> dict[str, Any]:
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def _is_generated(tensors: list[Any], result: Tensor, is_faster: bool | None, support: AttentionSupport) -> bool:
    """For the examples of the query, key and value. `is_faster` is None if there is nothing to compare with."""
    if any(type(tensor) is not FakeTensor or tensor.dim() < 2 for tensor in tensors):
        return False
    sizes, dtype = [hint(size) for tensor in tensors for size in tensor.shape], result.dtype
    widths, lengths = ([hint(tensor.shape[dim]) for tensor in tensors] for dim in (-1, -2))
    # With few queries it is bound by reading the keys, in any precision.
    if is_decoding := lengths[0] < LEAST_ROWS and not result.requires_grad:
        del lengths[0]
    if dtype not in (*HALVES, torch.float32) or 0 in sizes or 1 in (*widths, *lengths) or max(widths) > WIDEST_HEAD:
        return False
    pays = is_faster and (dtype in HALVES or is_decoding) and min(lengths) >= LEAST_ROWS
    needed = Readiness.IF_NEEDED if is_faster is None else Readiness.IF_FASTER if pays else Readiness.ALWAYS
    return support.readiness(tensors[0].device) >= needed


def _is_probability(dropout: Any, support: AttentionSupport) -> bool:
    return isinstance(dropout, int | float) and (dropout == 0 or (0 < dropout < 1 and support.may_draw))


def _become(node: fx.Node, target: Any, *args: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", target, args, {}


def _replace_flex(call: fx.Node, support: AttentionSupport) -> None:
    *tensors, score_mod, blocks, scale, _, score_captures, mask_captures = call.args
    result = example_of(call)[0]
    if all(type(example_of(tensor)) is FakeTensor for tensor in tensors):
        is_generated = _is_generated([*map(example_of, tensors)], result, None, support)
        mods = (score_mod, score_captures), (blocks[-1], mask_captures)
        _become(call, spellings.flex, tensors, *mods, scale, result.dtype, order_of(result), is_generated)


def _replace_scaled_dot_product(call: fx.Node, support: AttentionSupport) -> None:
    """With no mask, or a causal one, the library's kernels are faster than Triton's can be."""
    tensors, result, given = operands_of(call), example_of(call), call.kwargs.get
    mask, dropout, is_causal, scale = given("attn_mask"), given("dropout_p", 0.0), given("is_causal"), given("scale")
    if not (_is_probability(dropout, support) and isinstance(scale, int | float | None) and result.dim() >= 3):
        return
    if isinstance(is_causal, fx.Node) or (mask is not None and (is_causal or type(example_of(mask)) is not FakeTensor)):
        return
    examples = [*map(example_of, tensors)]
    is_alike = all(x.dim() == result.dim() for x in examples) and hint(examples[0].shape[-3]) == hint(result.shape[-3])
    if is_alike and _is_generated(examples, result, mask is not None, support):
        settings = mask, float(dropout), bool(is_causal), scale, result.dtype, order_of(result)
        _become(call, own.scaled_dot_product.default, *tensors, *settings)


def _shape(node: Any) -> list[Any] | None:
    return [*map(plain, example_of(node).shape)] if isinstance(example_of(node), Tensor) else None


def _data_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if name_of(user) not in _ASK_SIZES or _shape(user) is not None]


def _steps_from_softmax(weights: Any) -> list[fx.Node]:
    """The softmax along rows, and the casts and dropout from it to the weights, if nothing else reads them."""
    steps: list[fx.Node] = []
    while name_of(weights) in ("softmax", "dropout", *_CASTS) and len(weights.users) == 1 and weights.args:
        steps.insert(0, weights)
        source, after = example_of(weights.args[0]), example_of(weights)
        if (
            type(source) is not FakeTensor
            or source.device != after.device
            or after.dtype not in (*HALVES, torch.float32)
        ):
            return []
        if name_of(weights) == "softmax":
            return steps if _arguments(weights, "input", "dim").get("dim") in (-1, after.dim() - 1) else []
        weights = weights.args[0]
    return []


def _is_score_op(node: fx.Node, matrix: list[Any]) -> bool:
    return name_of(node).strip("_") in _SCORE_OPS and (_shape(node) or [])[-2:] == matrix


def _reachable(start: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]], matrix: list[Any]) -> list[fx.Node]:
    """The nodes at which walks from the start leave the pointwise ops on scores."""
    seen, ends, pending = set[fx.Node](), list[fx.Node](), list(neighbours(start))
    while pending:
        if (node := pending.pop(0)) not in seen:
            seen.add(node)
            if _is_score_op(node, matrix):
                pending += neighbours(node)
            else:
                ends.append(node)
    return ends


def _first_product(softmax: fx.Node) -> fx.Node | None:
    """The product from which pointwise ops lead to the softmax, and nowhere else."""
    matrix = (_shape(softmax) or [])[-2:]
    for node in _reachable(softmax, lambda node: node.all_input_nodes, matrix):
        is_product = name_of(node) in _PRODUCTS and len(node.args) == 2 and (_shape(node) or [])[-2:] == matrix
        if is_product and _reachable(node, _data_users, matrix) == [softmax]:
            return node
    return None


def _replace_written_out(second: fx.Node, support: AttentionSupport) -> None:
    steps = _steps_from_softmax(second.args[0]) if len(second.args) == 2 and not second.kwargs else []
    dropouts = [_arguments(step, "input", "p", "training") for step in steps if name_of(step) == "dropout"]
    rates = [given.get("p", 0.5) for given in dropouts if given.get("training", given.get("train", True)) is not False]
    if not steps or rates[1:] or not _is_probability(dropout := next(iter(rates), 0.0), support):
        return
    softmax, value, dtype = steps[0], second.args[1], example_of(second).dtype
    if (first := _first_product(softmax)) is None or example_of(first).dtype is not dtype:
        return
    query, turned_key, values = map(example_of, (*first.args, value))
    if min(turned_key.dim(), values.dim()) < 2 or (_shape(second) or [])[:-1] != (_shape(softmax) or [])[:-1]:
        return
    if not first.kwargs and _is_generated([query, turned_key.mT, values], example_of(second), True, support):
        _become(first, own.score_product.default, *first.args, dtype)
        _become(second, own.softmax_product.default, softmax, value, float(dropout), dtype)
        for step in reversed(steps[1:]):
            step.graph.erase_node(step)
        # A copy, because the logits may be overwritten before the second product.
        _become(softmax, torch.ops.aten._to_copy.default, softmax.args[0])
        softmax.kwargs = {"dtype": example_of(softmax).dtype}


def generate_attention(graph: fx.Graph, support: AttentionSupport) -> None:
    for module in modules_in(graph.owning_module):
        targets = [node.target for node in module.graph.nodes]
        for node in list(module.graph.nodes):
            if name_of(node) == "flex_attention" and all(user.target is operator.getitem for user in node.users):
                _replace_flex(node, support)
            elif is_attention(node):
                _replace_scaled_dot_product(node, support)
            elif name_of(node) in _PRODUCTS:
                _replace_written_out(node, support)
        if targets != [node.target for node in module.graph.nodes]:
            module.recompile()
