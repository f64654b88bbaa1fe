import copy
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from examples.transformer_block import Block, trainer
from fusegen import CheckError
from tests.debug.helpers import arguments, compiled, line_of, plant, run_script, two_kernels


@pytest.fixture(autouse=True)
def every_kernel_is_checked():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fusegen cannot check")
        yield


@pytest.mark.parametrize(("number", "fault", "line"), [("1.5", "1.501", "relu"), ("2.5", "3.5", "softmax")])
def test_a_planted_fault_is_located(either_device, tmp_path, capsys, number, fault, line):
    args = arguments(either_device)
    compiled(two_kernels, debug_dir=tmp_path / "dump")(*args)
    file = plant(tmp_path / "dump", number, fault)
    with pytest.raises(CheckError, match=f"line {line_of(two_kernels, line)}\n") as caught:
        compiled(two_kernels, edits_dir=tmp_path / "dump", check=True)(*args)
    assert caught.value.kernels == [file.stem]
    reproducer = Path(caught.value.folder)
    assert [path.name for path in reproducer.glob("kernels/*")] == [file.name]
    assert run_script(reproducer / "wrapper.py") == 1
    assert "DISAGREES" in capsys.readouterr().out


def test_a_fault_in_partial_sums_is_located(device, tmp_path):
    def total(x):
        return (x * 2.5).sum()

    x = torch.rand(1000, device=device)
    compiled(total, debug_dir=tmp_path, target="tiny")(x)
    file = plant(tmp_path, "2.5", "2.6")
    with pytest.raises(CheckError) as caught:
        compiled(total, edits_dir=tmp_path, target="tiny", check=True)(x)
    assert caught.value.kernels[0] == file.stem


def test_the_first_nan_is_traced_to_its_line(device, monkeypatch):
    def root(x):
        shifted = x - 1
        rooted = shifted.sqrt()
        return rooted * 2

    monkeypatch.setenv("FUSEGEN_CHECK", " ON ")
    fn = compiled(root)
    fn(torch.full((4,), 2.0, device=device))
    fn(torch.full((4,), torch.nan, device=device))  # not this graph's doing
    with pytest.raises(CheckError, match=rf"first NaN.\n.*aten.sqrt.*\n.*line {line_of(root, 'sqrt')}\n"):
        fn(torch.zeros(4, device=device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sound_kernels_pass_and_give_the_same_results(device, dtype):
    def mixed(x, index, cache):
        cache[index] = x.detach()[:3]
        y = F.dropout(F.layer_norm(torch.cat([x, x.cos()]), x.shape[-1:]), 0.5)
        return (y - y.mean(0)).sum(0) + y[index].cumsum(-1), y.argmax(-1)

    results = []
    for check in (False, True):
        torch.manual_seed(0)
        fn = compiled(mixed, dynamic=True, check=check)
        for rows in (5, 9):
            x = torch.randn(rows, 12, device=device, dtype=dtype, requires_grad=True)
            cache = torch.zeros(7, 12, device=device, dtype=dtype)
            outputs = fn(x, torch.tensor([4, 0, 2], device=device), cache)
            outputs[0].square().sum().backward()
        results.append((*outputs, cache, x.grad))
    torch.testing.assert_close(*results)


def test_a_fault_in_an_optimizer_is_located(device, tmp_path):
    block, batch = Block(16, heads=2).to(device), torch.randn(2, 2, 4, 16, device=device).unbind()
    trainer(copy.deepcopy(block), {"debug_dir": tmp_path, "check": True})(*batch)
    file = plant(tmp_path, "0.999", "0.5")
    torch._dynamo.reset()
    step = trainer(block, {"edits_dir": tmp_path, "check": True})
    with pytest.raises(CheckError) as caught:
        for _ in range(2):  # the second moments start as zeros, which hide the fault
            step(*batch)
    assert caught.value.kernels == [file.stem]
