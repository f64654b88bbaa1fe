"""Tells which of PyTorch's own functions a node of Dynamo's graph calls."""

import builtins
import operator
from typing import Any

import torch
from torch import fx

from fusegen.capture.attention.formulas import plain
from fusegen.torch_internals.operators import FakeTensor, HigherOrderOperator

_NAMESPACES = (torch, torch.nn.functional, torch.Tensor, operator, builtins)


def example_of(arg: Any) -> Any:
    return arg.meta.get("example_value") if isinstance(arg, fx.Node) else arg


def shape_of(node: Any) -> list[Any] | None:
    return [*map(plain, example_of(node).shape)] if isinstance(example_of(node), torch.Tensor) else None


def is_plain_tensor(arg: Any) -> bool:
    """A subclass or a transform's wrapper may give any op another meaning."""
    return type(example_of(arg)) is FakeTensor and example_of(arg).layout is torch.strided


def name_of(node: Any) -> str:
    """Of a tensor's method, a higher-order op, or a function of torch or Python. Empty for a namesake of those."""
    if not isinstance(node, fx.Node):
        return ""
    if node.op == "call_method":
        return node.target if is_plain_tensor(node.args[0]) else ""
    if isinstance(node.target, HigherOrderOperator):
        return node.target.name()
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return name if name and any(getattr(space, name, None) is node.target for space in _NAMESPACES) else ""


def arguments_of(node: fx.Node, *names: str) -> dict[str, Any] | None:
    """By name. None if the call has any other, whose meaning a rewrite would lose."""
    if len(node.args) > len(names) or not set(node.kwargs) <= set(names):
        return None
    return dict(zip(names, node.args, strict=False)) | node.kwargs
