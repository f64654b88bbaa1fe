"""Mutating custom ops, regions and the user's Triton kernels. They arrive in a functional form, and run in place."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from fusegen.capture.effects import effects_of
from fusegen.ir.buffers import Buffer, View
from fusegen.ir.sizes import canon
from fusegen.lowering.calls.control_flow import input_specs
from fusegen.lowering.calls.emit import Callee
from fusegen.lowering.lifetimes import overwritten_arguments
from fusegen.lowering.nodes import example_of, is_mutating_region, op_name, spec_of, to_sympy
from fusegen.lowering.values import replaced
from fusegen.runtime.control_flow import region
from fusegen.torch_internals.operators import schema_of


def _part(base: View, origin: Any, described: Mapping[str, Any], prefix: str) -> View:
    """The view that the functional form's arguments describe. `origin` is the base's storage offset."""
    if f"{prefix}_storage_offset" in described:
        shape, strides, offset = (described[f"{prefix}_{key}"] for key in ("size", "stride", "storage_offset"))
        return View(base.buffer, tuple(shape), tuple(strides), canon(offset - origin))
    if f"{prefix}_slice_dim" in described:
        dim, start, end = (described[f"{prefix}_slice_{key}"] for key in ("dim", "start", "end"))
        shape = tuple(replaced(base.shape, dim, canon(end - start)))
        return View(base.buffer, shape, base.strides, canon(start * base.strides[dim] - origin))
    return base


def _arguments(
    node: fx.Node, names: Iterable[str], targets: dict[Any, Buffer], lowered: Callable[[Any], Any]
) -> dict[str, Any]:
    """The arguments of the mutating form."""
    sources = list(overwritten_arguments(node).values())
    given = lowered({name: arg for name, arg in node.kwargs.items() if name != "_all_bases"})
    bases = list(map(View.whole, targets.values()))

    def view(prefix: str) -> View | None:
        index = given[f"{prefix}_base_index"]
        return None if index is None else _part(bases[index], spec_of(example_of(sources[index])).offset, given, prefix)

    kwargs: dict[str, Any] = {}
    for name in names:
        if f"_{name}_base_index" in given:
            kwargs[name] = view(f"_{name}")
        elif f"_{name}_length" in given:
            length = given[f"_{name}_length"]
            kwargs[name] = None if length is None else [view(f"_{name}_{i}") for i in range(length)]
        elif name in given:
            kwargs[name] = given[name]
    return kwargs


def _custom_op(node: fx.Node, targets: dict[Any, Buffer], lowered: Callable[[Any], Any]) -> Callee:
    op = node.args[0]
    kwargs = _arguments(node, [formal.name for formal in schema_of(op).arguments], targets, lowered)
    results = example_of(node)[: len(schema_of(op).returns)]
    example = results if len(results) > 1 else next(iter(results), None)
    return Callee(op, (), kwargs, example, tuple(targets.values()), effects_of(node)._replace(aliases="none"))


def _region(node: fx.Node, targets: dict[Any, Buffer], lowered: Callable[[Any], Any]) -> Callee:
    body, results = node.kwargs["subgraph"], example_of(node)[: -len(targets)]
    specs = input_specs(body)
    operands = list(_arguments(node, [f"arg{n}" for n in range(len(specs))], targets, lowered).values())
    strides = [spec.strides if spec and spec.strides != x.strides else None for x, spec in zip(operands, specs)]
    effects = effects_of(node)._replace(aliases="none")
    return Callee(region, (lowered(body), operands, strides), {}, tuple(results), tuple(targets.values()), effects)


def _triton_kernel(node: fx.Node, targets: dict[Any, Buffer], lowered: Callable[[Any], Any]) -> Callee:
    kwargs = lowered({name: arg for name, arg in node.kwargs.items() if name not in ("kwargs", "tensors_to_clone")})
    kwargs["kwargs"] = {
        name: View.whole(targets[name]) if name in targets else lowered(arg)
        for name, arg in node.kwargs["kwargs"].items()
    }
    return Callee(torch.ops.higher_order.triton_kernel_wrapper_mutation, (), kwargs, None, tuple(targets.values()))


def _writes_as_traced(node: fx.Node) -> bool:
    """A region's write to an operand that had to be converted would be lost."""
    for n, spec in enumerate(input_specs(node.kwargs["subgraph"])):
        if (index := node.kwargs.get(f"_arg{n}_base_index")) is not None:
            base = spec_of(example_of(node.kwargs["_all_bases"][index]))
            strides = fx.map_arg(node.kwargs.get(f"_arg{n}_stride", base.strides), example_of)
            if tuple(map(to_sympy, strides)) != spec.strides:
                return False
    return True


def can_call_in_place(node: fx.Node) -> bool:
    """False if a mutated argument is expanded or sparse, or if the op defines unbacked symbols."""
    specs = [spec_of(example_of(source)) for source in overwritten_arguments(node).values()]
    is_usable = all(spec and len(spec.strides) == len(spec.shape) and 0 not in spec.strides for spec in specs)
    is_usable &= not is_mutating_region(node) or _writes_as_traced(node)
    return bool(specs) and is_usable and not node.meta.get("unbacked_bindings")


def in_place_callee(node: fx.Node, targets: dict[Any, Buffer], lowered: Callable[[Any], Any]) -> Callee:
    """`targets` are the buffers to overwrite, and `lowered` turns the node's other arguments into a call's."""
    if is_mutating_region(node):
        return _region(node, targets, lowered)
    is_kernel = op_name(node.target) == "triton_kernel_wrapper_functional"
    return (_triton_kernel if is_kernel else _custom_op)(node, targets, lowered)
