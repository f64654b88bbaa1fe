"""The examples check themselves against eager."""

import torch

from examples import train_with_optimizer


def test_training_with_a_compiled_optimizer(capsys, monkeypatch):
    monkeypatch.delenv("FUSEGEN_CPU_TARGET")  # as a user runs it
    with torch._dynamo.config.patch(error_on_recompile=True):
        train_with_optimizer.main()
    assert "agree with eager" in capsys.readouterr().out
