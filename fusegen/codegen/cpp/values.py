"""Prints expressions and indices. Every value is a vector; an index is a scalar, that of lane 0, wherever it can be."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusegen.codegen.cpp import spelling
from fusegen.codegen.cpp.spelling import add_call, vector_name
from fusegen.codegen.expressions import ATOM, MAX_INLINE, PRODUCT, SUM, Code, Printer, call, label_of, prefix, size_code
from fusegen.codegen.kernels import Draw, Parameters
from fusegen.codegen.text import Lines
from fusegen.ir.dtypes import NARROW_FLOATS
from fusegen.ir.expr import Expr, atoms_of, walk
from fusegen.ir.index import Index, Loaded, index_of
from fusegen.ir.kernel.statements import Kernel
from fusegen.ir.sizes import Size, is_size
from fusegen.scheduler.kernels.lanes import Lanes, run_length

ALL = Code("fg::all")


def spelled_out(size: Size, parameter: Callable[[Any], str]) -> Code:
    """Sums and products of sizes are worked out in the kernel."""

    def of_core(core: Any) -> Code:
        if not ((core.is_Add or core.is_Mul) and all(map(is_size, core.args))):
            return Code(parameter(core))
        operator, binds = ("+", SUM) if core.is_Add else ("*", PRODUCT)
        parts = (size_code(int(arg) if arg.is_Integer else arg, of_core) for arg in core.args)
        return Code(f" {operator} ".join(part.within(binds) for part in parts), binds=binds)

    return size_code(size, of_core)


class ValuePrinter(Printer):
    namespace, on_positions, operators = "fg::", spelling.ON_POSITIONS, spelling.INFIX

    def __init__(self, kernel: Kernel, lines: Lines, parameters: Parameters, index_type: torch.dtype) -> None:
        super().__init__(kernel, lines, parameters)
        self.axis, self.index_type = kernel.order[0], index_type  # the type is that of indices which need a lane each
        self.lanes = Lanes(kernel.nodes, self.axis, run_length(kernel.nodes, self.axis))
        self.active = ALL  # the lanes that lie inside the tensor
        self.streams: dict[Expr, str] = {}  # by draw of random bits: the batch that serves it
        self.staged: dict[Expr, Code] = {}  # by load: where a transposed copy has its elements

    def declare(self, type_: str, wish: str, code: Code) -> Code:
        name = self.fresh(wish)
        self.lines.add(f"{type_} {name} = {code.text};")
        return Code(name)

    def named(self, type_: str, wish: str, code: Code) -> Code:
        return code if code.text.isidentifier() or code.text.isdigit() else self.declare(type_, wish, code)

    def kept(self, node: Expr, code: Code, is_shared: bool) -> Code:
        is_named = (
            is_shared or len(code.text) > MAX_INLINE * (1 + (node.op == "cast")) or node.op in ("load", "checked")
        )
        return self.named(vector_name(node.dtype), label_of(node), code) if is_named else code

    def hoist(self, roots: Sequence[Expr], lanes: Lanes) -> None:
        """Work out here, ahead of a sweep, whatever is the same for all its lanes."""
        inside = [node for node in walk(roots, self.known) if node in lanes.varying or node in roots]
        for source in dict.fromkeys(source for node in inside for source in node.inputs):
            if source not in lanes.varying and source.op != "const":
                self.known[source] = self.kept(source, self.value(source), is_shared=True)
        for atom in atoms_of(inside):
            if lanes.atom_step(atom) == 0:
                self.atom(atom)

    # Indices

    def size(self, size: Size) -> Code:
        return spelled_out(size, self.parameter)

    def coordinate(self, atom: Any) -> Code:
        """In lane 0."""
        if isinstance(atom, Loaded):
            return self.named("Index", "coord", Code(f"{self.value(atom.value).within(ATOM)}[0]"))
        dividend = self.index(atom.index) if atom.index.is_at_least(0) else call("Index", self.index(atom.index))
        return self.named("Index", "coord", self.divided(atom, dividend))

    def _atom_in_lanes(self, atom: Any) -> Code:
        if (key := ("lanes", atom)) not in self.known:
            if isinstance(atom, Loaded):
                code = spelling.converted(self.value(atom.value), atom.value.dtype, self.index_type)
            else:
                code = self.divided(atom, self.index_in_lanes(atom.index))
            self.known[key] = self.named(vector_name(self.index_type), "coords", code)
        return self.known[key]

    def index_in_lanes(self, index: Index) -> Code:
        uneven = [term for term in index.terms if self.lanes.atom_step(term[0]) is None]
        even = Index(tuple(term for term in index.terms if term not in uneven), index.const)
        terms = [(self._atom_in_lanes(atom), step) for atom, step in uneven]
        if (step := self.lanes.step(even)) != 0:
            ramp = f"fg::ramp<{spelling.lane_name(self.index_type)}>"
            terms.append((call(ramp, self.index(even), *[self.size(step)] * (step != 1)), 1))
        elif even != index_of(0) or not terms:
            terms.append((call(vector_name(self.index_type), self.index(even)), 1))
        return self.sum(terms)

    def print_index(self, node: Expr, dtype: torch.dtype = torch.int64) -> Code:
        if self.lanes.step(index := node.indices[0]) == 0:
            return self._spread(self.index(index), dtype)
        return spelling.converted(self.index_in_lanes(index), self.index_type, dtype)

    def print_negative(self, node: Expr) -> Code:
        left, right = Index(node.indices[0].terms), self.size(-node.indices[0].const)
        if self.lanes.step(left) == 0:
            return self._spread(self.op("lt", self.index(left), right), torch.bool)
        return self.op("lt", self.index_in_lanes(left), right)

    # Memory

    def address(self, node: Expr, offset: Index | None = None) -> Code:
        """Of lane 0's element, unless another offset is given."""
        pointer, offset = Code(self.parameter(node.buffer.storage)), offset or node.indices[0]
        return pointer if offset == index_of(0) else self.op("add", pointer, self.index(offset))

    def _places(self, node: Expr) -> tuple[Code, Code]:
        """An address for all lanes, and each one's offset from it. Accesses with equal offsets can then share work."""
        own = Index(tuple(term for term in node.indices[0].terms if self.lanes.atom_step(term[0]) != 0))
        return self.address(node, node.indices[0] - own), self.index_in_lanes(own)

    def _active(self, node: Expr) -> Code:
        """The lanes that lie inside the tensor, and for which the node's own mask holds."""
        if node.mask is None:
            return self.active
        own = self.value(node.mask)
        return own if self.active is ALL else self.op("and", self.active, own)

    def print_load(self, node: Expr) -> Code:
        step, active = self.lanes.step(node.indices[0]), self._active(node)
        if node in self.staged:
            return call("fg::load", self.staged[node], ALL)
        if step is None:
            return call("fg::gather", *self._places(node), active)
        if step == 0:
            return call("fg::broadcast", self.address(node), *[active] * (node.mask is not None))
        return call("fg::load", self.address(node), *[self.size(step)] * (step != 1), active)

    def store(self, node: Expr) -> None:
        value, active, mode = self.value(node.args[0]), self._active(node), node.data[1]
        step = self.lanes.step(node.indices[0])
        if step == 1 and mode:
            address = self.named("auto*", "target", self.address(node))
            merged = call(f"fg::by_{mode}", call("fg::load", address, active), value)
            name, args = "store", [address, merged, active]
        elif step is not None and step != 0 and not mode:
            name, args = "store", [self.address(node), *[self.size(step)] * (step != 1), value, active]
        elif self.lanes.axis not in node.axes and not mode and node.mask is None:
            name, args = "store_one", [self.address(node), value]
        else:
            if self.lanes.axis not in node.axes:
                active = self.op("and", Code("First{1}"), active)
            name, args = "scatter", [*self._places(node), value, active]
            args += [Code(f"fg::by_{mode}")] if mode else []
        add_call(self.lines, f"fg::{name}(", [arg.text for arg in args], ");")

    def print_checked(self, node: Expr) -> Code:
        extent = self.size(node.indices[0].const)
        fault = ["fg::VALUE_OUT_OF_RANGE"] if node.data else []
        return call("fg::checked", self.known[node.args[0]], extent, self._active(node), *fault)

    # Arithmetic

    @staticmethod
    def _spread(scalar: Code, dtype: torch.dtype) -> Code:
        if dtype is torch.bool:
            return Code(f"Mask({scalar.text} ? -1 : 0)")
        wide = dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32
        return spelling.converted(call(vector_name(wide), scalar), wide, dtype)

    def print_const(self, node: Expr) -> Code:
        return spelling.constant(node.data, node.dtype)

    def print_spread(self, node: Expr) -> Code:
        return self.known[node.args[0]]

    def print_fill(self, node: Expr) -> Code:
        return call("fg::where", self.active, *self.values(node.args))

    def print_scalar(self, node: Expr) -> Code:
        return self._spread(Code(self.parameter(node.data)), node.dtype)

    def print_bitcast(self, node: Expr) -> Code:
        return spelling.reinterpreted(self.known[node.args[0]], node.args[0].dtype, node.dtype)

    def print_random(self, node: Expr) -> Code:
        seed, draw = self.known[node.args[0]], self._spread(Code(self.parameter(Draw(node.args[1].data))), torch.int32)
        if node in self.streams:
            return call(f"{self.streams[node]}.at", seed, draw, self.index(node.indices[0]))
        return call("fg::random_bits", seed, draw, self.index_in_lanes(node.indices[0]))

    def print_cast(self, node: Expr) -> Code:
        source = node.args[0]
        is_inline = not self.known[source].text.isidentifier()
        if source.op == "index" and is_inline:
            return self.print_index(source, node.dtype)
        if source.op == "cast" and source.dtype in NARROW_FLOATS and is_inline and source.args[0] in self.known:
            wide = source.args[0]
            is_exact = wide.op == "cast" and wide.args[0].dtype is torch.bool
            rounded = call(f"fg::rounded<{spelling.type_name(source.dtype)}>", self.known[wide])
            return self.known[wide] if is_exact else rounded
        return spelling.converted(self.known[source], source.dtype, node.dtype)

    def print_scalar_op(self, node: Expr) -> Code:
        op, args, dtype = node.op, node.args, node.args[-1].dtype
        if dtype is torch.bool:  # a true lane is -1, which turns the order around
            op, args = spelling.ON_MASKS.get(op, op), args[::-1] if op in ("lt", "le") else args
        codes = [self.known[arg] for arg in args]
        if op in ("int_div", "int_rem") and not (args[1].op == "const" and args[1].data > 0):
            code = call(f"fg::{op}", *codes, self.active)
        elif op in spelling.INFIX:
            if any(arg.op != "const" for arg in args):
                codes = [spelling.literal(a.data, dtype) if a.op == "const" else c for a, c in zip(args, codes)]
            code = self.op(op, *codes)
        elif op in spelling.PREFIX:
            code = prefix(spelling.PREFIX[op], codes[0])
        else:
            code = call(f"fg::{op}", *codes)
        overflows = op in spelling.MAY_OVERFLOW and dtype.itemsize < 4 and dtype is not torch.bool
        return spelling.wrapped(code, dtype) if overflows else code
