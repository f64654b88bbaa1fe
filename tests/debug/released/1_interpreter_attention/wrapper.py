import torch

from fusegen import runtime
from fusegen.runtime import empty_cpu, empty_cuda, view

kernels = runtime.Kernels(__file__)
attend_0 = kernels.load('attend_0')
mm_relu_1 = kernels.load('mm_relu_1')


def call(args):
    [q, k, v, weight] = args
    args.clear()
    attend = empty_cpu((1, 2, 24, 16), (768, 384, 16, 1), torch.float32)
    attend_0.launch(None, (2,), q, k, v, attend)
    del q, k, v
    relu = empty_cpu((48, 16), (16, 1), torch.float32)
    mm_relu_1.launch(None, (1,), attend, weight, relu)
    del attend, weight
    return [relu]


if __name__ == "__main__":
    from fusegen.debug import main

    main(__file__)  # compares with eager, and times
