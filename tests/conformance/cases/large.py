"""Faults that small inputs cannot show: races between blocks, and launch limits."""

import torch

from tests.conformance.inputs import ints, whole
from tests.conformance.registry import large_case


@large_case
def inplace_races_between_blocks(device):
    """Transposed, shifted and foreach self-updates with more blocks than run at once (48 MB)."""

    def fn(a, b, c):
        a.sub_(a.t() * 0.5)
        b[7:] = b[:-7].clone()
        torch._foreach_sub_([c], [c.roll(1000, 0)])

    return fn, lambda: tuple(whole(device, 2001, 2001, seed=i) for i in range(3))


@large_case
def tiled_axis_beyond_grid_limit(device):
    """Either axis of a 2-D tiling needs over 65535 blocks for tiles up to 128 (34 MB)."""

    def fn(tall, wide):
        return tall + wide.t(), wide - tall.t()

    n = 65536 * 128 + 77
    return fn, lambda: (
        ints(device, 0, 99, n, 2, dtype=torch.uint8),
        ints(device, 0, 99, 2, n, seed=1, dtype=torch.uint8),
    )


@large_case
def offsets_beyond_int32(device):
    """Few elements, but their offsets exceed 2^31 (reserves 2.2 GB, touches a few pages)."""

    def fn(x):
        return x + 1, x.amax(1)

    def make_args():
        pitch = 2**30 + 4096
        x = torch.empty_strided((3, 64), (pitch, 1), dtype=torch.uint8, device=device)
        return (x.copy_(ints(device, 0, 200, 3, 64, dtype=torch.uint8)),)

    return fn, make_args


@large_case
def element_count_beyond_int32(device):
    """A reduction over more than 2^31 elements of an expanded, and so tiny, input."""

    def fn(x):
        return x.sum()

    return fn, lambda: (ints(device, 1, 9, 1, 4096).expand(2**19 + 3, 4096),)
