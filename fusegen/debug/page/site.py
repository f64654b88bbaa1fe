"""Writes a graph's page, links it with its forward graph's, and lists every graph of the dump on an index page."""

import html
import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fusegen.debug.page.facts import Facts
from fusegen.debug.page.render import render, template
from fusegen.debug.page.tabs import Cell, Row, count, size
from fusegen.debug.stages import Stages
from fusegen.runtime.files import replacing

PAGE, TOTALS = "index.html", "totals.json"
_SIGNATURE = b'<meta name="generator" content="fusegen index">'
_BACKWARD_SLOT = "<!-- backward -->"  # users' text is escaped, so it cannot hold this
_COLUMNS = {"Kernels": count, "Moves": size, "Library calls": count, "Fallbacks": count, "Peak": size}
_forwards: dict[tuple[Path, str], Path] = {}  # the latest forward folder, by dump and name


def _replace(path: Path, text: str) -> None:
    """In one step, since the ranks of a job share the index."""
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _index_name(root: Path) -> str:
    """An index.html that is somebody else's stays as it is."""
    is_ours = not (path := root / PAGE).exists() or (path.is_file() and _SIGNATURE in path.read_bytes())
    return PAGE if is_ours else f"fusegen_{PAGE}"


def _totals(facts: Facts) -> dict[str, int]:
    report, peak = facts.report, facts.memory.peak_bytes
    moved = sum(kernel.moved_bytes for kernel in report.kernels)
    return dict(zip(_COLUMNS, (len(report.kernels), moved, len(report.library_calls), len(report.fallbacks), peak)))


def _row(folder: Path) -> Row:
    try:
        totals = json.loads((folder / TOTALS).read_bytes())
        cells = {heading: cell(int(totals[heading])) for heading, cell in _COLUMNS.items()}
    except (OSError, ValueError, LookupError, TypeError):  # an earlier version wrote none
        cells = dict.fromkeys(_COLUMNS, Cell(number=-1))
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
    if stages.role == "forward":
        _forwards[root, stages.name] = folder
    forward = _forwards.pop((root, stages.name), None) if stages.role == "backward" else None
    _replace(folder / TOTALS, json.dumps(_totals(facts), indent=1) + "\n")
    _replace(folder / PAGE, render(facts, index := _index_name(root), forward.name if forward else None))
    if forward:
        _link_to_backward(forward, folder)
    _write_index(root, index)
