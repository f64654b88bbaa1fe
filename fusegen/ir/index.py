"""Index algebra: canonical sums of coefficient x atom, with bounds.

Division and remainder round toward minus infinity, as Python's do, and divisors are positive.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

from fusegen.ir.sizes import Size, absolute, canon, contiguous_strides, divides, exact_quotient, is_nonnegative, product

# Each reshape of a transposed tensor can multiply an index's size. Past this many divisions, the value is stored.
MAX_DIVISIONS = 16
LONG_RUN, SHORT_STEP = 16, 8  # elements
_remembered = lru_cache(maxsize=2**14)  # the scheduler tries one loop in many forms, and layers repeat


class Axis(NamedTuple):
    """A loop variable that runs over range(extent)."""

    id: int
    extent: Size


@dataclass(frozen=True, slots=True)
class Div:
    index: Index
    by: Size


@dataclass(frozen=True, slots=True)
class Mod:
    index: Index
    by: Size


@dataclass(frozen=True, slots=True)
class Loaded:
    """The value of an expression that is known to lie in range(extent)."""

    value: Any
    extent: Size


Atom: TypeAlias = Axis | Div | Mod | Loaded
_ATOMS = (Axis, Div, Mod, Loaded)
Term: TypeAlias = tuple[Atom, Size]
Bounds: TypeAlias = tuple[Size | None, Size | None]  # inclusive; None where nothing is known


class Index:
    """const + sum(coefficient * atom). Build it with `index_of` and the operators, which keep it canonical."""

    def __init__(self, terms: tuple[Term, ...] = (), const: Size = 0) -> None:
        self.terms, self.const = terms, const
        self._hash = hash((terms, const))
        axes: list[Axis] = []
        values: list[Any] = []
        self.divisions = 0
        for atom, _ in terms:
            if isinstance(atom, Axis):
                axes.append(atom)
            elif isinstance(atom, Loaded):
                axes += atom.value.axes
                values.append(atom.value)
            else:
                axes += atom.index.axes
                values += atom.index.values
                self.divisions += 1 + atom.index.divisions
        self.axes: frozenset[Axis] = frozenset(axes)
        self.values: tuple[Any, ...] = tuple(values)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Index) and self.terms == other.terms and self.const == other.const)

    def __repr__(self) -> str:
        return format_index(self, lambda value: "?")

    def __add__(self, other: Index | Size) -> Index:
        if isinstance(other, Index):
            return _collect(self.terms + other.terms, self.const + other.const)
        return Index(self.terms, canon(self.const + other))

    def __mul__(self, factor: Size) -> Index:
        if factor == 0 or factor == 1:
            return self if factor == 1 else ZERO
        return Index(tuple((atom, canon(c * factor)) for atom, c in self.terms), canon(self.const * factor))

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | Size) -> Index:
        return self + -other

    def __floordiv__(self, by: Size) -> Index:
        return _floordiv(self, by)

    def __mod__(self, by: Size) -> Index:
        return _mod(self, by)

    @property
    def is_affine(self) -> bool:
        return not self.divisions and not self.values

    def coefficient(self, atom: Atom) -> Size:
        return next((c for other, c in self.terms if other == atom), 0)

    @cached_property
    def bounds(self) -> Bounds:
        low = high = self.const
        for atom, c in self.terms:
            least, most = _atom_bounds(atom)
            if not is_nonnegative(c):
                least, most = (most, least) if is_nonnegative(-c) else (None, None)
            low = None if low is None or least is None else canon(low + c * least)
            high = None if high is None or most is None else canon(high + c * most)
        return low, high

    def is_at_least(self, limit: Size) -> bool:
        return self.bounds[0] is not None and is_nonnegative(self.bounds[0] - limit)

    def is_below(self, limit: Size) -> bool:
        return self.bounds[1] is not None and is_nonnegative(limit - 1 - self.bounds[1])

    def is_within(self, extent: Size) -> bool:
        return self.is_at_least(0) and self.is_below(extent)

    def follows(self, axis: Axis) -> bool:
        """True if it moves with each step of the axis, and not only with a quotient of it."""
        return any(atom.index.follows(axis) if isinstance(atom, Mod) else atom == axis for atom, _ in self.terms)

    @_remembered
    def is_contiguous_along(self, axis: Axis) -> bool:
        """Whether it has unit stride on the axis, in runs whose length may be even."""
        moving = [(atom, c) for atom, c in self.terms if axis in index_of(atom).axes]
        divisions = [atom for part in self.parts() for atom, _ in part.terms if isinstance(atom, Div | Mod)]
        return (
            any(c == 1 and (a.index.is_contiguous_along(axis) if isinstance(a, Mod) else a == axis) for a, c in moving)
            and not any(axis in value.axes for value in self.values)
            and not any(
                type(n) is int and n % 2 for a in divisions if a.index.follows(axis) for n in (a.by, a.index.const)
            )
        )

    @_remembered
    def runs_along(self, axis: Axis) -> bool:
        """Whether it has unit stride on the axis, in runs that fill much of a warp. They may be of any length."""
        divisions = (atom for part in self.parts() for atom, _ in part.terms if isinstance(atom, Div | Mod))
        is_long = all(type(a.by) is not int or a.by >= LONG_RUN for a in divisions if a.index.follows(axis))
        has_step = any(c == 1 and index_of(atom).follows(axis) for atom, c in self.terms)
        return has_step and is_long and not any(axis in value.axes for value in self.values)

    def has_short_steps_along(self, axis: Axis) -> bool:
        """Whether neighbours on the axis lie a few elements apart, in runs of any length."""
        steps = (c for atom, c in self.terms if index_of(atom).follows(axis))
        return any(type(c) is int and abs(c) <= SHORT_STEP for c in steps) and not self.values

    def parts(self) -> Iterator[Index]:
        """This index and every index inside its divisions and remainders."""
        yield self
        if self.divisions:
            for atom, _ in self.terms:
                if isinstance(atom, Div | Mod):
                    yield from atom.index.parts()

    def substitute(self, axes: Mapping[Axis, Index], values: Mapping[Any, Any] | None = None) -> Index:
        """Replace axes by indices and loaded values by others, all at once."""
        if not (values and self.values) and self.axes.isdisjoint(axes):
            return self
        parts = []
        for atom, _ in self.terms:
            if isinstance(atom, Axis):
                parts.append(axes.get(atom) or index_of(atom))
            elif isinstance(atom, Loaded):
                parts.append(index_of(Loaded((values or {}).get(atom.value, atom.value), atom.extent)))
            else:
                inner = atom.index.substitute(axes, values)
                parts.append(inner // atom.by if isinstance(atom, Div) else inner % atom.by)
        return dot(parts, [c for _, c in self.terms], self.const)


ZERO = Index()


def index_of(value: Atom | Index | Size) -> Index:
    if isinstance(value, Index):
        return value
    return _of_atom(value) if isinstance(value, _ATOMS) else Index((), canon(value))


@_remembered
def _of_atom(atom: Atom) -> Index:
    return ZERO if isinstance(atom, Axis) and atom.extent == 1 else Index(((atom, 1),))


def volume(axes: Iterable[Axis]) -> Size:
    return product(axis.extent for axis in axes)


def dot(coords: Sequence[Index], strides: Sequence[Size], offset: Size = 0) -> Index:
    """offset + sum(coord * stride), with quotients and remainders that belong together joined again."""
    terms = [(atom, c * stride) for coord, stride in zip(coords, strides, strict=True) for atom, c in coord.terms]
    total = _collect(terms, offset + sum(coord.const * stride for coord, stride in zip(coords, strides, strict=True)))
    return _rejoined(total) if total.divisions > 1 else total


@_remembered
def _rejoined(total: Index) -> Index:
    while total.divisions > 1:
        fewer = (other for other in _regroupings(total) if other.divisions < total.divisions)
        simpler = next((other for other in fewer if _repeats(other) <= _repeats(total)), None)
        if simpler is None:
            break
        total = simpler
    return total


def _repeats(index: Index) -> int:
    """How often a second term moves with the same axis. That would hide a unit stride, as 3 * i - 2 * (i % 8) does."""
    counts = (sum(index_of(atom).follows(axis) for atom, _ in index.terms) for axis in index.axes)
    return sum(max(count - 1, 0) for count in counts)


def flatten(axes: Sequence[Axis]) -> Index:
    """The number of a point of these axes, with the last one the fastest."""
    return dot([*map(index_of, axes)], contiguous_strides(axis.extent for axis in axes))


def unflatten(flat: Index, shape: Sequence[Size]) -> tuple[Index, ...]:
    """The coordinates of element `flat` of a contiguous array."""
    coords = []
    for position, extent in enumerate(shape):
        coord = flat // product(shape[position + 1 :])
        leads = all(earlier == 1 for earlier in shape[:position])
        coords.append(ZERO if extent == 1 else coord if leads else coord % extent)
    return tuple(coords)


def magnitude(index: Index) -> Size:
    """An upper bound of abs(index) and of its partial sums."""

    def unsigned(size: Size) -> Size:
        return size if is_nonnegative(size) else -size if is_nonnegative(-size) else absolute(size)

    def reach(atom: Atom) -> Size:
        if isinstance(atom, Div):
            most = _atom_bounds(atom)[1]
            return most if most is not None and atom.index.is_at_least(0) else magnitude(atom.index)
        return (atom.by if isinstance(atom, Mod) else atom.extent) - 1

    return canon(unsigned(index.const) + sum(unsigned(c) * reach(atom) for atom, c in index.terms))


def format_index(index: Index, name_value: Callable[[Any], str]) -> str:
    def show(atom: Atom) -> str:
        if isinstance(atom, Axis):
            return f"i{atom.id}" if atom.id >= 0 else f"p{-atom.id}"
        if isinstance(atom, Loaded):
            return name_value(atom.value)
        inner = format_index(atom.index, name_value)
        return f"({f'({inner})' if ' ' in inner else inner} {'//' if isinstance(atom, Div) else '%'} ({atom.by}))"

    parts = [show(a) if c == 1 else f"{c if type(c) is int else f'({c})'}*{show(a)}" for a, c in index.terms]
    return " + ".join(parts + [str(index.const)] * (index.const != 0 or not parts))


def _sort_key(term: Term) -> tuple[int, int, str]:
    atom = term[0]
    if isinstance(atom, Axis):
        return 0, -atom.id, ""
    if isinstance(atom, Loaded):
        return 3, 0, ""  # the sort is stable, so these keep their order
    return 1 if isinstance(atom, Div) else 2, 0, f"{atom.index} {atom.by}"


def _collect(terms: Iterable[Term], const: Size) -> Index:
    sums: dict[Atom, Size] = {}
    for atom, c in terms:
        sums[atom] = sums[atom] + c if atom in sums else c
    kept = [(atom, total) for atom, c in sums.items() if (total := canon(c)) != 0]
    if len(kept) > 1:
        kept.sort(key=_sort_key)
    return Index(tuple(kept), canon(const))


def _atom_bounds(atom: Atom) -> Bounds:
    if isinstance(atom, Mod):
        return 0, canon(atom.by - 1)
    if not isinstance(atom, Div):
        return 0, canon(atom.extent - 1)
    low, high = atom.index.bounds
    if type(low) is int and type(high) is int and type(atom.by) is int:
        return low // atom.by, high // atom.by
    if not atom.index.is_at_least(0):
        return None, None
    count = None if high is None else exact_quotient(canon(high + 1), atom.by)
    return 0, high if count is None else canon(count - 1)


def _split(index: Index, by: Size) -> tuple[Index, Index]:
    """(whole, rest) such that index = whole * by + rest, with as much as possible in `whole`."""
    quotients = [exact_quotient(c, by) for _, c in index.terms]
    whole = tuple((atom, q) for (atom, _), q in zip(index.terms, quotients, strict=True) if q is not None)
    rest = tuple(term for term, q in zip(index.terms, quotients, strict=True) if q is None)
    moved = index.const // by if type(index.const) is int and type(by) is int else exact_quotient(index.const, by) or 0
    remainder = Index(rest, canon(index.const - moved * by))
    if moved != 0 and rest and not remainder.is_at_least(0):  # negative dividends are slower to divide
        return Index(whole), Index(rest, index.const)
    return Index(whole, moved), remainder


def _factor(index: Index, by: Size) -> tuple[Size, Index, Index] | None:
    """(unit, high, low) such that index = unit * high + low, unit divides `by`, and low lies in range(unit)."""
    for _, c in index.terms:
        unit = math.gcd(c, by) if type(c) is int and type(by) is int else c
        if unit != 1 and unit != by and is_nonnegative(unit) and divides(unit, by):
            high, low = _split(index, unit)
            if low.is_within(unit):
                return unit, high, low
    return None


def _lone_atom(index: Index) -> Atom | None:
    return index.terms[0][0] if len(index.terms) == 1 and index.terms[0][1] == 1 and index.const == 0 else None


@_remembered
def _floordiv(index: Index, by: Size) -> Index:
    if by == 1 or by == 0:  # a divisor of 0 belongs to an empty array, whose indices are never used
        return index
    whole, rest = _split(index, by)
    if rest.is_within(by):
        return whole
    if factored := _factor(rest, by):
        return whole + factored[1] // exact_quotient(by, factored[0])
    atom = _lone_atom(rest)
    if isinstance(atom, Div):
        return whole + atom.index // canon(atom.by * by)
    if isinstance(atom, Mod) and (count := exact_quotient(atom.by, by)) is not None:
        return whole + atom.index // by % count
    return whole + index_of(Div(rest, by))


@_remembered
def _mod(index: Index, by: Size) -> Index:
    if by == 1 or by == 0:
        return ZERO
    rest = _split(index, by)[1]
    if rest.is_within(by):
        return rest
    for atom, c in rest.terms:
        if isinstance(atom, Mod) and divides(by, canon(atom.by * c)):
            return (rest + (atom.index - index_of(atom)) * c) % by
    if factored := _factor(rest, by):
        unit, high, low = factored
        return high % exact_quotient(by, unit) * unit + low
    return index_of(Mod(rest, by))


def _regroupings(index: Index) -> Iterator[Index]:
    """Other spellings of the index, in which a remainder may cancel against its neighbour."""
    for atom, c in index.terms:
        if not isinstance(atom, Mod):
            continue
        others = index - index_of(atom) * c
        yield others + (atom.index - atom.index // atom.by * atom.by) * c
        for inner, factor in atom.index.terms:
            # k * (x // k % m) + x % k is x % (k * m)
            if isinstance(inner, Div) and factor == 1 and (unit := exact_quotient(c, inner.by)) is not None:
                full = inner.index + (atom.index - index_of(inner)) * inner.by
                yield others + (full % canon(inner.by * atom.by) - inner.index % inner.by) * unit
