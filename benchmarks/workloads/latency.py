"""Small inputs, on which the host's cost per launch decides."""

import torch.nn.functional as F

from benchmarks.workload import Workload, workload
from benchmarks.workloads.reduction import rms_norm


@workload("latency")
def one_small_kernel(on):
    return Workload(lambda x, b: F.gelu(x + b), (on.randn(8, 1024), on.randn(1024)))


@workload("latency")
def decode_mlp_stack(on):
    def fn(x, norms, ups, downs):
        for norm, up, down in zip(norms, ups, downs):
            gate, value = (rms_norm(x, norm) @ up).chunk(2, -1)
            x = x + (F.silu(gate) * value) @ down
        return x

    layers, width = on.choose((16, 512), small=(2, 64))
    x = on.randn(1, width)
    norms = [on.randn(width) for _ in range(layers)]
    ups = [on.randn(width, 4 * width) / 32 for _ in range(layers)]
    downs = [on.randn(2 * width, width) / 32 for _ in range(layers)]
    return Workload(fn, (x, norms, ups, downs))
