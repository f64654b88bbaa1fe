"""Emits a Call for a node: a library call, a custom op, or a fallback to ATen."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import CallMethodKey, ConvertIntKey, DivideByKey

from fusegen.capture.decompositions.refusals import is_refused
from fusegen.capture.effects import CHECKS, LIBRARY_NAMES, effects_of, shares_memory
from fusegen.capture.own_ops import own
from fusegen.ir.buffers import Buffer
from fusegen.ir.effects import Effects
from fusegen.ir.program import Call, Constant, Path, views_in
from fusegen.lowering.builder import Builder
from fusegen.lowering.calls.control_flow import CONTROL_FLOW
from fusegen.lowering.calls.products import with_loop
from fusegen.lowering.nodes import SYMBOLIC, example_of, is_mutating_region, op_name, spec_of, to_sympy
from fusegen.lowering.registry import aten, overloads
from fusegen.torch_internals.operators import OpOverload, base_name, detect_fake_mode, named_arguments, schema_of

LIBRARY = frozenset(op for name in LIBRARY_NAMES if hasattr(aten, name) for op in overloads(getattr(aten, name)))
LIBRARY |= {own.order_of.default}

# These cost less to call than torch.ops does, and their results are always contiguous.
_DIRECT = {aten.mm.default: "torch.mm", aten.addmm.default: "torch.addmm", aten.bmm.default: "torch.bmm"}
_DIRECT[own.seed.default] = "runtime.seed"
_SUPPORT = {*CHECKS, "_local_scalar_dense", "seed"}


class Callee(NamedTuple):
    """What to call for a node."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    example: Any  # of what it returns
    overwrites: tuple[Buffer, ...] = ()  # beyond those that its schema names
    effects: Effects | None = None  # if they are not the node's
    function: Any = None  # what runs in place of the target, if anything


def _function(target: Any, keep: Callable[[Any], Constant]) -> str | Constant:
    if any(target is function for function in CONTROL_FLOW):
        return f"runtime.{target.__name__}"
    if isinstance(target, OpOverload):
        parts = [target.namespace, *target.__name__.split(".")]
        if all(part.isidentifier() for part in parts):
            return _DIRECT.get(target) or f"torch.ops.{'.'.join(parts)}"
    return keep(target)


def _is_users_own(target: Any) -> bool:
    """Custom ops, collectives and the user's kernels count as library calls, not as fallbacks."""
    if isinstance(target, OpOverload):
        return target.namespace not in ("aten", "prims", own.name)
    return op_name(target).startswith(("triton_kernel_wrapper", "auto_functionalized"))


def _kind(node: fx.Node, target: Any) -> str:
    if target in (*CONTROL_FLOW, aten.empty_strided.default, operator.getitem):
        return "support"
    if is_mutating_region(node):
        return "fallback"
    if (
        target in LIBRARY
        or node.target in LIBRARY
        or _is_users_own(node.args[1] if op_name(target) == "with_effects" else target)
    ):
        return "library"
    does_no_work = shares_memory(node) and not schema_of(node.target).is_mutable
    is_transfer = node.target is aten._to_copy.default and example_of(node).device != example_of(node.args[0]).device
    return "support" if does_no_work or is_transfer or base_name(node.target) in _SUPPORT else "fallback"


def _path_step(key: Any) -> Any:
    if isinstance(key, CallMethodKey):
        return (key.name,)
    if isinstance(key, DivideByKey):
        return ("__floordiv__", to_sympy(key.divisor))
    if isinstance(key, ConvertIntKey):
        return ("__int__",)
    return key.idx if hasattr(key, "idx") else key.key


def new_symbols(node: fx.Node) -> Iterator[tuple[Path, sympy.Symbol]]:
    """The unbacked symbols that this node defines, each with its path into the node's result."""
    paths = {s: tuple(map(_path_step, keys)) for s, keys in (node.meta.get("unbacked_bindings") or {}).items()}
    if paths:  # tracing a graph twice renames its symbols, and the examples may carry either name
        examples = [*map(example_of, (node, *node.all_input_nodes))]
        renamings = detect_fake_mode(examples).shape_env.unbacked_renamings
        paths |= {renamings[symbol]: path for symbol, path in paths.items() if symbol in renamings}
    # Some of PyTorch's decompositions read a number from a tensor without recording that they did.
    reads_number = () in paths.values() or node.target is aten._local_scalar_dense.default
    if reads_number and isinstance(number := to_sympy(example_of(node)), sympy.Symbol):
        paths[number] = ()
    return ((path, symbol) for symbol, path in paths.items())


def _buffers_named(names: Sequence[str], callee: Callee) -> tuple[Buffer, ...]:
    named = named_arguments(callee.target, callee.args, callee.kwargs) if names else {}
    return tuple(view.buffer for view in views_in([named[name] for name in names]))


def emit_call(builder: Builder, node: fx.Node, callee: Callee, keep: Callable[[Any], Constant]) -> Any:
    """Emit the node as a call on Views. Returns its results, nested as they are, with a Buffer for each tensor."""
    target, args, kwargs = callee[:3]
    results: list[tuple[Path, Any]] = list(new_symbols(node))
    effects = callee.effects or effects_of(node)
    if results:  # tracing does not record every size that a call reveals
        effects = effects._replace(is_fence=True, must_run=True)
    mutates = dict.fromkeys((*callee.overwrites, *_buffers_named(effects.writes, callee)))
    given = [view.buffer for view in views_in((args, kwargs))]
    shared = views_in({"none": (), "first": args[:1], "any": (args, kwargs)}[effects.aliases])
    awaits = dict.fromkeys(held for buffer in given for held in builder.in_flight.get(buffer, ()))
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
    if effects.holds_inputs or effects.aliases != "none":
        held = tuple(given if effects.holds_inputs else awaits)
        builder.in_flight.update((result, held) for _, result in results if isinstance(result, Buffer))
    call = Call(
        op_name(target),
        _function(callee.function or target, keep),
        args,
        kwargs,
        tuple(results),
        _kind(node, target),
        (builder.origin,),
        len(builder.operations),
        builder.fences,
        effects,
        mutates=tuple(versions.values()),
        awaits=tuple(buffer for buffer in awaits if buffer not in builder.successor),
        random_state=_buffers_named(effects.random_state, callee),
        trusted_layout=node.target in _DIRECT or (shares_memory(node) and node.target is not operator.getitem),
    )
    product = with_loop(call, target, builder)
    builder.operations.append(call if product.as_loop and is_refused(node) else product)
    builder.fences += effects.is_fence
    return received
