"""What the printers of all targets hand to the wrapper, and the header that describes a kernel to its reader."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from fusegen.codegen.text import Names, comment
from fusegen.ir.buffers import Buffer, View
from fusegen.ir.dtypes import short_name
from fusegen.ir.program import Origin
from fusegen.ir.sizes import Hints, Size, is_size
from fusegen.scheduler.plans import Launch, Part

NAME = "KERNEL_NAME"  # stands for the kernel's name, until equal kernels have been merged
MAX_LISTED = 12
_UNTELLING = ("to_copy", "clone", "copy", "convert_element_type", "scalar_tensor", "lift_fresh_copy")
# What users know our own ops as.
_FAMILIAR = {"norm_stats": "norm", "normalize": "norm", "softmax_stats": "log_softmax", "keep_mask": "dropout"}


class InMemory(NamedTuple):
    """A number of the host's that a kernel is passed the address of."""

    number: Any  # a View or a sympy expression
    dtype: torch.dtype


class Draw(int):
    """The number of a random draw. It is passed in, so that equal layers share their kernels."""


class Constexpr(NamedTuple):
    """A parameter that each call computes. The kernel is built once for each value."""

    name: str
    value: Size


class Parameters:
    """Names for what a function is passed, in the order of first use."""

    def __init__(self, names: Names, written: Iterable[Buffer] = ()) -> None:
        self.names, self.passed, self.written = names, dict[Any, str](), {buffer.storage for buffer in written}
        self.aligned: set[Buffer] = set()  # the inputs that must be, for a tensor descriptor or a load of words

    def _wish(self, thing: Any) -> str:
        if isinstance(thing, Buffer):
            return f"{thing.label}{'_out' * (thing in self.written)}_ptr"
        if isinstance(thing, View | Draw):
            return thing.buffer.label if isinstance(thing, View) else "draw"
        return "n" if is_size(thing) else "scalar"

    def __call__(self, thing: Any) -> str:
        if thing not in self.passed:
            self.passed[thing] = thing.name if isinstance(thing, Constexpr) else self.names.fresh(self._wish(thing))
        return self.passed[thing]

    def ordered(self) -> list[Any]:
        return sorted(self.passed, key=lambda thing: (not isinstance(thing, Buffer), isinstance(thing, Constexpr)))


class Printed(NamedTuple):
    """A kernel's source, and how to launch it."""

    code: str  # without the header
    arguments: tuple[Any, ...]  # Buffers, Views of one number on the host, sizes, and InMemory
    suffix: str = ".py"
    comment_marker: str = "#"
    # The code with its local names numbered. Kernels are merged if this, or else the code, is equal.
    canonical: str = ""
    columns: tuple[Any, ...] = ()  # the numbers that it finds in its table


def example_arguments(launch: Launch, printed: Printed, hints: Hints) -> tuple[int, ...]:
    """A number for each of the kernel's parameters, at the example's sizes and with every address aligned."""
    own = tuple(hints(argument) if is_size(argument) else 0 for argument in printed.arguments)
    return (0, 0, *own, 2 ** len(launch.table.buffers) - 1) if launch.table else own


def short_op(origin: Origin) -> str:
    parts = origin.op.split(".")
    return parts[min(1, len(parts) - 1)].strip("_").removeprefix("foreach_").removeprefix("native_")


def name_stem(launch: Launch) -> str:
    """A kernel's name, from its first two and its last ops. Copies and casts are skipped."""
    ops = list(dict.fromkeys(_FAMILIAR.get(op, op) for op in map(short_op, launch.origins)))
    telling = [op for op in ops if op not in _UNTELLING] or ops
    words = dict.fromkeys(word for op in (*telling[:2], *telling[-1:]) for word in op.split("_"))
    prefix = ["foreach"] if launch.table else []
    suffix = ["partial"] if any(part.nest.col_span for part in launch.parts) else []
    return "_".join([*prefix, *words, *suffix])[:60].lower()


def describe(part: Part) -> str:
    nest = part.nest
    if nest.rows.extent == 1:
        return f"{part.strategy} over {nest.cols.extent} elements"
    return f"{part.strategy} over {nest.rows.extent} x {nest.cols.extent}"


def _some(items: Sequence[str]) -> list[str]:
    extra = len(items) - MAX_LISTED
    return [*items[:MAX_LISTED], f"and {extra} more"] if extra > 0 else list(items)


def _tensors(buffers: Sequence[Buffer]) -> str:
    return "; ".join(_some([f"{b.storage.name} {short_name(b.dtype)}{list(b.shape)}" for b in buffers]))


def header(launch: Launch, moved_bytes: int, marker: str = "#") -> list[str]:
    origins = launch.origins
    places = list(dict.fromkeys(f"{o.file}:{o.line}: {o.code}" for o in origins if o.file))
    facts = [
        f"Ops: {', '.join(dict.fromkeys(origin.op for origin in origins))}",
        *(f"From: {place}" for place in _some(places)),
        *([f"Reads: {_tensors(launch.reads)}"] if launch.reads else []),
        f"Writes: {_tensors(launch.writes)}",
        f"Plan: {'; '.join(_some(list(dict.fromkeys(map(describe, launch.parts)))))}",
        *([f"Packed: {launch.note}"] if launch.note else []),
        f"Moves: {moved_bytes:,} bytes",
    ]
    return [line for fact in facts for line in comment(fact, marker)]
