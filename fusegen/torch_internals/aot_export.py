"""Traces an exported program again, with sizes of our own and without Dynamo."""

import contextlib
import functools
import math
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
import torch.fx.experimental._config
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource, is_from_global_source
from torch._higher_order_ops.triton_kernel_wrap import TraceableTritonKernelWrapper, triton_kernel_wrapper_mutation
from torch._subclasses import FakeTensorMode
from torch.export import dynamic_shapes
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StrictMinMaxConstraint

from fusegen.torch_internals.aot_autograd import run_aot_autograd

METADATA_CHECK = torch.ops.aten._assert_tensor_metadata.default
PROMOTING_OPS = "fusegen_promoting_ops"  # the key, in a graph's `meta`, of the ops that read the default dtype
GIVEN_NAME = "fusegen_given_name"  # the key, in a placeholder's `meta`, of what the user calls it
_TRACER = ("torch._", "torch.fx.", "torch.utils._", "torch.export.")


@contextlib.contextmanager
def noting_size_tests(tests: list[Any]) -> Iterator[None]:
    """Adds each test of a symbolic size that the model's Python code makes, as a SymBool and its outcome.

    Export records no guard for a test that follows from its own assumption that sizes are at least 2.
    """
    stock, thread = torch.SymBool.__bool__, threading.get_ident()

    def noted(test: torch.SymBool, kind: type = bool) -> Any:
        outcome, frame = stock(test), sys._getframe(1)
        while frame.f_globals.get("__name__") == "torch" and frame.f_back:  # such as SymInt.__bool__
            frame = frame.f_back
        if threading.get_ident() == thread and not frame.f_globals.get("__name__", "").startswith(_TRACER):
            tests.append((test, outcome))
        return kind(outcome)

    with mock.patch.multiple(torch.SymBool, __bool__=noted, __int__=functools.partialmethod(noted, kind=int)):
        yield


def global_name(placeholder: fx.Node) -> str | None:
    """For an input of Dynamo's graph that is reached through a global, the expression that reaches it."""
    source = getattr(placeholder, "_dynamo_source", None)
    if source is None or not is_from_global_source(source):
        return None
    return re.sub(r"^G\['(\w+)'\]", r"\1", source.name)


def _keeping_launches(graph: fx.Graph, is_impure_node: Any = None, stock: Any = fx.Graph.eliminate_dead_code) -> bool:
    """A launch returns nothing, so export would drop it from the body of a branch as dead code."""
    if not (launches := graph.find_nodes(op="call_function", target=triton_kernel_wrapper_mutation)):
        return stock(graph, is_impure_node)
    for launch in launches:
        launch.meta.setdefault("val", None)  # which export's verifier asks for
    return stock(graph, lambda node: node in launches or (is_impure_node or fx.Node.is_impure)(node))


@contextlib.contextmanager
def tracing_triton_kernels() -> Iterator[None]:
    """Export sees a launch only through `wrap_triton`. This puts that around every launch."""
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        yield
        return
    stock, thread = jit.KernelInterface.__getitem__, threading.get_ident()

    def launcher(kernel: Any, grid: Any) -> Any:
        if threading.get_ident() != thread:
            return stock(kernel, grid)
        if type(kernel).__name__ not in ("JITFunction", "Autotuner"):
            function = kernel
            while hasattr(function, "fn"):
                function = function.fn
            raise ValueError(
                f"fusegen cannot save the Triton kernel {function.__name__}, because PyTorch cannot trace the launch "
                f"of its {type(kernel).__name__}. Its outermost decorator must be triton.jit or triton.autotune"
            )
        return TraceableTritonKernelWrapper(kernel, None, None)[grid]

    with (
        mock.patch.object(jit.KernelInterface, "__getitem__", launcher),
        mock.patch.object(fx.Graph, "eliminate_dead_code", _keeping_launches),
    ):
        yield


def _graphs_in(module: fx.GraphModule) -> list[fx.Graph]:
    return [inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)]


def nodes_inside(node: fx.Node) -> list[fx.Node]:
    """Those of the bodies that it calls, at any depth."""
    attributes = (source for source in node.all_input_nodes if source.op == "get_attr")
    things = (operator.attrgetter(str(source.target))(node.graph.owning_module) for source in attributes)
    return [n for body in things if isinstance(body, fx.GraphModule) for graph in _graphs_in(body) for n in graph.nodes]


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments whose elements its op may write in place."""
    if node.target is triton_kernel_wrapper_mutation or any(map(written_by, nodes_inside(node))):
        return [source for source in node.all_input_nodes if isinstance(source.meta.get("val"), torch.Tensor)]
    if not isinstance(node.target, torch._ops.OpOverload) or torch.Tag.inplace_view in node.target.tags:
        return []
    arguments = node.target._schema.arguments
    given = dict(zip((argument.name for argument in arguments), node.args)) | node.kwargs
    written = [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
    return [leaf for leaf in torch.utils._pytree.tree_leaves(written) if isinstance(leaf, fx.Node)]


def may_alias_input(node: fx.Node) -> bool:
    """Whether its result may lie in the memory of its first argument."""
    if isinstance(node.target, torch._ops.OpOverload):
        return any(result.alias_info for result in node.target._schema.returns)
    return node.target is operator.getitem


def _is_inexact(value: Any) -> bool:
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


def _pin_default_dtype(graph: fx.Graph) -> set[str]:
    """Gives factories their traced dtype. Returns the ops that make floats of integers, and cannot be told a dtype."""
    promoting = set()
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and _is_inexact(result := node.meta.get("val")):
            arguments = {argument.name: argument for argument in node.target._schema.arguments}
            if _is_inexact([source.meta.get("val") for source in node.all_input_nodes]):
                continue
            if "dtype" not in arguments:
                promoting.add(str(node.target))
            elif arguments["dtype"].kwarg_only and node.kwargs.get("dtype") is None:
                node.update_kwarg("dtype", result.dtype)
    return promoting


def bounds_of(values: Any) -> tuple[int, int | None]:
    """Those of a ValueRanges, for a size that is not zero."""
    low, high = (int(end) if isinstance(end, sympy.Integer) else None for end in (values.lower, values.upper))
    return max(low or 1, 1), high


def declared_minimums(model: torch.nn.Module, args: Any, kwargs: Any, shapes: Any) -> dict[tuple[int, int], int | None]:
    """By leaf and dimension: the `min` of each `Dim.DYNAMIC` and `Dim.AUTO`, and None for a named `Dim`.

    Export raises that `min` to 2 in what it records. The leaves must be distinct tensors.
    """
    if not shapes or not isinstance(shapes, dict | tuple | list):
        return {}
    if hasattr(dynamic_shapes, "_normalize_dynamic_shapes"):  # from torch 2.16, **kwargs may be named at the top
        shapes = dynamic_shapes._normalize_dynamic_shapes(shapes, model, args, kwargs)
    leaves = {id(leaf): n for n, leaf in enumerate(torch.utils._pytree.tree_leaves((args, kwargs)))}
    found: dict[tuple[int, int], int | None] = {}

    def note(_: Any, leaf: Any, dims: Any) -> None:
        if isinstance(leaf, torch.Tensor) and dims:
            for dim, given in dims.items() if isinstance(dims, dict) else enumerate(dims):
                is_hint = isinstance(given, dynamic_shapes._DimHint)
                found[leaves[id(leaf)], dim % leaf.dim()] = (given.min or 0) if is_hint else None

    named = dynamic_shapes._combine_args(model, args, kwargs)
    dynamic_shapes._tree_map_with_path(
        note, named if isinstance(shapes, dict) else type(shapes)(named.values()), shapes
    )
    return found


def is_unnamed(size: torch.SymInt) -> bool:
    """Whether it is known to come of `Dim.DYNAMIC` or `Dim.AUTO` alone. A program from a file does not say."""
    constraints = [
        constraint
        for tracked in size.node.shape_env.tracked_fakes or ()
        if isinstance(tracked.fake, torch.Tensor) and tracked.symbolic_context
        for other, constraint in zip(tracked.fake.shape, tracked.symbolic_context.constraint_sizes)
        if isinstance(other, torch.SymInt) and other.node.expr.free_symbols & size.node.expr.free_symbols
    ]
    return bool(constraints) and not any(isinstance(constraint, StrictMinMaxConstraint) for constraint in constraints)


def size_range(symbol: sympy.Symbol) -> tuple[int, int | None]:
    """In the graph that is being compiled."""
    context = torch._guards.TracingContext.try_get()
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    return bounds_of(shapes.var_to_range[symbol]) if shapes and symbol in shapes.var_to_range else (1, None)


class Tracing:
    """A fake mode, and the symbols of its tensors' sizes."""

    def __init__(self) -> None:
        self.shapes = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.shapes, allow_non_fake_inputs=True)
        self.symbols: dict[str, torch.SymInt] = {}

    def add_symbol(self, name: str, hint: int, low: int, high: int | None) -> None:
        source = LocalSource(name)
        symbol = self.shapes.create_symbol(hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
        self.symbols[name] = self.shapes.create_symintnode(symbol, hint=hint, source=source)
        self.shapes._constrain_range(symbol, low, high or torch.utils._sympy.numbers.int_oo)

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        with self.mode, enable_python_dispatcher(), self.shapes.ignore_fresh_unbacked_symbols():
            yield

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Tracing does not take a dynamic size to be at least 2, as it does under Dynamo."""
        sizes_may_be_one = torch.fx.experimental._config.patch(backed_size_oblivious=True)
        with torch._guards.tracing(torch._guards.TracingContext(self.mode)), sizes_may_be_one:
            yield

    def assume(self, test: Any, names: Mapping[sympy.Symbol, str]) -> None:
        """`names` gives our symbol for each of those in the test."""
        ours = test.xreplace({symbol: self.symbols[name].node.expr for symbol, name in names.items()})
        if not self.shapes.evaluate_expr(ours):
            raise ValueError(f"fusegen cannot save a program that was exported on the condition {test}")

    def conditions(self) -> list[str]:
        """All that has been assumed of the symbols, as Python."""
        found = self.shapes.produce_guards([*self.symbols.values()], [*map(LocalSource, self.symbols)])
        return [re.sub(r"L\['(\w+)'\]", r"\1", condition) for condition in found]


def assume_guards(program: Any, named: Mapping[str, Any], flat: Sequence[Any]) -> None:
    """Evaluates what export assumed of the sizes on these symbolic inputs, so that it is assumed of them too."""
    inputs: dict[str, Any] = {"flat_args": flat, "kwargs": named}
    for name, value in named.items():
        if member := re.fullmatch(r"(\w+)_(\d+)", name):  # of *args
            inputs.setdefault(member[1], {})[int(member[2])] = value
    scope = {"L": inputs | dict(named), "math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}
    for guard in getattr(program, "_guards_code", ()):
        try:
            holds = bool(eval(guard, scope))
        except (LookupError, AttributeError, NameError, TypeError):
            holds = False
        if not holds:
            raise ValueError(f"fusegen cannot save a program that was exported on the condition {guard}")


def _obstacle(graph: fx.GraphModule, inputs: Sequence[Any], traced: fx.Graph, descriptions: Sequence[Any]) -> str:
    """What the program does that needs AOTAutograd at run time. `descriptions` are of the traced inputs and outputs."""
    names = [node.meta.get(GIVEN_NAME, node.name) for node in graph.graph.find_nodes(op="placeholder")]
    if effects := traced.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        return f"calls {effects[0].args[1]}, an op with ordered effects"
    storages = [x.untyped_storage()._cdata if isinstance(x, torch.Tensor) else None for x in inputs]
    for description in descriptions:
        if type(description).__name__ == "SyntheticBaseAOTInput":
            sharers = [name for name, key in zip(names, storages) if key == storages[description.base_of.idx]]
            return f"writes to a tensor that shares memory with another (as {' and '.join(sharers)} do)"
    for description in descriptions:
        if hasattr(changed := getattr(description, "mutated_input", None), "idx"):
            return f"changes the shape, strides or storage of {names[changed.idx]}"  # type: ignore[union-attr]
    others = [description.expr() for description in descriptions if not type(description).__name__.startswith("Plain")]
    given = {getattr(node.meta.get("desc"), "idx", None) for node in traced.find_nodes(op="placeholder")}
    return f"needs PyTorch to handle {', '.join(others or [x for n, x in enumerate(names) if n not in given])}"


def compile_inference(
    graph: fx.GraphModule, inputs: Sequence[Any], compiler: Callable[[fx.GraphModule], Any], **settings: Any
) -> tuple[Any, list[int]]:
    """What `compiler` makes of the graph, which needs nothing of AOTAutograd's at run time, and the mutated inputs."""
    results = []

    def compile_whole(module: fx.GraphModule, _: str) -> tuple[Any, None]:
        given = [node.meta.get("desc") for node in module.graph.find_nodes(op="placeholder")]
        # Without their descriptions, outputs that are views of inputs are not left for AOTAutograd to make.
        returned = module.graph.output_node().meta.pop("desc")
        places = [[getattr(desc, "idx", None) for desc in some] for some in (given, returned)]
        is_plain = all(type(desc).__name__ in ("PlainAOTInput", "PlainAOTOutput") for desc in (*given, *returned))
        if not is_plain or places != [[*range(len(inputs))], [*range(len(returned))]]:
            obstacle = _obstacle(graph, inputs, module.graph, [*given, *returned])
            raise ValueError(f"fusegen cannot save a program that {obstacle}")
        graph.meta[PROMOTING_OPS] = {op for graph in _graphs_in(module) for op in _pin_default_dtype(graph)}
        results.append(compiler(module))
        return lambda _: None, None

    with torch.no_grad():
        _, mutated = run_aot_autograd(graph, inputs, compile_whole, None, **settings)
    return results[0], list(mutated)
