"""Dumps that a released version wrote still run. They lie in `released/`, by format version and target."""

import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch

from tests.debug.helpers import arguments, compiled, plant, run_everything

pytestmark = pytest.mark.quick

DUMPS = Path(__file__).parent / "released"


@pytest.mark.parametrize(
    "name", ["1_cpp", "1_interpreter", "1_interpreter_attention", pytest.param("1_cuda", marks=pytest.mark.gpu)]
)
def test_the_wrapper_and_each_kernel_agree_with_eager(name, tmp_path, capsys):
    assert run_everything(shutil.copytree(DUMPS / name, tmp_path / name)) == {0}
    assert "Agrees with eager" in capsys.readouterr().out


def test_our_own_ops_take_the_calls_that_stored_code_makes():
    import_module("fusegen.backend")
    for released in map(torch._C.parse_schema, (DUMPS / "1_ops.txt").read_text().splitlines()):
        today = getattr(torch.ops.fusegen, released.name.removeprefix("fusegen::")).default._schema
        assert today.is_backward_compatible_with(released), today


def model(x, weight, states):
    """What the dumps were made of."""
    torch._foreach_mul_(states, 0.5)
    hidden = torch.relu(x + 1.5) @ weight
    return hidden.softmax(-1)


@pytest.mark.parametrize("target", ["cpp", "interpreter"])
def test_an_edit_is_found(target, tmp_path):
    """It is used only while today's code is what was edited. The folder has the name that a module's graph had."""
    shutil.copytree(DUMPS / f"1_{target}", tmp_path / "forward_0_0_inference")
    file, states = plant(tmp_path, "1.5", "2.5"), [torch.ones(n) for n in range(2, 10)]
    with pytest.warns(UserWarning, match=f"(runs the edited|ignores) {re.escape(str(file))}"):
        compiled(model, cpu_target=target, edits_dir=tmp_path)(*arguments("cpu"), states)
