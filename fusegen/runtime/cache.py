"""The disk cache. It is disposable: an entry that is missing, damaged or of another format is a miss."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from fusegen.runtime.files import replacing
from fusegen.torch_internals import aot_artifacts

FORMAT = b"fusegen cache 1\n"
KINDS = ("graphs", "kernels", "libraries", "tuning")
DEFAULT_MEGABYTES = 2048
TRIMS_PER_LIMIT = 16  # a process lists the whole folder only once for each such fraction of the limit that it writes
PATIENCE_SECONDS = 300  # for another process's build, which may have been suspended
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{64})?\.(entry|\w+\.partial)")
_untrimmed: dict[Path, int] = {}  # by folder: the bytes that this process has written since it trimmed it


def root() -> Path:
    chosen = os.environ.get("FUSEGEN_CACHE_DIR", "").strip()
    return Path(chosen or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fusegen")).expanduser()


def size_limit() -> int:
    """In bytes."""
    text = os.environ.get("FUSEGEN_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(f"fusegen: FUSEGEN_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) * 2**20


def digest(*parts: object) -> str:
    """A cache key. Each part's repr must identify it fully."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def source_digest() -> str:
    """A digest of fusegen's own source, so that a new version misses the entries of an old one."""
    package = Path(__file__).parent.parent
    return digest([path.read_bytes() for path in sorted(package.rglob("*")) if path.suffix in (".py", ".h", ".json")])


@functools.cache
def _warn_once(folder: Path, problem: str) -> None:
    warnings.warn(f"fusegen goes on without its cache in {folder}: {problem}", stacklevel=3)


def _is_private(folder: Path) -> bool:
    """Entries hold code, so only a folder that nobody else can write to is used."""
    facts = folder.stat()
    if hasattr(os, "geteuid") and (
        facts.st_uid not in (os.geteuid(), 0) or facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        _warn_once(root(), "other users can write to it")
        return False
    return True


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
        checksum, content = stored[len(FORMAT) :][:32], stored[len(FORMAT) + 32 :]
        is_whole = stored.startswith(FORMAT) and hashlib.sha256(content).digest() == checksum
        if not (is_whole and _is_private(path.parent) and _is_private(path)):
            return None
    except OSError:
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)  # marks it as used; many file systems do not record reads
    return content


def _shared_key(kind: str, key: str) -> str:
    return key if kind == "graphs" else f"fusegen-{kind}-{key}"


def _share(kind: str, key: str, content: bytes) -> None:
    """With `torch.compiler.save_cache_artifacts`. AOTAutograd does so itself for the graphs that it uses."""
    if kind != "graphs":
        aot_artifacts.record(_shared_key(kind, key), content)


def read(kind: str, key: str) -> bytes | None:
    if (content := _read(root() / kind / f"{key}.entry")) is None:
        content = next(aot_artifacts.received(_shared_key(kind, key)), None)
    if content is not None:
        _share(kind, key, content)
    return content


def read_all(kind: str, key: str) -> Iterator[bytes]:
    """The entries that were written under the keys KEY.ANYTHING."""
    with contextlib.suppress(OSError):
        for path in sorted((root() / kind).glob(f"{key}.*.entry")):
            if (content := _read(path)) is not None:
                yield content
    yield from aot_artifacts.received(_shared_key(kind, key))


def _trim(limit: int) -> None:
    """Removes the least recently used entries until the rest fit. Other processes may be doing the same."""
    entries = []
    for path in (path for kind in KINDS for path in files(kind) if path.suffix == ".entry"):
        with contextlib.suppress(FileNotFoundError):
            facts = path.stat()
            entries.append((facts.st_mtime_ns, facts.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size * (size <= limit)  # one that can never fit does not drive out the others
        if max(total, size) > limit:
            path.unlink(missing_ok=True)


def _count_written(size: int) -> None:
    folder, limit = root(), size_limit()
    _untrimmed[folder] = _untrimmed.get(folder, limit) + size
    if _untrimmed[folder] * TRIMS_PER_LIMIT >= limit:
        _untrimmed[folder] = 0
        _trim(limit)


def _made_folder(kind: str) -> Path:
    root().mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder := root() / kind).mkdir(mode=0o700, exist_ok=True)
    return folder


def write(kind: str, key: str, content: bytes) -> None:
    _share(kind, key, content)
    try:
        if _is_private(folder := _made_folder(kind)):
            with replacing(folder / f"{key}.entry", 0o600) as file:
                file.write(FORMAT + hashlib.sha256(content).digest() + content)
            _count_written(len(content))
    except OSError as error:
        _warn_once(root(), error.strerror or str(error))


def read_or_build(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """Of the processes that miss at once, such as a job's ranks, one builds and the others wait for its entry."""
    if stored := read(kind, key):
        return stored
    from filelock import FileLock  # slow to import, and loading a saved model does not need it

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # without the lock, each builds its own
            if _is_private(folder := _made_folder(kind)):
                stack.enter_context(FileLock(path := folder / f"{key}.lock.partial", PATIENCE_SECONDS, mode=0o600))
                stack.callback(path.unlink, missing_ok=True)
        if not (stored := read(kind, key)):
            write(kind, key, stored := build())
    return stored


def files(kind: str) -> list[Path]:
    """Our own files of one kind. Anything else in the folder is somebody else's."""
    folder = root() / kind
    return sorted(path for path in folder.glob("*") if _OURS.fullmatch(path.name) and path.is_file())


def clear() -> int:
    """Returns how many files it removed."""
    ours = [path for kind in KINDS for path in files(kind)]
    for path in ours:
        path.unlink(missing_ok=True)
    return len(ours)
