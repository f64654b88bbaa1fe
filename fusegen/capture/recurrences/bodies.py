"""Runs nodes of Dynamo's graph as a function of their inputs, so that they can be traced."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusegen.capture.attention.calls import example_of
from fusegen.capture.recurrences.steps import Unrolled
from fusegen.ir.dtypes import widened
from fusegen.torch_internals.operators import tree_leaves


def _gates(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = (x.to(dtype) @ weight.to(dtype).t()).to(widened(dtype))
    return product if bias is None else product + bias.to(dtype)


def _lstm_cell(
    dtype: torch.dtype, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    keep_new, keep_old, new, show = (_gates(dtype, x, w_ih, b_ih) + _gates(dtype, hx[0], w_hh, b_hh)).chunk(4, 1)
    cell = keep_old.sigmoid() * hx[1].to(dtype) + keep_new.sigmoid() * new.tanh()
    return (show.sigmoid() * cell.tanh()).to(dtype), cell.to(dtype)


def _gru_cell(
    dtype: torch.dtype, x: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    given, held = _gates(dtype, x, w_ih, b_ih).chunk(3, 1), _gates(dtype, hx, w_hh, b_hh).chunk(3, 1)
    new = (given[2] + (given[0] + held[0]).sigmoid() * held[2]).tanh()
    return (new + (given[1] + held[1]).sigmoid() * (hx.to(dtype) - new)).to(dtype)


# On a GPU each is one op, from which nothing could be hoisted. They are given the type of their result.
_CELLS: dict[Any, Callable[..., Any]] = {torch.lstm_cell: _lstm_cell, torch.gru_cell: _gru_cell}


def _dtypes(tree: Any) -> list[torch.dtype]:
    return [leaf.dtype for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def function_of(nodes: Iterable[fx.Node], inputs: Sequence[fx.Node], outputs: Any) -> Callable[..., Any]:
    """`outputs` nests nodes."""
    calls = [node for node in nodes if node.op not in ("placeholder", "output")]

    def function(*given: Any) -> Any:
        values = dict(zip(inputs, given, strict=True))
        for node in calls:
            (args, kwargs), dtypes = fx.map_arg((node.args, node.kwargs), values.__getitem__), _dtypes(example_of(node))
            if node.target in _CELLS:
                values[node] = _CELLS[node.target](dtypes[0], *args, **kwargs)
            else:
                values[node] = getattr(fx.Interpreter(node.graph.owning_module, False, fx.Graph()), node.op)(
                    node.target, args, kwargs
                )
            if dtypes and _dtypes(values[node]) != dtypes:
                raise Unrolled("its types depend on a mode that it does not set itself")
        return fx.map_arg(outputs, values.__getitem__)

    return function
