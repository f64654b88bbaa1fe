"""Estimates of what a loop costs: bytes, instructions and kernel arguments."""

from collections.abc import Iterable

import torch

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr
from fusegen.ir.index import Div, Mod
from fusegen.ir.ops import cost_of
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints, Size, split_size
from fusegen.scheduler.target import Gpu

WORD_BYTES, SECTOR_BYTES, LINE_BYTES = 4, 32, 128


def buffer_bytes(buffer: Buffer, hints: Hints) -> int:
    return hints(buffer.span) * buffer.dtype.itemsize


def access_bytes(access: Expr, hints: Hints) -> int:
    """What a load or a store moves, if each element comes from memory once."""
    elements = 1
    for axis in frozenset().union(*(index.axes for index in access.indices)):
        elements *= hints(axis.extent)
    return min(elements * access.dtype.itemsize, buffer_bytes(access.buffer, hints))


def loaded_bytes(loads: Iterable[Expr], hints: Hints) -> int:
    totals: dict[Buffer, int] = {}
    for load in loads:
        totals[load.buffer] = totals.get(load.buffer, 0) + access_bytes(load, hints)
    return sum(min(total, buffer_bytes(buffer, hints)) for buffer, total in totals.items())


def traffic(loop: Loop, hints: Hints) -> int:
    return loaded_bytes(loop.loads, hints) + sum(access_bytes(store, hints) for store in loop.stores)


def instructions(nodes: Iterable[Expr]) -> int:
    return sum(cost_of(node.op) for node in nodes)


def kind_of(node: Expr) -> str:
    """The event that its instructions count as. Many casts are folded into their neighbours."""
    is_simple = node.dtype.is_floating_point and node.op in ("add", "sub", "mul", "fma", "neg", "abs")
    kinds = {"cast": "casts", "scaled_field": "scaled_fields", "random": "random_bits", "div": "quotients"}
    return "floats" if is_simple or node.op == "negative" else kinds.get(node.op, "other_arithmetic")


def is_plain_product(dtype: torch.dtype, precision: str) -> bool:
    """True if it runs without tensor cores."""
    return dtype.itemsize == WORD_BYTES and precision in ("exact", "plain")


def least_microseconds(moved_bytes: int, gpu: Gpu) -> float:
    """For a kernel that only moves these bytes, at the card's peak rate."""
    return gpu.launch_cycles / gpu.cycles_per_microsecond + moved_bytes / gpu.bytes_per_microsecond


def arguments(loop: Loop) -> set[object]:
    """What a kernel for this loop must be passed: memory, the host's numbers, and sizes that are not constants."""
    found: set[object] = {buffer.storage for buffer in (*loop.reads, *loop.writes) if buffer.device == loop.device}
    sizes: list[Size] = [axis.extent for axis in loop.axes]
    for node in loop.nodes:
        if node.op == "scalar" or (node.op in ("read", "load") and node.buffer.device != loop.device):
            found.add(node)
        if node.op == "random":
            found.add(node.args[1])
        for index in node.indices:
            for part in index.parts():
                sizes += [part.const, *(c for _, c in part.terms)]
                sizes += [atom.by for atom, _ in part.terms if isinstance(atom, Div | Mod)]
    return found | {split_size(size)[1] for size in sizes if type(size) is not int}
