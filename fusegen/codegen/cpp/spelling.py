"""How C++ spells types, constants and scalar ops. Namespace `fg` is in fusegen/runtime/cpp."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from fusegen.codegen import expressions
from fusegen.codegen.expressions import ATOM, COMPARE, SUM, UNARY, Code, call, infix
from fusegen.codegen.text import Lines, Names
from fusegen.ir.dtypes import NARROW_FLOATS, Number, short_name

BITS = COMPARE  # C++ ranks bitwise operators and comparisons otherwise than Python, so mixtures always get brackets

RESERVED = """alignas alignof and_eq asm auto bitand bitor bool case catch char compl concept const consteval constexpr
constinit const_cast decltype default delete do double dynamic_cast enum errno explicit export extern false float
friend goto inline int long mutable namespace new noexcept not_eq nullptr operator or_eq private protected public
register reinterpret_cast requires short signed sizeof static static_assert static_cast struct switch template this
thread_local throw true typedef typeid typename typeof union unsigned using virtual void volatile wchar_t xor xor_eq
char8_t char16_t char32_t co_await co_return co_yield int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t
bfloat16 float16 float8_e4m3fn float8_e5m2 fg program lanes args launch member table owners aligned distance""".split()

INFIX = {op: (symbol, binds if binds >= SUM else BITS) for op, (symbol, binds) in expressions.INFIX.items()}
INFIX |= dict.fromkeys(("div", "int_div"), INFIX["quick_div"])
ON_POSITIONS = {"minimum": "fg::min", "maximum": "fg::max", "ceil_div": "fg::ceil_div"}
PREFIX = {"neg": "-", "not": "~"}
ON_MASKS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
MAY_OVERFLOW = {"add", "sub", "mul", "neg", "abs", "not", "shift_left", "int_div"}  # an integer narrower than its lane

_VECTORS = {
    **dict.fromkeys(NARROW_FLOATS, "Bits"),
    torch.bool: "Mask",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.uint32: "UInt",
    torch.int64: "Long",
    torch.uint64: "ULong",
}


class LowerCaseNames(Names):
    """So that none is a macro's or a type's."""

    def __init__(self) -> None:
        super().__init__(RESERVED)

    def fresh(self, wish: str) -> str:
        return super().fresh(wish.lower())


@contextlib.contextmanager
def braces(lines: Lines, head: str, tail: str = "}") -> Iterator[None]:
    with lines.block(f"{head} {{"):
        yield
    lines.add(tail)


def add_call(lines: Lines, head: str, items: Sequence[str], tail: str) -> None:
    count = len(lines.lines)
    lines.add_call(head, items, tail)
    if len(lines.lines) > count + 1:  # C++ allows no comma after the last item
        lines.lines[-2:] = [lines.lines[-2].removesuffix(",") + tail]


def type_name(dtype: torch.dtype) -> str:
    """Of an element in memory."""
    if dtype in (torch.float32, torch.float64):
        return "float" if dtype is torch.float32 else "double"
    return short_name(dtype) + "_t" * ("int" in short_name(dtype))


def lane_name(dtype: torch.dtype) -> str:
    return type_name(dtype) if dtype.itemsize >= 4 else "int32_t"


def vector_name(dtype: torch.dtype) -> str:
    return _VECTORS.get(dtype, "Int")


def literal(value: Number, dtype: torch.dtype) -> Code:
    """A number that an operator spreads over the lanes of its other operand."""
    if dtype is torch.bool:
        text = "-1" if value else "0"
    elif not dtype.is_floating_point:
        text = "INT64_MIN" if value == -(2**63) else f"{value}{'u' * (value >= 2**63)}"
    elif not math.isfinite(value):
        text = "fg::NAN" if math.isnan(value) else f"{'-' * (value < 0)}fg::INFINITY"
    else:
        text = repr(value) if dtype is torch.float64 else f"{np.float32(value)!s}f"
    return Code(text, binds=UNARY if text[0] == "-" else ATOM)


def constant(value: Number, dtype: torch.dtype) -> Code:
    if dtype in NARROW_FLOATS:
        return converted(constant(value, torch.float32), torch.float32, dtype)
    return call(vector_name(dtype), literal(value, dtype))


def wrapped(code: Code, dtype: torch.dtype) -> Code:
    return call(f"fg::wrap<{type_name(dtype)}>", code)


def converted(code: Code, source: torch.dtype, target: torch.dtype) -> Code:
    if source in NARROW_FLOATS:
        return call(f"fg::widen<{type_name(source)}>", code)
    if target in NARROW_FLOATS:
        return call(f"fg::narrow<{type_name(target)}>", converted(code, source, torch.float32))
    if target is torch.bool:
        return infix(code, "!=", Code("0"), BITS)
    if source is torch.bool:
        code = infix(code, "&", Code("1"), BITS)
    if lane_name(source) != lane_name(target):
        code = call(f"fg::cast<{lane_name(target)}>", code)
    return wrapped(code, target) if target.itemsize < 4 and source is not torch.bool else code


def reinterpreted(code: Code, source: torch.dtype, target: torch.dtype) -> Code:
    if target.itemsize >= 4:
        return call(f"fg::bitcast<{type_name(target)}>", code)
    if torch.bool in (source, target):
        return converted(code, *(dtype if dtype is torch.bool else torch.int32 for dtype in (source, target)))
    return wrapped(code, target)
