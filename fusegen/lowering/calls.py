"""Ops that are called and not generated: PyTorch's libraries, and fallbacks to ATen."""

import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import CallMethodKey, ConvertIntKey, DivideByKey

from fusegen.capture.ops import own
from fusegen.ir.buffers import Buffer, View
from fusegen.ir.program import Call, Constant, Path, views_in
from fusegen.lowering.builder import Builder
from fusegen.lowering.control import CONTROL_FLOW
from fusegen.lowering.nodes import SYMBOLIC, example_of, op_name, shares_memory, spec_of, to_sympy
from fusegen.lowering.registry import aten, overloads

_PRODUCTS = "mm addmm bmm baddbmm addbmm mv addmv _int_mm _addmm_activation _weight_int4pack_mm _weight_int8pack_mm"
_SCALED_PRODUCTS = "_scaled_mm _scaled_mm_v2 _grouped_mm _scaled_grouped_mm"
_WITH_BACKWARD = (
    *("convolution", "_cudnn_rnn", "mkldnn_rnn_layer"),
    *(f"_scaled_dot_product_{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")),
    "_scaled_dot_product_flash_attention_for_cpu",
)
_LIBRARY_NAMES = (
    *f"{_PRODUCTS} {_SCALED_PRODUCTS} _convolution".split(),
    *(f"{name}{suffix}" for name in _WITH_BACKWARD for suffix in ("", "_backward")),
    *(f"_{kernel}_attention_{way}" for kernel in ("flash", "efficient") for way in ("forward", "backward")),
)
LIBRARY = frozenset(op for name in _LIBRARY_NAMES if hasattr(aten, name) for op in overloads(getattr(aten, name)))

# These cost less to call than torch.ops does, and their results are always contiguous.
_DIRECT = {aten.mm.default: "torch.mm", aten.addmm.default: "torch.addmm", aten.bmm.default: "torch.bmm"}
_DIRECT[own.seed.default] = "runtime.seed"
_FLEX_WARNING = (
    "fusegen runs flex_attention in its unfused form, which stores the whole matrix of scores. "
    "The result is right, but scaled_dot_product_attention is much faster where it can express the same."
)
_CHECKS = {"_assert_scalar", "_assert_async", "sym_constrain_range", "sym_constrain_range_for_size"}
_SUPPORT = {*_CHECKS, "_local_scalar_dense", "seed"}


class Callee(NamedTuple):
    """What to call for a node."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    example: Any  # of what it returns
    overwrites: tuple[Buffer, ...] = ()  # beyond those that its schema names


def _function(target: Any, keep: Callable[[Any], Constant]) -> str | Constant:
    if isinstance(target, torch._ops.OpOverload):
        parts = [target.namespace, *target.__name__.split(".")]
        if all(part.isidentifier() for part in parts):
            return _DIRECT.get(target) or f"torch.ops.{'.'.join(parts)}"
    return keep(target)


def _is_users_own(target: Any) -> bool:
    """Custom ops, collectives and the user's kernels are meant to be called."""
    if isinstance(target, torch._ops.OpOverload):
        return target.namespace not in ("aten", "prims", own.name)
    return op_name(target).startswith(("triton_kernel_wrapper", "auto_functionalized"))


def _kind(node: fx.Node, target: Any) -> str:
    if target in CONTROL_FLOW.values() or target in (aten.empty_strided.default, operator.getitem):
        return "support"
    if target in LIBRARY or _is_users_own(node.args[1] if op_name(target) == "with_effects" else target):
        return "library"
    does_no_work = shares_memory(node) and not node.target._schema.is_mutable
    is_transfer = node.target is aten._to_copy.default and example_of(node).device != example_of(node.args[0]).device
    return "support" if does_no_work or is_transfer or getattr(node.target, "_opname", "") in _SUPPORT else "fallback"


def _path_step(key: Any) -> Any:
    if isinstance(key, CallMethodKey):
        return (key.name,)
    if isinstance(key, DivideByKey):
        return ("__floordiv__", to_sympy(key.divisor))
    if isinstance(key, ConvertIntKey):
        return ("__int__",)
    return key.idx if hasattr(key, "idx") else key.key


def new_symbols(node: fx.Node) -> Iterator[tuple[Path, sympy.Symbol]]:
    """The sizes and numbers that only running this node reveals."""
    paths = {s: tuple(map(_path_step, keys)) for s, keys in (node.meta.get("unbacked_bindings") or {}).items()}
    if paths:  # tracing a graph twice renames its symbols, and the examples may carry either name
        examples = [*map(example_of, (node, *node.all_input_nodes))]
        renamings = torch._guards.detect_fake_mode(examples).shape_env.unbacked_renamings
        paths |= {renamings[symbol]: path for symbol, path in paths.items() if symbol in renamings}
    # Some of PyTorch's decompositions read a number from a tensor without recording that they did.
    reads_number = () in paths.values() or node.target is aten._local_scalar_dense.default
    if reads_number and isinstance(number := to_sympy(example_of(node)), sympy.Symbol):
        paths[number] = ()
    return ((path, symbol) for symbol, path in paths.items())


def _written_arguments(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[View]:
    if isinstance(node.target, torch._ops.OpOverload):
        for position, formal in enumerate(node.target._schema.arguments):
            if formal.alias_info is not None and formal.alias_info.is_write:
                yield from views_in(args[position] if position < len(args) else kwargs.get(formal.name))


def emit_call(builder: Builder, node: fx.Node, callee: Callee, keep: Callable[[Any], Constant]) -> Any:
    """Emit the node as a call on Views. Returns its results, nested as they are, with a Buffer for each tensor."""
    target, args, kwargs = callee[:3]
    if op_name(target) == "flex_attention":
        warnings.warn(_FLEX_WARNING, stacklevel=2)
    results: list[tuple[Path, Any]] = list(new_symbols(node))
    defines_sizes = bool(results)
    is_op = isinstance(target, torch._ops.OpOverload)
    mutates = dict.fromkeys((*callee.overwrites, *(view.buffer for view in _written_arguments(node, args, kwargs))))
    # Nothing is known of what a higher-order op returns, so it may share memory with any argument.
    shared = views_in(args[:1] if shares_memory(node) else () if is_op else (args, kwargs))
    aliases = tuple(dict.fromkeys(alias for view in shared for alias in (view.buffer, *view.buffer.aliases)))
    versions = {buffer: builder.next_version(buffer) for buffer in mutates}

    def receive(example: Any, path: Path) -> Any:
        if isinstance(example, list | tuple):
            return [receive(item, (*path, position)) for position, item in enumerate(example)]
        if isinstance(example, dict):
            return {key: receive(item, (*path, key)) for key, item in example.items()}
        if example is None or isinstance(example, (*SYMBOLIC, bool, int, float)):
            return to_sympy(example)
        result: Buffer | Constant
        if isinstance(example, torch.Tensor):
            result = builder.new_buffer(spec_of(example), aliases=tuple(versions.get(a, a) for a in aliases))
        else:
            result = Constant(builder.unique_name(node.name))
        results.append((path, result))
        return result

    received = receive(callee.example, ())
    kind = _kind(node, target)
    is_fence = defines_sizes or getattr(node.target, "_opname", "") in _CHECKS
    builder.operations.append(
        Call(
            op_name(target),
            _function(target, keep),
            args,
            kwargs,
            tuple(results),
            kind,
            (builder.origin,),
            len(builder.operations),
            builder.fences,
            is_fence=is_fence,
            has_effects=is_fence
            or bool(mutates)
            or node.is_impure()
            or not is_op
            or (target not in LIBRARY and kind != "support"),
            mutates=tuple(versions.values()),
            trusted_layout=node.target in _DIRECT or (shares_memory(node) and node.target is not operator.getitem),
        )
    )
    builder.fences += is_fence
    return received
