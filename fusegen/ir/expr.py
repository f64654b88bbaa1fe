"""Expressions: an immutable DAG in which equal nodes are one object.

| op                | args              | indices            | data           |
|-------------------|-------------------|--------------------|----------------|
| const             |                   |                    | the value      |
| scalar            |                   |                    | what the host works out at each call |
| var               |                   | axes it varies on  | its name |
| index, negative   |                   | one                |                |
| read              | mask?             | one a dimension    | the buffer     |
| load              | mask?             | the offset         | the buffer     |
| checked           | value, mask?      | the extent         |                |
| random            | seed, draw        | the counter        |                |
| reduce, scan      | an element's state| the axes combined  | the combiner   |
| state             |                   | a recurrence's axis | what tells it from others |
| pick              | a reduce or scan  |                    | which part     |
| dot               | left, right, start and stop? | the axis that it binds | the precision |
| mix               | a weight, a value, ranges? | the axis that it binds | the precision |
| attend            | a logit, a value, a factor, a scale, ranges? | likewise | likewise |
| peak, total       | a logit, a scale, ranges? | likewise   |                |
| sweep             | a term, ranges?   | likewise           |                |
| field             | a byte            |                    | a shift, a mask and bits to flip |
| scaled_field      | a byte, a half    |                    | those, and a zero point |
| segment           | an end, a position| the axis that it binds |            |
| store             | value, mask?      | offset, axes if it combines | buffer, mode |
| cast, bitcast, and the rows of `OPS` | operands |       |                |

A load whose mask is false touches no memory, and its value is unspecified. A bound axis belongs to no loop, so to the
loop around it a dot is a pointwise value. A field is the float 2^23 + ((byte >> shift & mask) ^ flipped). A scaled
field is that integer less its zero point, times the half, and rounded to the half's type.

A scan whose combiner is "steps" is a recurrence. Its args are each carry's next value, then each one's start, and then
the states that stand for the carries in those next values. A pick of it is that carry before the step.

The *walks* are attention's, and may have dots inside. A mix is the sum of weight * value. Attend is a mix whose weights
are factor * exp((logit - peak) * scale); total is the sum of those exponentials, and sweep a plain sum. A position that
a mask rules out adds nothing, whatever the operands hold there. The ranges are the first position that a row needs, the
one after its last, and whether it needs all of those between. A row with holes has several such ranges: their number
comes fourth, and the first three then depend on the variable `RUN`.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch

from fusegen.ir import dtypes
from fusegen.ir.buffers import Buffer
from fusegen.ir.dtypes import Number
from fusegen.ir.index import Atom, Axis, Div, Index, Mod, index_of, magnitude, volume
from fusegen.ir.ops import OPS
from fusegen.ir.sizes import Size, ceil_quotient

INNER, SEGMENT, WALKED = 1000, 1001, 1002  # the ids of the axes that dots, segments and walks bind
STEP = -7  # and of the one that counts the steps of a loop whose whole body is one launch
WALKS = {"mix": 2, "attend": 4, "peak": 2, "total": 2, "sweep": 1}  # with the number of operands before the ranges
SOFTMAX_WALKS = ("attend", "peak", "total")
_BINDING = frozenset(("reduce", "dot", "segment", "fold", "matmul", "relabel", *WALKS))
_NO_AXES: frozenset[Axis] = frozenset()
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def _binary(op: str, swap: bool = False) -> Callable[[Expr, Any], Expr]:
    return (lambda a, b: apply(op, b, a)) if swap else (lambda a, b: apply(op, a, b))


class Expr:
    """One node. `==` is identity; use `eq` and `ne` to build comparisons."""

    __slots__ = ("__weakref__", "args", "axes", "data", "dtype", "indices", "inputs", "op")
    op: str
    dtype: torch.dtype
    args: tuple[Expr, ...]
    indices: tuple[Index, ...]
    data: Any
    inputs: tuple[Expr, ...]  # args, and the values inside the indices
    axes: frozenset[Axis]  # those on which the value depends

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("lt", True), _binary("le", True)
    __lshift__, __rshift__ = _binary("shift_left"), _binary("shift_right")
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __repr__(self) -> str:
        return f"<{self.op} {dtypes.short_name(self.dtype)}>"

    def to(self, dtype: torch.dtype) -> Expr:
        return cast(self, dtype)

    def widen(self) -> Expr:
        return cast(self, dtypes.widened(self.dtype))

    def is_const(self, value: Number) -> bool:
        return self.op == "const" and self.data == value

    @property
    def buffer(self) -> Buffer:
        return self.data[0] if self.op == "store" else self.data

    @property
    def mask(self) -> Expr | None:
        """Of a read, a load, a checked value or a store."""
        rest = self.args if self.op in ("read", "load") else self.args[1:]
        return rest[0] if rest else None

    @property
    def combined_axes(self) -> frozenset[Axis]:
        """Of a reduce, a scan, a dot, a segment or a walk."""
        return _NO_AXES.union(*(index.axes for index in self.indices))


Operand: TypeAlias = Expr | Number


def node(
    op: str, dtype: torch.dtype, args: tuple[Expr, ...] = (), indices: tuple[Index, ...] = (), data: Any = None
) -> Expr:
    """The node with exactly these fields. The other constructors simplify first."""
    # 0.0 equals -0.0 and NaN differs from itself, so floats are keyed by their spelling.
    key = (op, dtype, args, indices, data.hex() if type(data) is float else data)
    found = _interned.get(key)
    if found is not None:
        return found
    new = Expr()
    new.op, new.dtype, new.args, new.indices, new.data, new.inputs = op, dtype, args, indices, data, args
    axes = _NO_AXES
    parts: tuple[Expr | Index, ...] = (*args, *indices)
    for part in parts:
        if not part.axes <= axes:
            axes = axes | part.axes if axes else part.axes
    for index in indices:
        new.inputs += index.values
    new.axes = axes - new.combined_axes if op in _BINDING else axes
    return _interned.setdefault(key, new)


def const(value: Number, dtype: torch.dtype) -> Expr:
    if dtype in dtypes.FP8:
        return node("cast", dtype, (const(value, torch.float32),))
    return node("const", dtype, data=dtypes.convert(value, dtype))


TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)


def scalar(source: Any, dtype: torch.dtype) -> Expr:
    """A number that the host passes in: the value of a sympy expression."""
    return node("scalar", dtype, data=source)


def var(name: str, dtype: torch.dtype, axes: Iterable[Axis] = ()) -> Expr:
    return node("var", dtype, indices=_axis_indices(axes), data=name)


RUN = node("var", torch.int64, data="run")


def value_of(index: Index | Size) -> Expr:
    index = index_of(index)
    if not index.terms and type(index.const) is int:
        return const(index.const, torch.int64)
    return node("index", torch.int64, indices=(index,))


def as_index(value: Expr) -> Index | None:
    """The index whose value this is, if there is one."""
    if value.op == "index":
        return value.indices[0]
    return index_of(value.data) if value.op == "const" and value.dtype is torch.int64 else None


def is_negative(index: Index) -> Expr:
    if index.is_below(0) or index.is_at_least(0):
        return TRUE if index.is_below(0) else FALSE
    return node("negative", torch.bool, indices=(index,))


def in_range(index: Index, start: Size, stop: Size) -> Expr:
    return ~is_negative(index - start) & is_negative(index - stop)


def _mask_args(mask: Expr | None) -> tuple[Expr, ...]:
    return () if mask is None or mask is TRUE else (mask,)


def read(buffer: Buffer, coords: Sequence[Index], mask: Expr | None = None) -> Expr:
    if mask is FALSE or 0 in buffer.shape:
        return const(0, buffer.dtype)
    if mask is not None and all(c.is_within(n) for c, n in zip(coords, buffer.shape, strict=True)):
        mask = None
    return node("read", buffer.dtype, _mask_args(mask), tuple(coords), buffer)


def load(buffer: Buffer, offset: Index, mask: Expr | None = None) -> Expr:
    if mask is FALSE:
        return const(0, buffer.dtype)
    if mask is not None and offset.is_within(buffer.span):
        mask = None
    return node("load", buffer.dtype, _mask_args(mask), (offset,), buffer)


VALUE_OUT_OF_RANGE = "a probability, class or position is out of range"


def checked(value: Expr, extent: Size, mask: Expr | None = None, fault: str | None = None) -> Expr:
    """The value, which must lie in range(extent) wherever the mask holds. Elsewhere the result still lies there.

    `fault` is the message of a failure, if the value is not an index.
    """
    return node("checked", torch.int64, (cast(value, torch.int64), *_mask_args(mask)), (index_of(extent),), fault)


def random_bits(seed: Expr, draw: int, counter: Index) -> Expr:
    """32 random bits that depend only on the three arguments."""
    return node("random", torch.uint32, (seed, const(draw, torch.int32)), (counter,))


def _axis_indices(axes: Iterable[Axis]) -> tuple[Index, ...]:
    return tuple(index_of(axis) for axis in sorted(axes, key=lambda axis: -axis.id) if axis.extent != 1)


def combine(op: str, combiner: str, state: Sequence[Expr], axes: Iterable[Axis]) -> tuple[Expr, ...]:
    """The parts of a reduction (op "reduce") or of an inclusive scan (op "scan") of `state` over `axes`."""
    whole = node(op, state[0].dtype, tuple(state), _axis_indices(axes), combiner)
    return tuple(pick(whole, position) for position in range(len(state)))


def recurrence(nexts: Sequence[Expr], starts: Sequence[Expr], states: Sequence[Expr]) -> dict[Expr, Expr]:
    """For each state, its value along the states' axis."""
    whole = node("scan", nexts[0].dtype, (*nexts, *starts, *states), states[0].indices, "steps")
    return {state: pick(whole, position) for position, state in enumerate(states)}


def pick(whole: Expr, position: int) -> Expr:
    return node("pick", whole.args[position].dtype, (whole,), data=position)


def dot_product(left: Expr, right: Expr, inner: Axis, precision: str, bounds: tuple[Expr, ...] = ()) -> Expr:
    """The sum of left * right over `inner`, or over the part of it from a start to a stop, in float32 or int32.

    The precision is "exact"; for float32 "tf32", "split" to take each operand as three pieces of bfloat16, or "plain"
    to keep off the tensor cores; or "fast" to let fp8 sums lose bits.
    """
    dtype = torch.float32 if left.dtype.is_floating_point else torch.int32
    return node("dot", dtype, (left, right, *bounds), (index_of(inner),), precision)


def segment_of(position: Index, end: Expr, segments: Axis) -> Expr:
    """The first of the segments whose end lies beyond the position, or else the last."""
    return node("segment", torch.int64, (end, value_of(position)), (index_of(segments),))


def store(
    buffer: Buffer,
    offset: Index,
    value: Expr,
    mask: Expr | None = None,
    mode: str | None = None,
    axes: Iterable[Axis] = (),
) -> Expr:
    """A write. With a mode (sum, max or min) it is combined with what is there, once for each point of `axes`."""
    return node("store", buffer.dtype, (value, *_mask_args(mask)), (offset, *_axis_indices(axes)), (buffer, mode))


def _is_lossless(source: torch.dtype, target: torch.dtype) -> bool:
    if source is torch.bool:
        return True
    if source.is_floating_point or target.is_floating_point:
        return source.is_floating_point and target.is_floating_point and target.itemsize > source.itemsize
    return target.itemsize > source.itemsize and target.is_signed


def _fits(value: Expr, narrow: torch.dtype, depth: int = 3) -> bool:
    """Whether it only selects among values of the half type, as relu does, so that rounding changes nothing."""
    if narrow not in (torch.float16, torch.bfloat16):
        return False
    if value.op == "const":
        return dtypes.convert(value.data, narrow) == value.data
    if value.op in ("where", "maximum", "minimum", "abs", "neg") and depth:
        return all(_fits(arg, narrow, depth - 1) for arg in value.args[value.op == "where" :])
    return value.op == "cast" and value.args[0].dtype is narrow


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    source = value.dtype
    if source is dtype:
        return value
    if value.op == "const" and (dtype.is_floating_point or math.isfinite(value.data)):
        return const(value.data, dtype)
    is_round_trip = value.op == "cast" and value.args[0].dtype is dtype
    if is_round_trip and (_is_lossless(dtype, source) or _fits(value.args[0], source)):
        return value.args[0]
    if torch.float32 not in (source, dtype) and (source in dtypes.NARROW_FLOATS or dtype in dtypes.NARROW_FLOATS):
        return cast(cast(value, torch.float32), dtype)
    if dtype is torch.bool:
        return value.args[0] if value.op == "cast" and value.args[0].dtype is dtype else value.ne(0)
    if source.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
        return cast(cast(value, torch.int32), dtype)  # wraps as eager does, where hardware would saturate
    return node("cast", dtype, (value,))


def bitcast(value: Expr, dtype: torch.dtype) -> Expr:
    return value if value.dtype is dtype else node("bitcast", dtype, (value,))


def where(condition: Expr, yes: Operand, no: Operand) -> Expr:
    yes, no = _operands((yes, no))
    if condition.op == "const" or yes is no:
        return yes if condition is TRUE else no
    if condition.op == "not":
        return where(condition.args[0], no, yes)
    if yes.dtype is torch.bool:
        return (condition & yes) | (~condition & no)
    return node("where", yes.dtype, (condition, yes, no))


def _operands(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    return tuple(operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands)


def _fold_logic(op: str, args: tuple[Expr, ...]) -> Expr | None:
    if op == "not":
        return args[0].args[0] if args[0].op == "not" else {TRUE: FALSE, FALSE: TRUE}.get(args[0])
    if op == "xor" and FALSE in args:
        return args[args[0] is FALSE]
    if op in ("and", "or"):
        neutral, dominant = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
        left, right = args
        if dominant in args:
            return dominant
        return right if left is neutral else left if right is neutral or left is right else None
    return None


def _is_modest(index: Index) -> bool:
    """The index algebra does not wrap around as int64 does, so it takes only numbers that stay far from that."""
    sizes = [size for part in index.parts() for size in (part.const, *(c for _, c in part.terms))]
    numbers = (n for size in sizes for n in ([size] if type(size) is int else size.atoms(sympy.Number)))
    reaches = map(sympy.sympify, map(magnitude, index.parts())) if index.divisions else ()
    largest = (reach.xreplace(dict.fromkeys(reach.free_symbols, sympy.Integer(2**31))) for reach in reaches)
    return all(abs(number) < 2**31 for number in numbers) and all(reach < 2**62 for reach in largest)


def _is_plain_division(left: Index, right: Index) -> bool:
    """The ops round toward zero, and the algebra down."""
    is_constant = not right.terms and type(right.const) is int and 0 < right.const < 2**31
    return is_constant and not left.values and left.divisions < 4 and left.is_at_least(0)


def _fold_indices(op: str, args: tuple[Expr, ...]) -> Expr | None:
    """Keep arithmetic on positions in the index algebra, where it has bounds."""
    if len(args) != 2 or (left := as_index(args[0])) is None or (right := as_index(args[1])) is None:
        return None
    if op in ("lt", "le"):
        return is_negative(left - right - int(op == "le"))
    if op in ("add", "sub"):
        result = left + right if op == "add" else left - right
    elif op == "mul" and not (left.terms and right.terms):
        result = left * right.const if left.terms else right * left.const
    elif op in ("int_div", "int_rem") and _is_plain_division(left, right):
        result = left // right.const if op == "int_div" else left % right.const
    else:
        return None
    return value_of(result) if _is_modest(result) else None


# Rounding a float64 result to float32 gives what float32 arithmetic would, for each of these.
_CONSTANT_FOLDS: dict[str, Callable[..., Number | None]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le")},
    "div": lambda a, b: a / b if b else None,
    "maximum": lambda a, b: max(a, b) if a != b else None,
}


def apply(op: str, *operands: Operand) -> Expr:
    """A row of `OPS`. Python numbers take the type of the other operands."""
    args = _operands(operands)
    dtype = args[0].dtype
    if dtype in dtypes.NARROW_FLOATS or any(arg.dtype is not dtype for arg in args):
        raise TypeError(f"{op} cannot take {', '.join(dtypes.short_name(arg.dtype) for arg in args)}")
    if op in _CONSTANT_FOLDS and all(arg.op == "const" and math.isfinite(arg.data) for arg in args):
        folded_value = _CONSTANT_FOLDS[op](*(arg.data for arg in args))
        if folded_value is not None:
            return const(folded_value, torch.bool if OPS[op].compares else dtype)
    if op in ("shift_left", "shift_right") and args[1].is_const(0):
        return args[0]
    if (
        op == "div"
        and args[1].op == "const"
        and 2**-126 <= abs(by := args[1].data) <= 2**126
        and abs(math.frexp(by)[0]) == 0.5
    ):
        return args[0] * (1 / by)  # the reciprocal of a power of two is exact
    if op == "mul" and (args[0].is_const(1) or args[1].is_const(1)):
        return args[1] if args[0].is_const(1) else args[0]
    folded = _fold_logic(op, args) if dtype is torch.bool else _fold_indices(op, args) if dtype is torch.int64 else None
    return folded or node(op, torch.bool if OPS[op].compares else dtype, args)


def rebuild(old: Expr, args: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
    """A node like `old` with other operands, simplified anew."""
    if args == old.args and indices == old.indices:
        return old
    op = old.op
    if op in OPS:
        return where(*args) if op == "where" else apply(op, *args)
    if op in ("read", "load") and old.dtype is old.buffer.dtype:
        return read(old.data, indices, *args) if op == "read" else load(old.data, indices[0], *args)
    if op in ("index", "negative"):
        return value_of(indices[0]) if op == "index" else is_negative(indices[0])
    if op == "cast":
        return cast(args[0], old.dtype)
    if op in ("checked", "store"):
        args = (args[0], *_mask_args(args[1] if len(args) > 1 else None))
    if op in ("reduce", "scan", "store", "var"):
        kept = int(op == "store")
        indices = indices[:kept] + _axis_indices(_NO_AXES.union(*(index.axes for index in indices[kept:])))
    new = node(op, old.dtype, args, indices, old.data)
    if op in _BINDING or op == "scan":
        before, after = volume(old.combined_axes), volume(new.combined_axes)
        if type(before) is int and before != after:
            raise AssertionError(f"a change of axes made a {op} over {before} points one over {after}")
    return new


def walk(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """Each node under the roots once, inputs first. Known nodes are neither listed nor entered."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    path: list[Expr] = []
    pending = [iter(roots)]  # for the roots, and for each node on the path: the inputs that are left
    while pending:
        for child in pending[-1]:
            if child not in seen and child not in known:
                seen.add(child)
                path.append(child)
                pending.append(iter(child.inputs))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def divisions_in(nodes: Iterable[Expr]) -> int:
    """The most divisions and remainders in the indices of any one of the nodes."""
    return max((sum(index.divisions for index in node.indices) for node in nodes), default=0)


def atoms_of(nodes: Iterable[Expr]) -> list[Atom]:
    """Of their indices, at any depth."""
    parts = (part for node in nodes for index in node.indices for part in index.parts())
    return list(dict.fromkeys(atom for part in parts for atom, _ in part.terms))


def divisors_of(nodes: Iterable[Expr], axis: Axis) -> list[Size]:
    """By which their indices divide the axis itself, as they do to recover the axes that it was flattened from."""
    return [atom.by for atom in atoms_of(nodes) if isinstance(atom, Div | Mod) and atom.index == index_of(axis)]


def rewrite(
    roots: Sequence[Expr],
    rule: Callable[[Expr], Expr | None] | None = None,
    axes: Mapping[Axis, Index] | None = None,
    known: Mapping[Expr, Expr] | None = None,
) -> tuple[Expr, ...]:
    """Rebuild from the leaves up: substitute `axes`, then offer each node to `rule`, which may replace it.

    The nodes in `known` are replaced as they stand, whatever becomes of the nodes beneath them.
    """
    done, axes = dict(known or {}), axes or {}
    for old in walk(roots, known or ()):
        indices = old.indices and tuple([index.substitute(axes, done) for index in old.indices])
        new = rebuild(old, tuple([done[arg] for arg in old.args]), indices)
        done[old] = (rule and rule(new)) or new
    return tuple(done[root] for root in roots)


def substitute(value: Expr, axes: Mapping[Axis, Index], mask: Expr | None = None) -> Expr:
    """The value at other coordinates. Where the mask is false it touches no memory and raises no error."""
    moved = {axis: index for axis, index in axes.items() if axis in value.axes and index != index_of(axis)}
    if moved:
        (value,) = rewrite([value], axes=moved)
    if mask is None or mask is TRUE:
        return value
    guarded = set(walk([mask]))

    def guard(new: Expr) -> Expr | None:
        if new.op in ("int_div", "int_rem") and new.args[1].op != "const" and new not in guarded:
            return apply(new.op, new.args[0], where(mask, new.args[1], 1))
        if new.op not in ("read", "load", "checked") or new in guarded:
            return None
        both = mask if new.mask is None or new.mask is mask else mask & new.mask
        return rebuild(new, (*new.args[: new.op == "checked"], both), new.indices)

    return rewrite([value], guard)[0]


def grain_of(value: Expr, axis: Axis) -> int:
    """The length of the aligned runs along the axis in which the value stays the same."""
    quotients = (a for a in atoms_of(walk([value])) if isinstance(a, Div) and a.index == index_of(axis))
    if (grain := math.gcd(*(each.by for each in quotients if type(each.by) is int))) <= 1:
        return 1
    runs, within = Axis(axis.id, ceil_quotient(axis.extent, grain)), Axis(-1, grain)
    return 1 if within in substitute(value, {axis: index_of(runs) * grain + index_of(within)}).axes else grain
