"""Makes a tensor on the GPU if it would be made on the CPU from no input, only to be copied there or to index there.

Examples are `torch.arange(n).to(device)` and `x[torch.arange(n), ids]`. The copy would wait for the GPU, and rule out
CUDA graphs.
"""

import operator
from collections import defaultdict

import torch
from torch import fx

from fusegen.capture.nodes import example, insert, is_view, with_sources
from fusegen.capture.own_ops import own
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
    if node.op == "get_attr" or node.target is own.if_in_range.default:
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


def _remade_on(node: fx.Node, device: torch.device, moved: dict[fx.Node, fx.Node]) -> fx.Node:
    if node.op == "get_attr":
        return _constant_on(node, device)
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: moved.get(source, source))  # sizes stay
    kwargs = {name: arg for name, arg in kwargs.items() if name != "pin_memory"}
    if "device" in kwargs or _packet(node) in _CONSTRUCTORS:
        kwargs["device"] = device
    return insert(node, node.target, *args, **kwargs)


def _move_inputs(transfer: fx.Node, movable: set[fx.Node], moved: dict[fx.Node, fx.Node]) -> None:
    for node in with_sources(transfer.all_input_nodes, lambda source: source in movable and source not in moved):
        moved[node] = _remade_on(node, example(transfer).device, moved)
    for source in filter(moved.__contains__, transfer.all_input_nodes):
        transfer.replace_input_with(source, moved[source])


def make_constants_on_the_gpu(graph: fx.Graph) -> None:
    if not (transfers := [node for node in graph.nodes if _packet(node) in _TRANSFERS and not _is_on_host(node)]):
        return
    movable: set[fx.Node] = set()
    for node in graph.nodes:
        if _is_on_host(node) and _runs_anywhere(node) and movable.issuperset(_tensor_inputs(node)):
            movable.add(node)
    moved: dict[torch.device, dict[fx.Node, fx.Node]] = defaultdict(dict)
    for node in transfers:
        _move_inputs(node, movable, moved[example(node).device])
