"""Makes a tensor on the GPU if it would be made on the CPU from no input, only to be copied there or to index there.

Examples are `torch.arange(n).to(device)` and `x[torch.arange(n), ids]`. The copy would wait for the GPU, and rule out
CUDA graphs.
"""

import functools
import operator

import torch
from torch import fx

from fusegen.capture.nodes import example, insert, is_view
from fusegen.torch_internals.operators import unset_fake_temporarily

aten = torch.ops.aten

# These mean the same if all their arguments lie on the result's device. Other ops may demand one on the CPU.
_TRANSFERS = (aten._to_copy, aten.copy, aten.copy_, aten.index, aten.index_put, aten._unsafe_index)
_CONSTRUCTORS = (aten.arange, aten.full, aten.ones, aten.zeros, aten.scalar_tensor, torch.ops.prims.iota)
_REARRANGING = (aten._to_copy, aten.lift_fresh_copy, aten.tril, aten.triu, aten.cat, aten.stack, aten.repeat, aten.flip)
_FILLING = (aten.full_like, aten.ones_like, aten.zeros_like, aten.masked_fill)


def _packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if not isinstance(source.meta.get("val"), torch.SymInt)]


def _is_on_host(node: fx.Node) -> bool:
    return isinstance(value := node.meta.get("val"), torch.Tensor) and value.is_cpu


def _runs_anywhere(node: fx.Node) -> bool:
    if node.op == "get_attr":
        return True
    if getattr(node.target, "namespace", "") not in ("aten", "prims"):
        return False
    is_pointwise = torch.Tag.pointwise in node.target.tags and torch.Tag.nondeterministic_seeded not in node.target.tags
    return is_pointwise or is_view(node) or _packet(node) in (*_CONSTRUCTORS, *_REARRANGING, *_FILLING)


def _constant_on(node: fx.Node, device: torch.device) -> fx.Node:
    module, name = node.graph.owning_module, f"{node.name}_on_{device.type}{device.index}"
    with unset_fake_temporarily():
        module.register_buffer(name, tensor := operator.attrgetter(node.target)(module).to(device))
    with node.graph.inserting_before(node):
        moved = node.graph.get_attr(name)
    moved.meta = node.meta | {"val": example(node).fake_mode.from_tensor(tensor, static_shapes=True)}
    return moved


def make_constants_on_the_gpu(graph: fx.Graph) -> None:
    @functools.cache
    def is_movable(node: fx.Node) -> bool:
        return _is_on_host(node) and _runs_anywhere(node) and all(map(is_movable, _tensor_inputs(node)))

    @functools.cache
    def moved(node: fx.Node, device: torch.device) -> fx.Node:
        if not is_movable(node):  # a size
            return node
        if node.op == "get_attr":
            return _constant_on(node, device)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: moved(source, device))
        kwargs = {name: arg for name, arg in kwargs.items() if name != "pin_memory"}
        if "device" in kwargs or _packet(node) in _CONSTRUCTORS:
            kwargs["device"] = device
        return insert(node, node.target, *args, **kwargs)

    for node in [node for node in graph.nodes if _packet(node) in _TRANSFERS and not _is_on_host(node)]:
        for source in filter(is_movable, node.all_input_nodes):
            node.replace_input_with(source, moved(source, example(node).device))
