"""What the printers of all targets share: pieces of code, and how they spell sizes, indices and shared values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from fusegen.codegen.kernels import Parameters
from fusegen.codegen.text import Lines
from fusegen.ir.expr import Expr
from fusegen.ir.index import Div, Mod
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

Dims = frozenset[str]  # which of "row" and "col" a value is a block along, in a language that has blocks
SCALAR: Dims = frozenset()


class Code(NamedTuple):
    text: str
    dims: Dims = SCALAR
    binds: int = ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.binds >= precedence else f"({self.text})"

    def to(self, type_: str, extra: str = "") -> Code:
        return Code(f"{self.within(ATOM)}.to({type_}{extra})", self.dims)


def dims_of(codes: Iterable[Code]) -> Dims:
    return SCALAR.union(*(code.dims for code in codes))


def infix(left: Code, operator: str, right: Code, binds: int) -> Code:
    text = f"{left.within(binds + (binds == COMPARE))} {operator} {right.within(binds + 1)}"
    return Code(text, left.dims | right.dims, binds)


def prefix(operator: str, operand: Code) -> Code:
    return Code(operator + operand.within(ATOM), operand.dims, UNARY)


def call(name: str, *args: Code | str) -> Code:
    codes = [Code(arg) if isinstance(arg, str) else arg for arg in args]
    return Code(f"{name}({', '.join(code.text for code in codes)})", dims_of(codes))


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


class BaseEmitter:
    """Writes one body's statements."""

    namespace, quotient = "fg.", "//"

    def __init__(self, lines: Lines, parameters: Parameters, nodes: Sequence[Expr]) -> None:
        self.lines, self.names, self.parameter = lines, parameters.names, parameters
        self.uses = Counter(source for node in nodes for source in node.inputs)

    def size(self, size: Size) -> Code:
        return size_code(size, lambda core: Code(self.parameter(core)))

    def divided(self, atom: Div | Mod, dividend: Code) -> Code:
        """The operators truncate, which is right only for a dividend that is not negative."""
        if atom.index.is_at_least(0):
            return infix(dividend, self.quotient if isinstance(atom, Div) else "%", self.size(atom.by), PRODUCT)
        return call(f"{self.namespace}floor_{'div' if isinstance(atom, Div) else 'mod'}", dividend, self.size(atom.by))

    def sum(self, terms: Iterable[tuple[Any, Size]], const: Size, code_of: Callable[[Any], Code]) -> Code:
        """Of each term times its step. What is subtracted comes last."""
        total: Code | None = None
        for term, step in sorted(terms, key=lambda term: type(term[1]) is int and term[1] < 0):
            subtracts = total is not None and type(step) is int and step < 0
            step, code = -step if subtracts else step, code_of(term)
            code = code if step == 1 else infix(code, "*", self.size(step), PRODUCT)
            total = code if total is None else infix(total, "+-"[subtracts], code, SUM)
        if total is None or const == 0:
            return total or self.size(const)
        subtracts = type(const) is int and const < 0
        return infix(total, "+-"[subtracts], self.size(-const if subtracts else const), SUM)
