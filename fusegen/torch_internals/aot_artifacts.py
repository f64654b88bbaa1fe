"""Reaches into the files in which PyTorch carries compiled code.

In those of `save_cache_artifacts`, our cache entries travel as AOTAutograd's own. With a type of ours, loading would
fail in a process that had not imported fusegen. Those of `aot_compile` gain a checksum.
"""

import contextlib
import functools
import hashlib
import os
import stat
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_DIGEST_BYTES = hashlib.sha256().digest_size


def _autograd_cache() -> Any:
    """None in a process that has compiled nothing. Importing it takes seconds."""
    return sys.modules.get("torch._functorch._aot_autograd.autograd_cache")


def record(key: str, content: bytes) -> None:
    """Adds an entry to those that `save_cache_artifacts` returns."""
    if module := _autograd_cache():
        from torch.compiler._cache import CacheArtifactManager

        CacheArtifactManager.record_artifact(module.AOTAutogradCacheArtifact.type(), key, content)


def _is_our_own(path: Path) -> bool:
    """Its group may write to it, because PyTorch makes these files under the user's umask."""
    facts = path.stat()
    return not hasattr(os, "geteuid") or (facts.st_uid in (os.geteuid(), 0) and not facts.st_mode & stat.S_IWOTH)


def received(key: str) -> Iterator[bytes]:
    """The entries that `load_cache_artifacts` has put in PyTorch's folder, which names each by its checksum."""
    if module := _autograd_cache():
        with contextlib.suppress(OSError):
            for path in sorted(Path(module.AOTAutogradCache._get_tmp_dir_for_key(key)).iterdir()):
                content = path.read_bytes()
                if module.sha256_hash(content) == path.name and _is_our_own(path) and _is_our_own(path.parent):
                    yield content


@functools.cache
def append_checksums(kind: type) -> None:
    """The file of each function that `aot_compile` made into a `kind` ends with its digest. pickle stops before it."""
    from torch._dynamo.aot_compile import AOTCompiledFunction

    stock = AOTCompiledFunction.serialize.__func__  # type: ignore[attr-defined]

    def serialize(cls: type, fn: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(cls, fn, *args, **kwargs)
        if isinstance(fn._artifacts.compiled_fn, kind):
            result.serialized_data += hashlib.sha256(result.serialized_data).digest()
        return result

    AOTCompiledFunction.serialize = classmethod(serialize)  # type: ignore[method-assign, assignment]


@functools.cache
def mend_import_guards() -> None:
    """On torch 2.11, unpickling the source of a guard on an import, as `torch.cond` has, needs a trace in progress."""
    from torch._dynamo import source
    from torch._guards import TracingContext

    if stock := vars(getattr(source, "ImportSource", object)).get("__post_init__"):
        source.ImportSource.__post_init__ = lambda self: TracingContext.try_get() and stock(self)  # type: ignore


def is_loading_a_damaged_file() -> bool:
    """A backend is handed only its own part. It may be imported too late to patch, so this looks up the stack."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "torch._dynamo.aot_compile" and frame.f_code.co_name == "deserialize":
            if getattr(frame.f_locals.get("cls"), "__name__", None) != "AOTCompiledFunction":
                return False  # a module's file, which holds several
            data = memoryview(frame.f_locals["data"])
            return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() != data[-_DIGEST_BYTES:]
    return False
