"""The online softmax, and the handling of values that are not finite under a mask."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from fusegen.runtime.device.arithmetic import exp_or_zero, max, maximum


@triton.jit
def softmax_step(logits, peak, total, scale=1.0):
    """Only stored kernels call it. A block's weights, the factor for the earlier sums, and the new peak and total."""
    logits *= scale
    new_peak = maximum(peak, max(logits, 1, keep_dims=True))
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    weights, rescale = exp_or_zero(logits - shift), exp_or_zero(peak - shift)
    return weights, rescale, new_peak, tl.fma(total, rescale, tl.sum(weights, 1, keep_dims=True))


@triton.jit
def infinite_product(weights, values):
    """What the weights times the values that are not finite add up to: 0, an infinity, or NaN.

    Each of the 16 keys has two bits, one for each sign. A weight of zero has both signs, and one that is NaN neither.
    A value that is NaN is both infinities.
    """
    up = 1 << tl.arange(0, 16)
    down = up << 16
    wide_weights, wide_values = weights.to(tl.float32), values.to(tl.float32)
    signs = tl.where(wide_weights >= 0, up[None, :], 0) | tl.where(wide_weights <= 0, down[None, :], 0)
    signs = tl.sum(signs, 1, keep_dims=True)
    turned = (signs << 16) | ((signs >> 16) & 0xFFFF)
    infinities = tl.where(wide_values < float("inf"), 0, up[:, None])
    infinities = tl.sum(infinities | tl.where(wide_values > float("-inf"), 0, down[:, None]), 0, keep_dims=True)
    rising = tl.where((signs & infinities) != 0, float("inf"), 0.0)
    return rising + tl.where((turned & infinities) != 0, float("-inf"), 0.0)
