"""Simplifies calls of scaled_dot_product_attention in Dynamo's graph, before a kernel is chosen for them.

The fastest kernels take no mask, and read grouped heads where they lie.
"""

from typing import Any

import torch
from torch import Tensor, fx

from fusegen.capture.attention.calls import example_of, name_of
from fusegen.capture.attention.formulas import plain
from fusegen.capture.attention.masks import Masks, classify
from fusegen.capture.boundary.global_state import makes_dual_tensors, modules_in
from fusegen.torch_internals.operators import FakeTensor

_ATTENTION = (
    torch.nn.functional.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_RESHAPES = ("reshape", "view", "flatten")
# Ops that mutate nothing, and so may come between the repeat of the heads and the attention call.
_HARMLESS = {*_RESHAPES, *"getitem expand unsqueeze transpose contiguous repeat_interleave size item".split()}


def simplify_attention(graph: fx.Graph) -> None:
    """Drop masks that are provably causal or let everything through, and copies of grouped heads."""
    modules = modules_in(graph.owning_module)
    nodes = [node for module in modules for node in module.graph.nodes]
    calls = [node for node in nodes if is_attention(node)]
    if not calls or makes_dual_tensors(graph.owning_module):
        return
    for call in calls:
        call.args, call.kwargs = call.args[:3], {**dict(zip(_PARAMETERS[3:], call.args[3:])), **call.kwargs}
    if any(call.kwargs.get("attn_mask") is not None for call in calls):
        _drop_masks(graph.owning_module, Masks())
    # The program may choose a kernel that needs the copy.
    if not any("sdp" in getattr(node.target, "__name__", "") for node in nodes):
        for call in calls:
            _share_heads(call)
    for module in modules:
        module.recompile()


def is_attention(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target in _ATTENTION and all(map(_is_ordinary, operands_of(node)))


def _is_ordinary(operand: Any) -> bool:
    return isinstance(example_of(operand), FakeTensor)


def operands_of(call: fx.Node) -> list[fx.Node]:
    """The query, key and value."""
    return [*call.args[:3], *(call.kwargs.get(name) for name in _PARAMETERS[len(call.args) : 3])]


def _drop_masks(module: fx.GraphModule, masks: Masks) -> None:
    for node in module.graph.nodes:
        if is_attention(node):
            _drop_mask(node, masks)
        elif (region := _checkpointed_region(module, node)) is not None:
            masks.hand_over(node.args[1:], region.graph.find_nodes(op="placeholder"))
            _drop_masks(region, masks)
            masks.give_up(region.graph.output_node().all_input_nodes)
        else:
            masks.visit(node)


def _checkpointed_region(module: fx.GraphModule, node: fx.Node) -> fx.GraphModule | None:
    if name_of(node) != "tag_activation_checkpoint" or len(node.args[0].users) != 1:
        return None
    is_shared = len(module.graph.find_nodes(op="get_attr", target=node.args[0].target)) > 1
    return None if is_shared else module.get_submodule(node.args[0].target)


def _keeps_minus_infinity(scale: Any) -> bool:
    """Causal kernels mask a score before they scale it, so the scale must be positive in float32."""
    limits = torch.finfo(torch.float32)
    return scale is None or (isinstance(scale, int | float) and limits.tiny <= scale <= limits.max)


def _drop_mask(call: fx.Node, masks: Masks) -> None:
    mask = call.kwargs.get("attn_mask")
    formula = None if mask is None else masks.formula(mask)
    if formula is None or call.kwargs.get("is_causal", False) is not False:
        return
    query, key, _ = map(example_of, operands_of(call))
    kind = classify(formula, plain(query.shape[-2]), plain(key.shape[-2]))
    if kind == "open" or (kind == "causal" and _keeps_minus_infinity(call.kwargs.get("scale"))):
        call.kwargs = {**call.kwargs, "attn_mask": None, "is_causal": kind == "causal"}


def _shape(node: fx.Node) -> list[Any]:
    return list(map(plain, example_of(node).shape))


def _before_repeating(node: fx.Node, call: fx.Node) -> fx.Node | None:
    """The tensor, if any, of which `node` holds each head several times in a row.

    It is (batch, heads, length, width), or has another dimension of size 1 after the heads.
    """
    while name_of(node) == "contiguous" and len(node.users) == 1:
        node = node.args[0]
    source = node.args[0] if node.args and len(node.users) == 1 else None
    if source is None or not isinstance(example_of(source), Tensor) or not _nothing_writes(node, call):
        return None
    batch, _, *rest = _shape(node)
    if name_of(node) == "repeat_interleave":
        given = {**dict(zip(("repeats", "dim"), node.args[1:])), **node.kwargs}
        return source if isinstance(example_of(given["repeats"]), int) and given.get("dim") in (1, -3) else None
    if (
        name_of(node) not in _RESHAPES
        or name_of(source) != "expand"
        or example_of(node).dtype != example_of(source).dtype
    ):
        return None
    expanded, own = _shape(source), _shape(source.args[0])
    repeats_heads = len(expanded) == 5 and own == [batch, expanded[1], 1, *rest] and expanded[3:] == rest
    return source.args[0] if repeats_heads and expanded[0] == batch else None


def _nothing_writes(start: fx.Node, end: fx.Node) -> bool:
    while start is not end and (name_of(start) in _HARMLESS or isinstance(example_of(start), torch.SymInt)):
        start = start.next
    return start is end


def _has_grouped_kernel(query: Tensor, key: Tensor, value: Tensor, is_causal: Any) -> bool:
    """Whether flash attention takes these. Otherwise grouped heads would go down the unfused path."""
    if not query.is_cuda or query.dtype not in (torch.float16, torch.bfloat16) or torch.version.hip:
        return False
    capability = torch.cuda.get_device_capability(query.device) if torch.cuda.is_available() else (9, 0)
    width = plain(query.shape[-1])
    return (
        capability >= (8, 0)
        and torch.backends.cuda.flash_sdp_enabled()
        and type(width) is int
        and width <= (256 if capability in ((8, 0), (9, 0)) else 192)
        and all(plain(x.shape[-1]) == width and plain(x.stride(-1)) == 1 for x in (query, key, value))
        and all(plain(x.shape[0]) == plain(query.shape[0]) for x in (key, value))
        and (is_causal is False or plain(query.shape[-2]) == plain(key.shape[-2]))
    )


def _share_heads(call: fx.Node) -> None:
    query, *repeated = operands_of(call)
    if call.kwargs.get("attn_mask") is not None or any(len(_shape(x)) != 4 for x in (query, *repeated)):
        return
    key, value = (_before_repeating(x, call) for x in repeated)
    if key is None or value is None or _shape(key)[1] != _shape(value)[1]:
        return
    if any(_shape(x)[1] != _shape(query)[1] for x in repeated):
        return
    is_causal = call.kwargs.get("is_causal", False)
    if not _has_grouped_kernel(example_of(query), example_of(key), example_of(value), is_causal):
        return
    with call.graph.inserting_before(call):
        call.args = (query, _squeezed(key), _squeezed(value))
    call.kwargs = {name: arg for name, arg in call.kwargs.items() if name not in _PARAMETERS[:3]} | {"enable_gqa": True}


def _squeezed(heads: fx.Node) -> fx.Node:
    if len(_shape(heads)) == 4:
        return heads
    squeezed = heads.graph.call_method("squeeze", (heads, 2))
    squeezed.meta = {**heads.meta, "example_value": example_of(heads).squeeze(2)}
    return squeezed
