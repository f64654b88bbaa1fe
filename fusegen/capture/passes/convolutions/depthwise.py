"""Turns a GPU's depthwise convolutions into ops of our own, which become loops and fuse. They are bound by memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusegen.capture.nodes import IsGpu, example, insert
from fusegen.capture.own_ops import define, own
from fusegen.capture.passes.convolutions.calls import BACKWARD, FORWARD, convolutions_in

aten = torch.ops.aten

_GEOMETRY = "int[] stride, int[] padding, int[] dilation"


def _settings(x: Tensor, *geometry: list[int]) -> tuple[Any, ...]:
    return *geometry, False, [0] * (x.dim() - 2), x.shape[1]


def depthwise(x: Tensor, weight: Tensor, *geometry: list[int]) -> Tensor:
    return aten.convolution(x, weight, None, *_settings(x, *geometry))


def depthwise_input_grad(grad: Tensor, x: Tensor, weight: Tensor, *geometry: list[int]) -> Tensor:
    return aten.convolution_backward(grad, x, weight, None, *_settings(x, *geometry), [True, False, False])[0]


def depthwise_weight_grad(grad: Tensor, x: Tensor, weight: Tensor, *geometry: list[int]) -> Tensor:
    return aten.convolution_backward(grad, x, weight, None, *_settings(x, *geometry), [False, True, False])[1]


define(f"(Tensor x, Tensor weight, {_GEOMETRY}) -> Tensor", depthwise)(depthwise)
for _gradient in (depthwise_input_grad, depthwise_weight_grad):
    define(f"(Tensor grad, Tensor x, Tensor weight, {_GEOMETRY}) -> Tensor", _gradient)(_gradient)


def _geometry(images: Sequence[fx.Node], settings: Sequence[Any]) -> list[list[int]] | None:
    """The stride, padding and dilation on each axis, if the convolution is one to generate."""
    x, weight = map(example, images)
    *given, is_transposed, _, groups = settings
    if not x.dtype.is_floating_point or is_transposed:
        return None
    numbers = (groups, *weight.shape, *(n for some in given for n in some))
    if any(type(n) is not int for n in numbers) or weight.shape[:2] != (groups, 1) or groups == 1:
        return None
    return [list(some) * ((x.dim() - 2) // len(some)) for some in given]


def _replace(old: fx.Node, op: Any, *args: Any) -> None:
    new = insert(old, op, *args)
    new.meta["val"] = example(old)  # with its layout
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def replace_depthwise(graph: fx.Graph, is_gpu: IsGpu) -> None:
    for call in convolutions_in(graph, is_gpu, FORWARD):
        if geometry := _geometry(call.args[:2], call.args[3:]):
            _replace(call, own.depthwise.default, *call.args[:2], *geometry)
    for call in convolutions_in(graph, is_gpu, BACKWARD):
        if geometry := _geometry(call.args[1:3], call.args[4:-1]):
            for item in [*call.users]:
                op = (own.depthwise_input_grad, own.depthwise_weight_grad)[item.args[1]].default
                _replace(item, op, *call.args[:3], *geometry)
            graph.erase_node(call)
