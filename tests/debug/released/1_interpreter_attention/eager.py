import math
import operator

import torch


def forward(arg0_1, arg1_1, arg2_1, arg3_1):
    # model.py:3: attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    expand = torch.ops.aten.expand.default(arg0_1, [1, 2, 24, 16])
    expand_1 = torch.ops.aten.expand.default(arg1_1, [1, 2, 24, 16])
    expand_2 = torch.ops.aten.expand.default(arg2_1, [1, 2, 24, 16])
    scores = torch.ops.fusegen.scores.default(expand, expand_1)
    mul = torch.ops.aten.mul.Tensor(scores, 0.25)
    ones = torch.ops.aten.ones.default([24, 24], dtype=torch.bool, device=torch.device('cpu'), pin_memory=False)
    tril = torch.ops.aten.tril.default(ones)
    scalar_tensor = torch.ops.aten.scalar_tensor.default(float("-inf"), dtype=torch.float32, layout=torch.strided, device=torch.device('cpu'))
    where = torch.ops.aten.where.self(tril, mul, scalar_tensor)
    attend = torch.ops.fusegen.attend.default(where, None, expand_2, [0, 1, 2, 3], 0.0, False)
    getitem = attend[0]
    # model.py:4: return (attended.flatten(0, 2) @ weight).relu()
    view = torch.ops.aten.view.default(getitem, [48, 16])
    mm = torch.ops.aten.mm.default(view, arg3_1)
    relu = torch.ops.aten.relu.default(mm)
    return locals()


INPUTS = ['arg0_1', 'arg1_1', 'arg2_1', 'arg3_1']
CONSTANTS = 0
MUTATED = []
STRIDES = {}
RUNS_ALONE = True
OUTPUTS = ['relu']
MOVED = {'attend_0': 12288, 'mm_relu_1': 7168}
