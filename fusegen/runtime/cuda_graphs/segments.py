"""Divides a recording at the calls that a CUDA graph cannot hold, which run between two graphs.

Those are calls that wait for the GPU, custom ops, and collectives that are not to be recorded.
"""

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from fusegen.runtime.cuda_graphs.pool import Pool, alias, placed
from fusegen.torch_internals.cuda import group_of, nccl_ranks
from fusegen.torch_internals.tensors import (
    empty_cuda,
    set_lazy_bits,
    storage_id_of,
    storage_use_count,
    tensor_use_count,
)
from fusegen.torch_internals.trees import tree_leaves, tree_map_only


class _Handler(threading.local):
    """What this thread does with a call that may wait. Without a handler, it just makes the call."""

    current: Callable[..., Any] | None = None
    is_between_graphs = False


_handler = _Handler()


Role: TypeAlias = Literal["may wait", "waits", "custom", "start", "finish"]


def is_between_graphs() -> bool:
    """Whether a replay has called this code, and still needs what lies in its pool."""
    return _handler.is_between_graphs


def _handled(op: Callable[..., Any], role: Role, args: Any, kwargs: Any) -> Any:
    handle = _handler.current
    return op(*args, **kwargs) if handle is None else handle(op, role, args, kwargs)


def may_wait(op: Callable[..., Any], is_known_to: bool, /, *args: Any, **kwargs: Any) -> Any:
    """`op(*args, **kwargs)`, in a wrapper that is to be recorded."""
    return _handled(op, "waits" if is_known_to else "may wait", args, kwargs)


def custom(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _handled(op, "custom", args, kwargs)


def start(collective: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _handled(collective, "start", args, kwargs)


def finish(wait: Callable[..., Any], result: torch.Tensor, /) -> Any:
    return _handled(wait, "finish", (result,), {})


@contextlib.contextmanager
def _handling(handle: Callable[..., Any] | None) -> Iterator[None]:
    earlier, _handler.current = _handler.current, handle
    try:
        yield
    finally:
        _handler.current = earlier


class _Result:
    """A result without its memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.layout = tuple(tensor.shape), tensor.stride(), tensor.dtype
        self.bits = tensor.is_conj(), tensor.is_neg()

    def allocate(self) -> torch.Tensor:
        tensor = empty_cuda(*self.layout)  # torch.empty would record a fill in deterministic mode
        set_lazy_bits(tensor, *self.bits)
        return tensor


class Outcome(NamedTuple):
    """Of one call during the warm-up."""

    waited: bool
    results: Any  # with a _Result for each tensor
    keeper: str = ""  # the op's name, if it kept an argument, which a replay would overwrite


def _references(args: Any, kwargs: Any) -> list[tuple[int, int, int]]:
    """To each tensor: from Python, from C++, and to its memory from other tensors."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    strided = (tensor for tensor in tensors if tensor.layout is torch.strided)
    return [(storage_use_count(storage_id_of(t)), tensor_use_count(t), sys.getrefcount(t)) for t in strided]


def _noting_waits(call: Callable[[], Any]) -> tuple[Any, bool]:
    """The call's results, and whether PyTorch warned that the host waited in it."""
    mode, results = torch.cuda.get_sync_debug_mode(), list[Any]()
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            # On torch 2.11 an op's warnings reach Python only inside a call of a tensor's method, such as this one.
            torch.zeros(1, device="cpu").apply_(lambda _: results.append(call()) or 0)  # type: ignore[func-returns-value]
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return results[0], any("called a synchronizing" in str(warning.message) for warning in seen or ())


@contextlib.contextmanager
def observing(outcomes: list[Outcome], records_collectives: bool) -> Iterator[None]:
    """For the warm-up: appends the outcome of each call that may wait.

    NCCL demands that all ranks record a collective, and replay it, together. That is sure only of a single rank.
    """
    starts: dict[int, bool] = {}  # by outcome: whether it can be recorded

    def observe(op: Callable[..., Any], role: Role, args: Any, kwargs: Any) -> Any:
        before = _references(args, kwargs) if role == "custom" else []
        with _handling(None):  # a custom op may call another compiled graph
            if role == "may wait":
                results, waited = _noting_waits(functools.partial(op, *args, **kwargs))
            else:
                results, waited = op(*args, **kwargs), role in ("waits", "custom")
        if role == "start":
            ranks = nccl_ranks(group_of(op, args, kwargs))
            starts[len(outcomes)] = ranks == 1 or (records_collectives and ranks is not None)
        described = tree_map_only(torch.Tensor, _Result, results) if waited or role == "start" else None
        keeps = role == "custom" and _references(args, kwargs) != before
        outcomes.append(Outcome(waited, described, str(op) * keeps))
        return results

    with _handling(observe):
        yield
    # All or none, because no graph can end while a recorded collective is in flight.
    for number in () if all(starts.values()) else starts:
        outcomes[number] = outcomes[number]._replace(waited=True)


class _HostCall(NamedTuple):
    """Its tensors do not own their memory, which is the pool's or the caller's."""

    op: Callable[..., Any]
    args: Any
    kwargs: Any
    results: list[Any]

    def replay(self) -> None:
        _handler.is_between_graphs = True
        try:
            results = self.op(*self.args, **self.kwargs)
        finally:
            _handler.is_between_graphs = False
        for place, result in zip(self.results, tree_leaves(results), strict=True):
            if isinstance(place, torch.Tensor):
                once = tuple(slice(None if stride else 1) for stride in place.stride())  # a result may be expanded
                place[once].copy_(result[once])


class _Start:
    """A collective that runs beside the graphs. Its results are copied to their places when they are waited for."""

    def __init__(self, op: Callable[..., Any], args: Any, kwargs: Any, places: list[torch.Tensor]) -> None:
        self.call, self.places = functools.partial(op, *args, **kwargs), places
        self.in_flight: dict[int, torch.Tensor] = {}

    def replay(self) -> None:
        self.in_flight = dict(enumerate(tree_leaves(self.call())))


class _Finish(NamedTuple):
    """It fills the whole result, even if the wait was given a view of it."""

    wait: Callable[..., Any]
    start: _Start
    number: int

    def replay(self) -> None:
        self.start.places[self.number].copy_(self.wait(self.start.in_flight.pop(self.number)))


class Segments:
    """CUDA graphs, with a call on the host between each and the next. If it `keeps_nodes`, those can be updated."""

    def __init__(self, keeps_nodes: bool = False) -> None:
        self.keeps_nodes, self.graphs = keeps_nodes, list[torch.cuda.CUDAGraph]()
        self.first = self._add_graph()
        self.steps: list[Any] = [self.first]

    def _add_graph(self) -> torch.cuda.CUDAGraph:
        self.graphs.append(torch.cuda.CUDAGraph(keep_graph=self.keeps_nodes))
        return self.graphs[-1]

    def replay(self) -> None:
        for step in self.steps:
            step.replay()

    @contextlib.contextmanager
    def capturing(self, pool: Pool, outcomes: list[Outcome]) -> Iterator[None]:
        """By its end, the body must have let go of all the pool's memory."""
        pending, in_flight = iter(outcomes), dict[int, tuple[_Start, int]]()

        def unowned(tensor: torch.Tensor) -> torch.Tensor:
            return placed(alias(tensor.untyped_storage(), self.first), tensor) if tensor.is_cuda else tensor

        def on_host(step: Any) -> None:
            pool.end_capture(self.steps[-1])
            self.steps += [step, self._add_graph()]
            pool.begin_capture(self.steps[-1])

        def divide(op: Callable[..., Any], role: Role, args: Any, kwargs: Any) -> Any:
            outcome = next(pending)
            if role == "finish" and (started := in_flight.pop(storage_id_of(args[0]), None)):
                on_host(_Finish(op, *started))
                return args[0]
            if not outcome.waited:
                return op(*args, **kwargs)
            results = tree_map_only(_Result, _Result.allocate, outcome.results)
            parts = tree_map_only(torch.Tensor, unowned, (args, kwargs, leaves := tree_leaves(results)))
            on_host(step := (_Start if role == "start" else _HostCall)(op, *parts))
            if isinstance(step, _Start):
                in_flight.update((storage_id_of(leaf), (step, number)) for number, leaf in enumerate(leaves))
            return results

        with pool.capturing(), _handling(divide):
            pool.begin_capture(self.first)
            try:
                yield
            finally:
                pool.end_capture(self.steps[-1])
        for graph in self.graphs if self.keeps_nodes else ():
            graph.instantiate()
