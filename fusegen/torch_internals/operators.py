"""Ops and their schemas, and the tools with which graphs of them are traced."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import predispatch
from torch._guards import TracingContext, detect_fake_mode
from torch._higher_order_ops.associative_scan import generic_associative_scan as scan_as_tree
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.amp.autocast_mode import _enter_autocast as enter_autocast
from torch.amp.autocast_mode import _exit_autocast as exit_autocast
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import _get_qualified_name as qualified_name
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = [
    "FakeTensor",
    "FloorDiv",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "PythonPrinter",
    "TorchDispatchMode",
    "core_aten_decompositions",
    "detect_fake_mode",
    "enable_python_dispatcher",
    "enter_autocast",
    "exit_autocast",
    "get_decompositions",
    "qualified_name",
    "scan_as_tree",
    "suggest_memory_format",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "unset_fake_temporarily",
    "without_dispatch_modes",
]  # fmt: skip

schema_of = operator.attrgetter("_schema")
set_grad_enabled, native_pad = torch._C._set_grad_enabled, torch._C._nn.pad
# The calls around the body of a vmap, in their order.
VMAP_CALLS = (
    predispatch._vmap_increment_nesting,
    predispatch._add_batch_dim,
    predispatch._remove_batch_dim,
    predispatch._vmap_decrement_nesting,
)


def base_name(op: Any) -> str:
    """Such as "add" for aten.add.Tensor. Empty for anything but an overload."""
    return getattr(op, "_opname", "")


def overload_of(op: Any) -> Any:
    """Dynamo's graph may name an op without its overload. This gives the default one, if there is one."""
    return getattr(op, "default", op) if isinstance(op, OpOverloadPacket) else op


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by their names in the op's schema. Defaults are filled in."""
    formals = op._schema.arguments
    return {f.name: f.default_value for f in formals} | {f.name: arg for f, arg in zip(formals, args)} | dict(kwargs)


def written_arguments(op: Any) -> tuple[str, ...]:
    return tuple(formal.name for formal in op._schema.arguments if formal.alias_info and formal.alias_info.is_write)


def user_kernel_of(launch: Any) -> tuple[Any, dict[str, Any]]:
    """From the keywords of its launch: the user's Triton kernel, and the arguments that no graph can hold."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

    return table.get_kernel(launch["kernel_idx"]), table.get_constant_args(launch["constant_args_idx"])


class DecomposingMode(TorchDispatchMode):
    """Passes to `run` the ops that work on tensors, with composite ones taken apart."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or not torch._C._dispatch_has_kernel(op.name()):  # it asks for a size or the like
            return op(*args, **kwargs)
        with self:  # in inference mode, composite ops arrive whole
            if _is_composite(op) and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        return self.run(op, args, kwargs)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


def _is_composite(op: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


@contextlib.contextmanager
def faking(examples: Sequence[Any]) -> Iterator[None]:
    """New tensors are fake, as the examples are. An op with no batching rule raises, where vmap would loop over it."""
    context, falls_back = TracingContext.try_get(), torch._C._functorch._is_vmap_fallback_enabled()
    modes = [example.fake_mode for example in examples if hasattr(example, "fake_mode")]
    torch._C._functorch._set_vmap_fallback_enabled(False)
    try:
        with (
            modes[0] if modes else context.fake_mode if context else detect_fake_mode(examples),
            enable_python_dispatcher(),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(falls_back)


def traced(fn: Callable[..., Any], examples: Sequence[Any], table: Mapping[Any, Any] | None = None) -> fx.GraphModule:
    """With no op that writes in place, unless it writes to an argument. `table` has the decompositions."""

    def trace(own: Callable[..., Any]) -> fx.GraphModule:
        return make_fx(lambda *args: own(*args), decomposition_table=table)(*examples)

    module = trace(fn)
    if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in module.graph.nodes):
        with torch.no_grad(), torch._C._DisableAutocast():
            module = trace(torch.func.functionalize(module))
    return module


def size_node(size: torch.SymInt, symbols: Mapping[sympy.Symbol, fx.Node]) -> fx.Node | int:
    """Nodes that work the size out from those of its symbols, at their graph's insertion point."""
    proxies = {symbol: fx.Proxy(symbols[symbol]) for symbol in size.node.expr.free_symbols}
    found = sympy_interp(PythonReferenceAnalysis, proxies, size.node.expr)
    return found.node if isinstance(found, fx.Proxy) else int(found)
