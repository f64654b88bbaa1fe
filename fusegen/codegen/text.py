"""Helpers for writing source: lines, fresh names, and user's text made safe."""

import contextlib
import keyword
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy

from fusegen.ir.sizes import Formula
from fusegen.torch_internals.operators import PythonPrinter

WIDTH = 120


class Lines:
    def __init__(self, depth: int = 0) -> None:
        self.lines: list[str] = []
        self.depth = depth

    def add(self, *lines: str) -> None:
        self.lines += ["    " * self.depth + line if line else "" for line in lines]

    def add_call(self, head: str, items: Sequence[str], tail: str) -> None:
        """head, comma-separated items and tail: on one line if they fit."""
        room = WIDTH - 4 * self.depth
        if len(whole := head + ", ".join(items) + tail) <= room:
            self.add(whole)
            return
        rows = [""]
        for item in items:
            if rows[-1] and len(rows[-1]) + len(item) + 6 > room:
                rows.append("")
            rows[-1] += f" {item},"
        self.add(head, *(f"   {row}" for row in rows), tail)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.add(head)
        self.depth += 1
        yield
        self.depth -= 1

    def drop_unused(self, names: Collection[str]) -> None:
        """Drops the assignments to those of the names that nothing reads. A block that is left empty gets `pass`."""
        mentions, kept = set[str](), list[str]()
        for line in reversed(self.lines):
            name, assigns, _ = line.lstrip().partition(" = ")
            indent = line.removesuffix(line.lstrip()) + "    "
            if name.startswith(("for ", "if ", "else:")) and not (kept and kept[-1].startswith(indent)):
                kept.append(f"{indent}pass")
            if not assigns or name not in names or name in mentions:
                mentions.update(re.findall(r"\w+", line))
                kept.append(line)
        self.lines[:] = kept[::-1]

    def __str__(self) -> str:
        return "\n".join(self.lines) + "\n"


class Names:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken = {*reserved, *keyword.kwlist}
        self.counts: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        stem = name = re.sub(r"[^A-Za-z0-9_]", "_", wish).strip("_") or "value"
        if stem[0].isdigit():
            stem = name = f"item_{stem}"
        while name in self.taken:
            self.counts[stem] = self.counts.get(stem, 0) + 1
            name = f"{stem}_{self.counts[stem]}"
        self.taken.add(name)
        return name


def comment(text: str, marker: str = "#") -> list[str]:
    """Text as comment lines. Whatever it holds, it stays a comment, and cannot declare the file's encoding."""
    plain = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    plain = re.sub(r"coding(?=[:=])", "coding ", plain)
    lines = textwrap.wrap(plain, WIDTH - 8, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return [f"{marker} {line}".rstrip("\\ ") for line in lines]


class _SizePrinter(PythonPrinter):
    def __init__(self, named: Mapping[Any, str]) -> None:
        super().__init__()
        self.named = named

    def _print(self, expr: Any, **settings: Any) -> str:
        if isinstance(expr, Formula) and expr in self.named:
            return self.named[expr]
        if isinstance(expr, Formula):
            return expr.python.format(*(self._print(arg) for arg in expr.args))
        return super()._print(expr, **settings)

    def _print_Float(self, expr: sympy.Float) -> str:
        return repr(float(expr))

    def _print_Not(self, expr: sympy.Not) -> str:
        return f"(not ({self._print(expr.args[0])}))"


def python_of(size: Any, named: Mapping[Any, str] | None = None) -> str:
    """A number or a sympy expression as Python source."""
    if isinstance(size, sympy.Basic):
        return _SizePrinter(named or {}).doprint(size)
    return f'float("{size}")' if isinstance(size, float) and repr(size)[-1] in "fn" else repr(size)
