import torch

from fusegen import runtime
from fusegen.runtime import empty_cpu, empty_cuda, view

kernels = runtime.Kernels(__file__)
attend_0 = kernels.load('attend_0')


def call(args):
    [q, k, v] = args
    args.clear()
    attend = empty_cpu((1, 2, 24, 16), (768, 384, 16, 1), torch.float32)
    attend_0.launch(None, (2,), q, k, v, attend)
    return [attend]


# The same in eager.
import math
import operator

import torch


def forward(arg0_1, arg1_1, arg2_1):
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
    return locals()


INPUTS = ['arg0_1', 'arg1_1', 'arg2_1']
CONSTANTS = 0
MUTATED = []
STRIDES = {'arg0_1': (768, 384, 16, 1), 'arg1_1': (768, 384, 16, 1), 'arg2_1': (768, 384, 16, 1)}
OUTPUTS = ['getitem']
MOVED = {'attend_0': 12288}
