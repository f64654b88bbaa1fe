"""Compiles Triton kernels, several at a time."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch


class SharedLock:
    """Many may compile at once, but the interpreter patches Triton's globals and needs them for itself."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.RLock())
        self._sharers = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._sharers += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._sharers)
            yield


TRITON_LOCK = SharedLock()


class Card(NamedTuple):
    """What Triton compiles for."""

    backend: str
    arch: int | str
    warp_size: int


@functools.cache
def card_of(device_index: int) -> Card:
    facts = torch.cuda.get_device_properties(device_index)
    if torch.version.hip:
        return Card("hip", facts.gcnArchName.partition(":")[0], facts.warp_size)
    return Card("cuda", facts.major * 10 + facts.minor, 32)


class Variant(NamedTuple):
    """One way to build a kernel."""

    types: tuple[str, ...]  # of its parameters
    constants: tuple[tuple[int, int], ...]  # (position, value)
    aligned: tuple[int, ...]  # positions of the pointers and sizes that are multiples of 16
    warps: int
    checks_bounds: bool


def compile_variant(function: Any, variant: Variant, card: Card) -> Any:
    """Triton's CompiledKernel. This needs no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = dict(zip(function.arg_names, variant.types, strict=True))
    facts: Mapping[Any, Sequence[Any]] = {(position,): [["tt.divisibility", 16]] for position in variant.aligned}
    source = ASTSource(function, signature, {(position,): value for position, value in variant.constants}, facts)
    options = {
        "num_warps": variant.warps,
        "num_stages": 1,
        "enable_fp_fusion": False,  # eager rounds between a multiply and an add
        "enable_reflect_ftz": False,  # and keeps subnormals
        "debug": variant.checks_bounds,
        "sanitize_overflow": False,
    }
    with TRITON_LOCK.shared():
        return triton.compile(source, target=GPUTarget(*card), options=options)


@functools.cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), thread_name_prefix="fusegen-build")


os.register_at_fork(after_in_child=pool.cache_clear)
