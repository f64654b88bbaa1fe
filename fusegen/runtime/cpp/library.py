"""C++ kernels as wrappers see them. All of a wrapper's kernels are built together."""

import ctypes
import functools
import os
import re
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fusegen.runtime.cpp import toolchain
from fusegen.torch_internals import tensors

WORTH_TWO_BUILDS = 4000  # characters of source
# By the Fault that a kernel returns; see threads.h. The second is eager's own error.
_FAULTS = {
    1: (IndexError, "index out of range"),
    2: (RuntimeError, "ZeroDivisionError"),
    3: (MemoryError, ""),
    4: (RuntimeError, "a probability, class or position is out of range"),
}


def _raise(fault: int) -> None:
    kind, message = _FAULTS[fault]
    raise kind(message)


def _profiled(name: str, entry: Callable[[bytes], int], arguments: bytes) -> int:
    with tensors.profiler_event(name):
        return entry(arguments)


class CppKernel:
    """Its source declares `struct Arguments`: a Launch, then a pointer, an Index or a double on each line."""

    def __init__(self, name: str, source: str, library: "Library") -> None:
        self.name, self.source, self._library = name, source, library
        self.launch: Callable[..., None] = self._build_and_launch

    def _build_and_launch(self, *args: Any) -> None:
        self._library.build()
        self.launch(*args)

    def bind(self, built: ctypes.CDLL) -> None:
        """Sets launch(stream, grid, *args), written out for this signature: loops over arguments cost microseconds."""
        fields = re.sub("//.*", "", self.source).partition("struct Arguments {")[2].partition("}")[0].split(";")[1:-1]
        codes = ["Q" if "*" in field else "d" if field.split()[0] == "double" else "q" for field in fields]
        names = [f"a{position}" for position in range(len(codes))]
        passed = (f"{name}.data_ptr()" if code == "Q" else name for name, code in zip(names, codes, strict=True))
        source = f"""def launch(stream, grid, {", ".join(names)}):
    arguments = pack(threads(), grid[0], {", ".join(passed)})
    if fault := profiled(arguments) if is_profiling() else entry(arguments):
        fail(fault)
"""
        entry = built[f"launch_{self.name}"]
        scope = {
            "entry": entry,
            "profiled": functools.partial(_profiled, self.name, entry),
            "is_profiling": tensors.is_profiling,
            "pack": struct.Struct(f"qq{''.join(codes)}").pack,
            "threads": torch.get_num_threads,
            "fail": _raise,
        }
        exec(compile(source, f"<launcher of {self.name}>", "exec"), scope)
        self.launch = scope["launch"]  # type: ignore[assignment]


def _shares(kernels: Sequence[CppKernel]) -> list[list[CppKernel]]:
    """The kernels of each compiler call. Two calls run side by side."""
    is_worth_two = (os.cpu_count() or 1) > 1 and sum(len(kernel.source) for kernel in kernels) > WORTH_TWO_BUILDS
    shares: list[list[CppKernel]] = [[], []] if is_worth_two else [[]]
    for kernel in sorted(kernels, key=lambda kernel: -len(kernel.source)):
        min(shares, key=lambda share: sum(len(member.source) for member in share)).append(kernel)
    return [share for share in shares if share]


def joined_source(kernels: Sequence[CppKernel]) -> str:
    source = "".join(f'#line 1 "{kernel.name}.cpp"\n{kernel.source}\n' for kernel in kernels)
    # Headers name the user's lines, and moving those should not cost a build.
    return re.sub(r"^//.*", "", source, flags=re.MULTILINE)


def _build(kernels: Sequence[CppKernel]) -> None:
    built = toolchain.build(joined_source(kernels))
    for kernel in kernels:
        kernel.bind(built)


class Library:
    def __init__(self) -> None:
        self._pending: list[CppKernel] = []
        self._lock = threading.Lock()

    def add(self, name: str, source: str) -> CppKernel:
        self._pending.append(CppKernel(name, source, self))
        return self._pending[-1]

    def build(self) -> None:
        """Builds the kernels that have been added since the last time. A first launch does so too."""
        with self._lock:
            if self._pending:
                with ThreadPoolExecutor(2, thread_name_prefix="fusegen-build") as pool:
                    list(pool.map(_build, _shares(self._pending)))
                self._pending = []
