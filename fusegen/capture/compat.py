"""Every use of a private PyTorch interface that may differ between releases."""

import contextlib
import functools
import gc
import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import fx
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch import partitioners
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler, aot_module_simplified
from torch._inductor.output_code import OutputCode

from fusegen.capture.fingerprint import fingerprint
from fusegen.errors import blame
from fusegen.runtime import cache
from fusegen.runtime.artifact import Artifact


class _Compiled(OutputCode):
    """A compiled graph in the form that AOTAutograd's cache stores."""

    def __init__(self, compiled: Artifact | Callable[[list[Any]], Any], role: str) -> None:
        self._boxed_call, self._fx_graph_cache_key, self._fx_graph_cache_debug_lines = True, "fusegen", []
        self.artifact = compiled if isinstance(compiled, Artifact) else None
        self.role = role
        self._load(compiled)

    def _load(self, compiled: Any) -> None:
        call = compiled.load() if isinstance(compiled, Artifact) else compiled
        # Dynamo steps aside for a forward graph, but does not know when a backward graph runs.
        self.call: Any = torch._dynamo.disable(call) if self.role == "backward" else call

    def __call__(self, inputs: list[Any]) -> Any:
        return self.call(inputs)

    def prepare_for_serialization(self) -> None:
        self.call = None

    def post_compile(self, *_: Any) -> None:
        if self.call is None:
            self._load(self.artifact)

    def set_triton_bundle(self, _: Any) -> None:
        """Kernels have cache entries of their own."""


@contextlib.contextmanager
def _our_cache(salt: str, results: Sequence[_Compiled]) -> Iterator[None]:
    """AOTAutograd stores its results and checks their guards, but under our keys and in our cache."""
    stock_save = autograd_cache.AOTAutogradCache.save

    def key(graph: fx.GraphModule, inputs: Sequence[Any], *_: Any, **__: Any) -> tuple[str, list[str]]:
        # PyTorch's own key imports all of Inductor, which takes seconds.
        autograd_cache.check_cacheable(graph)
        if (facts := fingerprint(graph, inputs)) is None:
            raise autograd_cache.BypassAOTAutogradCache("its meaning may differ in another process")
        settings = (
            torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
            torch._functorch.config.save_config_portable(),
        )
        return cache.digest(salt, facts, settings), []

    def candidates(local: bool, remote: Any, key: str) -> Iterator[tuple[Any, bytes, bool]]:
        return ((pickle.loads(content), content, True) for content in cache.read_all("graphs", key))

    def write(key: str, content: bytes) -> None:
        cache.write("graphs", f"{key}.{hashlib.sha256(content).hexdigest()}", content)

    def save(*args: Any, **kwargs: Any) -> None:
        if all(result.artifact and result.artifact.is_portable for result in results):
            stock_save(*args, **kwargs)

    replacements = {"iterate_over_candidates": candidates, "_write_to_local_cache": write, "save": save}
    methods = {name: staticmethod(function) for name, function in replacements.items()}
    with (
        mock.patch.multiple(autograd_cache.AOTAutogradCache, **methods),
        mock.patch.object(autograd_cache, "autograd_cache_key", key),
    ):
        yield


def _mark_donated(backward: fx.GraphModule) -> None:
    """Mark the saved tensors that only this graph can see. Taking the list keeps retain_graph=True allowed."""
    context = torch._guards.TracingContext.try_get()
    donated = (context and context.fw_metadata and context.fw_metadata.bw_donated_idxs) or []
    placeholders = backward.graph.find_nodes(op="placeholder")
    for position in donated:
        placeholders[position].meta["is_donated"] = True
    donated.clear()


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Tracing makes millions of objects that stay alive, and the collector would walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def run_aot_autograd(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: Callable[[fx.GraphModule, str], Any],
    cache_salt: str | None,
    **settings: Any,
) -> Callable[..., Any]:
    """`compiler` gets each ATen graph with its role. With no salt, nothing is looked up or stored."""
    results: list[_Compiled] = []

    def compile_as(role: str, module: fx.GraphModule, _: Sequence[Any]) -> _Compiled:
        if role == "backward":
            _mark_donated(module)
        compiled = compiler(module, role)
        with blame("loading the generated code"):
            results.append(_Compiled(compiled, role))
        return results[-1]

    roles = {"fw_compiler": "forward", "bw_compiler": "backward", "inference_compiler": "inference"}
    for keyword, role in roles.items():
        settings[keyword] = SerializableAOTDispatchCompiler(_Compiled, functools.partial(compile_as, role))
    config = {
        "guess_tangent_strides_as_outputs": True,  # else gradients that arrive transposed are copied first
        "force_non_lazy_backward_lowering": True,  # its kernels then build while the forward pass runs
        "donated_buffer": True,
        "bundled_autograd_cache": True,
        "enable_autograd_cache": torch._functorch.config.enable_autograd_cache and cache_salt is not None,
        "enable_remote_autograd_cache": False,
    }

    def run(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        with torch._functorch.config.patch(config), _our_cache(str(cache_salt), results), _without_garbage_collection():
            return aot_module_simplified(graph, inputs, keep_inference_input_mutations=True, **settings)

    is_nested = any(isinstance(example, list | tuple | dict) for example in example_inputs)
    return flatten_graph_inputs(graph, example_inputs, run) if is_nested else run(graph, example_inputs)


def frame_name() -> str:
    """The user's function, with Dynamo's numbers for the frame and for the recompile."""
    context = torch._guards.TracingContext.try_get()
    code = context.traced_code[0].co_name if context and context.traced_code else "graph"
    number = torch._guards.CompileContext.current_compile_id()
    return f"{code.strip('<>')}_{number.frame_id}_{number.frame_compile_id}" if number else code


def input_position(placeholder: fx.Node) -> int | None:
    """Which input of Dynamo's graph this input of an ATen graph is."""
    description = placeholder.meta.get("desc")
    return description.idx if type(description).__name__ == "PlainAOTInput" else None


def min_cut_partition(
    joint: fx.GraphModule,
    inputs: Sequence[Any],
    choose_saved: Callable[[fx.Graph, set[fx.Node], set[fx.Node], set[fx.Node]], list[fx.Node]],
    **settings: Any,
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's partitioner, with our choice of what to save, unless the user has set a memory budget.

    `choose_saved` gets the graph, the forward's nodes, those that depend on a gradient, and the backward's results.
    """
    stock = partitioners.choose_saved_values_set

    def choose(graph: fx.Graph, facts: Any, memory_budget: float = 1) -> list[fx.Node]:
        if memory_budget != 1:
            return stock(graph, facts, memory_budget=memory_budget)
        return choose_saved(
            graph, set(facts.required_fw_nodes), set(facts.tangents_closure), set(facts.required_bw_nodes)
        )

    with mock.patch.object(partitioners, "choose_saved_values_set", choose):
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **settings)
