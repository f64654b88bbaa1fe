"""The examples check themselves against eager."""

import subprocess
import sys

import pytest
import torch

from examples import train_with_optimizer


def test_training_with_a_compiled_optimizer(capsys, monkeypatch):
    monkeypatch.delenv("FUSEGEN_CPU_TARGET")  # as a user runs it
    with torch._dynamo.config.patch(error_on_recompile=True):
        train_with_optimizer.main()
    assert "agree with eager" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs Triton")
def test_the_demo_without_triton(tmp_path, pytestconfig):
    script = "import runpy, sys; sys.modules['triton'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    command = [sys.executable, "-c", script, pytestconfig.rootpath / "examples/transformer_block.py"]
    assert "agree with eager" in subprocess.check_output(command, cwd=tmp_path, text=True)
