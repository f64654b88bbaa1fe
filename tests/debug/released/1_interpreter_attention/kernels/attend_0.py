# Ops: fusegen.attend.default
# From: model.py:3: attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
# Reads: q float32[1, 2, 24, 16]; k float32[1, 2, 24, 16]; v float32[1, 2, 24, 16]
# Writes: attend float32[1, 2, 24, 16]
# Plan: attention over 24 x 16
# Moves: 12,288 bytes
import triton
import triton.language as tl
from fusegen.runtime import device as fg
from fusegen.runtime import kernel


@kernel("*fp32 *fp32 *fp32 *fp32", warps=4)
@triton.jit
def attend_0(q_ptr, k_ptr, v_ptr, attend_out_ptr):
    batch, row_tile = fg.place_in_bands(tl.program_id(0), 2, 1, 5461)
    row = (1 - 1 - row_tile) * 32 + tl.arange(0, 32)[:, None]
    row_ok = row < 24
    feature = tl.arange(0, 16)[None, :]
    feature_1 = tl.arange(0, 16)[None, :]
    q = tl.load(q_ptr + (feature_1 + row * 16 + batch * 384), mask=row_ok, other=0.0)
    total = tl.full([32, 1], 0.0, tl.float32)
    mixed = tl.full([32, 16], 0.0, tl.float32)
    peak = tl.full([32, 1], float("-inf"), tl.float32)
    maximum = fg.maximum((row + 1).to(tl.int64), tl.full([], 0, tl.int64))
    minimum = fg.minimum(maximum, tl.full([], 24, tl.int64)).to(tl.int32)
    first, first_whole, stop_whole, stop = fg.block_ranges(
        tl.broadcast_to(tl.full([], 0, tl.int32), [32, 1]), minimum,
        tl.broadcast_to(tl.full([], True, tl.int1), [32, 1]), row_ok, 32,
    )
    for first_col in tl.range(first_whole, stop_whole, 32, num_stages=3):
        col_1 = first_col + tl.arange(0, 32)[:, None]
        feature_2 = tl.arange(0, 16)[None, :]
        k = tl.load(k_ptr + (col_1 * 16 + feature_2 + batch * 384))
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        weights, rescale, peak, total = fg.softmax_step(scores, peak, total, tl.full([], 0.25, tl.float32))
        mixed *= rescale
        feature_3 = tl.arange(0, 16)[None, :]
        v = tl.load(v_ptr + (col_1 * 16 + feature_3 + batch * 384))
        weights_1 = weights.to(tl.float32)
        mixed = tl.dot(weights_1, v, mixed, input_precision="ieee")
    gap = stop_whole - first_whole
    for edge in tl.range(first, stop - gap, 32, num_stages=3):
        first_col_1 = edge + tl.where(edge < first_whole, 0, gap)
        col_2 = first_col_1 + tl.arange(0, 32)[None, :]
        col_ok = col_2 < 24
        col_3 = first_col_1 + tl.arange(0, 32)[:, None]
        col_ok_1 = col_3 < 24
        feature_4 = tl.arange(0, 16)[None, :]
        k_1 = tl.load(k_ptr + (col_3 * 16 + feature_4 + batch * 384), mask=col_ok_1, other=0.0)
        scores_1 = tl.dot(q, tl.trans(k_1), input_precision="ieee")
        chosen = tl.where(col_2 - row < 1, scores_1 * 0.25, float("-inf"))
        weights_2, rescale_1, peak, total = fg.softmax_step(tl.where(col_ok, chosen, float("-inf")), peak, total)
        mixed *= rescale_1
        feature_5 = tl.arange(0, 16)[None, :]
        v_1 = tl.load(v_ptr + (col_3 * 16 + feature_5 + batch * 384), mask=col_ok_1, other=0.0)
        weights_3 = weights_2.to(tl.float32)
        mixed = tl.dot(weights_3, v_1, mixed, input_precision="ieee")
    chosen_1 = tl.where(total == 0.0, 0.0, mixed * tl.div_rn(1.0, total))
    tl.store(attend_out_ptr + (row * 16 + feature + batch * 384), chosen_1, mask=row_ok)


if __name__ == "__main__":
    from fusegen.debug import main

    main(__file__)  # compares with eager, and times
