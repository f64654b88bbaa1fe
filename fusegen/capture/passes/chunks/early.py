"""Forms a loss's gradients in the forward pass, as if its own gradient were 1, so that no product runs twice.

The backward pass then only scales them. That would not be eager's result for a gradient that is infinite, NaN, huge
or tiny. For those it computes them again, in kernels that otherwise return at once.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusegen.capture.nodes import Add, example, is_view, with_sources
from fusegen.capture.own_ops import own
from fusegen.capture.passes.chunks.regions import Edits, elements
from fusegen.capture.passes.chunks.spellings import cast, filled
from fusegen.torch_internals.operators import base_name

aten = torch.ops.aten

LARGEST_SLOPE = 2.0**120
SCALE_RANGE = 2.0**64  # beyond it either way, gradients at a scale of 1 may have left the range that eager's are in
# These share float32's range. In float16, gradients could overflow or vanish before a loss scale has reached them.
_DTYPES = (torch.bfloat16, torch.float32)
_ZEROS = ("zeros", "new_zeros", "zeros_like")
_LINEAR_IN_FIRST = (*_ZEROS, "_to_copy", "clone", "neg", "sum", "mean", "cumsum", "div", "flip")
# By name: the positions of the terms that an op adds up or chooses between.
_TERMS = {"add": (0, 1), "sub": (0, 1), "where": (1, 2), "masked_fill": (0, 2), "constant_pad_nd": (0, 2)}
_TERMS |= {"scatter": (0, 3), "scatter_add": (0, 3)}


def _is_zero(arg: Any) -> bool:
    if not isinstance(arg, fx.Node):
        return bool(arg == 0)
    name = base_name(arg.target)
    return name in _ZEROS or (name in ("scalar_tensor", "full") and _is_zero(arg.args[name == "full"]))


def _is_linear(node: fx.Node, scaled: Collection[fx.Node]) -> bool:
    value, name, args = node.meta.get("val"), base_name(node.target), (*node.args, 0)
    places = [n for n, arg in enumerate(args) if isinstance(arg, fx.Node) and arg in scaled]
    if not isinstance(value, torch.Tensor) or value.dtype not in _DTYPES or node.kwargs.get("rounding_mode"):
        return False
    if {args[n] for n in places} != {source for source in node.all_input_nodes if source in scaled}:
        return False
    if getattr(node.target, "namespace", "") != "aten" or node.target is aten.view.dtype:
        return False
    if terms := _TERMS.get(name):
        return set(places) <= set(terms) and all(n in places or _is_zero(args[n]) for n in terms)
    is_gradient = name.endswith(("_backward", "_backward_data"))
    return (
        len(places) == 1
        if name in ("mul", "mm")
        else places == [0] and (is_view(node) or is_gradient or name in _LINEAR_IN_FIRST)
    )


def scale_of(rim: Sequence[fx.Node], backward: Collection[fx.Node]) -> tuple[fx.Node, list[fx.Node]] | None:
    """One number in which these gradients are linear, and the nodes that lead from it to them."""
    sources = with_sources(rim, backward.__contains__)
    for scale in (node for node in reversed(sources) if elements(node) == 1 and node not in rim):
        between = with_sources(rim, lambda node: node in backward and node is not scale)  # noqa: B023
        if not any(node.op == "placeholder" for node in between):
            scaled = {scale, *between}
            is_linear = example(scale).dtype in _DTYPES and all(_is_linear(node, scaled) for node in between)
            return (scale, between) if is_linear else None
    return None


def at_unit_scale(scale: fx.Node, between: Sequence[fx.Node], edits: Edits) -> dict[fx.Node, fx.Node]:
    """Copies of those nodes that need no gradient."""
    copies = {scale: filled(edits.before(between[0]), scale, 1)}
    for node in between:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: copies.get(source, source))
        copies[node] = edits.before(node)(node.target, *args, **kwargs)
    return copies


def _is_extreme(add: Add, scale: fx.Node, slopes: Sequence[fx.Node]) -> fx.Node:
    size, *others = (add(aten.amax.default, add(aten.abs.default, cast(add, each))) for each in (scale, *slopes))
    is_normal = add(aten.bitwise_or.Tensor, add(aten.ge.Scalar, size, 1 / SCALE_RANGE), add(aten.eq.Scalar, size, 0))
    limits = [add(aten.le.Scalar, size, SCALE_RANGE), *(add(aten.le.Scalar, each, LARGEST_SLOPE) for each in others)]
    is_usual = functools.reduce(functools.partial(add, aten.bitwise_and.Tensor), limits, is_normal)
    return add(aten.bitwise_not.default, is_usual)


def scale_saved(scale: fx.Node, slopes: Sequence[fx.Node], saved: Mapping[fx.Node, fx.Node], edits: Edits) -> None:
    """Readers of each gradient get the saved one, scaled, unless the scale or a slope is too extreme for that."""
    flag = _is_extreme(edits.before(first := min(saved)), scale, [slope for slope in slopes if slope < first])
    for node, early in saved.items():
        readers, add = list(node.users), edits.before(node.next)
        scaled = add(aten.mul.Tensor, cast(add, early), add(aten.view.default, cast(add, scale), []))
        usual = cast(add, add(aten.masked_fill.Scalar, scaled, flag, 0), example(node).dtype)
        result = add(own.add_if.default, usual, node, flag)
        for reader in readers:
            reader.replace_input_with(node, result)
