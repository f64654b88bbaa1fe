"""Graphs, inputs and kernels are named after what the user knows, and after what they compute."""

import functools
import re

import pytest
import torch
from torch import nn

import fusegen
from fusegen.torch_internals.naming import frame_name
from tests.debug.helpers import compiled, only

pytestmark = pytest.mark.quick


def decorated(function):
    @functools.wraps(function)
    def wrapped_func(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapped_func


class Plain(nn.Module):
    def forward(self, x):
        return x.sin()

    def sample(self, x):
        return x.cos()


class Inheriting(Plain):
    pass


class Decorated(nn.Module):
    @decorated
    @decorated
    def forward(self, x):
        return x.sin()


class Broken(nn.Module):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()


@torch.no_grad()
def evaluate(x, model=Plain()):  # noqa: B008
    return model(x)


NAMED = {
    "Plain": Plain(),
    "Plain_sample": Plain().sample,
    "Inheriting": Inheriting(),
    "Decorated": Decorated(),
    "Broken": Broken(),
    "Sequential": nn.Sequential(Plain()),
    "evaluate": evaluate,
    "lambda": decorated(lambda x: x + 1),
}


@pytest.mark.parametrize("name", NAMED)
def test_a_graph_is_named_after_the_users_module(name):
    names = []
    torch.compile(NAMED[name], backend=lambda graph, _: names.append(frame_name()) or graph.forward)(torch.ones(2))
    assert {re.sub(r"_\d+_\d+$", "", found) for found in names} == {name}


@pytest.mark.parametrize(("source", "name"), [("module", "fc_weight"), ("optimizer", "mine"), ("none", "param_0")])
def test_an_optimizers_tensors_are_named_after_their_parameter(device, tmp_path, source, name):
    model = nn.Sequential()
    model.fc = nn.Linear(2, 2, bias=False, device=device)
    parameters = [("mine", model.fc.weight)] if source == "optimizer" else model.parameters()
    optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
    (compiled(model) if source == "module" else model)(torch.ones(2, 2, device=device)).sum().backward()
    optimizer.step()
    compiled(optimizer.step, debug_dir=tmp_path)()
    kernel = only(tmp_path.glob("SGD_step_*/kernels/*")).read_text()
    assert {name, f"{name}_grad", f"{name}_momentum_buffer"} <= set(re.findall(r"(\w+) float32", kernel))
    assert not re.search(r"arg\d", kernel)


SPLIT = {
    "sum": (lambda x: (x.sin() * 2).sum().sqrt(), [("sin", "mul", "sum"), ("sum", "sqrt")]),
    "scan": (lambda x: x.sin().cumsum(0).cos(), [("sin", "cumsum"), ("cumsum",), ("sin", "cumsum", "cos")]),
}


@pytest.mark.parametrize("kind", SPLIT)
def test_each_step_of_a_split_reduction_has_its_own_ops(device, kind):
    fn, ops = SPLIT[kind]
    report = fusegen.explain(fn, options={"target": "tiny"})(torch.rand(1000, device=device))
    assert [kernel.ops for kernel in report.kernels] == ops
