"""Everything about one of Dynamo's graphs and its inputs that decides what it compiles to, as a cache key."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor

_FLAGS = (
    torch.backends.cuda.flash_sdp_enabled,
    torch.backends.cuda.mem_efficient_sdp_enabled,
    torch.backends.cuda.cudnn_sdp_enabled,
    torch.backends.cuda.math_sdp_enabled,
    torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed,
    torch._C._get_sdp_priority_order,
    torch._C._get_cudnn_enabled,
    torch._C._get_mkldnn_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
)
_ANNOTATIONS = ("custom", "memory_budget", "recompute")


def _is_self_contained(module: fx.GraphModule, node: fx.Node) -> bool:
    """Whether the graph's text says all about the node. A custom op's formulas, for one, may change under it."""
    if isinstance(node.meta.get("example_value"), torch.SymFloat):
        return False  # tracing may fix its value, and the cache keeps guards only on integers
    if node.op in ("get_attr", "call_module"):
        is_input = node.target in module._parameters or node.target in module._buffers  # AOTAutograd passes those in
        return is_input or isinstance(getattr(module, node.target, None), fx.GraphModule)
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.target.name() == "autograd_function_apply"
    if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(node.target).startswith(("aten.", "prims."))
    return True


def _input_facts(example: Any, seen: dict[int, int]) -> object:
    if not isinstance(example, torch.Tensor):
        return repr(example) if isinstance(example, int | float | torch.SymInt) else None
    if type(example) not in (FakeTensor, torch.Tensor, torch.nn.Parameter) or example.layout is not torch.strided:
        return None
    sharing = [seen.setdefault(key, len(seen)) for key in (id(example), example.untyped_storage()._cdata)]
    flags = example.requires_grad, example.is_leaf, example._is_view(), example.is_conj(), example.is_neg()
    layout = example.dtype, example.device, example.shape, example.stride(), example.storage_offset()
    return repr((layout, flags, example.is_inference(), sharing))


def fingerprint(graph: fx.GraphModule, inputs: Sequence[Any]) -> object:
    """None if the graph should not be cached."""
    modules = [module for module in graph.modules() if isinstance(module, fx.GraphModule)]
    nodes = [(module, node) for module in modules for node in module.graph.nodes]
    seen: dict[int, int] = {}
    facts = [_input_facts(example, seen) for example in inputs]
    if None in facts or hasattr(graph, "saved_tensors_hooks_pack_0") or not all(_is_self_contained(*n) for n in nodes):
        return None
    notes = [(node.name, key, repr(node.meta[key])) for _, node in nodes for key in _ANNOTATIONS if key in node.meta]
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    return [module.code for module in modules], notes, facts, autocast, [flag() for flag in _FLAGS]
