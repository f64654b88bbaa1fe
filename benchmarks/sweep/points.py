"""The sweep's programs, shapes and floors."""

import math
from dataclasses import dataclass

import torch

from benchmarks.workload import Workload
from benchmarks.workloads.reduction import rms_norm

WIDTHS = (7, 64, 197, 4096, 50257, 262144, 1000003, 4194304)
SMALL_WIDTHS = (7, 64, 197, 4096)
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
INPUT_BYTES, SMALL_INPUT_BYTES = 200 * 2**20, 2**15

# About what one SM can keep while all of them work: an H100's has 256 KiB of registers and 380 KiB of the L2 cache.
ON_CHIP_BYTES = 512 * 2**10


def reads(row_bytes):
    """How often rows must be read when the output needs a reduction over them first."""
    return 1 if row_bytes <= ON_CHIP_BYTES else 2


def softmax(on, rows, width, dtype):
    x = on.randn(rows, width, dtype=dtype)
    return Workload(lambda x: x.softmax(-1), (x,), (reads(x[0].nbytes) + 1) * x.nbytes)


def rmsnorm(on, rows, width, dtype):
    x, w = on.randn(rows, width, dtype=dtype), on.randn(width, dtype=dtype)
    return Workload(rms_norm, (x, w), (reads(w.nbytes) + 1) * x.nbytes + w.nbytes)


def rmsnorm_train(on, rows, width, dtype):
    x, w = on.randn(rows, width, dtype=dtype, grad=True), on.randn(width, dtype=dtype, grad=True)
    forward = (reads(w.nbytes) + 1) * x.nbytes + w.nbytes
    # The backward pass reduces over a row of x and a row of the incoming gradient together.
    backward = (2 * reads(2 * w.nbytes) + 1) * x.nbytes + 2 * w.nbytes
    return Workload(rms_norm, (x, w), forward + backward, train=True)


def bias_relu(on, rows, width, dtype):
    x, b = on.randn(rows, width, dtype=dtype), on.randn(width, dtype=dtype)
    return Workload(lambda x, b: (x + b).relu(), (x, b), 2 * x.nbytes + b.nbytes)


def shape_around(axis, rows, width):
    """A shape with about `rows` lines of length `width` along the first, a middle or the last axis, and that axis."""
    if axis == "first":
        return (width, rows), 0
    if axis == "last":
        return (rows, width), 1
    inner = 2 ** (math.isqrt(rows).bit_length() - 1)
    return (rows // inner, width, inner), 1


def reduction(op, axis):
    def build(on, rows, width, dtype):
        shape, dim = shape_around(axis, rows, width)
        x = on.randn(*shape, dtype=dtype)
        result_dtype = torch.int64 if op is torch.argmax else dtype
        return Workload(lambda x: op(x, dim), (x,), x.nbytes + x.numel() // width * result_dtype.itemsize)

    return build


FAMILIES = {build.__name__: build for build in (softmax, rmsnorm, rmsnorm_train, bias_relu)} | {
    f"{op.__name__}_{axis}": reduction(op, axis)
    for op in (torch.sum, torch.argmax)
    for axis in ("first", "middle", "last")
}


@dataclass(frozen=True)
class Point:
    family: str
    width: int  # the length of the reduced axis, or of the broadcast operand
    dtype: str

    @property
    def name(self):
        return f"{self.family}_{self.width}_{self.dtype}"

    def build(self, on):
        dtype = DTYPES[self.dtype]
        rows = max(4, on.size(INPUT_BYTES, small=SMALL_INPUT_BYTES) // (self.width * dtype.itemsize))
        return FAMILIES[self.family](on, rows, self.width, dtype)


def make_points(widths, both_dtypes=False):
    """Each family at each width. The dtype changes every two widths, so that each meets odd and even ones."""
    return [
        Point(family, width, dtype)
        for f, family in enumerate(FAMILIES)
        for w, width in enumerate(widths)
        for d, dtype in enumerate(DTYPES)
        if both_dtypes or d == (f + w // 2) % 2
    ]
