"""Gives cumprod a gradient that is linear in the length. The one that PyTorch traces is quadratic."""

from typing import Any

import torch
from torch import Tensor, fx

from fusegen.capture.boundary.global_state import makes_dual_tensors
from fusegen.capture.own_ops import own
from fusegen.ir.dtypes import widened
from fusegen.torch_internals.operators import FakeTensor

_SPELLINGS = ("cumprod", torch.cumprod, torch.ops.aten.cumprod, torch.ops.aten.cumprod.default)


def _save(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.dim = inputs[1]


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    """Before a row's first zero, each later product's share is divided by x. That zero gets the products without it."""
    dim, x = ctx.dim, ctx.saved_tensors[0]
    x = x.to(widened(x.dtype))
    position = torch.arange(x.shape[dim], device=x.device, dtype=torch.int32).view(-1, *[1] * (x.dim() - 1 - dim))
    is_zero = x == 0
    zeros = is_zero.cumsum(dim, dtype=torch.int32)  # unlike `first`, it is known in the pass that takes the products
    first = torch.where(is_zero, position, x.shape[dim]).amin(dim, keepdim=True)
    shares = torch.where(is_zero & (zeros == 1), 1, x).cumprod(dim) * grad
    at_first = torch.where(zeros > 0, shares, 0).sum(dim, keepdim=True)
    later = torch.where(zeros > 0, 0, shares).flip(dim).cumsum(dim).flip(dim)
    return torch.where(position < first, later / x, torch.where(position == first, at_first, 0)).to(grad.dtype), None


torch.library.register_autograd(own.cumprod.default, _gradient, setup_context=_save)


def _needs_gradient(x: Any, result: Any) -> bool:
    if not (type(x) is FakeTensor and type(result) is FakeTensor and result.requires_grad):
        return False
    return result.dtype is x.dtype and result.dtype.is_floating_point and result.dim() > 0 and 0 not in result.shape


def replace_cumprod(graph: fx.Graph) -> None:
    calls = [node for node in graph.nodes if node.op.startswith("call") and node.target in _SPELLINGS]
    for node in calls if calls and not makes_dual_tensors(graph.owning_module) else ():
        arguments = dict(zip(("input", "dim"), node.args, strict=False)) | node.kwargs
        x, dim, result = arguments.get("input"), arguments.get("dim"), node.meta.get("example_value")
        if isinstance(x, fx.Node) and type(dim) is int and _needs_gradient(x.meta.get("example_value"), result):
            with graph.inserting_before(node):
                ours = graph.call_function(own.cumprod.default, (x, dim % x.meta["example_value"].dim()))
            node.replace_all_uses_with(ours, propagate_meta=True)
            graph.erase_node(node)
            graph.owning_module.recompile()
