"""Lets `torch.compiler.save_cache_artifacts` carry our cache entries.

They travel as AOTAutograd's own. With a type of ours, loading would fail in a process that had not imported fusegen.
"""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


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
