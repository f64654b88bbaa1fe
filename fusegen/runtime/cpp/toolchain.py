"""Finds the C++ compiler, and turns sources into a loaded library."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fusegen.runtime import cache
from fusegen.runtime.formats import E4M3_OVERFLOWS_TO_NAN

ADVICE = "Install g++ or clang++ (on Debian or Ubuntu: apt install g++), or name a compiler in CXX"
_HEADERS = Path(__file__).parent
# Eager rounds between a multiply and an add, and its integers wrap.
_FLAGS = (
    "-std=c++17 -O2 -fopenmp-simd -ffp-contract=off -fwrapv -fno-math-errno -fno-trapping-math -fno-strict-aliasing"
    " -fno-exceptions -fno-rtti -fvisibility=hidden -fPIC -shared -pipe -w -Wno-psabi"
)
_MACHINE_FLAGS = {"x86_64": "-march=native -mprefer-vector-width=512"}
# The flags of an x86 processor that a compiler may rely on. The rest differ between hosts of one kind.
_INSTRUCTION_SETS = re.compile(r"s?sse.*|avx.*|apx.*|fma4?|bmi[12]|pni|f16c|abm|adx|popcnt|movbe|gfni|xop|tbm")


class BuildError(RuntimeError):
    """The C++ compiler is missing, or has refused a kernel."""


@functools.cache
def _find(wanted: str, path: str | None) -> tuple[str, ...] | None:
    for program, *flags in [shlex.split(wanted)] if wanted.strip() else [["g++"], ["clang++"]]:
        if found := shutil.which(program, path=path):
            return (found, *flags)
    return None


def compiler() -> tuple[str, ...] | None:
    """The command that CXX names, which may carry flags of its own, or else g++ or clang++."""
    return None if os.name != "posix" else _find(os.environ.get("CXX", ""), os.environ.get("PATH"))


@functools.cache
def _own_flags() -> tuple[str, ...]:
    return (
        *_FLAGS.split(),
        *_MACHINE_FLAGS.get(platform.machine(), "").split(),
        f'-DFG_TORCH_LIBRARY="{"@rpath/libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"}"',
        *["-DFG_E4M3_SATURATES"] * (not E4M3_OVERFLOWS_TO_NAN),
    )


def _processor() -> list[str]:
    try:
        facts = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return [platform.processor()]
    return re.findall(r"^(?:model name|flags|Features)\s*:.*", facts, re.MULTILINE)


@functools.cache
def instruction_sets() -> frozenset[str]:
    """Those that a library built here may use."""
    facts = {key.strip(): words.split() for key, _, words in (line.partition(":") for line in _processor())}
    if "flags" in facts:
        return frozenset(filter(_INSTRUCTION_SETS.fullmatch, facts["flags"]))
    return frozenset(facts.get("Features") or facts)


@functools.cache
def _identity(command: tuple[str, ...]) -> str:
    """All but the source that decides what a build gives: the compiler, the processor and our headers."""
    programs = [os.stat(found) for found in map(shutil.which, command) if found]
    headers = [path.read_bytes() for path in sorted(_HEADERS.glob("*.h"))]
    return cache.digest(command, _own_flags(), [(p.st_size, p.st_mtime) for p in programs], _processor(), headers)


def _compile(command: tuple[str, ...], source: str) -> bytes:
    program, flags = command[:1], command[1:]
    if flags and not flags[0].startswith("-"):  # a launcher, such as ccache
        program, flags = command[:2], command[2:]
    with tempfile.TemporaryDirectory(prefix="fusegen-") as folder:
        path = Path(folder, "kernels.so")
        arguments = [*program, *_own_flags(), *flags, "-iquote", str(_HEADERS), "-x", "c++", "-", "-o", str(path)]
        done = subprocess.run(arguments, input=source, capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode:
            raise BuildError(f"fusegen could not build its C++ kernels with {program[-1]}:\n{done.stderr[:4000]}")
        return path.read_bytes()


def image(source: str) -> bytes:
    """The contents of the library's file."""
    if (command := compiler()) is None:
        raise BuildError(f"fusegen found no C++ compiler. {ADVICE}.")
    key = cache.digest(source, _identity(command))
    return cache.read_or_build("libraries", key, lambda: _compile(command, source))


def open_library(built: bytes) -> ctypes.CDLL:
    """Calls into the library release the GIL."""
    with tempfile.TemporaryDirectory(prefix="fusegen-") as folder:
        (path := Path(folder, f"{hashlib.sha256(built).hexdigest()[:16]}.so")).write_bytes(built)
        return ctypes.CDLL(str(path))


def build(source: str) -> ctypes.CDLL:
    return open_library(image(source))
