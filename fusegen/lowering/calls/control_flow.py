"""Control flow and repeated regions: the host decides, and each body is a compiled graph of its own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from fusegen.capture.nodes import hint
from fusegen.ir.sizes import canon, product
from fusegen.lowering.nodes import example_of, op_name, results_of, spec_of
from fusegen.runtime.control_flow import Strides, cond, recur, region, scan, while_loop
from fusegen.torch_internals.operators import HigherOrderOperator, tree_leaves

CONTROL_FLOW = (cond, while_loop, region, scan, recur)


class HostCall(NamedTuple):
    """What runs in place of a higher-order op."""

    function: Callable[..., Sequence[Any]]
    args: tuple[Any, ...]
    bodies: Sequence[fx.Node]  # those of the arguments that it needs compiled


def module_of(body: fx.Node) -> fx.GraphModule:
    return body.graph.owning_module.get_submodule(body.target)


def _specs(nodes: Any) -> list[Any]:
    return [spec_of(example_of(node)) if isinstance(node, fx.Node) else None for node in tree_leaves(nodes)]


def input_specs(body: fx.Node) -> list[Any]:
    return _specs(module_of(body).graph.find_nodes(op="placeholder"))


def _is_alike(specs: Sequence[Any], others: Sequence[Any]) -> bool:
    return [spec and spec[:4] for spec in specs] == [spec and spec[:4] for spec in others]


def _conversions(given: Sequence[Any], wanted: Sequence[Any]) -> Strides | None:
    """None if more differs than strides."""
    if not _is_alike(*([spec and spec._replace(strides=()) for spec in specs] for specs in (given, wanted))):
        return None
    return [None if not own or own.strides == other.strides else other.strides for own, other in zip(given, wanted)]


def _plan_cond(predicate: Any, if_true: fx.Node, if_false: fx.Node, operands: Any) -> HostCall | None:
    fits = all(_is_alike(input_specs(body), _specs(operands)) for body in (if_true, if_false))
    return HostCall(cond, (predicate, if_true, if_false, operands), (if_true, if_false)) if fits else None


def _plan_while_loop(goes_on: fx.Node, body: fx.Node, carried: Any, others: Any) -> HostCall | None:
    fits = all(_is_alike(input_specs(part), _specs((carried, others))) for part in (goes_on, body))
    fits &= _is_alike(_specs(module_of(body).graph.output_node().args), _specs(carried))
    return HostCall(while_loop, (goes_on, body, carried, others), (goes_on, body)) if fits else None


def _plan_region(body: fx.Node, identifier: str, *operands: Any) -> HostCall | None:
    strides = _conversions(_specs(operands), input_specs(body))
    return None if strides is None else HostCall(region, (body, operands, strides if any(strides) else ()), (body,))


def _plan_scan(body: fx.Node, carried: Any, scanned: Any, others: Any) -> HostCall | None:
    if not scanned or not hint(example_of(scanned[0]).shape[0]):  # with no step, nothing would tell the results' shapes
        return None
    operands, first = (*carried, *scanned, *others), len(carried)
    given, wanted = _specs(operands), input_specs(body)
    for n in range(first, first + len(scanned)):  # a tensor whose slices the body cannot read is converted once
        whole, part = given[n], wanted[n]
        step = whole.strides[0] if whole.strides[1:] == part.strides else canon(product(part.shape))
        wanted[n] = part._replace(shape=(whole.shape[0], *part.shape), strides=(step, *part.strides))
    at_first = _conversions(given, wanted)
    later = _conversions(_specs(results_of(module_of(body).graph.output_node())[:first]), wanted[:first])
    if at_first is None or later is None:
        return None
    strides = [*(a or b for a, b in zip(at_first, later)), *at_first[first:]]
    return HostCall(scan, (body, operands, strides, first, len(scanned)), (body,))


_PLANS: dict[str, Callable[..., HostCall | None]] = {
    "cond": _plan_cond,
    "while_loop": _plan_while_loop,
    "invoke_subgraph": _plan_region,
    "scan": _plan_scan,
    "map_impl": lambda body, mapped, others: _plan_scan(body, (), mapped, others),
}


def host_call(node: fx.Node) -> HostCall | None:
    """None unless the node has bodies that can be given the layouts that they were traced with."""
    plan = _PLANS.get(op_name(node.target)) if isinstance(node.target, HigherOrderOperator) else None
    return plan(*node.args) if plan and not node.kwargs else None
