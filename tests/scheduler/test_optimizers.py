"""Ten steps of each optimizer against eager, with new gradients at every step and a scheduled learning rate."""

import pytest
import torch
from torch import optim

from fusegen.backend import compile_graph
from fusegen.debug.summary import summarize

OPTIMIZERS = {
    "sgd": (optim.SGD, {"momentum": 0.9}),
    "nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "adam": (optim.Adam, {}),
    "adamw": (optim.AdamW, {"amsgrad": True, "maximize": True}),
    "rmsprop": (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    "adagrad": (optim.Adagrad, {"lr_decay": 0.1}),
    "adadelta": (optim.Adadelta, {}),
    "adamax": (optim.Adamax, {}),
    "nadam": (optim.NAdam, {}),
    "radam": (optim.RAdam, {}),
    "asgd": (optim.ASGD, {"t0": 3}),
    "rprop": (optim.Rprop, {}),
}
ON_GPU = torch.cuda.is_available()
SHAPES = [(33, 5), (7,), (4, 4), (19,), (3,), (40,), (2, 3, 4), (9,), (1,)]


def train(name, foreach, device, wrap, count):
    kind, settings = OPTIMIZERS[name]
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in SHAPES[:count]]
    if ON_GPU and "capturable" in kind([torch.zeros(1)]).defaults:  # which Dynamo turns on, so eager should too
        settings = settings | {"capturable": True}
    # PyTorch's foreach Adam takes a tensor as its rate only on a GPU.
    is_scheduled = ON_GPU or not (foreach and issubclass(kind, optim.Adam))
    rate = torch.tensor if is_scheduled else float
    groups = [{"params": params[:1], "lr": rate(0.03)}, {"params": params[1:], "lr": rate(0.01)}]
    optimizer = kind(groups, foreach=foreach, **settings)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9 if is_scheduled else 1)
    step = wrap(lambda: optimizer.step())
    for _ in range(10):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(device)
        step()
        scheduler.step()
    return params


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("tables", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("foreach", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_ten_steps_match_eager(name, foreach, tables, device):
    graphs = []

    def backend(graph, inputs):
        return compile_graph(graph, inputs, options={"foreach_tables": tables}, observer=graphs.append)

    count = len(SHAPES) if ON_GPU or name == "adamw" else 3
    got = train(name, foreach, device, lambda step: torch.compile(step, backend=backend), count)
    torch.testing.assert_close(got, train(name, foreach, device, lambda step: step, count))
    report = summarize(graphs, None)
    assert report.kernels and not report.fallbacks
    # SGD's first step makes its momentum buffers, and so has a graph of its own.
    assert len(graphs) <= 1 + (OPTIMIZERS[name][0] is optim.SGD), [stages.name for stages in graphs]


@pytest.mark.parametrize("tables", [True, False])
def test_clipping_and_a_moving_average(tables, device):
    def fn(params, means):
        total = torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        torch._foreach_lerp_(means, [param.grad for param in params], 0.1)
        return total

    def run(step):
        torch.manual_seed(0)
        params = [torch.zeros(shape, device=device, requires_grad=True) for shape in SHAPES]
        means = [torch.zeros_like(param) for param in params]
        for _ in range(10):
            for param in params:
                param.grad = torch.randn_like(param)
            total = step(params, means)
        return total, means, [param.grad for param in params]

    graphs = []
    options = {"foreach_tables": tables}
    compiled = torch.compile(fn, backend=lambda g, i: compile_graph(g, i, options=options, observer=graphs.append))
    torch.testing.assert_close(run(compiled), run(fn))
    assert len(graphs) == 1 and not summarize(graphs, None).fallbacks
