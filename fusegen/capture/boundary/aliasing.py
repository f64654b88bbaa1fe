"""Checks that a call's inputs overlap in memory as they did when the graph was traced.

AOTAutograd compiles a graph that mutates its inputs for the overlaps that it saw, and Dynamo guards only whether two
inputs are the same object.
"""

import itertools
import operator
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_symbols

from fusegen.runtime.entry import picker
from fusegen.runtime.tensors import span_of
from fusegen.torch_internals.tensors import base_of, overlapping, storage_id_of

MAX_REMEMBERED = 32  # sets of addresses


def _is_dense(example: Any) -> bool:
    return type(example) in (Tensor, torch.nn.Parameter) and example.layout is torch.strided


def _runs(starts: Sequence[int], lengths: Sequence[int]) -> Iterator[list[int]]:
    """The positions of each set of two or more byte ranges that touch one another."""
    run: list[int] = []
    reach = 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        if starts[position] >= reach:
            if len(run) > 1:
                yield run
            run = []
        if lengths[position]:
            run.append(position)
            reach = max(reach, starts[position] + lengths[position])
    if len(run) > 1:
        yield run


def _placement(tensor: Tensor) -> list[Any]:
    """Where a view lies in its base. AOTAutograd rebuilds overlapping inputs from the base with these numbers."""
    base = base_of(tensor)
    if base is None:
        return [tensor.storage_offset(), "storage", tensor.untyped_storage().nbytes()]
    return [tensor.storage_offset(), base.dim(), *base.shape, *base.stride(), base.storage_offset()]


def _size_positions(traced: Sequence[Any], tensors: Sequence[Any]) -> list[int]:
    """The numbers on which a tensor's layout depends. Others, such as a count of tokens, may change at each call."""
    symbols = free_symbols([fake for fake in tensors if isinstance(fake, Tensor)])
    return [n for n, fake in enumerate(traced) if isinstance(fake, torch.SymInt) and free_symbols(fake) & symbols]


class _Verified:
    """Addresses at which no written tensor overlaps another. A call that moves only a few need not sort them all."""

    def __init__(self, starts: Sequence[int], sizes: Any, lengths: Sequence[int], mutated: Collection[int]) -> None:
        self.starts, self.sizes, self.lengths, self.mutated = starts, sizes, lengths, mutated
        written = sorted((starts[n], starts[n] + lengths[n]) for n in mutated)
        self.firsts = [start for start, _ in written]
        self.reaches = [0, *itertools.accumulate((end for _, end in written), max)]  # of the first so many

    def covers(self, starts: Sequence[int], sizes: Any) -> bool:
        """Whether each tensor that has moved is only read, and lies clear of all that are written."""
        moved = itertools.compress(itertools.count(), map(operator.ne, starts, self.starts))
        return sizes == self.sizes and all(
            n not in self.mutated and self.reaches[bisect_left(self.firsts, starts[n] + self.lengths[n])] <= starts[n]
            for n in moved
        )


class Aliasing:
    """`traced` are the fake tensors that stood for `inputs`, and `mutated` the positions that the graph writes."""

    def __init__(self, inputs: Sequence[Any], traced: Sequence[Any], mutated: Collection[int]) -> None:
        self.positions = [position for position, example in enumerate(inputs) if _is_dense(example)]
        self.tensors_in = picker(self.positions)
        self.sizes_in = picker(_size_positions(traced, self.tensors_in(traced)))
        self.mutated = {n for n, position in enumerate(self.positions) if position in mutated}
        self.passed: set[tuple[Any, ...]] = set()
        self.verified: _Verified | None = None
        self.lengths: tuple[Any, list[int]] = None, []  # in bytes, at the sizes seen last
        tensors, fakes = self.tensors_in(inputs), self.tensors_in(traced)
        self.overlaps = self._overlaps(tensors, [*map(Tensor.data_ptr, tensors)], object())
        # What tracing left symbolic may change from call to call.
        self.placements = {
            n: [None if isinstance(fake, torch.SymInt) else real for fake, real in both]
            for group in self.overlaps
            for n in group
            for both in [zip(_placement(fakes[n]), _placement(tensors[n]))]
        }

    def _overlaps(self, tensors: Sequence[Tensor], starts: Sequence[int], sizes: Any) -> list[list[int]]:
        """The sets of tensors that may share elements, of which at least one is written."""
        known, lengths = self.lengths
        if known != sizes:
            lengths = [span_of(tensor) * tensor.itemsize for tensor in tensors]
            self.lengths = sizes, lengths
        groups = []
        for run in _runs(starts, lengths):
            if self.mutated.isdisjoint(run):
                continue
            members = [tensors[n] for n in run]
            if _share_a_storage(members):  # interleaved views touch, and yet may share no element
                run = [run[n] for n in overlapping(members)]
            if len(run) > 1 and not self.mutated.isdisjoint(run):
                groups.append(sorted(run))
        return sorted(groups)

    def _is_placed_as_traced(self, tensors: Sequence[Tensor]) -> bool:
        return all(_share_a_storage([tensors[n] for n in group]) for group in self.overlaps) and all(
            old is None or old == new
            for n, placement in self.placements.items()
            for old, new in zip(placement, _placement(tensors[n]))
        )

    def holds(self, inputs: Sequence[Any]) -> bool:
        tensors = self.tensors_in(inputs)
        state = starts, sizes = tuple(map(Tensor.data_ptr, tensors)), self.sizes_in(inputs)
        if state not in self.passed and not (self.verified and self.verified.covers(starts, sizes)):
            if self._overlaps(tensors, starts, sizes) != self.overlaps:
                return False
            if len(self.passed) >= MAX_REMEMBERED:
                self.passed.clear()
            self.passed.add(state)
            known, lengths = self.lengths
            if not self.overlaps and known == sizes:  # another thread may have other sizes
                self.verified = _Verified(starts, sizes, lengths, self.mutated)
        return not self.overlaps or self._is_placed_as_traced(tensors)


def _share_a_storage(tensors: Sequence[Tensor]) -> bool:
    return len({(storage_id_of(tensor), tensor.itemsize) for tensor in tensors}) == 1
