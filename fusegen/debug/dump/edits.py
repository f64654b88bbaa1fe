"""The option `edits_dir`: finds the files that a user has changed in a dump, and the code that they stand for."""

import hashlib
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

MANIFEST = "manifest.json"
_MAIN = re.compile(r'\n*^if __name__ == "__main__":\n(?:[ \t].*\n?|\n)*', re.MULTILINE)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _keys(files: Mapping[str, str]) -> dict[str, str]:
    """Comments do not count, so an edit survives when the user's lines move. A wrapper depends on its kernels."""
    keys = {path: _digest(re.sub(r"(?m)^\s*(#|//) .*\n", "", text)) for path, text in files.items()}
    return keys | {"wrapper.py": _digest(repr(keys))}


def _code(text: str) -> str:
    return _MAIN.sub("\n", text).rstrip("\n") + "\n"


def manifest(generated: Mapping[str, str], dumped: Mapping[str, str]) -> str:
    """For each file: a key for the code that was generated, and a digest of what was written."""
    entries = {path: [key, _digest(_code(dumped[path]))] for path, key in _keys(generated).items()}
    return json.dumps(entries, indent=1) + "\n"


def _changed(root: Path) -> Iterator[tuple[Path, str, str, str]]:
    """Each edited file, with its path in its graph's folder, its key and its code."""
    for listing in (*root.glob(MANIFEST), *root.glob(f"*/{MANIFEST}")):
        try:
            entries = [(path, key, digest) for path, (key, digest) in json.loads(listing.read_bytes()).items()]
        except (ValueError, TypeError, AttributeError):  # somebody else's file, or one that is being written
            continue
        for path, key, digest in entries:
            file = listing.parent / path
            if file.is_file() and _digest(code := _code(file.read_text(encoding="utf-8"))) != digest:
                yield file, path, key, code


def _renamed(files: Mapping[str, str], path: str, key: str, code: str) -> tuple[str, str] | None:
    """The path and code of an edit whose kernel now has the same code and number, under another name."""
    old = Path(path).stem
    for candidate, text in files.items():
        new = Path(candidate).stem
        is_same_number = new.rpartition("_")[2] == old.rpartition("_")[2]
        if is_same_number and _keys({path: _rename(text, new, old)})[path] == key:
            return candidate, _rename(code, old, new)
    return None


def _rename(code: str, old: str, new: str) -> str:
    return re.sub(rf"\b(launch_)?{re.escape(old)}\b", rf"\g<1>{new}", code)


def _is_of(folder: str, graph: str) -> bool:
    """By Dynamo's numbers and the role, because earlier versions gave a module's graphs another name."""
    numbers = re.search(r"_\d+_\d+_[a-z]+$", graph)
    return numbers[0] in folder if numbers else folder.startswith(graph)


def find(edits_dir: str, graph: str, files: Mapping[str, str]) -> dict[str, str]:
    """The replacements for a graph's files. Of several edits of one file, the latest wins."""
    if not (root := Path(edits_dir).expanduser()).is_dir():
        raise ValueError(f"fusegen: edits_dir must be the folder of an earlier dump, and there is no {str(root)!r}")
    keys, found = _keys(files), {}
    changed = sorted(_changed(root), key=lambda edit: edit[0].stat().st_mtime)
    if not changed:
        warnings.warn(f"fusegen finds no edited file in {root}", stacklevel=1)
    for file, path, key, code in changed:
        if keys.get(path) == key:
            found[path] = file, code
        elif renamed := _renamed(files, path, key, code):
            found[renamed[0]] = file, renamed[1]
        elif _is_of(file.parents[path.count("/")].name, graph):
            warnings.warn(f"fusegen ignores {file}: the code that it was edited from has changed", stacklevel=1)
    for file, _ in found.values():
        warnings.warn(f"fusegen runs the edited {file}", stacklevel=1)
    return {path: code for path, (_, code) in found.items()}
