"""Runs a wrapper from CUDA graphs: decides when to record, replay, copy, or give up.

Inputs that move are copied to a fixed place. Outputs are lent where they lie, unless the caller has been seen to keep
them too long: those are copied. A recording that could write over memory that a caller holds is made again.
"""

import contextlib
import functools
import threading
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fusegen.runtime.cuda_graphs.pool import Lane, Loan, Output, lane_of, lies_in_a_pool, make_workspaces
from fusegen.runtime.cuda_graphs.recording import Recording, Wrapper, address, memory_of, on_gpu
from fusegen.runtime.cuda_graphs.segments import Outcome, observing
from fusegen.runtime.tensors import moved_to_gpu
from fusegen.torch_internals.cuda import current_stream, library_settings
from fusegen.torch_internals.tensors import is_meant_to_stay

MAX_SHAPES = 8  # sets of sizes that have a recording at one time
MAX_WASTED = 12  # recordings that may be dropped after hardly any use; after half as many, it stops sharing memory
WORTHWHILE_REPLAYS = 20
MAX_COPIED_BYTES = 256 * 2**20
PATIENCE_S = 0.02  # for a held output to be dropped

_replayers: weakref.WeakSet["Replayer"] = weakref.WeakSet()


class Replay(NamedTuple):
    """How to run under CUDA graphs, or why not to."""

    obstacle: str = ""
    device: int = 0
    mutated: frozenset[int] = frozenset()  # inputs
    random_state: tuple[int, ...] = ()  # inputs that come from the host or the GPU, as their forward pass left them
    calls_libraries: bool = False
    draws: bool = False


def warn_not_captured(reason: str) -> None:
    warnings.warn(f"fusegen runs a graph without CUDA graphs, because {reason}", stacklevel=2)


def forget_recordings() -> None:
    """Returns their memory. Dynamo keeps some compiled graphs alive even after it has been reset."""
    for replayer in list(_replayers):
        with replayer.lock:
            replayer.sites.clear()


def _still_endangered(recording: Recording, args: list[Any]) -> set[Loan]:
    """Polls briefly, because autograd's thread drops its references only when it next gets the GIL."""
    deadline = time.monotonic() + PATIENCE_S
    while (endangered := recording.endangered(args)) and time.monotonic() < deadline:
        time.sleep(PATIENCE_S / 200)
    return endangered


class _Turns:
    """Orders the replays that draw random numbers on one GPU.

    Every CUDA graph reads the generator's offset from one place on the GPU, which is set just before each replay. Two
    streams that ran at once would read the same offset.
    """

    def __init__(self, device: int) -> None:
        self.device, self.lock, self.last_done = device, threading.Lock(), torch.cuda.Event()
        self.stream: torch.cuda.Stream | None = None

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with self.lock:
            if self.stream is None or self.stream.cuda_stream != current_stream(self.device):
                self.stream = torch.cuda.current_stream(self.device)
                self.last_done.wait(self.stream)
            yield
            self.last_done.record(self.stream)


_turns_of = functools.cache(_Turns)


class _Site:
    """The recording for one stream and set of sizes, and what the earlier calls showed."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.recording: Recording | None = None
        self.addresses: dict[int, int] = {}
        self.moved: set[int] = set()  # inputs
        self.outcomes: list[Outcome] = []
        self.first_outputs: dict[int, StorageWeakRef] = {}


class Replayer:
    """Stands in for a wrapper's `call`."""

    def __init__(self, call: Wrapper, facts: Replay) -> None:
        self.call, self.facts = call, facts
        self.sites: dict[tuple[Any, ...], _Site] = {}
        self.outputs: defaultdict[int, Output] = defaultdict(Output)
        self.host_inputs: list[int] | None = None
        self.wasted, self.evicted, self.has_given_up = 0, 0, False
        self.lock = threading.Lock()
        _replayers.add(self)

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if self.has_given_up or torch.cuda.is_current_stream_capturing():
            return self.call(args)
        if self.host_inputs is None:
            self.host_inputs = [n for n, arg in enumerate(args) if not on_gpu(arg) and n not in self.facts.random_state]
        numbers = (repr(args[n].item()) if isinstance(args[n], torch.Tensor) else args[n] for n in self.host_inputs)
        key: tuple[Any, ...] = (current_stream(self.facts.device), torch.is_inference_mode_enabled(), *numbers)
        key += library_settings() if self.facts.calls_libraries else ()
        with self.lock:
            if (site := self.sites.get(key)) is None:
                with torch.cuda.device(self.facts.device):
                    return self._warm_up(key, args)
            for n in self.facts.random_state:
                args[n] = moved_to_gpu(args[n], self.facts.device)
            with site.lane.lock:
                if site.recording:
                    endangered = _still_endangered(site.recording, args)
                    if not endangered and site.recording.finds_inputs(args):
                        return self._replay(site.recording, args)
                    self._copy_from_now_on(endangered)
                    self._count_waste(site.recording)
                with torch.cuda.device(self.facts.device):
                    return self._record(site, args)

    def _replay(self, recording: Recording, args: list[Any]) -> Sequence[Any]:
        if not self.facts.draws:
            return recording.replay(args, self.facts.mutated)
        with _turns_of(self.facts.device).taken():
            return recording.replay(args, self.facts.mutated)

    def _copy_from_now_on(self, endangered: set[Loan]) -> None:
        """Marks the held outputs that recording again cannot avoid: our own, and those recorded around ours."""
        ours = set(self.outputs.values())
        lent = {output for output in ours if not output.is_kept}
        for loan in endangered:
            loan.output.is_kept |= loan.output in ours or not lent.isdisjoint(loan.beside)

    def _give_up(self, reason: str) -> None:
        self.has_given_up = True
        self.sites.clear()
        warn_not_captured(reason)

    def _count_waste(self, dropped: Recording) -> None:
        self.wasted += dropped.replays < WORTHWHILE_REPLAYS

    def _evict(self) -> None:
        site = self.sites.pop(min(self.sites, key=lambda key: self.sites[key].recording is not None))
        if site.recording:
            self._count_waste(site.recording)
            self.evicted += 1
            if self.evicted % MAX_SHAPES == 0:  # a pool never shrinks, so changing sizes must move on to new ones
                site.recording.pool.is_open = False

    def _warm_up(self, key: tuple[Any, ...], args: list[Any]) -> Sequence[Any]:
        """An ordinary call, which builds the kernels and lets the libraries pick their algorithms."""
        if torch.cuda.get_allocator_backend() != "native":
            self._give_up("PyTorch's own caching allocator is not in use")
            return self.call(args)
        if len(self.sites) >= MAX_SHAPES:
            self._evict()
        site = _Site(lane_of(self.facts.device, key[0]))
        self._moving(site, args)
        if self.facts.calls_libraries:
            make_workspaces(torch.cuda.current_stream())
        with observing(site.outcomes):
            results = self.call(args)
        self.sites[key] = site  # only now, so that a call that raises leaves no half-known site
        tensors = {n: result for n, result in enumerate(results) if isinstance(result, torch.Tensor)}
        site.first_outputs = {n: StorageWeakRef(tensor.untyped_storage()) for n, tensor in tensors.items()}
        return results

    @staticmethod
    def _moving(site: _Site, args: list[Any]) -> list[int]:
        """The inputs whose addresses have changed. Parameters and other graphs' outputs are assumed to stay put."""
        loose = {
            n: address(arg)
            for n, arg in enumerate(args)
            if on_gpu(arg) and not is_meant_to_stay(arg) and not lies_in_a_pool(arg)
        }
        site.moved |= {n for n, now in loose.items() if site.addresses.get(n, now) != now}
        site.addresses = loose
        return sorted(site.moved & loose.keys())

    def _record(self, site: _Site, args: list[Any]) -> Sequence[Any]:
        for n, storage in site.first_outputs.items():
            self.outputs[n].is_kept |= not storage.expired()
        site.first_outputs = {}
        moving = self._moving(site, args)
        if self.wasted > MAX_WASTED:
            self._give_up("its sizes or its parameters' addresses keep changing")
        elif sum(memory_of(args[n]).nbytes for n in moving) > MAX_COPIED_BYTES:
            self._give_up("copying its inputs to fixed addresses would cost more than replaying saves")
        else:
            with site.lane.prepared(self.wasted <= MAX_WASTED // 2, self.facts.calls_libraries) as (pool, occupied):
                site.recording = Recording(self.call, args, moving, self.outputs, pool, occupied, site.outcomes)
            return self._replay(site.recording, args)
        return self.call(args)
