import torch

from fusegen import runtime
from fusegen.runtime import empty_cpu, empty_cuda, view

kernels = runtime.Kernels(__file__)
mm_relu_1 = kernels.load('mm_relu_1')


def call(args):
    [weight, attend] = args
    args.clear()
    relu = empty_cpu((48, 16), (16, 1), torch.float32)
    mm_relu_1.launch(None, (1,), attend, weight, relu)
    return [relu]


# The same in eager.
import math
import operator

import torch


def forward(arg3_1, getitem):
    # model.py:4: return (attended.flatten(0, 2) @ weight).relu()
    view = torch.ops.aten.view.default(getitem, [48, 16])
    mm = torch.ops.aten.mm.default(view, arg3_1)
    relu = torch.ops.aten.relu.default(mm)
    return locals()


INPUTS = ['arg3_1', 'getitem']
CONSTANTS = 0
MUTATED = []
STRIDES = {'arg3_1': (16, 1), 'getitem': (768, 384, 16, 1)}
OUTPUTS = ['relu']
MOVED = {'mm_relu_1': 7168}
