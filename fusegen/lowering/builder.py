"""The builder collects the buffers and operations of one graph. Lowerings work through it."""

import keyword
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fusegen.ir.buffers import Buffer, axes_of, coords_of, dense_buffer
from fusegen.ir.combiners import identity
from fusegen.ir.expr import Expr, combine, node, rewrite, store, walk
from fusegen.ir.index import Axis, Index
from fusegen.ir.program import Loop, Operation, Origin, Program
from fusegen.ir.sizes import Hints, Size, contiguous_strides
from fusegen.lowering.values import Spec, Value

# Names that the wrapper uses for itself.
_RESERVED = {"args", "call", "constants", "kernels", "math", "operator", "runtime", "stream", "torch", "view"}
_RESERVED |= {"loaded", "numbers_of"}
_RESERVED |= {"abs", "float", "int", "max", "min", "round", "complex", "empty_cpu", "empty_cuda", *keyword.kwlist}


class Support(NamedTuple):
    generates_for: Callable[[torch.device, torch.dtype], bool]  # ops on other tensors stay with ATen
    runs_triton: Callable[[torch.device], bool]
    uses_tf32: Callable[[torch.device], bool]
    generates_products: bool
    generates_attention: bool = True  # or else its ops run in ATen, with the scores in memory
    plan_step: Callable[[Program], Program | None] = lambda _: None  # as nests, if one launch should take all steps
    convolves_in_tf32: Callable[[torch.device], bool] = lambda _: False


@dataclass(frozen=True, eq=False)
class Window(Buffer):
    """Part of a buffer, which a scatter can write to as if it were a buffer itself."""

    whole: Any = None  # the Buffer
    view: Any = None  # the Value that reads this part of it

    def offset(self, coords: Sequence[Index]) -> Index:
        return self.whole.offset(self.view.at(coords).indices)


class Builder:
    def __init__(self, hints: Hints, support: Support) -> None:
        self.hints, self.support = hints, support
        self.generates_for, self.runs_triton, self.uses_tf32, self.generates_products = support[:4]
        self.generates_attention = support.generates_attention
        self.operations: list[Operation] = []
        self.fences = 0
        self.successor: dict[Buffer, Buffer] = {}
        self.computed: dict[Buffer, Expr] = {}  # those that a formula fills, with their elements
        self.scored: set[Buffer] = set()  # those of them that come from attention's scores
        self.returned: set[Buffer] = set()  # and those that the graph returns
        self.batch_sums: dict[Buffer, Expr] = {}  # of scores' gradients, with their elements
        self.checked: dict[Expr, Expr] = {}  # positions that a loop has checked and stored, with their reads
        self.orders: dict[Buffer, Buffer] = {}  # for a vector of positions: the order that sorts it
        self.in_flight: dict[Buffer, tuple[Buffer, ...]] = {}  # by a collective's result: the inputs that it holds
        self._taken = set(_RESERVED)
        self._suffixes: dict[str, int] = {}
        # Of the node that is being lowered:
        self.origin = Origin("", "")
        self.variable = ""  # that the user's line assigns its result to
        self.out: Any = None  # a Spec, or Specs nested as the results are
        self.devices: dict[Value, torch.device] = {}  # of the arguments
        self.spare: dict[Value, Buffer] = {}  # dead arguments, whose buffers may be overwritten
        self.base: tuple[Buffer, Spec] | None = None  # the memory under the first argument
        self.step: Program | None = None  # of a recurrence

    @property
    def device(self) -> torch.device:
        out = self.out
        while not isinstance(out, Spec):
            out = next(item for item in out if item is not None)
        return out.device

    def unique_name(self, wish: str) -> str:
        stem = name = re.sub(r"[^A-Za-z0-9_]", "_", wish).strip("_") or "buffer"
        if not stem[0].isalpha() or re.fullmatch(r"(s|u|zu?f)\d+", stem):  # the latter are the names of symbols
            stem = name = f"t_{stem}"
        stem = label_of(stem)
        while name in self._taken:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name

    def new_buffer(self, spec: Spec, name: str = "", label: str = "", **fields: Any) -> Buffer:
        name = self.unique_name(name or self.variable or self.origin.node)
        return Buffer(name, spec.dtype, spec.device, spec.shape, spec.strides, label or label_of(name), **fields)

    def result_buffer(self, spec: Spec) -> Buffer:
        """A buffer to fill, in eager's layout unless elements would share memory there."""
        overlaps = any(stride == 0 and extent != 1 for extent, stride in zip(spec.shape, spec.strides, strict=True))
        return self.new_buffer(spec._replace(strides=contiguous_strides(spec.shape)) if overlaps else spec)

    def temporary(self, shape: Sequence[Size], dtype: torch.dtype, label: str = "") -> Buffer:
        name = self.unique_name(f"{self.origin.node}_{label or 'part'}")
        return dense_buffer(name, dtype, self.device, shape, label or label_of(self.origin.node))

    def next_version(self, buffer: Buffer) -> Buffer:
        self.successor[buffer] = buffer.next_version(self.unique_name(buffer.storage.name))
        return self.successor[buffer]

    def latest(self, buffer: Buffer) -> Buffer:
        while buffer in self.successor:
            buffer = self.successor[buffer]
        return buffer

    def emit(self, outer: Sequence[Axis], inner: Sequence[Axis], stores: Sequence[Expr], **flags: bool) -> None:
        if any(axis.extent == 0 for axis in outer):
            outer, inner = [Axis(0, 0)], []
            stores = [store(s.buffer, Index(), identity("sum", [s])[0]) for s in stores]
        outer, inner = ([axis for axis in axes if axis.extent != 1] for axes in (outer, inner))
        position = len(self.operations)
        loop = Loop(tuple(outer), tuple(inner), tuple(stores), (self.origin,), position, self.fences, **flags)
        self.operations.append(loop)

    def fill(self, buffer: Buffer, value: Value, **flags: bool) -> Value:
        """Emit a loop that sets every element of the buffer."""
        element = value.broadcast(buffer.shape).expr.to(buffer.dtype)
        self.emit(axes_of(buffer.shape), (), [store(buffer, buffer.offset(coords_of(buffer.shape)), element)], **flags)
        return Value.of(buffer)

    def define(self, value: Value, spec: Spec | None = None, label: str = "") -> Buffer:
        """Give a value a buffer. The scheduler decides whether it is ever stored."""
        buffer = self.result_buffer(spec) if spec else self.temporary(value.shape, value.dtype, label)
        self.fill(buffer, value, inlinable=True)
        self.computed[buffer] = value.broadcast(buffer.shape).expr.to(buffer.dtype)
        if self.is_scored(value.expr):
            self.scored.add(buffer)
        return buffer

    def is_scored(self, element: Expr) -> bool:
        return bool(self.scored) and any(n.op == "read" and n.buffer in self.scored for n in walk([element]))

    def named(self, value: Value, label: str = "") -> Value:
        """The same value in a loop of its own, so that the scheduler may compute it once and store it."""
        return Value.of(self.define(value, label=label))

    def reduce(
        self, combiner: str, state: Sequence[Value], dims: Sequence[int], labels: Sequence[str] = ()
    ) -> tuple[Value, ...]:
        """Merge the elements' states along `dims`, which remain with size 1. The first part has the full shape."""
        shape = state[0].shape
        kept = tuple(1 if dim in dims else extent for dim, extent in enumerate(shape))
        elements = [part.broadcast(shape).expr for part in state]
        inner = [axis for dim, axis in enumerate(axes_of(shape)) if dim in dims and axis.extent != 1]
        if not inner or any(axis.extent == 0 for axis in inner):
            results = tuple(Value(kept, part) for part in (identity(combiner, elements) if inner else elements))
        else:
            parts = combine("reduce", combiner, elements, inner)
            results = self._store_parts(parts, kept, axes_of(kept), inner, labels or [combiner] * len(parts))
        if combiner == "sum" and results[0].dtype.is_floating_point:
            # Eager's sums start from +0.0, so none is -0.0. A tree of additions has no such start.
            return (results[0].map(lambda total: total + 0.0),)
        return results

    def scan(self, combiner: str, state: Sequence[Value], dim: int) -> tuple[Value, ...]:
        """The running merge of the elements' states along `dim`."""
        shape = state[0].shape
        if not shape or shape[dim] == 1 or 0 in shape:
            return tuple(part.broadcast(shape) for part in state)
        outer = list(axes_of(shape))
        inner = [outer.pop(dim)]
        parts = combine("scan", combiner, [part.broadcast(shape).expr for part in state], inner)
        return self._store_parts(parts, shape, outer, inner, ["running"] * len(parts))

    def _store_parts(
        self,
        parts: Sequence[Expr],
        shape: Sequence[Size],
        outer: Sequence[Axis],
        inner: Sequence[Axis],
        labels: Sequence[str],
    ) -> tuple[Value, ...]:
        buffers = [self.temporary(shape, part.dtype, label) for part, label in zip(parts, labels, strict=True)]
        stores = [store(b, b.offset(coords_of(shape)), part) for b, part in zip(buffers, parts, strict=True)]
        self.emit(outer, inner, stores)
        return tuple(Value.of(buffer) for buffer in buffers)

    def writable(self, value: Value, spec: Spec | None = None) -> Buffer:
        """A buffer that holds the value, in the result's layout, and may be overwritten."""
        spec = spec or self.out
        spare = self.spare.get(value)
        if spare and (spare.shape, spare.strides, spare.dtype) == spec[:3]:
            return spare
        copy = self.result_buffer(spec)
        self.fill(copy, value)
        return copy

    def scatter(
        self,
        target: Buffer,
        offset: Index,
        source: Value,
        mask: Expr | None = None,
        mode: str | None = None,
        may_collide: bool = True,
    ) -> Buffer:
        """Write each element of `source` at its offset in the target, and return the target's next version."""
        if isinstance(target, Window):
            return replace(target, whole=self.scatter(target.whole, offset, source, mask, mode, may_collide))
        version, axes, value = self.next_version(target), axes_of(source.shape), source.expr.to(target.dtype)
        order_matters = mode == "sum" and value.dtype.is_floating_point if mode else value.op != "const"
        is_ordered = may_collide and order_matters and bool(offset.values) and 0 not in source.shape
        written = store(version, offset, value, mask, mode, axes if mode else ())
        self.emit(axes, (), [written], is_ordered=is_ordered and torch.are_deterministic_algorithms_enabled())
        return version

    def current(self, value: Value) -> Value:
        """The value as it reads after the writes in place that have been lowered so far."""
        if not self.successor:
            return value

        def refresh(old: Expr) -> Expr | None:
            if old.op in ("read", "load") and old.buffer in self.successor:
                return node(old.op, old.dtype, old.args, old.indices, self.latest(old.buffer))
            return None

        return Value(value.shape, rewrite([value.expr], refresh)[0])


def label_of(name: str) -> str:
    return re.sub(r"(_\d+)+$", "", name)
