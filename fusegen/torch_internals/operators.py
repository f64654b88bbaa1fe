"""Ops and their schemas, and the tools with which graphs of them are traced."""

import operator
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx.node import _get_qualified_name as qualified_name
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "FakeTensor", "FloorDiv", "HigherOrderOperator", "OpOverload", "OpOverloadPacket", "PythonPrinter",
    "TorchDispatchMode", "core_aten_decompositions", "detect_fake_mode", "enable_python_dispatcher",
    "get_decompositions", "qualified_name", "suggest_memory_format", "tree_leaves", "tree_map", "tree_map_only",
    "unset_fake_temporarily", "without_dispatch_modes",
]  # fmt: skip

schema_of = operator.attrgetter("_schema")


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
