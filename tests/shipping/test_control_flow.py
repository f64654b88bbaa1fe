"""Branches and loops, whose bodies travel in the file as compiled graphs."""

import json
import zipfile

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim
from torch.testing import assert_close

import fusegen
from tests.shipping.helpers import edited, module_of, on_another_machine, reloaded
from tests.shipping.test_precompiled import precompiled


def branch(self, x):
    def inner(a):
        return torch.cond(a[0, 0] > 1, lambda b: b @ self.w, lambda b: b.softmax(-1), (a,))

    return torch.cond(x.sum() > 0, inner, lambda a: a.cos() * self.w[0], (x * 2,))


def loop(self, x):
    count = torch.zeros((), dtype=torch.int64, device=x.device)
    return while_loop(lambda i, a: a.sum() < 0, lambda i, a: (i + 1, a / 2 + self.w[0].abs()), (count, x + 1))


def recurrence(self, x):
    def step(state, row):
        state = (state @ self.w + row).tanh()
        return state, state * 2

    return scan(step, torch.zeros_like(x[0]), x)


def model_of(forward, device):
    return module_of(forward, w=nn.Buffer(torch.randn(4, 4, device=device)))


def inputs(device, rows=(3, 3, 3)):
    """One for each way through `branch`."""
    return [torch.rand(n, 4, device=device) / 4 + shift for n, shift in zip(rows, (2, 0, -9), strict=True)]


FRESH = """
import json, sys, torch
cases = torch.load("cases.pt")
before = set(sys.modules)
import fusegen
model = fusegen.load("model")
answers = [model(x) for x, _ in cases]
heavy = sorted({"torch._dynamo", "sympy", "triton", "fusegen.ir", "tests"} & (sys.modules.keys() - before))
torch.testing.assert_close(answers, [wanted for _, wanted in cases])
print(json.dumps(heavy))
"""


def test_branches_and_loops_run_in_a_fresh_process_with_no_compiler(device, tmp_path):
    model = model_of(lambda self, x: (branch(self, x), loop(self, x), recurrence(self, x)), device)
    fusegen.save(model, tmp_path / "model", (torch.randn(3, 4, device=device),))
    torch.save([(x, model(x)) for x in inputs(device)], tmp_path / "cases.pt")
    assert on_another_machine(FRESH, tmp_path, PATH="", CXX="") == []
    assert not (tmp_path / "FUSEGEN_CACHE_DIR").exists()
    with zipfile.ZipFile(tmp_path / "model") as file:
        assert json.loads(file.read("manifest.json"))["version"] == 2
        assert not any(__file__.encode() in file.read(name) for name in file.namelist())


@pytest.mark.parametrize("forward", [branch, loop, recurrence])
def test_dynamic_sizes(forward, device, tmp_path):
    model, example = model_of(forward, device), (torch.randn(3, 4, device=device),)
    loaded = reloaded(model, tmp_path, example, dynamic_shapes=({0: Dim.DYNAMIC(max=8)},))
    for x in (*inputs(device, (2, 5, 8)), *inputs(device, (1, 1, 1))):
        assert_close(loaded(x), model(x))


def test_a_body_that_branches_on_a_size_of_one(tmp_path):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda a: a * 2 if a.shape[0] == 1 else a * 3, torch.cos, (x,))

    loaded = reloaded(module_of(forward), tmp_path, (torch.ones(3),), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert [loaded(torch.ones(n)).tolist() for n in (1, 2)] == [[2], [3, 3]]


def test_a_body_that_makes_a_tensor_from_a_list(tmp_path):
    model = module_of(lambda self, x: torch.cond(x.sum() > 0, lambda a: a + torch.tensor([0.1, 2]), torch.cos, (x,)))
    loaded = reloaded(model, tmp_path, (x := torch.ones(2),))
    assert_close((loaded(x), loaded(-x)), (x + torch.tensor([0.1, 2]), x.cos()))


def test_bodies_that_differ_for_identical_inputs(tmp_path):
    def forward(self, x, y):
        return torch.cond(x.sum() > 0, torch.sin if x is y else torch.exp, torch.cos, (x + y,))

    loaded, (x, y) = reloaded(module_of(forward), tmp_path, (*torch.randn(2, 3),)), torch.rand(2, 3)
    assert_close((loaded(x, y), loaded(x, x)), ((x + y).exp(), (x + x).sin()))


def test_the_bodies_of_a_program_are_rebuilt_for_another_torch(tmp_path):
    model = model_of(branch, "cpu")
    fusegen.save(torch.export.export(model, (torch.randn(3, 4),)), tmp_path / "model")
    older = edited(tmp_path / "model", tmp_path / "older", "manifest.json", lambda d: d["platform"].update(torch="2.0"))
    loaded = fusegen.load(older)
    for x in inputs("cpu"):
        assert_close(loaded(x), model(x))


def trained(x):
    y = torch.cond(x.sum() > 0, lambda a: a.sin() * 2, lambda a: a.softmax(-1), (x,))
    count, _ = while_loop(lambda i, a: a.sum() < 0, lambda i, a: (i + 1, a + 4), (torch.zeros(()), x.detach() + 1))
    last, steps = scan(lambda state, row: ((state * row).tanh(), state * row.cos()), x[0].cos(), y)
    return last.square().sum() + steps.sum() + count


PRECOMPILED = """
import json, torch
torch.set_num_threads(1)
loaded = torch.compiler.load_compiled_function(open("function", "rb"))
for x, wanted, gradient in torch.load("cases.pt"):
    found = loaded(x)
    torch.testing.assert_close((found, torch.autograd.grad(found, x)), (wanted, gradient))
print(json.dumps(True))
"""


def test_a_precompiled_function_trains_with_no_compiler(tmp_path):
    given = [x.requires_grad_() for x in inputs("cpu")]
    precompiled(trained, given[0]).save_compiled_function(str(tmp_path / "function"))
    torch.save([(x, y := trained(x), torch.autograd.grad(y, x)) for x in given], tmp_path / "cases.pt")
    assert on_another_machine(PRECOMPILED, tmp_path, PATH="", CXX="")
    assert not (tmp_path / "FUSEGEN_CACHE_DIR").exists()
