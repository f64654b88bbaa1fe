"""The global state that decides what a graph compiles to, beyond what Dynamo guards for every graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fusegen.torch_internals.dynamo import (
    ATTENTION_ORDER,
    ATTENTION_SETTINGS,
    CONVOLUTION_SETTINGS,
    FILL_SETTING,
    LIBRARY_SETTINGS,
    setting_at,
)
from fusegen.torch_internals.operators import tree_leaves


def modules_in(graph: fx.GraphModule) -> list[fx.GraphModule]:
    """The graph and its subgraphs."""
    return [module for module in graph.modules() if isinstance(module, fx.GraphModule)]


def nodes_in(graph: fx.GraphModule) -> Iterator[fx.Node]:
    """The nodes of the graph and of its subgraphs."""
    return (node for module in modules_in(graph) for node in module.graph.nodes)


def _means_current_gpu(node: fx.Node) -> bool:
    leaves = tree_leaves((node.args, node.kwargs))
    is_bare_move = node.target == "cuda" and len(node.args) == 1 and node.kwargs.get("device") is None
    return is_bare_move or any(isinstance(leaf, str | torch.device) and str(leaf) == "cuda" for leaf in leaves)


def settings_read_by(graph: fx.GraphModule) -> list[str]:
    """The settings to guard, each as a dotted path from `torch`."""
    calls = [node for node in nodes_in(graph) if node.op.startswith("call_")]
    has_attention = any("attention" in getattr(node.target, "__name__", "") for node in calls)
    has_many_gpus = torch.cuda.is_initialized() and torch.cuda.device_count() > 1
    return [
        *ATTENTION_SETTINGS * has_attention,
        *CONVOLUTION_SETTINGS * any("conv" in getattr(node.target, "__name__", "") for node in calls),
        *[FILL_SETTING] * torch.are_deterministic_algorithms_enabled(),
        *["cuda.current_device"] * (has_many_gpus and any(map(_means_current_gpu, calls))),
    ]


def makes_dual_tensors(graph: fx.GraphModule) -> bool:
    """Our own ops, and the library's fast attention, have no rule for forward-mode AD."""
    return any("make_dual" in getattr(node.target, "__name__", "") for node in nodes_in(graph))


def allows_tf32() -> bool:
    """For float32 products on a GPU. Each of torch's ways to say so shows here."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def convolves_in_tf32() -> bool:
    return torch.backends.cudnn.enabled and torch.backends.cudnn.conv.fp32_precision == "tf32"


def ambient_facts(graph: fx.GraphModule) -> list[Any]:
    """The global state that goes into the cache key."""
    paths = (*settings_read_by(graph), *LIBRARY_SETTINGS, "is_inference_mode_enabled", "get_default_dtype")
    paths += (ATTENTION_ORDER,) * (ATTENTION_SETTINGS[0] in paths)
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    return [autocast, allows_tf32(), *((path, setting_at(path)) for path in paths)]


def stream_use(graph: fx.GraphModule) -> fx.Node | None:
    """The first node that runs on another stream than the caller's, or that orders streams."""
    for node in nodes_in(graph):
        receiver = node.args[0] if node.op == "call_method" else None
        example = receiver.meta.get("example_value") if isinstance(receiver, fx.Node) else None
        name = str(node.target)
        if (
            (node.op.startswith("call_") and "stream" in node.meta.get("custom", ()))
            or isinstance(example, torch.Stream | torch.Event)
            or name == "record_stream"
            or (name.startswith("streams.") and "synchronize_device" not in name)
        ):
            return node
    return None
