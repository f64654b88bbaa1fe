"""Built kernels that travel with their sources, so that another process needs no compiler."""

import contextlib
import ctypes
import functools
import platform
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from fusegen.runtime.cpp import toolchain
from fusegen.runtime.cpp.library import CppKernel, joined_source
from fusegen.runtime.triton.building import card_of, workers
from fusegen.runtime.triton.driver import Binary
from fusegen.runtime.triton.launch import Kernel, Settings
from fusegen.runtime.triton.worker import Card, Variant

Launches = Iterable[tuple[str, torch.device, tuple[int, ...]]]  # kernel, device, and a number for each argument

# Raise it when binaries are launched in another way, or a field of Builds or of its parts changes.
# Older binaries are then built again from their sources.
CONVENTION = 1
MAX_ALIGNMENTS = 4  # for each choice of a kernel's constants
BUILDS_PER_WORKER = 4


def platform_facts() -> dict[str, Any]:
    """Binaries serve only where these are the same. Casts to float8, for one, follow the installed torch."""
    system = f"{platform.system()} {platform.machine()}"
    return {"binary convention": CONVENTION, "torch": str(torch.__version__), "system": system}


class Built(NamedTuple):
    """A Triton kernel, with all that it takes to launch it."""

    parameters: Sequence[str]
    settings: Settings
    binaries: Mapping[tuple[Variant, Card], Binary]


class Builds(NamedTuple):
    platform: Mapping[str, Any]
    kernels: Mapping[str, Built]
    library: bytes  # of all the C++ kernels
    instruction_sets: Sequence[str]  # that the library may use

    def missing_instructions(self) -> list[str]:
        return sorted(set(self.instruction_sets) - toolchain.instruction_sets())

    def open_library(self) -> ctypes.CDLL | None:
        """None if it cannot run here."""
        if self.library and not self.missing_instructions():
            with contextlib.suppress(OSError):  # it may need a later C library
                return toolchain.open_library(self.library)
        return None


class BuiltKernel(Kernel):
    """Triton is imported only if a launch needs a variant that is not among the binaries."""

    def __init__(self, name: str, source: str, built: Built, from_source: Callable[[], Kernel]) -> None:
        self._built, self._from_source = built, from_source
        self._describe(name, source, built.parameters, built.settings)

    @functools.cached_property
    def function(self) -> Any:  # type: ignore[override]
        return self._from_source().function

    def multiples(self, args: Sequence[Any]) -> tuple[tuple[int, int], ...]:
        return ()

    def build(self, variant: Variant, card: Card) -> Future[Any]:
        """A binary that assumes less alignment serves as well."""
        fitting = [
            known
            for known, its_card in self._built.binaries
            if (_unaligned(known)._replace(resident=variant.resident), its_card) == (_unaligned(variant), card)
            and {*known.aligned} <= {*variant.aligned}
        ]
        if not fitting:
            return super().build(variant, card)
        done: Future[Any] = Future()
        done.set_result(self._built.binaries[max(fitting, key=lambda known: len(known.aligned)), card])
        return done


def _unaligned(variant: Variant) -> Variant:
    return variant._replace(aligned=())


def _covering(variants: Iterable[Variant]) -> list[Variant]:
    """For each choice of constants, the most aligned variants, and one that serves in place of all the others."""
    alignments = defaultdict[Variant, set[tuple[int, ...]]](set)
    for variant in variants:
        alignments[_unaligned(variant)].add(variant.aligned)
    chosen = []
    for variant, found in alignments.items():
        best = sorted(found, key=lambda aligned: (-len(aligned), aligned))
        common = tuple(position for position in best[0] if all(position in aligned for aligned in found))
        chosen += [variant._replace(aligned=aligned) for aligned in (*best[: MAX_ALIGNMENTS - 1], common)]
    return chosen


def _build_for_gpus(kernels: Mapping[str, Any], expected: Launches, possible: Launches) -> None:
    def variants_in(launches: Launches) -> dict[tuple[str, int], set[Variant]]:
        found = defaultdict[tuple[str, int], set[Variant]](set)
        for name, device, arguments in launches:
            if device.type == "cuda" and not torch.version.hip:  # on AMD's cards only Triton can launch a binary
                found[name, device.index].add(kernels[name].variant(arguments)._replace(multiples=()))
        return found

    needed = [(*place, variant) for place, variants in variants_in(expected).items() for variant in variants]
    others = [(*place, variant) for place, variants in variants_in(possible).items() for variant in _covering(variants)]
    workers().start(len(needed + others) // BUILDS_PER_WORKER)
    for name, index, variant in needed + others:
        kernels[name].build(variant, card_of(index))
    for name, index, variant in needed:
        kernels[name].prepare(variant, index)
    for name, index, variant in others:
        with contextlib.suppress(Exception):  # its sizes may never come. If they do, that call builds it and fails
            kernels[name].prepare(variant, index)


def build_ahead(kernels: Mapping[str, Any], expected: Launches, possible: Launches) -> Builds:
    """Builds a wrapper's kernels for the launches that it will make, and for those that it may."""
    _build_for_gpus(kernels, expected, possible)
    built = {
        name: Built(kernel.parameters, kernel.settings, kernel.binaries())
        for name, kernel in kernels.items()
        if isinstance(kernel, Kernel)
    }
    if not (on_cpu := [kernel for kernel in kernels.values() if isinstance(kernel, CppKernel)]):
        return Builds(platform_facts(), built, b"", [])
    return Builds(platform_facts(), built, toolchain.image(joined_source(on_cpu)), sorted(toolchain.instruction_sets()))
