"""Writes a graph's page, links it with its forward graph's, and lists every graph of the dump on an index page."""

import contextlib
import html
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fusegen.debug.page.facts import Facts
from fusegen.debug.page.render import render, template
from fusegen.debug.page.tabs import Cell, Row, count, duration, size
from fusegen.debug.stages import Stages
from fusegen.runtime.files import replacing

PAGE, TOTALS = "index.html", "totals.json"
_SIGNATURE = b'<meta name="generator" content="fusegen index">'
_BACKWARD_SLOT = "<!-- backward -->"  # users' text is escaped, so it cannot hold this
_COLUMNS: dict[str, Callable[[Any], Cell]] = {
    "Predicted": duration,
    "Kernels": count,
    "Moves": size,
    "Library calls": count,
    "Fallbacks": count,
    "Peak": size,
}
_forwards: dict[tuple[Path, str], Path] = {}  # the latest forward folder, by dump and name
_partners: dict[Path, Path] = {}  # the folders of one step's two graphs, each by the other


def _replace(path: Path, text: str) -> None:
    """In one step, since the ranks of a job share the index."""
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _index_name(root: Path) -> str:
    """An index.html that is somebody else's stays as it is."""
    is_ours = not (path := root / PAGE).exists() or (path.is_file() and _SIGNATURE in path.read_bytes())
    return PAGE if is_ours else f"fusegen_{PAGE}"


def _totals(facts: Facts) -> dict[str, float]:
    report, peak = facts.report, facts.memory.peak_bytes
    taken, moved = sum(each.predicted for each in report.ranking), sum(each.moved_bytes for each in report.ranking)
    counts = len(report.library_calls), len(report.fallbacks)
    return dict(zip(_COLUMNS, (taken, len(report.kernels), moved, *counts, peak), strict=True))


def _row(folder: Path) -> Row:
    cells = dict.fromkeys(_COLUMNS, Cell(number=-1))
    with contextlib.suppress(OSError, ValueError, TypeError):  # an earlier version wrote fewer totals, or none
        totals = json.loads((folder / TOTALS).read_bytes())
        cells |= {heading: cell(totals[heading]) for heading, cell in _COLUMNS.items() if heading in totals}
    return {"Graph": Cell(folder.name, href=f"{quote(folder.name)}/{PAGE}")} | cells


def _graphs(root: Path) -> list[Path]:
    folders = (path.parent for path in root.glob("*/eager.py"))
    return sorted(folder for folder in folders if (folder / PAGE).is_file())


def _write_index(root: Path, name: str) -> None:
    listed: Any = None
    while listed != (
        listed := _graphs(root)
    ):  # again if another rank has added one, whose index ours may have replaced
        _replace(root / name, template("index.html").render(title=root.name, rows=[*map(_row, listed)]))


def _link_to_backward(forward: Path, backward: Path) -> None:
    if (page := forward / PAGE).is_file():
        link = f'<a href="../{html.escape(quote(backward.name))}/{PAGE}">Backward graph</a>'
        _replace(page, page.read_text(encoding="utf-8").replace(_BACKWARD_SLOT, link))


def write_pages(folder: Path, stages: Stages) -> None:
    root, facts = folder.parent, Facts(stages)
    if stages.role == "forward" and not (folder / PAGE).exists():
        _forwards[root, stages.name] = folder
    if stages.role == "backward" and (forward := _forwards.pop((root, stages.name), None)):
        _partners.update({folder: forward, forward: folder})
    partner = _partners.get(folder)
    _replace(folder / TOTALS, json.dumps(_totals(facts), indent=1) + "\n")
    _replace(folder / PAGE, render(facts, index := _index_name(root), partner if stages.role == "backward" else None))
    if partner:
        _link_to_backward(*((partner, folder) if stages.role == "backward" else (folder, partner)))
    _write_index(root, index)
