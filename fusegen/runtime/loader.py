"""Loads a wrapper and its kernels, from a folder on disk or from sources in memory."""

import hashlib
import linecache
import os
import re
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from fusegen.runtime.builds import Builds, BuiltKernel, platform_facts
from fusegen.runtime.cpp.library import CppKernel, Library

CONSTANTS_FILE = "constants.pt"
_loading: dict[str, tuple[Mapping[str, str], Mapping[str, Any], Builds | None]] = {}  # by folder; see load_wrapper


def run_source(path: str, source: str, **names: Any) -> types.ModuleType:
    # Triton reads a kernel's source through linecache, and so do tracebacks. With no mtime the entry is kept.
    # Triton also writes the name into the assembly, unescaped.
    name = re.sub(r"[^\w/. -]", "_", path, flags=re.ASCII)
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    module = types.ModuleType(f"fusegen_generated_{os.path.basename(path).partition('.')[0]}")
    vars(module).update(names, __file__=path)
    exec(compile(source, name, "exec"), module.__dict__)
    return module


def load_kernel(name: str, source: str) -> Any:
    return getattr(run_source(f"{folder_in_memory([source])}/{name}.py", source), name)


def folder_in_memory(sources: Iterable[str]) -> str:
    return f"/fusegen-in-memory/{hashlib.sha256(chr(0).join(sources).encode()).hexdigest()[:16]}"


class Kernels:
    """The kernels and constants that lie beside a wrapper."""

    def __init__(self, wrapper_path: str) -> None:
        self.folder = os.path.dirname(os.path.abspath(wrapper_path))
        self._files: Mapping[str, str] = {}
        self._constants: Any = None
        builds = None
        if self.folder in _loading:
            self._files, self._constants, builds = _loading[self.folder]
        self._built, self._built_library = (builds.kernels, builds.open_library()) if builds else ({}, None)
        self.loaded: dict[str, Any] = {}
        self.library = Library()  # of the C++ kernels

    def load(self, name: str) -> Any:
        if (source := self._source(f"kernels/{name}.cpp")) is not None:
            self.loaded[name] = self._cpp_kernel(name, source)
        elif (source := self._source(f"kernels/{name}.py")) is not None:
            self.loaded[name] = self._triton_kernel(name, source)
        else:
            raise FileNotFoundError(f"{self.folder} has neither kernels/{name}.py nor kernels/{name}.cpp")
        return self.loaded[name]

    def _cpp_kernel(self, name: str, source: str) -> CppKernel:
        if self._built_library is None:
            return self.library.add(name, source)
        kernel = CppKernel(name, source, self.library)
        kernel.bind(self._built_library)
        return kernel

    def _triton_kernel(self, name: str, source: str) -> Any:
        def from_source() -> Any:
            return getattr(run_source(os.path.join(self.folder, f"kernels/{name}.py"), source), name)

        return BuiltKernel(name, source, self._built[name], from_source) if name in self._built else from_source()

    def _source(self, relative: str) -> str | None:
        if self._files:
            return self._files.get(relative)
        path = Path(self.folder, relative)
        return path.read_text(encoding="utf-8") if path.exists() else None

    def constant(self, name: str) -> Any:
        if self._constants is None:
            self._constants = torch.load(os.path.join(self.folder, CONSTANTS_FILE), weights_only=True)
        return self._constants[name]


def load_wrapper(
    files: Mapping[str, str], constants: Mapping[str, Any], folder: str | None = None, builds: Builds | None = None
) -> types.ModuleType:
    """Run the wrapper's module. `folder` is where the same files have been written, if anywhere."""
    folder = os.path.abspath(folder or folder_in_memory(files.values()))
    _loading[folder] = (files, constants, builds if builds and builds.platform == platform_facts() else None)
    try:
        return run_source(os.path.join(folder, "wrapper.py"), files["wrapper.py"])
    finally:
        _loading.pop(folder, None)
