"""What the printers of all targets share: pieces of code, and how they spell sizes, indices and shared values."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fusegen.codegen.kernels import Parameters
from fusegen.codegen.text import Lines
from fusegen.ir.expr import Expr, as_index, walk
from fusegen.ir.index import Atom, Axis, Div, Index, Mod
from fusegen.ir.kernel.statements import Kernel
from fusegen.ir.sizes import Size, split_size

COMPARE, OR, XOR, AND, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(9)  # Python's precedence, from loose to tight
INFIX = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "quick_div": ("/", PRODUCT),
    "int_div": ("//", PRODUCT),
    "int_rem": ("%", PRODUCT),
    "and": ("&", AND),
    "or": ("|", OR),
    "xor": ("^", XOR),
    "shift_left": ("<<", SHIFT),
    "shift_right": (">>", SHIFT),
    "eq": ("==", COMPARE),
    "ne": ("!=", COMPARE),
    "lt": ("<", COMPARE),
    "le": ("<=", COMPARE),
}
MAX_INLINE = 56  # characters
_LABELS = {"negative": "inside", "index": "position", "where": "chosen"}

Dims = frozenset[int]  # in a language that has blocks: the axes of one, by their places in the kernel's order


class Code(NamedTuple):
    text: str
    dims: Dims = frozenset()
    binds: int = ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.binds >= precedence else f"({self.text})"

    def to(self, type_: str, extra: str = "") -> Code:
        return Code(f"{self.within(ATOM)}.to({type_}{extra})", self.dims)

    def along(self, dims: Dims) -> Code:
        """With a length of 1 on those of the dims that it lacks, so that it broadcasts. A scalar does so as it is."""
        slices = ", ".join(":" if dim in self.dims else "None" for dim in sorted(dims))
        return Code(f"{self.within(ATOM)}[{slices}]", dims) if self.dims and self.dims != dims else self


def dims_of(codes: Iterable[Code]) -> Dims:
    return frozenset[int]().union(*(code.dims for code in codes))


def infix(left: Code, operator: str, right: Code, binds: int) -> Code:
    left, right = left.along(dims := left.dims | right.dims), right.along(dims)
    return Code(f"{left.within(binds + (binds == COMPARE))} {operator} {right.within(binds + 1)}", dims, binds)


def prefix(operator: str, operand: Code) -> Code:
    return Code(operator + operand.within(ATOM), operand.dims, UNARY)


def call(name: str, *args: Code | str) -> Code:
    dims = dims_of(codes := [Code(arg) if isinstance(arg, str) else arg for arg in args])
    return Code(f"{name}({', '.join(code.along(dims).text for code in codes)})", dims)


def label_of(node: Expr) -> str:
    while node.op in ("cast", "fill", "spread"):
        node = node.args[0]
    return node.buffer.label if node.op == "load" else _LABELS.get(node.op, node.op.removeprefix("quick_"))


def size_code(size: Size, named: Callable[[Any], Code]) -> Code:
    """`named` spells what is left of a symbolic size without its constant factor and offset."""
    if type(size) is int:
        return Code(str(size), binds=ATOM if size >= 0 else UNARY)
    factor, core, offset = split_size(size)
    code = named(core) if factor == 1 else infix(size_code(factor, named), "*", named(core), PRODUCT)
    return code if offset == 0 else infix(code, "+-"[offset < 0], Code(str(abs(offset))), SUM)


class Printer:
    """Writes one kernel. A target spells each op by its method `print_OP`, or else by `print_scalar_op`."""

    namespace: str
    operators: dict[str, tuple[str, int]]
    on_positions: dict[str, str]  # the functions for those ops on positions that have no operator

    def __init__(self, kernel: Kernel, lines: Lines, parameters: Parameters) -> None:
        self.kernel, self.lines, self.fresh, self.parameter = kernel, lines, parameters.names.fresh, parameters
        self.uses = Counter(source for node in kernel.nodes for source in node.inputs)
        self.known: dict[Any, Code] = {}  # in the block that is being written: by expression, by atom, and by axis id

    def print_scalar_op(self, node: Expr) -> Code:
        raise NotImplementedError

    def kept(self, node: Expr, code: Code, is_shared: bool) -> Code:
        """The code by which the node's users refer to it."""
        raise NotImplementedError

    def coordinate(self, atom: Any) -> Code:
        """Of a quotient, a remainder or a loaded position."""
        raise NotImplementedError

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        outer, self.known = self.known, dict(self.known)
        yield
        self.known = outer

    def values(self, roots: Sequence[Expr]) -> list[Code]:
        nodes = walk(roots, self.known)
        local = Counter(source for node in nodes for source in node.inputs)
        for node in (node for node in nodes if node not in self.known):  # one load may bind several
            code = getattr(self, f"print_{node.op}", self.print_scalar_op)(node)
            is_shared = max(local[node], self.uses[node]) > 1
            self.known[node] = code if node.op == "const" else self.kept(node, code, is_shared)
        return [self.known[root] for root in roots]

    def value(self, root: Expr) -> Code:
        return self.values([root])[0]

    def position(self, value: Expr) -> Code:
        """In the kernel's index type, with no conversion to int64. A comparison of positions is printed so too."""
        if index := as_index(value):
            return self.index(index)
        if value.op == "cast" and (value.dtype, value.args[0].dtype) == (torch.int64, torch.int32):
            return self.value(value.args[0])
        if value.op not in self.operators | self.on_positions or value.args[-1].dtype is not torch.int64:
            return self.value(value)
        codes = [self.position(arg) for arg in value.args]
        return call(self.on_positions[value.op], *codes) if value.op in self.on_positions else self.op(value.op, *codes)

    def op(self, name: str, left: Code, right: Code) -> Code:
        symbol, binds = self.operators[name]
        return infix(left, symbol, right, binds)

    def size(self, size: Size) -> Code:
        return size_code(size, lambda core: Code(self.parameter(core)))

    def atom(self, atom: Atom) -> Code:
        if not isinstance(atom, Axis) and atom not in self.known:
            self.known[atom] = self.coordinate(atom)
        return self.known[atom.id if isinstance(atom, Axis) else atom]

    def index(self, index: Index) -> Code:
        return self.sum([(self.atom(atom), step) for atom, step in index.terms], index.const)

    def divided(self, atom: Div | Mod, dividend: Code) -> Code:
        """The operators truncate, which is right only for a dividend that is not negative."""
        if atom.index.is_at_least(0):
            return self.op("int_div" if isinstance(atom, Div) else "int_rem", dividend, self.size(atom.by))
        return call(f"{self.namespace}floor_{'div' if isinstance(atom, Div) else 'mod'}", dividend, self.size(atom.by))

    def sum(self, terms: Sequence[tuple[Code, Size]], const: Size = 0) -> Code:
        """Of each term times its step. What is subtracted comes last."""
        total, dims = None, dims_of(code for code, _ in terms)
        for code, step in sorted(terms, key=lambda term: type(term[1]) is int and term[1] < 0):
            subtracts = total is not None and type(step) is int and step < 0
            step, code = -step if subtracts else step, code.along(dims)
            code = code if step == 1 else self.op("mul", code, self.size(step))
            total = code if total is None else self.op("sub" if subtracts else "add", total, code)
        if total is None or const == 0:
            return total or self.size(const)
        subtracts = type(const) is int and const < 0
        return self.op("sub" if subtracts else "add", total, self.size(-const if subtracts else const))
