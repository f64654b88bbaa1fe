"""Every use of a private PyTorch interface that may differ between releases."""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._inductor.output_code import OutputCode

from fusegen.errors import blame
from fusegen.runtime import cache
from fusegen.runtime.artifact import Artifact


class _Compiled(OutputCode):
    """A compiled graph in the form that AOTAutograd's cache stores."""

    def __init__(self, compiled: Artifact | Callable[[list[Any]], Any]) -> None:
        self._boxed_call, self._fx_graph_cache_key, self._fx_graph_cache_debug_lines = True, "fusegen", []
        self.artifact = compiled if isinstance(compiled, Artifact) else None
        self.call: Any = compiled.load() if isinstance(compiled, Artifact) else compiled

    def __call__(self, inputs: list[Any]) -> Any:
        return self.call(inputs)

    def prepare_for_serialization(self) -> None:
        self.call = None

    def post_compile(self, *_: Any) -> None:
        assert self.artifact
        self.call = self.call or self.artifact.load()

    def set_triton_bundle(self, _: Any) -> None:
        """Kernels have cache entries of their own."""


@contextlib.contextmanager
def _our_cache(salt: str, results: Sequence[_Compiled]) -> Iterator[None]:
    """AOTAutograd makes the keys and checks the guards, but the entries lie in our cache."""
    stock_save = AOTAutogradCache.save

    def candidates(local: bool, remote: Any, key: str) -> Iterator[tuple[Any, bytes, bool]]:
        return ((pickle.loads(content), content, True) for content in cache.read_all("graphs", cache.digest(salt, key)))

    def write(key: str, content: bytes) -> None:
        cache.write("graphs", f"{cache.digest(salt, key)}.{hashlib.sha256(content).hexdigest()}", content)

    def save(*args: Any, **kwargs: Any) -> None:
        if all(result.artifact and result.artifact.is_portable for result in results):
            stock_save(*args, **kwargs)

    replacements = {"iterate_over_candidates": candidates, "_write_to_local_cache": write, "save": save}
    with mock.patch.multiple(AOTAutogradCache, **{name: staticmethod(f) for name, f in replacements.items()}):
        yield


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
        compiled = compiler(module, role)
        with blame("loading the generated code"):
            results.append(_Compiled(compiled))
        return results[-1]

    roles = {"fw_compiler": "forward", "bw_compiler": "backward", "inference_compiler": "inference"}
    for keyword, role in roles.items():
        settings[keyword] = SerializableAOTDispatchCompiler(_Compiled, functools.partial(compile_as, role))
    config = {
        "guess_tangent_strides_as_outputs": True,  # else gradients that arrive transposed are copied first
        "force_non_lazy_backward_lowering": True,  # its kernels then build while the forward pass runs
        "bundled_autograd_cache": True,
        "enable_autograd_cache": torch._functorch.config.enable_autograd_cache and cache_salt is not None,
        "enable_remote_autograd_cache": False,
    }
    salt = f"{cache_salt} {torch.get_default_dtype()}"
    with torch._functorch.config.patch(config), _our_cache(salt, results):
        return aot_autograd(keep_inference_input_mutations=True, **settings)(graph, example_inputs)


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
