"""Makes AOTAutograd keep its results in our cache, under our keys."""

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
import torch._functorch.config
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._higher_order_ops.effects import _get_effect
from torch._inductor.output_code import OutputCode

__all__ = ["SerializableCallable"]

Function = TypeVar("Function", bound=Callable[..., Any])
_CACHEABLE: set[Any] = set()


class Store(NamedTuple):
    # Takes Dynamo's graph, its inputs and torch's settings. None means that the graph must not be cached.
    # With no function, nothing is looked up, and every graph is written.
    key: Callable[[fx.GraphModule, Sequence[Any], Any], str | None] | None
    read: Callable[[str], Iterable[bytes]]  # a key has one entry for each set of guards on sizes
    write: Callable[[str, bytes], None]


class Compiled(OutputCode):
    """A compiled graph in the form that AOTAutograd's cache stores."""

    def __init__(self, call: Callable[[list[Any]], Any], artifact: Any, role: str, mutated: Sequence[int]) -> None:
        self._boxed_call, self._fx_graph_cache_key, self._fx_graph_cache_debug_lines = True, "fusegen", None
        self._time_taken_ns = 0  # AOTAutograd reads it after a hit
        self.artifact, self.role = artifact, role
        self.mutated = tuple(mutated)  # positions among the inputs of Dynamo's graph
        self.bare_mutations: tuple[int, ...] | None = None  # set if AOTAutograd's own wrapper has nothing else to do
        self._bind(call)

    def _bind(self, call: Callable[[list[Any]], Any]) -> None:
        self.takes_none = getattr(call, "takes_none", False)  # for a gradient that is missing
        # Dynamo disables itself around a forward graph, but does not know when a backward graph runs.
        self.call: Any = torch._dynamo.disable(call) if self.role == "backward" else call

    def __call__(self, inputs: list[Any]) -> Any:
        return self.call(inputs)

    def prepare_for_serialization(self) -> None:
        self.call = None

    def post_compile(self, *_: Any) -> None:
        if self.call is None:
            self._bind(self.artifact.load())

    def set_triton_bundle(self, _: Any) -> None:
        """Kernels have cache entries of their own."""


def cacheable(function: Function) -> Function:
    """Marks a function of ours, so that a graph that calls it may be cached. Our source is in the key."""
    _CACHEABLE.add(function)
    return function


def is_precompiling() -> bool:
    """Whether the backend has been called by `aot_compile`."""
    return torch._functorch.config.force_autograd_cache and torch._functorch.config.bypass_autograd_cache_key


def function_of(entry: bytes) -> Callable[..., Any]:
    """What was written to a Store, without its guards."""
    return deserialize_bundled_cache_entry(pickle.loads(entry))


def checkpoint_context_of(region: fx.GraphModule) -> Any:
    """The `context_fn` that was given to `checkpoint`, if any."""
    return region.meta.get("_checkpoint_context_fn")


def declared_effect(op: Any) -> str:
    return str(_get_effect(op))


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """New tensors are fake, in the mode of the graph that is being compiled, and autograd stays on this thread."""
    mode = torch._guards.TracingContext.get().fake_mode
    with (
        mode,
        enable_python_dispatcher(),
        mode.shape_env.ignore_fresh_unbacked_symbols(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


@contextlib.contextmanager
def caching_in(store: Store, results: list[Compiled]) -> Iterator[None]:
    """AOTAutograd stores its results and checks their guards, but under our keys and in our cache.

    `results` holds the graphs that are compiled meanwhile. One that is loaded instead is added to it.
    """
    loaded: list[Compiled] = []
    stock_save, stock_check = autograd_cache.AOTAutogradCache.save, autograd_cache.check_node_safe

    def key(graph: fx.GraphModule, inputs: Sequence[Any], *_: Any, **__: Any) -> tuple[str, list[str]]:
        # PyTorch's own key imports all of Inductor, which takes seconds.
        if store.key is None:
            return "fusegen-precompiled", []
        for module in graph.modules():
            if isinstance(module, fx.GraphModule):
                autograd_cache.check_cacheable(module)
        guarded = torch._C._dynamo.guards.GlobalStateGuard().__getstate__()
        if (found := store.key(graph, inputs, (guarded, torch._functorch.config.save_config_portable()))) is None:
            raise autograd_cache.BypassAOTAutogradCache("its meaning may differ in another process")
        return found, []

    def candidates(local: bool, remote: Any, key: str) -> Iterator[tuple[Any, bytes, bool]]:
        for content in store.read(key):
            entry = pickle.loads(content)
            loaded.extend(each.result for each in (entry.compiled_fw, entry.compiled_bw) if each)
            yield entry, content, True

    def save(*args: Any, **kwargs: Any) -> None:
        if all(result.artifact for result in results):
            stock_save(*args, **kwargs)

    ours: dict[str, Any] = {"iterate_over_candidates": candidates, "_write_to_local_cache": store.write, "save": save}
    methods: dict[str, Any] = {name: staticmethod(function) for name, function in ours.items()}
    with (
        mock.patch.multiple(autograd_cache.AOTAutogradCache, **methods),
        mock.patch.object(autograd_cache, "autograd_cache_key", key),
        mock.patch.object(autograd_cache, "check_node_safe", lambda n: n.target in _CACHEABLE or stock_check(n)),
    ):
        yield
    results += [compiled for compiled in loaded if compiled.call is not None]
