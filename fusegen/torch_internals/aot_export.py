"""Traces an exported program again, with sizes of our own and without Dynamo."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
import torch.fx.experimental._config
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource, is_from_global_source
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fusegen.torch_internals.aot_autograd import run_aot_autograd

METADATA_CHECK = torch.ops.aten._assert_tensor_metadata.default


def global_name(placeholder: fx.Node) -> str | None:
    """For an input of Dynamo's graph that is reached through a global, the expression that reaches it."""
    source = getattr(placeholder, "_dynamo_source", None)
    if source is None or not is_from_global_source(source):
        return None
    return re.sub(r"^G\['(\w+)'\]", r"\1", source.name)


def bounds_of(values: Any) -> tuple[int, int | None]:
    """Those of a ValueRanges, for a size that is not zero."""
    low, high = (int(end) if isinstance(end, sympy.Integer) else None for end in (values.lower, values.upper))
    return max(low or 1, 1), high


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
            raise ValueError(
                "fusegen cannot save a program that changes the shape of an input or a buffer, "
                "writes to one that shares memory with another, or calls an op with ordered effects"
            )
        results.append(compiler(module))
        return lambda _: None, None

    with torch.no_grad():
        _, mutated = run_aot_autograd(graph, inputs, compile_whole, None, **settings)
    return results[0], list(mutated)
