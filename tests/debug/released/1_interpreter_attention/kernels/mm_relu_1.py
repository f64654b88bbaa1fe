# Ops: aten.mm.default, aten.relu.default
# From: model.py:4: return (attended.flatten(0, 2) @ weight).relu()
# Reads: attend float32[1, 2, 24, 16]; weight float32[16, 16]
# Writes: relu float32[48, 16]
# Plan: product over 48 x 16
# Moves: 7,168 bytes
import triton
import triton.language as tl
from fusegen.runtime import device as fg
from fusegen.runtime import kernel


@kernel("*fp32 *fp32 *fp32", warps=4, stages=3, is_persistent=True)
@triton.jit
def mm_relu_1(attend_ptr, weight_ptr, relu_out_ptr):
    for tile in tl.range(tl.program_id(0), 1, tl.num_programs(0), flatten=True):
        row_tile, col_tile = fg.place_tile(tile, 1, 1)
        first_row = row_tile * 64
        row = first_row + tl.arange(0, 64)[:, None]
        row_ok = row < 48
        col = tl.arange(0, 16)[None, :]
        product = tl.zeros([64, 16], tl.float32)
        k = tl.arange(0, 16)[None, :]
        attend = tl.load(attend_ptr + (k + row * 16), mask=row_ok, other=0.0)
        k_1 = tl.arange(0, 16)[:, None]
        weight = tl.load(weight_ptr + (k_1 * 16 + col))
        product = tl.dot(attend, weight, product, input_precision="ieee")
        tl.store(relu_out_ptr + (row * 16 + col), fg.maximum(product, 0.0), mask=row_ok)


if __name__ == "__main__":
    from fusegen.debug import main

    main(__file__)  # compares with eager, and times
