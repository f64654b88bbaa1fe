"""Tells apart the layers that share one compiled graph, by their parameters' addresses.

A graph that is given no parameters, such as a backward pass that has only copies of them, goes by the layers whose
graphs made its inputs.
"""

import itertools
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import UntypedStorage as Storage

from fusegen.runtime.entry import picker
from fusegen.torch_internals.tensors import is_meant_to_stay

address = torch.Tensor.data_ptr
_numbers = itertools.count()


def storages_of(args: list[Any], positions: Iterable[int]) -> dict[int, Storage]:
    return {n: args[n].untyped_storage() for n in positions}


class Owner:
    """One set of parameters, by their places among a graph's inputs. It does not keep them alive."""

    def __init__(self, storages: Mapping[int, Storage]) -> None:
        self.number = next(_numbers)
        self.watch(storages)

    def watch(self, storages: Mapping[int, Storage]) -> None:
        self.places = {n: (weakref.ref(storage), storage.data_ptr()) for n, storage in storages.items()}

    def lost(self) -> list[int]:
        """Those that have been freed or moved."""
        return [n for n, (ref, start) in self.places.items() if (now := ref()) is None or now.data_ptr() != start]


def marked(storage: Any, owner: Owner | None) -> Storage:
    """The storage, which now says whose graph wrote it."""
    if owner:
        storage.fusegen_owner = owner
    return storage


def _owner_of(tensor: torch.Tensor) -> Owner | None:
    return getattr(tensor.untyped_storage(), "fusegen_owner", None)


class Sorter:
    """The inputs of a graph that show which layer is calling: its parameters, or else some that are marked."""

    def __init__(self, parameters: list[int], witnesses: Sequence[int] = ()) -> None:
        self.parameters, self.pick = parameters, picker(parameters or witnesses)

    @classmethod
    def of(cls, args: list[Any], tensors: Sequence[int]) -> "Sorter":
        if parameters := [n for n in tensors if is_meant_to_stay(args[n])]:
            return cls(parameters)
        firsts = {_owner_of(args[n]): n for n in reversed(tensors)}  # one for each owner keeps a call cheap
        return cls([], [n for owner, n in firsts.items() if owner])

    def key(self, args: list[Any]) -> tuple[Any, ...]:
        return tuple(map(address if self.parameters else _owner_of, self.pick(args)))

    def owners(self, args: list[Any]) -> list[Owner]:
        if self.parameters:
            return [Owner(storages_of(args, self.parameters))]
        return [owner for owner in self.key(args) if owner]

    def narrowed(self, args: list[Any], lost: Collection[int]) -> "Sorter":
        """Without the inputs that were replaced by plain tensors. Dynamo marks only the buffers that it traced."""
        staying = [n for n in self.parameters if n not in lost or is_meant_to_stay(args[n])]
        return self if staying == self.parameters else Sorter(staying)
