"""The data that the cost model is fitted to: nests, the cards, and the times that their tilings took on each."""

import csv
import dataclasses
import json
import lzma
import zlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from fusegen.ir.buffers import Buffer, View
from fusegen.ir.expr import Expr, node
from fusegen.ir.index import Axis, Div, Index, Loaded, Mod
from fusegen.scheduler.plans import Layout, Nest, Tiling
from fusegen.scheduler.target import H100
from fusegen.scheduler.tiling.ranking import tiling_in

DATA = Path(__file__).with_name("data")
CARDS = {"H200": replace(H100, bytes_per_microsecond=4.814e6, cache_bytes=60 * 2**20), "H100": H100}
HELD_OUT = 4  # one program in so many is left out of the fit


class Case(NamedTuple):
    program: str
    number: int
    nest: Nest
    call: tuple | None = None  # of a bare product: the library's function, its arguments and its keywords

    @property
    def name(self):
        return f"{self.program}/{self.number}"

    @property
    def is_held_out(self):
        return zlib.crc32(self.program.encode()) % HELD_OUT == 0


class Timing(NamedTuple):
    case: str
    tiling: Tiling | None  # None for the library
    microseconds: float
    registers: int = 0
    shared_bytes: int = 0


def _nest(outer, inner, stores, rows, cols, layout, vector_limit, batch):
    return Nest(
        outer, inner, stores, (), 0, rows=rows, cols=cols, layout=layout, vector_limit=vector_limit, batch=batch
    )


# For each type: the fields that are saved, and what makes it of those again.
_TYPES = {
    Expr: ("op dtype args indices data", node),
    Index: ("terms const", Index),
    Nest: ("outer inner stores rows cols layout vector_limit batch", _nest),
    Buffer: ("name dtype device shape strides label previous", Buffer),
    Layout: ("value", Layout),
    **{kind: (" ".join(kind._fields), kind) for kind in (Axis, Case)},
    **{kind: (" ".join(f.name for f in dataclasses.fields(kind)), kind) for kind in (Div, Mod, Loaded, View)},
}


def encoded(case):
    """As a table in which each row is a type's name and its fields. A number in brackets refers to an earlier row."""
    rows, numbers = [], {}

    def row_of(thing):
        if isinstance(thing, torch.dtype | torch.device):
            return ["dtype", str(thing).removeprefix("torch.")] if isinstance(thing, torch.dtype) else ["device"]
        return [type(thing).__name__, *(encode(getattr(thing, name)) for name in _TYPES[type(thing)][0].split())]

    def encode(thing):
        if type(thing) in (tuple, list):
            return {type(thing).__name__: [*map(encode, thing)]}
        if type(thing) not in (*_TYPES, torch.dtype, torch.device):
            return thing
        if thing not in numbers:
            rows.append(row_of(thing))
            numbers[thing] = len(rows) - 1
        return [numbers[thing]]

    encode(case.nest.nodes)  # in order, so that the recursion stays shallow
    rows.append(row_of(case))
    return json.dumps(rows, separators=(",", ":"))


def decoded(line, device="cpu"):
    makers = {kind.__name__: make for kind, (_, make) in _TYPES.items()}
    makers |= {"dtype": vars(torch).get, "device": lambda: torch.device(device)}
    things = []

    def decode(field):
        if isinstance(field, dict):
            return tuple(map(decode, field["tuple"])) if "tuple" in field else [*map(decode, field["list"])]
        return things[field[0]] if isinstance(field, list) else field

    for kind, *fields in json.loads(line):
        things.append(makers[kind](*map(decode, fields)))
    return things[-1]


def case_lines(folder):
    path = folder / "nests.jsonl.xz"
    return lzma.decompress(path.read_bytes()).decode().splitlines() if path.exists() else []


def save_case_lines(folder, lines):
    (folder / "nests.jsonl.xz").write_bytes(lzma.compress("".join(f"{line}\n" for line in lines).encode()))


def timings_of(folder, card):
    """By case."""
    path, found = folder / f"{card}.csv", {}
    for case, taken, registers, shared, *tiling in (
        [*csv.reader(path.read_text().splitlines())][1:] if path.exists() else ()
    ):
        timing = Timing(
            case, tiling_in(map(int, tiling)) if tiling else None, float(taken), int(registers), int(shared)
        )
        found.setdefault(case, []).append(timing)
    return found


def add_timings(folder, card, timings):
    is_new = not (path := folder / f"{card}.csv").exists()
    with path.open("a") as file:
        rows = [["case", "microseconds", "registers", "shared_bytes", *Tiling._fields]] * is_new
        rows += [[t.case, f"{t.microseconds:.2f}", *t[3:], *map(int, t.tiling or ())] for t in timings]
        csv.writer(file, lineterminator="\n").writerows(rows)
