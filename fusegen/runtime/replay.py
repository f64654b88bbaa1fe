"""Replays a wrapper from CUDA graphs.

A recording reads its inputs at fixed addresses and writes its outputs to fixed memory, so each call checks both.
Inputs that move are copied to a fixed place. Outputs are handed out as they lie, unless the caller has been seen to
keep them past the next call: those are copied, and memory that the caller still holds is never recorded over.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fusegen.runtime.tensors import current_stream

MAX_SHAPES = 8  # sets of sizes that have a recording at one time
MAX_WASTED = 12  # recordings that may be dropped after hardly any use, before giving up
WORTHWHILE_REPLAYS = 20
MAX_COPIED_BYTES = 256 * 2**20

Wrapper = Callable[[list[Any]], Sequence[Any]]
_address = torch.Tensor.data_ptr
_use_count = torch._C._storage_Use_Count
# Outputs of recordings, by their storage's address. As another graph's inputs, they stay where they are.
_recorded: weakref.WeakValueDictionary[int, "_Recording"] = weakref.WeakValueDictionary()


def warn_not_captured(reason: str) -> None:
    warnings.warn(f"fusegen runs a graph without CUDA graphs, because {reason}", stacklevel=2)


@functools.cache
def _capture_stream(device: int, stream: int) -> torch.cuda.Stream:
    """One for each of the caller's streams, because cuBLAS ties its workspace to the stream that was captured."""
    return torch.cuda.Stream(device)


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements from the first to the last, gaps included."""
    span = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([span if tensor.numel() else 0], [1])


def _on(storage: torch.UntypedStorage, like: torch.Tensor, shift: int = 0) -> torch.Tensor:
    return like.new_empty(0).set_(storage, like.storage_offset() + shift, like.shape, like.stride())


class _Recording:
    def __init__(self, call: Wrapper, args: list[Any], moving: Collection[int], stream: torch.cuda.Stream) -> None:
        tensors = [n for n, arg in enumerate(args) if isinstance(arg, torch.Tensor) and arg.is_cuda]
        self.fixed = [n for n in tensors if n not in moving]
        self.addresses = [_address(args[n]) for n in self.fixed]
        self.staged = {n: torch.empty_like(_memory(args[n])) for n in moving}
        inputs = [self.staged[n].as_strided(a.shape, a.stride()) if n in moving else a for n, a in enumerate(args)]
        self.graph, self.replays = torch.cuda.CUDAGraph(), 0
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.outputs = list(call(list(inputs)))
            finally:
                self.graph.capture_end()

        by_storage = {inputs[n].untyped_storage()._cdata: n for n in tensors}
        by_identity = {id(arg): n for n, arg in enumerate(inputs) if isinstance(arg, torch.Tensor)}
        self.passed_on: list[tuple[int, int, Any]] = []  # output, input, and the view's layout if it is one
        self.own: dict[int, list[int]] = {}  # outputs, by their storage
        for n, output in enumerate(self.outputs):
            if not isinstance(output, torch.Tensor):
                continue
            storage = output.untyped_storage()._cdata
            if (source := by_identity.get(id(output), by_storage.get(storage))) is not None:
                shift = output.storage_offset() - inputs[source].storage_offset()
                layout = None if output is inputs[source] else (output.shape, output.stride(), shift, output.dtype)
                self.passed_on.append((n, source, layout))
                self.outputs[n] = None
            else:
                self.own.setdefault(storage, []).append(n)
                _recorded[output.untyped_storage().data_ptr()] = self
        self.lent = [n for outputs in self.own.values() for n in outputs]
        self.unheld: list[int] = []

    def held(self) -> set[int]:
        """The outputs of the last replay that the caller still has."""
        counts = list(map(_use_count, self.own))
        if counts == self.unheld or not self.replays:
            return set()
        return {
            n
            for now, idle, outputs in zip(counts, self.unheld, self.own.values(), strict=True)
            if now > idle
            for n in outputs
        }

    def replay(self, args: list[Any], mutated: Collection[int], copied: Collection[int]) -> list[Any]:
        if not self.replays:
            self.unheld = list(map(_use_count, self.own))
        if self.staged:
            torch._foreach_copy_(list(self.staged.values()), [_memory(args[n]) for n in self.staged])
        self.graph.replay()
        self.replays += 1
        for n in self.staged:
            if n in mutated:
                args[n].data.copy_(self.staged[n].as_strided(args[n].shape, args[n].stride()))
        results = list(self.outputs)
        for n in self.lent:
            results[n] = results[n].data
        for outputs in self.own.values() if copied else ():
            if outputs[0] in copied:
                storage = results[outputs[0]].untyped_storage().clone()
                for n in outputs:
                    results[n] = _on(storage, results[n])
        for n, source, layout in self.passed_on:
            given = args[source]
            results[n] = (
                given.as_strided(*layout[:2], given.storage_offset() + layout[2]).view(layout[3]) if layout else given
            )
        return results


class _Site:
    """What has been learned from the calls with one set of sizes."""

    def __init__(self) -> None:
        self.recording: _Recording | None = None
        self.addresses: dict[int, int] = {}
        self.moved: set[int] = set()  # inputs
        self.kept: set[int] = set()  # outputs
        self.last_outputs: dict[int, StorageWeakRef] = {}


class Replayer:
    """Stands in for a wrapper's `call`. `mutated` lists the inputs that the wrapper writes to."""

    def __init__(self, call: Wrapper, device: int, mutated: Collection[int], may_synchronize: bool) -> None:
        self.call, self.device, self.mutated, self.may_synchronize = call, device, set(mutated), may_synchronize
        self.sites: dict[tuple[Any, ...], _Site] = {}
        self.host_inputs: list[int] | None = None
        self.wasted, self.has_given_up = 0, False
        self.lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if self.has_given_up or torch._C._cuda_isCurrentStreamCapturing():
            return self.call(args)
        if self.host_inputs is None:
            self.host_inputs = [n for n, arg in enumerate(args) if not (isinstance(arg, torch.Tensor) and arg.is_cuda)]
        numbers = (repr(args[n].item()) if isinstance(args[n], torch.Tensor) else args[n] for n in self.host_inputs)
        key: tuple[Any, ...] = (current_stream(self.device), *numbers)
        with self.lock:
            site = self.sites.get(key)
            recording = site and site.recording
            if site and recording:
                held = recording.held()
                if not held and [_address(args[n]) for n in recording.fixed] == recording.addresses:
                    return self._replay(site, recording, args)
                site.kept |= held
                self._drop(site)
            with torch.cuda.device(self.device):
                return self._record(site, key[0], args) if site else self._warm_up(key, args)

    def _replay(self, site: _Site, recording: _Recording, args: list[Any]) -> Sequence[Any]:
        results = recording.replay(args, self.mutated, site.kept)
        args.clear()
        return results

    def _give_up(self, reason: str) -> None:
        self.has_given_up = True
        self.sites.clear()
        warn_not_captured(reason)

    def _drop(self, site: _Site) -> None:
        self.wasted += site.recording is not None and site.recording.replays < WORTHWHILE_REPLAYS
        site.recording = None

    def _warm_up(self, key: tuple[Any, ...], args: list[Any]) -> Sequence[Any]:
        """An ordinary call, which builds the kernels and lets the libraries pick their algorithms."""
        if len(self.sites) >= MAX_SHAPES:
            self._drop(self.sites.pop(min(self.sites, key=lambda old: self.sites[old].recording is not None)))
        site = self.sites[key] = _Site()
        site.addresses = {n: _address(arg) for n, arg in enumerate(args) if n not in (self.host_inputs or ())}
        results = self._call_watching(args) if self.may_synchronize else self.call(args)
        tensors = {n: result for n, result in enumerate(results) if isinstance(result, torch.Tensor)}
        site.last_outputs = {n: StorageWeakRef(tensor.untyped_storage()) for n, tensor in tensors.items()}
        return results

    def _call_watching(self, args: list[Any]) -> Sequence[Any]:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                results = self.call(args)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(warning.message) for warning in seen):
            self._give_up("one of its ATen ops waits for the GPU")
        return results

    def _record(self, site: _Site, stream: int, args: list[Any]) -> Sequence[Any]:
        site.kept |= {n for n, storage in site.last_outputs.items() if not storage.expired()}
        site.moved |= {n for n, address in site.addresses.items() if _address(args[n]) != address}
        site.addresses, site.last_outputs = {n: _address(args[n]) for n in site.addresses}, {}
        settled = (
            n
            for n in site.moved
            if isinstance(args[n], torch.nn.Parameter) or args[n].untyped_storage().data_ptr() in _recorded
        )
        moving = sorted(site.moved.difference(settled))
        if self.wasted > MAX_WASTED:
            self._give_up("its sizes or its parameters' addresses keep changing")
        elif sum(_memory(args[n]).nbytes for n in moving) > MAX_COPIED_BYTES:
            self._give_up("copying its inputs to fixed addresses would cost more than replaying saves")
        else:
            site.recording = _Recording(self.call, args, moving, _capture_stream(self.device, stream))
            return self._replay(site, site.recording, args)
        return self.call(args)
