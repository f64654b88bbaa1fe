"""Runs a wrapper from CUDA graphs: decides when to record, replay, copy, or give up.

Inputs that move are copied to a fixed place. Outputs are lent where they lie, unless the caller has been seen to keep
them too long: those are copied. A recording that could write over memory that a caller holds is made again.
Layers that share a compiled graph are treated as if each had a graph of its own. A layer whose tensors have been
replaced keeps the recordings that can follow them.
"""

import contextlib
import functools
import threading
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fusegen.runtime.cuda_graphs.numbers import Numbers, Slots
from fusegen.runtime.cuda_graphs.owners import Owner, Sorter, address, marked, storages_of
from fusegen.runtime.cuda_graphs.pool import Lane, Loan, Output, lane_of, lies_in_a_pool, make_workspaces
from fusegen.runtime.cuda_graphs.recording import Caller, Recording, Wrapper, memory_of, on_gpu
from fusegen.runtime.cuda_graphs.segments import Outcome, is_between_graphs, observing
from fusegen.runtime.tensors import moved_to_gpu
from fusegen.torch_internals.cuda import current_stream, library_settings
from fusegen.torch_internals.tensors import is_meant_to_stay

MAX_LAYERS = 512  # sets of parameters that have recordings at one time
MAX_SHAPES = 8  # sets of sizes for each
MAX_WASTED = 12  # recordings that may be dropped after hardly any use; after half as many, it stops sharing memory
WORTHWHILE_REPLAYS = 20
MAX_COPIED_BYTES = 256 * 2**20
PATIENCE_S = 0.02  # for a held output to be dropped
NO_NUMBERS = Numbers()

_replayers: weakref.WeakSet["Replayer"] = weakref.WeakSet()


class Replay(NamedTuple):
    """How to run under CUDA graphs, or why not to."""

    obstacle: str = ""
    device: int = 0
    mutated: frozenset[int] = frozenset()  # inputs
    random_state: tuple[int, ...] = ()  # inputs that come from the host or the GPU, as their forward pass left them
    calls_libraries: bool = False
    draws: bool = False
    records_collectives: bool = False  # also of groups with several ranks


def warn_not_captured(reason: str) -> None:
    warnings.warn(f"fusegen runs a graph without CUDA graphs, because {reason}", stacklevel=2)


def forget_recordings() -> None:
    """Returns their memory. Dynamo keeps some compiled graphs alive even after it has been reset."""
    for replayer in list(_replayers):
        with replayer.lock:
            replayer.layers.clear()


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
        self.slots: Slots | None = None
        self.addresses: dict[int, int] = {}
        self.moved: set[int] = set()  # inputs
        self.outcomes: list[Outcome] = []
        self.first_outputs: dict[int, StorageWeakRef] = {}


class _Layer:
    """The recordings for one set of parameters."""

    def __init__(self, owners: list[Owner]) -> None:
        self.owners = owners
        self.owner = max(owners, key=lambda owner: owner.number, default=None)  # older ones may serve every layer
        self.sites: dict[tuple[Any, ...], _Site] = {}
        self.outputs: defaultdict[int, Output] = defaultdict(Output)
        self.replays, self.wasted, self.evicted = 0, 0, 0

    def copy_from_now_on(self, endangered: set[Loan]) -> None:
        """Marks the held outputs that recording again cannot avoid: our own, and those recorded around ours."""
        ours = set(self.outputs.values())
        lent = {output for output in ours if not output.is_kept}
        for loan in endangered:
            loan.output.is_kept |= loan.output in ours or not lent.isdisjoint(loan.beside)

    @property
    def shares_memory(self) -> bool:
        return self.wasted <= MAX_WASTED // 2

    def count_waste(self, dropped: Recording, is_mended: bool = False) -> None:
        """In a pool of its own, a copy mends a drop's cause for good. Such drops are few, and no reason to give up."""
        self.replays += dropped.replays
        self.wasted += dropped.replays < WORTHWHILE_REPLAYS and (self.shares_memory or not is_mended)

    def was_worthwhile(self) -> bool:
        current = sum(site.recording.replays for site in self.sites.values() if site.recording)
        return self.replays + current >= WORTHWHILE_REPLAYS

    def follow(self, keys: list[tuple[Any, ...]], args: list[Any]) -> None:
        """Keeps only these sites, now for the new tensors. The owner stays, so later graphs still know the layer."""
        assert self.owner
        self.owner.watch(storages_of(args, self.owner.places))
        sites, self.sites = {key: self.sites[key] for key in keys}, {}
        for key, site in sites.items():
            if site.recording and site.recording.follow(args):
                site.addresses = {n: address(args[n]) for n in site.addresses}
                self.sites[key] = site

    def evict(self) -> None:
        site = self.sites.pop(min(self.sites, key=lambda key: self.sites[key].recording is not None))
        if site.recording:
            self.count_waste(site.recording)
            self.evicted += 1
            if self.evicted % MAX_SHAPES == 0:  # a pool never shrinks, so changing sizes must move on to new ones
                site.recording.pool.is_open = False


class Replayer:
    """Stands in for a wrapper's `call`."""

    sorter: Sorter  # from the first call on

    def __init__(self, call: Wrapper, facts: Replay, numbers_of: Callable[[list[Any]], Numbers] | None = None) -> None:
        self.call, self.facts, self.numbers_of = call, facts, numbers_of
        self.layers: dict[tuple[Any, ...], _Layer] = {}
        # Where moving inputs are copied to. The layers run one at a time, so they share these.
        self.places: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()
        self.host_inputs: list[int] | None = None
        self.wasted, self.has_given_up = 0, False
        self.lock = threading.Lock()
        _replayers.add(self)

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if self.has_given_up or torch.cuda.is_current_stream_capturing() or is_between_graphs():
            return self.call(args)
        with self.lock:
            numbers = self.numbers_of(args) if self.numbers_of else NO_NUMBERS
            key = self._key(args, numbers)
            layer = self.layers.get(self.sorter.key(args)) or self._add_layer(args)
            if (site := layer.sites.get(key)) is None:
                with torch.cuda.device(self.facts.device):
                    return self._warm_up(layer, key, args)
            for n in self.facts.random_state:
                args[n] = moved_to_gpu(args[n], self.facts.device)
            with site.lane.lock:
                if site.recording:
                    endangered = _still_endangered(site.recording, args)
                    if not endangered and site.recording.finds_inputs(args):
                        return self._replay(site, args, numbers)
                    layer.copy_from_now_on(endangered)
                    has_new_copies = self._moving(layer, site, args) != [*site.recording.staged]
                    layer.count_waste(site.recording, is_mended=bool(endangered) or has_new_copies)
                with torch.cuda.device(self.facts.device):
                    return self._record(layer, key, args, numbers)

    def _key(self, args: list[Any], numbers: Numbers) -> tuple[Any, ...]:
        """Of the call's site in its layer."""
        if self.host_inputs is None:
            inputs = [n for n in range(len(args)) if n not in self.facts.random_state]
            self.sorter = Sorter.of(args, [n for n in inputs if on_gpu(args[n])])
            self.host_inputs = [n for n in inputs if not on_gpu(args[n]) and n not in numbers.inputs]
        given = (repr(args[n].item()) if isinstance(args[n], torch.Tensor) else args[n] for n in self.host_inputs)
        key = (current_stream(self.facts.device), torch.is_inference_mode_enabled(), *given, repr(numbers.recorded))
        return key + library_settings() if self.facts.calls_libraries else key

    def _add_layer(self, args: list[Any]) -> _Layer:
        """Drops the layers whose tensors are gone. Not before now, because new tensors often get the old addresses."""
        lost = {key: [n for owner in layer.owners for n in owner.lost()] for key, layer in self.layers.items()}
        stale = [key for key in lost if lost[key]]
        if (sorter := self.sorter.narrowed(args, {n for key in stale for n in lost[key]})) is not self.sorter:
            self.sorter, stale = sorter, list(self.layers)
        elif heir := self._inherited(stale, args):
            return heir
        elif not stale and len(self.layers) >= MAX_LAYERS:
            stale = [next(iter(self.layers))]
        dropped = [self.layers.pop(key) for key in stale]
        # One count for all, since a new cache replaces those of every layer at once.
        self.wasted += bool(dropped) and not any(layer.was_worthwhile() for layer in dropped)
        layer = self.layers[self.sorter.key(args)] = _Layer(self.sorter.owners(args))
        return layer

    def _inherited(self, stale: list[tuple[Any, ...]], args: list[Any]) -> _Layer | None:
        """The first of these layers with recordings that can follow the call. The others may suit the next calls."""
        stream = current_stream(self.facts.device)
        for old in stale:
            recordings = {key: site.recording for key, site in self.layers[old].sites.items() if key[0] == stream}
            if keys := [key for key, recording in recordings.items() if recording and recording.can_follow(args)]:
                layer = self.layers.pop(old)
                with torch.cuda.device(self.facts.device):
                    layer.follow(keys, args)
                self.layers[self.sorter.key(args)] = layer
                return layer
        return None

    def _replay(self, site: _Site, args: list[Any], numbers: Numbers) -> Sequence[Any]:
        assert site.recording
        if site.slots:
            site.slots.fill(numbers)
        if self.facts.draws:
            with _turns_of(self.facts.device).taken():
                results = site.recording.replay(args, self.facts.mutated)
        else:
            results = site.recording.replay(args, self.facts.mutated)
        for n, number in numbers.returned.items():
            results[n] = number
        return results

    def _stop(self, reason: str) -> None:
        self.has_given_up = True
        self.layers.clear()
        warn_not_captured(reason)

    def _give_up(self, reason: str, args: list[Any]) -> Sequence[Any]:
        self._stop(reason)
        return self.call(args)

    def _warm_up(self, layer: _Layer, key: tuple[Any, ...], args: list[Any]) -> Sequence[Any]:
        """An ordinary call, which builds the kernels and lets the libraries pick their algorithms."""
        if torch.cuda.get_allocator_backend() != "native":
            return self._give_up("PyTorch's own caching allocator is not in use", args)
        if self.wasted > MAX_WASTED:
            return self._give_up("its parameters' addresses keep changing", args)
        if len(layer.sites) >= MAX_SHAPES:
            layer.evict()
        site = _Site(lane_of(self.facts.device, key[0]))
        self._moving(layer, site, args)
        if self.facts.calls_libraries:
            make_workspaces(torch.cuda.current_stream())
        given = {StorageWeakRef(arg.untyped_storage()) for arg in args if on_gpu(arg)}
        with observing(site.outcomes, self.facts.records_collectives):
            results = self.call(args)
        if keeper := next((outcome.keeper for outcome in site.outcomes if outcome.keeper), ""):
            self._stop(f"{keeper} keeps or returns the memory of an argument")
            return results
        layer.sites[key] = site  # only now, so that a call that raises leaves no half-known site
        tensors = {n: result for n, result in enumerate(results) if isinstance(result, torch.Tensor)}
        site.first_outputs = {n: StorageWeakRef(tensor.untyped_storage()) for n, tensor in tensors.items()}
        for n in (n for n, storage in site.first_outputs.items() if storage not in given):
            marked(tensors[n].untyped_storage(), layer.owner)
        return results

    @staticmethod
    def _moving(layer: _Layer, site: _Site, args: list[Any]) -> list[int]:
        """The inputs whose addresses have changed. Parameters are assumed to stay put, and so are other graphs' outputs
        while the layer shares memory with those."""
        now = {n: address(arg) for n, arg in enumerate(args) if on_gpu(arg) and not is_meant_to_stay(arg)}
        loose = {n for n in now if not (layer.shares_memory and lies_in_a_pool(args[n]))}
        site.moved |= {n for n in loose if site.addresses.get(n, now[n]) != now[n]}
        site.addresses = now
        return sorted(site.moved & loose)

    def _place(self, name: Any, memory: torch.Tensor) -> torch.Tensor:
        """Outside the pool, where it would split the large blocks that the wrapper is about to ask for."""
        if (place := self.places.get(key := (name, memory.numel(), memory.dtype))) is None:
            place = self.places[key] = torch.empty_like(memory)
        return place

    def _record(self, layer: _Layer, key: tuple[Any, ...], args: list[Any], numbers: Numbers) -> Sequence[Any]:
        site, call = layer.sites[key], self.call
        for n, storage in site.first_outputs.items():
            layer.outputs[n].is_kept |= not storage.expired()
        site.first_outputs = {}
        moving = self._moving(layer, site, args)
        if layer.wasted > MAX_WASTED:
            return self._give_up("its sizes or its inputs' addresses keep changing", args)
        if sum(memory_of(args[n]).nbytes for n in moving) > MAX_COPIED_BYTES:
            return self._give_up("copying its inputs to fixed addresses would cost more than replaying saves", args)
        caller = Caller(layer.outputs, layer.owner, self.sorter.parameters, self.call, self.facts.device)
        if numbers.loaded:
            site.slots = site.slots or Slots(numbers)
            call = functools.partial(call, loaded=site.slots.tensors)
        with site.lane.prepared(layer.shares_memory, self.facts.calls_libraries) as (pool, occupied):
            staged = {n: self._place((key, n), memory_of(args[n])) for n in moving}
            site.recording = Recording(call, args, staged, caller, pool, occupied, site.outcomes)
        return self._replay(site, args, numbers)
