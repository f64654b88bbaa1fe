"""The online softmax, and the handling of values that are not finite under a mask."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from fusegen.runtime.device.arithmetic import max, maximum, quick_exp2


@triton.jit
def online_softmax(logits, peak, total, scale):
    """A block's weights, the factor for the earlier sums, and the rows' new peak and total. `scale` is positive.

    It is not fused into the subtraction: the peak's own exponent must be exactly zero, however large the logits are.
    """
    rate = scale * 1.4426950408889634
    new_peak = maximum(peak, max(logits, 1, keep_dims=True))
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    weights, rescale = quick_exp2((logits - shift) * rate), quick_exp2((peak - shift) * rate)
    return weights, rescale, new_peak, tl.fma(total, rescale, tl.sum(weights, 1, keep_dims=True))


@triton.jit
def softmax_step(logits, peak, total, scale=1.0):
    """What the kernels in stored dumps and saved programs may call. Their peak is that of the scaled logits."""
    return online_softmax(logits * scale, peak, total, 1.0)


@triton.jit
def has_nan(block):
    total = tl.sum(tl.sum(block, 1), 0)
    return total != total


@triton.jit
def finite_part(block):
    return tl.where(tl.abs(block.to(tl.float32)) < float("inf"), block, tl.zeros_like(block))


@triton.jit
def infinite_product(weights, is_kept, values):
    """What the kept weights times the values that are not finite add up to: 0, an infinity, or NaN.

    Each of the 16 keys has two bits, one for each sign. A weight of zero has both signs, and a NaN is both infinities.
    """
    up = 1 << tl.arange(0, 16)
    down = up << 16
    wide_weights, wide_values = weights.to(tl.float32), values.to(tl.float32)
    signs = tl.where(wide_weights >= 0, up[None, :], 0) | tl.where(wide_weights <= 0, down[None, :], 0)
    signs = tl.sum(tl.where(is_kept, signs, 0), 1, keep_dims=True)
    turned = (signs << 16) | ((signs >> 16) & 0xFFFF)
    infinities = tl.where(wide_values < float("inf"), 0, up[:, None])
    infinities = tl.sum(infinities | tl.where(wide_values > float("-inf"), 0, down[:, None]), 0, keep_dims=True)
    rising = tl.where((signs & infinities) != 0, float("inf"), 0.0)
    return rising + tl.where((turned & infinities) != 0, float("-inf"), 0.0)
