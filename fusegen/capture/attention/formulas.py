"""Abstract interpretation of ATen ops on tensors that depend on no tensor input, such as attention masks.

A formula takes a proof context and symbolic coordinates, and gives the element there: a Python number, a sympy
integer expression, or None if it cannot tell. What it gives holds for all values of the coordinates and the sizes.

The lowering cannot stand in for this: its index algebra ignores that int64 wraps, so it would prove false things, and
it folds neither `==` of positions, `cumsum` nor a `cat` of ramps, which the causal masks of transformers need.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor

from fusegen.capture.nodes import extents
from fusegen.ir.sizes import Size, canon, is_nonnegative
from fusegen.torch_internals.operators import base_name, schema_of, without_dispatch_modes

Element: TypeAlias = Any
Coords: TypeAlias = tuple[Size, ...]

_LARGEST_SIZE = 2**40  # no tensor has a longer dimension


class Facts:
    """The coordinates that a proof ranges over, and their upper bounds."""

    def __init__(self) -> None:
        self.slacks: list[Size] = []  # each is at least zero
        self.known: dict[tuple[Formula, Coords], Element] = {}

    def below(self, extent: Size, least: Size = 0) -> Size:
        """Any integer from `least` up to `extent`."""
        # Numbered, so that each layer's proof finds the steps of the first one's in the caches.
        coord = least + sympy.Symbol(f"coord{len(self.slacks)}", integer=True, nonnegative=True)
        self.slacks.append(extent - 1 - coord)
        return coord

    def at_most(self, a: Size, b: Size) -> bool | None:
        for verdict, gap in ((True, b - a), (False, a - b - 1)):
            if any(is_nonnegative(gap - slack) for slack in (0, *self.slacks)):
                return verdict
        return None

    def equal(self, a: Size, b: Size) -> bool | None:
        return _both(self.at_most(a, b), self.at_most(b, a))


class Formula:
    def __init__(self, tensor: Tensor, element: Callable[[Facts, Coords], Element]) -> None:
        self.shape, self.dtype, self._element = tuple(map(plain, extents(tensor))), tensor.dtype, element

    def at(self, facts: Facts, coords: Sequence[Size]) -> Element:
        """The coordinates may be those of a shape that ours broadcasts to."""
        own = coords[len(coords) - len(self.shape) :]
        key = self, tuple(0 if extent == 1 else canon(coord) for extent, coord in zip(self.shape, own, strict=True))
        if key not in facts.known:
            facts.known[key] = _fitted(self._element(facts, key[1]), self.dtype)
        return facts.known[key]


def plain(arg: Any) -> Any:
    """A symbolic integer as a size. Other symbolic numbers are unknown."""
    if isinstance(arg, torch.SymInt):
        return canon(arg.node.expr)
    return None if isinstance(arg, torch.SymFloat | torch.SymBool) else arg


def _fitted(element: Element, dtype: torch.dtype) -> Element:
    """Expressions are exact integers, so they are kept only in int64 and where they cannot overflow."""
    element = canon(element) if isinstance(element, sympy.Basic) else element
    if not isinstance(element, sympy.Basic):
        return None if type(element) is int and abs(element) >= 2**63 else element
    largest = dict.fromkeys(element.free_symbols, sympy.Integer(_LARGEST_SIZE))
    fits = dtype is torch.int64 and sum(abs(term.xreplace(largest)) for term in sympy.Add.make_args(element)) < 2**63
    return element if fits else None


def _both(a: bool | None, b: bool | None) -> bool | None:
    return False if a is False or b is False else a and b


def _negated(a: bool | None) -> bool | None:
    return None if a is None else not a


def _either(a: bool | None, b: bool | None) -> bool | None:
    return _negated(_both(_negated(a), _negated(b)))


# A rule is called as `rule(facts, coords, result, *args, **kwargs)`, with Formulas for tensors.
RULES: dict[str, Callable[..., Element]] = {}


def _rule(*names: str) -> Callable[[Callable[..., Element]], Callable[..., Element]]:
    def register(rule: Callable[..., Element]) -> Callable[..., Element]:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _constant(value: Element, dtype: torch.dtype) -> Element:
    if value is None or isinstance(value, sympy.Basic):
        return value
    with without_dispatch_modes():
        return torch.full((), value, dtype=dtype, device="cpu").item()


for _name, _value in (("zeros", 0), ("ones", 1)):
    _rule(_name, f"{_name}_like", f"new_{_name}")(lambda f, c, out, *_, value=_value, **__: _constant(value, out.dtype))


@_rule("full", "full_like", "new_full", "scalar_tensor", "fill")
def _full(facts: Facts, coords: Coords, out: Formula, *args: Any, **_: Any) -> Element:
    return _constant(args[-1].at(facts, ()) if isinstance(args[-1], Formula) else args[-1], out.dtype)


@_rule("arange")
def _arange(facts: Facts, coords: Coords, out: Formula, *bounds: Any, **_: Any) -> Element:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return start + step * coords[0] if out.dtype is torch.int64 and _are_integers([start, step]) else None


@_rule("expand", "alias", "detach", "clone", "lift_fresh", "lift_fresh_copy")
def _same(facts: Facts, coords: Coords, out: Formula, x: Formula, *_: Any, **__: Any) -> Element:
    return x.at(facts, coords)


@_rule("_to_copy")
def _cast(facts: Facts, coords: Coords, out: Formula, x: Formula, **_: Any) -> Element:
    return _constant(x.at(facts, coords), out.dtype)


@_rule("repeat")
def _repeat(facts: Facts, coords: Coords, out: Formula, x: Formula, counts: Sequence[Size]) -> Element:
    broadcasts = all(1 in pair for pair in zip(reversed(x.shape), reversed(counts)))
    return x.at(facts, coords) if broadcasts else None


@_rule("view", "_unsafe_view", "unsqueeze", "squeeze")
def _reshape(facts: Facts, coords: Coords, out: Formula, x: Formula, *_: Any) -> Element:
    """Handles only reshapes that add or remove dimensions of size 1."""
    if x.dtype is not out.dtype or [n for n in x.shape if n != 1] != [n for n in out.shape if n != 1]:
        return None
    moving = (coord for coord, extent in zip(coords, out.shape) if extent != 1)
    return x.at(facts, [0 if extent == 1 else next(moving) for extent in x.shape])


@_rule("permute")
def _permute(facts: Facts, coords: Coords, out: Formula, x: Formula, dims: Sequence[int]) -> Element:
    return x.at(facts, [coord for _, coord in sorted(zip((dim % len(dims) for dim in dims), coords))])


@_rule("transpose", "t")
def _transpose(facts: Facts, coords: Coords, out: Formula, x: Formula, a: int = 0, b: int = -1) -> Element:
    return x.at(facts, _with(_with(coords, a, coords[b]), b, coords[a]) if coords else ())


def _with(coords: Coords, dim: int, coord: Size) -> Coords:
    dim %= len(coords)
    return (*coords[:dim], coord, *coords[dim + 1 :])


def _position(facts: Facts, index: Element, extent: Size) -> Size | None:
    """The index counted from the start, if it is surely in range."""
    if index is None:
        return None
    index = index if facts.at_most(0, index) else index + extent if facts.at_most(index, -1) else None
    return index if index is not None and facts.at_most(0, index) and facts.at_most(index, extent - 1) else None


@_rule("slice")
def _slice(
    facts: Facts, coords: Coords, out: Formula, x: Formula, dim: int = 0, start: Size = 0, _: Size = 0, step: Size = 1
) -> Element:
    first = (start or 0) if facts.at_most(0, start or 0) else _position(facts, start, x.shape[dim])
    return None if first is None else x.at(facts, _with(coords, dim, first + coords[dim] * step))


@_rule("select")
def _select(facts: Facts, coords: Coords, out: Formula, x: Formula, dim: int, index: Size) -> Element:
    dim %= len(x.shape)
    position = _position(facts, index, x.shape[dim])
    return None if position is None else x.at(facts, (*coords[:dim], position, *coords[dim:]))


@_rule("index")
def _index(facts: Facts, coords: Coords, out: Formula, x: Formula, indices: Sequence[Formula | None]) -> Element:
    """Handles only integer index tensors on the leading dimensions."""
    given = [index for index in indices if index is not None and index.dtype is torch.int64]
    if len(given) < len(indices):
        return None
    split = len(coords) - (len(x.shape) - len(given))
    positions = [_position(facts, index.at(facts, coords[:split]), n) for index, n in zip(given, x.shape)]
    return None if None in positions else x.at(facts, (*positions, *coords[split:]))


@_rule("cat")
def _cat(facts: Facts, coords: Coords, out: Formula, parts: Sequence[Formula], dim: int = 0) -> Element:
    if len(parts) != 2 or any(part.dtype is not out.dtype or len(part.shape) != len(coords) for part in parts):
        return None
    coord, length = coords[dim], parts[0].shape[dim]
    is_first = facts.at_most(coord, length - 1)
    if is_first:
        return parts[0].at(facts, coords)
    rest = parts[1].at(facts, _with(coords, dim, coord - length))
    if is_first is False:
        return rest
    # A single element in front may be what the formula of the rest gives there too, as in diff(x, prepend=...).
    first = parts[0].at(facts, coords) if length == 1 and out.dtype is torch.int64 else None
    return rest if _are_integers([first, rest]) and sympy.cancel((rest - first) / coord).is_Integer else None


@_rule("cumsum")
def _cumsum(facts: Facts, coords: Coords, out: Formula, x: Formula, dim: int, **_: Any) -> Element:
    """Handles only the cumulative sum of a constant."""
    if not coords or out.dtype is not torch.int64:
        return None
    term = x.at(facts, _with(coords, dim, facts.below(x.shape[dim])))
    return int(term) * (coords[dim] + 1) if isinstance(term, int) else None


def _triangle(is_kept: Callable[[Facts, Size, Size], bool | None]) -> Callable[..., Element]:
    def rule(facts: Facts, coords: Coords, out: Formula, x: Formula, diagonal: Size = 0) -> Element:
        kept = is_kept(facts, coords[-1] - coords[-2], diagonal)
        return None if kept is None else x.at(facts, coords) if kept else _constant(0, out.dtype)

    return rule


RULES["tril"] = _triangle(Facts.at_most)
RULES["triu"] = _triangle(lambda facts, offset, diagonal: facts.at_most(diagonal, offset))

_ON_INTEGERS: dict[str, Callable[..., Element]] = {
    "add": lambda facts, a, b, alpha=1: a + alpha * b,
    "sub": lambda facts, a, b, alpha=1: a - alpha * b,
    "rsub": lambda facts, a, b, alpha=1: b - alpha * a,
    "mul": lambda facts, a, b: a * b,
    "neg": lambda facts, a: -a,
    "le": Facts.at_most,
    "lt": lambda facts, a, b: facts.at_most(a + 1, b),
    "ge": lambda facts, a, b: facts.at_most(b, a),
    "gt": lambda facts, a, b: facts.at_most(b + 1, a),
    "eq": Facts.equal,
    "ne": lambda facts, a, b: _negated(facts.equal(a, b)),
}
_ON_TRUTHS = {"bitwise_and": _both, "logical_and": _both, "bitwise_or": _either, "logical_or": _either}
# Their results are the same on every device, so constants can be folded on the CPU.
_EXACT = {*_ON_INTEGERS, *_ON_TRUTHS, "bitwise_not", "logical_not", "bitwise_xor", "where", "masked_fill"}


def _are_integers(elements: Sequence[Element]) -> bool:
    return all(type(element) is int or isinstance(element, sympy.Basic) for element in elements)


def _pointwise(op: Any, name: str, facts: Facts, coords: Coords, *args: Any, **kwargs: Any) -> Element:
    elements = [arg.at(facts, coords) if isinstance(arg, Formula) else arg for arg in args]
    dtypes = {arg.dtype for arg in args if isinstance(arg, Formula)}
    if all(isinstance(element, int | float) for element in (*elements, *kwargs.values())):
        with without_dispatch_modes():  # each keeps its rank, on which type promotion depends
            tensors = [
                torch.full([1] * len(arg.shape), element, dtype=arg.dtype, device="cpu")
                if isinstance(arg, Formula)
                else element
                for arg, element in zip(args, elements)
            ]
            return op(*tensors, **kwargs).item()
    if name in _ON_TRUTHS and dtypes == {torch.bool} and all(e is None or isinstance(e, bool) for e in elements):
        return _ON_TRUTHS[name](*elements)
    if name in _ON_INTEGERS and dtypes == {torch.int64} and _are_integers([*elements, *kwargs.values()]):
        return _ON_INTEGERS[name](facts, *elements, **kwargs)
    return None


def formula_of(op: Any, result: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Formula | None:
    """For the result of an ATen op, or the tensor that it wrote in place. Its tensor arguments are Formulas."""
    name = base_name(op).removesuffix("_")
    if op.namespace != "aten" or any(formal.is_out for formal in schema_of(op).arguments):
        return None
    if name in _EXACT:
        formula = Formula(result, lambda facts, coords: _pointwise(op, name, facts, coords, *args, **kwargs))
    elif name in RULES:
        formula = Formula(result, lambda facts, coords: RULES[name](facts, coords, formula, *args, **kwargs))
    else:
        return None
    return formula
