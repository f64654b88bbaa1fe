"""Everything about one of Dynamo's graphs and its inputs that decides what it compiles to, as a cache key."""

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from fusegen.capture.boundary import custom_ops
from fusegen.capture.boundary.global_state import ambient_facts, modules_in
from fusegen.capture.nodes import hint
from fusegen.runtime import cache
from fusegen.torch_internals.aot_autograd import attributes_of
from fusegen.torch_internals.aot_cache import Store, checkpoint_context_of
from fusegen.torch_internals.operators import FakeTensor, HigherOrderOperator, OpOverload
from fusegen.torch_internals.tensors import base_of, storage_id_of

LARGE_INPUT = 2**18  # elements
_ANNOTATIONS = ("custom", "memory_budget", "recompute")
_HIGHER_ORDER_OPS = ("autograd_function_apply", "tag_activation_checkpoint")  # which tracing takes apart


def _is_self_contained(module: fx.GraphModule, node: fx.Node, attributes: Container[str]) -> bool:
    """Whether the graph's source determines what the node does. Custom ops are looked into apart."""
    if isinstance(node.meta.get("example_value"), torch.SymFloat):
        return False  # tracing may fix its value, and the cache keeps guards only on integers
    if node.op in ("get_attr", "call_module"):
        is_input = node.target in attributes  # AOTAutograd passes those in
        return is_input or isinstance(getattr(module, node.target, None), fx.GraphModule)
    return not isinstance(node.target, HigherOrderOperator) or node.target.name() in _HIGHER_ORDER_OPS


def _checkpoint_policy(module: fx.GraphModule) -> str | None:
    """A region's `context_fn`, which is not in the source. None if it is code that may change."""
    if (policy := checkpoint_context_of(module)) is None:
        return ""
    if getattr(policy, "cache_hash", None) is not None:  # PyTorch's way for the user to vouch for it
        return repr(policy.cache_hash)
    if isinstance(policy, functools.partial) and policy.func is create_selective_checkpoint_contexts:
        saved = policy.args[0] if policy.args else None
        if isinstance(saved, list) and all(isinstance(op, OpOverload) for op in saved):
            return repr((policy.args, policy.keywords))
    return None


def _layout(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.requires_grad


def _rough_sizes(tensor: torch.Tensor) -> object:
    """A plan for dynamic sizes is right for all of them, but is tiled for sizes like the example's."""
    sizes = [hint(size) for size in tensor.shape]
    return math.prod(sizes) >= LARGE_INPUT and [(size.bit_length(), size % 8 == 0) for size in sizes]


def _input_facts(example: Any, seen: dict[int, int]) -> object:
    if not isinstance(example, torch.Tensor):
        return repr(example) if isinstance(example, int | float | torch.SymInt) else None
    if type(example) not in (FakeTensor, torch.Tensor, torch.nn.Parameter) or example.layout is not torch.strided:
        return None
    sharing = [seen.setdefault(key, len(seen)) for key in (id(example), storage_id_of(example))]
    flags = example.is_leaf, base_of(example) is not None, example.is_conj(), example.is_neg()
    return repr((_layout(example), _rough_sizes(example), flags, example.is_inference(), sharing))


def _base_facts(inputs: Sequence[Any]) -> list[object]:
    """A graph that mutates one of several inputs on one storage is compiled on their common base."""
    tensors = [example for example in inputs if isinstance(example, torch.Tensor)]
    counts = Counter(storage_id_of(tensor) for tensor in tensors)
    sharers = (tensor for tensor in tensors if counts[storage_id_of(tensor)] > 1)
    return [repr((t.untyped_storage().nbytes(), base_of(t) is not None and _layout(base_of(t)))) for t in sharers]


def _fingerprint(graph: fx.GraphModule, inputs: Sequence[Any]) -> object:
    """None if the graph should not be cached."""
    modules = modules_in(graph)
    nodes = [(module, node) for module in modules for node in module.graph.nodes]
    seen: dict[int, int] = {}
    facts = [_input_facts(example, seen) for example in inputs]
    attributes = attributes_of(graph)
    is_self_contained = all(_is_self_contained(*pair, attributes) for pair in nodes)
    policies = [*map(_checkpoint_policy, modules)]
    if None in (*facts, *policies) or hasattr(graph, "saved_tensors_hooks_pack_0") or not is_self_contained:
        return None
    calls = {custom_ops.call_facts(node): node for _, node in nodes if custom_ops.is_custom(node.target)}
    behaviours = {call: custom_ops.behaviour(node) for call, node in calls.items()}
    if None in behaviours.values():
        return None
    notes = [(node.name, key, repr(node.meta[key])) for _, node in nodes for key in _ANNOTATIONS if key in node.meta]
    sources = [module.code for module in modules]
    return sources, notes, policies, behaviours, facts, _base_facts(inputs), ambient_facts(graph)


def graph_store(salt: str) -> Store:
    """`salt` stands for the options, the machine and fusegen's own source."""

    def key(graph: fx.GraphModule, inputs: Sequence[Any], settings: Any) -> str | None:
        facts = _fingerprint(graph, inputs)
        return None if facts is None else cache.digest(salt, facts, settings)

    def write(key: str, content: bytes) -> None:
        cache.write("graphs", f"{key}.{hashlib.sha256(content).hexdigest()}", content)

    return Store(key, lambda key: cache.read_all("graphs", key), write)
