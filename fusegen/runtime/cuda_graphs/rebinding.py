"""Points a recording at the tensors that have replaced its inputs, such as a new cache, by updating its kernel nodes.

A generated kernel is passed the address of an input's first element, or finds it in a table. The wrapper lists the
`pinned` inputs, which something else touches too, and the `address_columns` of each kernel that takes a table.
"""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import UntypedStorage as Storage

from fusegen.runtime.cuda_graphs.owners import Owner, address, storages_of
from fusegen.runtime.cuda_graphs.pool import lies_in_a_pool
from fusegen.runtime.triton import driver

ALIGNMENT = 16  # of the addresses that a kernel's variant counts on


def is_rebindable(call: Any) -> bool:
    """The wrappers of earlier releases do not say which inputs are pinned."""
    return hasattr(call, "pinned") and driver.updates_graphs()


def _unshared(storages: Mapping[int, Storage]) -> Iterator[int]:
    """Those that overlap no other, so that an address or a view in one can stand for nothing else."""
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes(), n) for n, each in storages.items())
    reach = 0
    for number, (start, end, n) in enumerate(spans, 1):
        if reach <= start and (number == len(spans) or end <= spans[number][0]):
            yield n
        reach = max(reach, end)


class _Table:
    """Each row starts with so many addresses. `addresses` are those of the capture."""

    def __init__(self, rows: torch.Tensor, columns: int) -> None:
        self.start, self.rows, self.columns = address(rows), rows, columns
        self.addresses: list[int] = rows[:, :columns].flatten().tolist()

    def update(self, addresses: Sequence[int]) -> None:
        """Makes new rows, because replays in flight and other graphs still read the old ones."""
        columns = torch.tensor(addresses, dtype=self.rows.dtype, device="cpu").view(-1, self.columns)
        self.rows = torch.cat([columns.to(self.rows.device, non_blocking=True), self.rows[:, self.columns :]], 1)


def _warn(error: RuntimeError) -> None:
    warnings.warn(f"fusegen could not update a CUDA graph, and records it again. {error}", stacklevel=2)


class Bindings:
    """The inputs that a capture has just used where they lie. Its nodes know each by the address that it had then."""

    def __init__(self, call: Any, args: list[Any], fixed: Sequence[int], graphs: Sequence[Any], device: int) -> None:
        self.graphs, self.device = graphs, device
        # Listed now, because a later table may get the address of an input that has been freed.
        kernels = call.address_columns.items()
        self.every_table = [(rows, columns) for kernel, columns in kernels for rows in kernel.captured_tables.values()]
        self.owner = Owner(storages := storages_of(args, fixed))
        self.captured = {n: address(args[n]) for n in fixed}
        self.bound = dict(self.captured)
        # A misaligned input may have been copied for a tensor descriptor, and one in a pool may have been reused.
        self.movable = {
            n
            for n in set(_unshared(storages)).difference(call.pinned)
            if args[n].numel() and self.captured[n] % ALIGNMENT == 0 and not lies_in_a_pool(args[n])
        }

    @functools.cached_property
    def nodes(self) -> list[driver.KernelNode]:
        try:
            return [node for graph in self.graphs for node in driver.kernel_nodes(graph, self.device)]
        except RuntimeError as error:
            _warn(error)
            return []

    @functools.cached_property
    def tables(self) -> list[_Table]:
        """Those that its nodes are passed."""
        passed = {start for node in self.nodes for start in node.addresses}
        return [_Table(rows, columns) for rows, columns in self.every_table if address(rows) in passed]

    @functools.cached_property
    def found(self) -> set[int]:
        holders: list[driver.KernelNode | _Table] = [*self.nodes, *self.tables]
        return {start for holder in holders for start in holder.addresses}

    def _moved(self, args: list[Any]) -> dict[int, int]:
        return {n: now for n, before in self.bound.items() if (now := address(args[n])) != before}

    def can_follow(self, args: list[Any]) -> bool:
        """Only in place of tensors that are gone. Those that live may come back, and keep their recording."""
        moved = self._moved(args)
        return moved.keys() <= self.movable.intersection(self.owner.lost()) and all(
            now % ALIGNMENT == 0 and self.captured[n] in self.found for n, now in moved.items()
        )

    def follow(self, args: list[Any]) -> bool:
        """On the stream that replays it. If the driver refuses, the recording is of no further use."""
        moved = self._moved(args)
        self.bound |= moved
        self.owner.watch(storages_of(args, self.bound))
        changed, current = {self.captured[n] for n in moved}, {self.captured[n]: self.bound[n] for n in self.movable}
        for table in self.tables:
            if not changed.isdisjoint(table.addresses):
                table.update([current.get(a, a) for a in table.addresses])
                changed.add(table.start)
            current[table.start] = address(table.rows)
        try:
            for node in (node for node in self.nodes if not changed.isdisjoint(node.addresses)):
                node.update([current.get(a, a) for a in node.addresses])
        except RuntimeError as error:
            _warn(error)
            return False
        return True
