"""Times kernels and calls where their wrapper makes them, so that they get arguments that are valid."""

import contextlib
import functools
import time
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fusegen.debug.samples import copy
from fusegen.ir.program import Call
from fusegen.torch_internals.cuda import keep_gpu_busy
from fusegen.torch_internals.operators import TorchDispatchMode

BUDGET = 0.05  # seconds for repeating one thing on a CPU
LAUNCHES, ROUNDS = 4, 3


def _on_gpu(run: Callable[[], Any]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    keep_gpu_busy(1_000_000)  # lets the launches queue up, so that the host's pace is not measured
    start.record()
    for _ in range(LAUNCHES):
        run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) * 1000 / LAUNCHES


def microseconds(run: Callable[[], Any], on_gpu: bool) -> float:
    """The best of several runs."""
    if on_gpu:
        run()
        return min(_on_gpu(run) for _ in range(ROUNDS))
    times: list[float] = []
    while sum(times) < BUDGET and len(times) < 1000:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times) * 1e6


@functools.cache
def _copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a microsecond by a copy too large for the caches."""
    source = torch.ones(2**26, dtype=torch.float32, device=device)
    target = source.clone()
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        return 2 * source.nbytes / microseconds(lambda: target.copy_(source), device.type == "cuda")


def bandwidth_share(moved: int, taken: float, device: torch.device) -> float:
    return moved / taken / _copy_bandwidth(device)


class _CallTimer(TorchDispatchMode):
    """Takes each op that the wrapper runs for the next call of that name. A call with effects is not repeated."""

    def __init__(self, calls: Sequence[Call], times: dict[Any, float]) -> None:
        super().__init__()
        self.times, self.is_paused, self.pending = times, False, defaultdict[str, list[Call]](list)
        for call in reversed(calls):
            self.pending[call.name.rpartition(".")[0]].append(call)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(op, *args, **(kwargs or {}))
        if not self.is_paused and (pending := self.pending[str(op).rpartition(".")[0]]):
            call = pending.pop()
            if call.writes and not (call.effects.must_run or call.effects.is_opaque or call.effects.holds_inputs):
                with _restoring([*args, *(kwargs or {}).values()] if call.mutates else ()):
                    self.times[call] = microseconds(run, call.writes[0].device.type == "cuda")
        return run()


@contextlib.contextmanager
def _restoring(args: Sequence[Any]) -> Iterator[None]:
    """What works in place spoils its own input."""
    memories = [arg.untyped_storage() for arg in args if isinstance(arg, torch.Tensor)]
    before = [memory.clone() for memory in memories]
    yield
    for memory, old in zip(memories, before, strict=True):
        memory.copy_(old)


def time_kernels(wrapper: types.ModuleType, inputs: Sequence[Any], calls: Sequence[Call] = ()) -> dict[Any, float]:
    """Microseconds in one call on copies of the inputs: by kernel, summed over its launches, and for those calls."""
    totals: dict[Any, float] = defaultdict(float)
    timer = _CallTimer(calls, totals)

    def timed(name: str, launch: Callable[..., None], stream: int | None, grid: Any, *args: Any) -> None:
        timer.is_paused = True
        with _restoring(args):
            launch(stream, grid, *args)  # builds it
        with _restoring(args):
            totals[name] += microseconds(lambda: launch(stream, grid, *args), stream is not None)
        launch(stream, grid, *args)
        timer.is_paused = False

    wrapper.kernels.library.build()  # which sets the launchers of C++ kernels
    launches = {name: kernel.launch for name, kernel in wrapper.kernels.loaded.items()}
    for name, kernel in wrapper.kernels.loaded.items():
        kernel.launch = functools.partial(timed, name, launches[name])
    try:
        copies = [copy(value) for value in inputs]
        with torch.no_grad(), timer if calls else contextlib.nullcontext():
            wrapper.call(copies)
    finally:
        for name, kernel in wrapper.kernels.loaded.items():
            kernel.launch = launches[name]
    return dict(totals)
