"""Matrix-vector products with quantised weights, as in decoding at batch 1.

The matrix is an MLP projection of a 70B-parameter Llama. Even in int4 it is over twice the size of an H100's L2
cache, so every call reads it from memory.
"""

import torch
import torch.nn.functional as F

from benchmarks.workload import Workload, workload

INT4_GROUP = 128  # consecutive weights that share a scale


def matrix_shape(on):
    return on.size((28672, 8192), small=(32, 512))


def matvec(fn, x, weight, scales):
    output_bytes = len(weight) * x.element_size()
    return Workload(fn, (x, weight, scales), x.nbytes + weight.nbytes + scales.nbytes + output_bytes)


@workload("decode")
def int8_matvec(on):
    def fn(x, weight, scales):
        return F.linear(x, weight.to(x.dtype)) * scales

    rows, width = matrix_shape(on)
    weight = torch.randint(-128, 128, (rows, width), device=on.device, dtype=torch.int8)
    return matvec(fn, on.randn(1, width), weight, on.randn(rows) / 128)


@workload("decode")
def int4_matvec(on):
    def fn(x, packed, scales):
        nibbles = torch.stack((packed & 15, packed >> 4), -1).view(*scales.shape, INT4_GROUP)
        weight = (nibbles.to(x.dtype) - 8) * scales.unsqueeze(-1)
        return F.linear(x, weight.flatten(1))

    rows, width = matrix_shape(on)
    packed = torch.randint(0, 256, (rows, width // 2), device=on.device, dtype=torch.uint8)
    return matvec(fn, on.randn(1, width), packed, on.randn(rows, width // INT4_GROUP) / 8)
