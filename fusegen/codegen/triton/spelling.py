"""How Triton spells types, constants and scalar ops. `fg` is fusegen.runtime.device."""

import math
import struct

import numpy as np
import torch

from fusegen.ir.dtypes import FP8, NARROW_FLOATS, Number, short_name
from fusegen.ir.ops import MATH

_TYPES = {torch.bool: "int1", torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5"}
_SIGNATURES = {torch.bool: "i1", torch.bfloat16: "bf16", torch.float8_e4m3fn: "fp8e4nv", torch.float8_e5m2: "fp8e5"}

FUNCTIONS = {
    **{name: f"libdevice.{name}" for name in MATH},
    "floor": "tl.floor",
    "ceil": "tl.ceil",
    "abs": "tl.abs",
    "fma": "tl.fma",
    "where": "tl.where",
    "maximum": "fg.maximum",
    "minimum": "fg.minimum",
    "div": "tl.div_rn",
    "sqrt": "tl.sqrt_rn",
    "quick_exp": "fg.exp",
    "quick_log": "fg.quick_log",
    "quick_exp2": "fg.quick_exp2",
    "sigmoid": "fg.sigmoid",
    "tf32": "fg.to_tf32",
    "truncated": "fg.truncate_to_bfloat16",
    "field": "fg.biased_field",
    "scaled_field": "fg.scaled_field",
}
ON_POSITIONS = {"minimum": "tl.minimum", "maximum": "tl.maximum", "ceil_div": "tl.cdiv", "where": "tl.where"}
PREFIX = {"neg": "-", "not": "~", "rarely": ""}
# On float64 Triton's plain divide and square root are exact already, and the others do not exist.
DOUBLE_FUNCTIONS = {"sqrt": "tl.sqrt", "quick_exp": "libdevice.exp"}

REDUCTIONS = {"sum": "tl.sum", "prod": "fg.prod", "max": "fg.max", "min": "fg.min"}
SCANS = {
    "sum": "fg.add",
    "signed_sum": "fg.add",
    "prod": "fg.multiply",
    "log_sum": "fg.log_add_exp",
    "last_run": "fg.add_in_run",
    "last_argmax": "fg.later_max",
    "last_argmin": "fg.later_min",
}
ATOMICS = {"sum": "tl.atomic_add", "max": "fg.atomic_max", "min": "fg.atomic_min"}


def type_name(dtype: torch.dtype) -> str:
    return f"tl.{_TYPES.get(dtype) or short_name(dtype)}"


def signature_name(dtype: torch.dtype) -> str:
    kind = "fp" if dtype.is_floating_point else "i" if dtype.is_signed else "u"
    return _SIGNATURES.get(dtype) or f"{kind}{8 * dtype.itemsize}"


def dot_settings(dtype: torch.dtype, precision: str, step: object) -> list[str]:
    """For operands of this type, and a step of this length along the inner axis."""
    if dtype in FP8:  # tensor cores keep only 14 bits of such sums, so each step's is moved to float32
        return [f"max_num_imprecise_acc={step}"] * (precision == "exact")
    if dtype is torch.float32:
        return [f'input_precision="{"tf32" if precision == "tf32" else "ieee"}"']
    return [] if dtype.is_floating_point else ["out_dtype=tl.int32"]


def _digits(value: Number, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return repr(value)
    if not math.isfinite(value):
        return f'float("{value}")'
    if dtype is not torch.float64 and np.float32(short := float(str(np.float32(value)))) == value:
        return repr(short)
    return repr(value)


def literal(value: Number, dtype: torch.dtype) -> str | None:
    """A bare Python literal, if Triton reads it rightly beside a tensor of this type."""
    if dtype is torch.float32:
        is_normal = 2.0**-126 <= abs(value) <= 3e38 or not math.isfinite(value) or str(value) == "0.0"
        return _digits(value, dtype) if is_normal else None
    return repr(value) if dtype in (torch.int32, torch.int64) and abs(value) < 2**31 else None


def constant(value: Number, dtype: torch.dtype, shape: str = "[]") -> str:
    if dtype in NARROW_FLOATS:
        return f"{constant(value, torch.float32, shape)}.to({type_name(dtype)})"
    if str(value) == "-0.0":  # Triton takes any zero for +0.0
        bits, code = (torch.int64, "dq") if dtype is torch.float64 else (torch.int32, "fi")
        (pattern,) = struct.unpack(code[1], struct.pack(code[0], value))
        return f"{constant(pattern, bits, shape)}.to({type_name(dtype)}, bitcast=True)"
    return f"tl.full({shape}, {_digits(value, dtype)}, {type_name(dtype)})"
