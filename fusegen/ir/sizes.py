"""Sizes: plain ints, or sympy expressions over the symbols of a dynamic graph.

A proof (`is_nonnegative`, `exact_quotient`) holds for every value of the symbols and may make something legal.
A hint is one example value, and may only choose between legal things.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = Any  # an int or a sympy.Expr

UNKNOWN_SIZE_HINT = 4096  # stands in for a size that depends on data

_cached = functools.lru_cache(maxsize=8192)


@_cached
def _expanded(size: sympy.Expr) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def canon(size: Size) -> Size:
    """The one spelling of a size, so that equal polynomials compare equal."""
    return size if type(size) is int else _expanded(size)


def is_size(thing: object) -> bool:
    """As opposed to a float, a truth value, or an expression of those."""
    return type(thing) is int or (isinstance(thing, sympy.Expr) and bool(thing.is_integer))


def product(sizes: Iterable[Size]) -> Size:
    return canon(functools.reduce(operator.mul, sizes, 1))


def contiguous_strides(shape: Iterable[Size]) -> tuple[Size, ...]:
    strides: list[Size] = [1]
    for extent in reversed(tuple(shape)):
        strides.append(canon(strides[-1] * extent))
    return tuple(reversed(strides[:-1]))


@_cached
def _prove_nonnegative(size: sympy.Expr) -> bool:
    if size.is_nonnegative:
        return True
    # Writing each positive symbol as 1 + t proves facts such as rows * cols >= cols.
    shifted = {call: call for call in size.atoms(sympy.Function)}
    shifted |= {s: sympy.Dummy(nonnegative=True) + 1 for s in size.free_symbols if s.is_positive}
    return bool(sympy.expand(size.xreplace(shifted)).is_nonnegative)


def is_nonnegative(size: Size) -> bool:
    size = canon(size)
    return size >= 0 if type(size) is int else _prove_nonnegative(size)


@_cached
def _symbolic_quotient(size: Size, divisor: Size) -> Size | None:
    quotient = sympy.sympify(size) / divisor
    quotient = sympy.expand(sympy.cancel(quotient) if isinstance(divisor, sympy.Add) else quotient)
    for term in sympy.Add.make_args(quotient):
        factor, rest = term.as_coeff_Mul()
        if not factor.is_Integer or any(part.is_Pow and part.exp.is_negative for part in sympy.Mul.make_args(rest)):
            return None
    return canon(quotient)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """size / divisor, if that is provably a whole number."""
    if type(size) is int and type(divisor) is int:
        return size // divisor if divisor and size % divisor == 0 else None
    return None if divisor == 0 else _symbolic_quotient(size, divisor)


def divides(divisor: Size, size: Size) -> bool:
    return exact_quotient(size, divisor) is not None


class Formula(sympy.Function):
    """An integer function that is worked out at once on ints, and at each call otherwise."""

    is_integer = True
    python: str
    compute: Callable[..., int]

    @classmethod
    def eval(cls, *args: sympy.Expr) -> int | None:
        return cls.compute(*map(int, args)) if all(arg.is_Integer for arg in args) else None


def _formula(name: str, python: str, compute: Callable[..., int], signed: bool = False) -> Callable[..., Size]:
    facts = {} if signed else {"is_nonnegative": True}
    symbolic: Any = type(name, (Formula,), {"python": python, "compute": staticmethod(compute), **facts})

    def call(*given: Size) -> Size:
        args = [arg if isinstance(arg, Formula) else canon(arg) for arg in given]
        return compute(*args) if all(type(arg) is int for arg in args) else symbolic(*args)

    return call


absolute = _formula("Absolute", "abs({})", abs)
larger = _formula("Larger", "max({}, {})", max, signed=True)
smaller = _formula("Smaller", "min({}, {})", min, signed=True)
quotient = _formula("Quotient", "(({}) // ({}))", operator.floordiv, signed=True)
next_power_of_2 = _formula(
    "NextPowerOf2", "(1 << max({} - 1, 0).bit_length())", lambda n: 1 << max(n - 1, 0).bit_length()
)
if_at_most = _formula(
    "IfAtMost", "({2} if {0} <= {1} else {3})", lambda n, limit, yes, no: yes if n <= limit else no, signed=True
)
_ceil_quotient = _formula("CeilQuotient", "(-(-({}) // ({})))", lambda n, divisor: -(-n // divisor))


def ceil_quotient(size: Size, divisor: Size) -> Size:
    exact = exact_quotient(size, divisor)
    return _ceil_quotient(size, divisor) if exact is None else exact


def largest(sizes: Sequence[Size]) -> Size:
    """As a balanced tree, because sympy takes exponential time on a deep one."""
    middle = len(sizes) // 2
    return larger(largest(sizes[:middle]), largest(sizes[middle:])) if middle else sizes[0]


def clamp(size: Size, low: Size, high: Size) -> Size:
    return smaller(larger(size, low), high)


class Hints:
    """Example values of the symbols. Calling it gives the example value of a size."""

    def __init__(self, values: dict[sympy.Symbol, int]) -> None:
        self.values = values
        self._known: dict[sympy.Expr, int] = {}

    def __call__(self, size: Size) -> int:
        if type(size) is int:
            return size
        if size not in self._known:
            examples = {s: sympy.Integer(self.values.get(s, UNKNOWN_SIZE_HINT)) for s in size.free_symbols}
            self._known[size] = int(size.xreplace(examples))
        return self._known[size]


def symbols_in(things: Iterable[object]) -> set[sympy.Symbol]:
    return {symbol for thing in things if isinstance(thing, sympy.Basic) for symbol in thing.free_symbols}


@_cached
def split_size(size: sympy.Expr) -> tuple[int, sympy.Expr, int]:
    """(factor, core, offset) such that size = factor * core + offset. Kernels are passed only the core."""
    offset, rest = size.as_coeff_Add()
    factor, core = rest.primitive()
    if core.could_extract_minus_sign():
        factor, core = -factor, -core
    return (int(factor), core, int(offset)) if factor.is_Integer and offset.is_Integer else (1, size, 0)


def known_factor(size: Size) -> int:
    """An int that surely divides the size."""
    if type(size) is int:
        return size
    factor, _, offset = split_size(size)
    return math.gcd(factor, offset)
