"""Prints expressions and indices. Every value is a vector; an index is a scalar, that of lane 0, wherever it can be."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusegen.codegen.cpp import spelling
from fusegen.codegen.cpp.spelling import BITS, add_call, vector_name
from fusegen.codegen.expressions import (
    ATOM,
    MAX_INLINE,
    PRODUCT,
    SUM,
    BaseEmitter,
    Code,
    call,
    infix,
    label_of,
    prefix,
    size_code,
)
from fusegen.codegen.kernels import Parameters
from fusegen.codegen.text import Lines
from fusegen.ir.dtypes import NARROW_FLOATS
from fusegen.ir.expr import Expr, atoms_of, walk
from fusegen.ir.index import Atom, Axis, Index, Loaded, index_of
from fusegen.ir.ops import OPS
from fusegen.ir.sizes import Size, is_size
from fusegen.scheduler.kernels.lanes import Lanes

ALL = Code("fg::all")


@dataclass(frozen=True)
class Scope:
    """A block of the kernel in which some coordinates and values are known."""

    known: ChainMap[Any, Code] = field(default_factory=ChainMap)  # by expression, by atom, and by axis id
    lanes: Code = ALL  # those that lie inside the tensor

    def child(self, **changes: Any) -> Scope:
        return replace(self, known=self.known.new_child(), **changes)


def spelled_out(size: Size, parameter: Callable[[Any], str]) -> Code:
    """Sums and products of sizes are worked out in the kernel."""

    def of_core(core: Any) -> Code:
        if not ((core.is_Add or core.is_Mul) and all(map(is_size, core.args))):
            return Code(parameter(core))
        operator, binds = ("+", SUM) if core.is_Add else ("*", PRODUCT)
        parts = (size_code(int(arg) if arg.is_Integer else arg, of_core) for arg in core.args)
        return Code(f" {operator} ".join(part.within(binds) for part in parts), binds=binds)

    return size_code(size, of_core)


class Emitter(BaseEmitter):
    namespace, quotient = "fg::", "/"

    def __init__(
        self, lines: Lines, parameters: Parameters, nodes: Sequence[Expr], lanes: Lanes, index_type: torch.dtype
    ) -> None:
        super().__init__(lines, parameters, nodes)
        self.lanes, self.index_type = lanes, index_type  # the type is that of indices which need a lane each
        self.streams: dict[Expr, str] = {}  # by draw of random bits: the batch that serves it
        self.staged: dict[Expr, Code] = {}  # by load: where a transposed copy has its elements
        self._printers: dict[str, Callable[[Expr, Scope], Code]] = {
            "const": lambda node, _: spelling.constant(node.data, node.dtype),
            "scalar": self._scalar,
            "index": lambda node, scope: self._position(node.indices[0], node.dtype, scope),
            "negative": self._negative,
            "load": self._load,
            "checked": self._checked,
            "random": self._random,
            "cast": self._cast,
            "spread": lambda node, scope: scope.known[node.args[0]],
            "fill": lambda node, scope: call("fg::where", scope.lanes, *(scope.known[arg] for arg in node.args)),
            "bitcast": self._bitcast,
        }

    def declare(self, type_: str, wish: str, code: Code) -> Code:
        name = self.names.fresh(wish)
        self.lines.add(f"{type_} {name} = {code.text};")
        return Code(name)

    def named(self, type_: str, wish: str, code: Code) -> Code:
        return code if code.text.isidentifier() or code.text.isdigit() else self.declare(type_, wish, code)

    def values(self, roots: Sequence[Expr], scope: Scope) -> list[Code]:
        nodes = walk(roots, scope.known)
        local = Counter(source for node in nodes for source in node.inputs)
        for node in nodes:
            code = self._printers.get(node.op, self._apply)(node, scope)
            is_named = max(local[node], self.uses[node]) > 1 or len(code.text) > MAX_INLINE * (1 + (node.op == "cast"))
            if node.op in ("load", "checked") or (is_named and node.op != "const"):
                code = self.named(vector_name(node.dtype), label_of(node), code)
            scope.known[node] = code
        return [scope.known[root] for root in roots]

    def value(self, root: Expr, scope: Scope) -> Code:
        return self.values([root], scope)[0]

    def hoist(self, roots: Sequence[Expr], scope: Scope, lanes: Lanes) -> None:
        """Work out here, ahead of a sweep, whatever is the same for all its lanes."""
        inside = [node for node in walk(roots, scope.known) if node in lanes.varying or node in roots]
        for source in dict.fromkeys(source for node in inside for source in node.inputs):
            if source not in lanes.varying and source.op != "const":
                scope.known[source] = self.named(vector_name(source.dtype), label_of(source), self.value(source, scope))
        for atom in atoms_of(inside):
            if lanes.atom_step(atom) == 0:
                self._atom(atom, scope)

    # Indices

    def size(self, size: Size) -> Code:
        return spelled_out(size, self.parameter)

    def _atom(self, atom: Atom, scope: Scope) -> Code:
        if isinstance(atom, Axis):
            return scope.known[atom.id]
        if atom not in scope.known:
            if isinstance(atom, Loaded):
                code = Code(f"{self.value(atom.value, scope).within(ATOM)}[0]")
            else:
                dividend = self.index(atom.index, scope)
                code = self.divided(atom, dividend if atom.index.is_at_least(0) else call("Index", dividend))
            scope.known[atom] = self.named("Index", "coord", code)
        return scope.known[atom]

    def index(self, index: Index, scope: Scope) -> Code:
        """Its value in lane 0."""
        return self.sum(index.terms, index.const, lambda atom: self._atom(atom, scope))

    def _atom_in_lanes(self, atom: Any, scope: Scope) -> Code:
        if (key := ("lanes", atom)) not in scope.known:
            if isinstance(atom, Loaded):
                code = spelling.converted(self.value(atom.value, scope), atom.value.dtype, self.index_type)
            else:
                code = self.divided(atom, self.index_in_lanes(atom.index, scope))
            scope.known[key] = self.named(vector_name(self.index_type), "coords", code)
        return scope.known[key]

    def index_in_lanes(self, index: Index, scope: Scope) -> Code:
        uneven = [term for term in index.terms if self.lanes.atom_step(term[0]) is None]
        even = Index(tuple(term for term in index.terms if term not in uneven), index.const)
        terms = [(self._atom_in_lanes(atom, scope), step) for atom, step in uneven]
        if (step := self.lanes.step(even)) != 0:
            ramp = f"fg::ramp<{spelling.lane_name(self.index_type)}>"
            terms.append((call(ramp, self.index(even, scope), *[self.size(step)] * (step != 1)), 1))
        elif even != index_of(0) or not terms:
            terms.append((call(vector_name(self.index_type), self.index(even, scope)), 1))
        return self.sum(terms, 0, lambda code: code)

    def _position(self, index: Index, dtype: torch.dtype, scope: Scope) -> Code:
        if self.lanes.step(index) == 0:
            return self._spread(self.index(index, scope), dtype)
        return spelling.converted(self.index_in_lanes(index, scope), self.index_type, dtype)

    def _negative(self, node: Expr, scope: Scope) -> Code:
        left, right = Index(node.indices[0].terms), self.size(-node.indices[0].const)
        if self.lanes.step(left) == 0:
            return self._spread(infix(self.index(left, scope), "<", right, BITS), torch.bool)
        return infix(self.index_in_lanes(left, scope), "<", right, BITS)

    # Memory

    def _plus(self, node: Expr, offset: Index, scope: Scope) -> Code:
        pointer = Code(self.parameter(node.buffer.storage))
        return pointer if offset == index_of(0) else infix(pointer, "+", self.index(offset, scope), SUM)

    def address(self, node: Expr, scope: Scope) -> Code:
        """Of lane 0's element."""
        return self._plus(node, node.indices[0], scope)

    def _places(self, node: Expr, scope: Scope) -> tuple[Code, Code]:
        """An address for all lanes, and each one's offset from it. Accesses with equal offsets can then share work."""
        own = Index(tuple(term for term in node.indices[0].terms if self.lanes.atom_step(term[0]) != 0))
        return self._plus(node, node.indices[0] - own, scope), self.index_in_lanes(own, scope)

    def _active(self, node: Expr, scope: Scope) -> Code:
        """The lanes that lie inside the tensor, and for which the node's own mask holds."""
        if node.mask is None:
            return scope.lanes
        own = self.value(node.mask, scope)
        return own if scope.lanes is ALL else infix(scope.lanes, "&", own, BITS)

    def _load(self, node: Expr, scope: Scope) -> Code:
        step, active = self.lanes.step(node.indices[0]), self._active(node, scope)
        if node in self.staged:
            return call("fg::load", self.staged[node], ALL)
        if step is None:
            return call("fg::gather", *self._places(node, scope), active)
        if step == 0:
            return call("fg::broadcast", self.address(node, scope), *[active] * (node.mask is not None))
        return call("fg::load", self.address(node, scope), *[self.size(step)] * (step != 1), active)

    def store(self, node: Expr, scope: Scope) -> None:
        value, active, mode = self.value(node.args[0], scope), self._active(node, scope), node.data[1]
        step = self.lanes.step(node.indices[0])
        if step == 1 and mode:
            address = self.named("auto*", "target", self.address(node, scope))
            merged = call(f"fg::by_{mode}", call("fg::load", address, active), value)
            name, args = "store", [address, merged, active]
        elif step is not None and step != 0 and not mode:
            name, args = "store", [self.address(node, scope), *[self.size(step)] * (step != 1), value, active]
        elif self.lanes.axis not in node.axes and not mode and node.mask is None:
            name, args = "store_one", [self.address(node, scope), value]
        else:
            if self.lanes.axis not in node.axes:
                active = infix(Code("First{1}"), "&", active, BITS)
            name, args = "scatter", [*self._places(node, scope), value, active]
            args += [Code(f"fg::by_{mode}")] if mode else []
        add_call(self.lines, f"fg::{name}(", [arg.text for arg in args], ");")

    def _checked(self, node: Expr, scope: Scope) -> Code:
        extent = self.size(node.indices[0].const)
        fault = ["fg::VALUE_OUT_OF_RANGE"] if node.data else []
        return call("fg::checked", scope.known[node.args[0]], extent, self._active(node, scope), *fault)

    # Arithmetic

    @staticmethod
    def _spread(scalar: Code, dtype: torch.dtype) -> Code:
        if dtype is torch.bool:
            return Code(f"Mask({scalar.text} ? -1 : 0)")
        wide = dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32
        return spelling.converted(call(vector_name(wide), scalar), wide, dtype)

    def _scalar(self, node: Expr, scope: Scope) -> Code:
        return self._spread(Code(self.parameter(node.data)), node.dtype)

    def _bitcast(self, node: Expr, scope: Scope) -> Code:
        return spelling.reinterpreted(scope.known[node.args[0]], node.args[0].dtype, node.dtype)

    def _random(self, node: Expr, scope: Scope) -> Code:
        seed, draw = (scope.known[arg] for arg in node.args)
        if node in self.streams:
            return call(f"{self.streams[node]}.at", seed, draw, self.index(node.indices[0], scope))
        return call("fg::random_bits", seed, draw, self.index_in_lanes(node.indices[0], scope))

    def _cast(self, node: Expr, scope: Scope) -> Code:
        source = node.args[0]
        is_inline = not scope.known[source].text.isidentifier()
        if source.op == "index" and is_inline:
            return self._position(source.indices[0], node.dtype, scope)
        if source.op == "cast" and source.dtype in NARROW_FLOATS and is_inline and source.args[0] in scope.known:
            wide = source.args[0]
            is_exact = wide.op == "cast" and wide.args[0].dtype is torch.bool
            rounded = call(f"fg::rounded<{spelling.type_name(source.dtype)}>", scope.known[wide])
            return scope.known[wide] if is_exact else rounded
        return spelling.converted(scope.known[source], source.dtype, node.dtype)

    def _apply(self, node: Expr, scope: Scope) -> Code:
        op, args, dtype = node.op, node.args, node.args[-1].dtype
        if dtype is torch.bool:  # a true lane is -1, which turns the order around
            op, args = spelling.ON_MASKS.get(op, op), args[::-1] if op in ("lt", "le") else args
        codes = [scope.known[arg] for arg in args]
        if op in ("int_div", "int_rem") and not (args[1].op == "const" and args[1].data > 0):
            code = call(f"fg::{op}", *codes, scope.lanes)
        elif op in spelling.INFIX:
            if any(arg.op != "const" for arg in args):
                codes = [spelling.literal(a.data, dtype) if a.op == "const" else c for a, c in zip(args, codes)]
            symbol, binds = spelling.INFIX[op]
            code = infix(codes[0], symbol, codes[1], binds)
        elif op in spelling.PREFIX:
            code = prefix(spelling.PREFIX[op], codes[0])
        else:
            assert op in OPS, op
            code = call(f"fg::{op}", *codes)
        overflows = op in spelling.MAY_OVERFLOW and dtype.itemsize < 4 and dtype is not torch.bool
        return spelling.wrapped(code, dtype) if overflows else code
