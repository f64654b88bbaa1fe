"""Element types, and constants of them."""

import math
import struct
from typing import TypeAlias

import numpy as np
import torch

Number: TypeAlias = bool | int | float

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# These are stored and selected, but arithmetic on them happens in float32.
NARROW_FLOATS = (torch.float16, torch.bfloat16, *FP8)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32, torch.uint64)
SUPPORTED = frozenset((torch.bool, *INTEGERS, *NARROW_FLOATS, torch.float32, torch.float64))
SIGNED_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type in which arithmetic on `dtype` is done."""
    return torch.float32 if dtype in NARROW_FLOATS else torch.int32 if dtype is torch.bool else dtype


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def limits(dtype: torch.dtype) -> tuple[Number, Number]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (False, True) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def convert(value: Number, dtype: torch.dtype) -> Number:
    """The value that `dtype` holds after a cast: floats round, and integers wrap."""
    if dtype is torch.bool:
        return bool(value)
    if not dtype.is_floating_point:
        low, high = limits(dtype)
        return (int(value) - low) % (high - low + 1) + low
    if dtype is torch.float64 or not math.isfinite(value):
        return float(value)
    with np.errstate(over="ignore"):
        single = np.float32(value)
        if dtype is torch.float16:
            return float(np.float16(single))
    if dtype is torch.bfloat16:
        bits = int(single.view(np.uint32))
        return struct.unpack("f", struct.pack("I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))[0]
    return float(single)
