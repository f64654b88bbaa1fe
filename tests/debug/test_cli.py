import os
import re
import subprocess
import sys

import pytest

from fusegen.cli import main
from fusegen.config import resolve
from fusegen.runtime import cache

SCRIPT = """
import sys, torch
from neighbour import SCALE

@torch.compile(backend="inductor", mode="default")
def scaled(x):
    return x * SCALE

print(__name__, sys.argv[1:], scaled(torch.ones(2, device=sys.argv[1])).tolist())
"""


def test_run_puts_fusegen_in_inductors_place(device, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").write_text("SCALE = 3")
    (tmp_path / "code/train.py").write_text(SCRIPT)
    words = ["run", "code/train.py", device, "--dump", "my dump", "--measure", "--lr", "1", "--", "--check"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TORCH_LOGS": "output_code"}
    done = subprocess.run([sys.executable, "-m", "fusegen", *words], capture_output=True, text=True, env=environment)
    assert f"__main__ ['{device}', '--lr', '1', '--check'] [3.0, 3.0]" in done.stdout, done.stderr
    assert "<button>Measured" in (tmp_path / "my dump/scaled_0_0_inference/index.html").read_text(encoding="utf-8")
    assert re.search("predicted +measured", done.stderr)
    assert "def call(args)" in done.stderr and done.stderr.count("fusegen replaces Inductor") == 1


def test_doctor(capsys, monkeypatch):
    assert main(["doctor"]) == 0
    assert "agrees with eager" in capsys.readouterr().out
    monkeypatch.setenv("FUSEGEN_TARGET", "sm_9")
    assert main(["doctor"]) == 1
    assert "FUSEGEN_TARGET must be one of" in capsys.readouterr().out


def test_cache_clear_removes_only_our_files(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEGEN_CACHE_DIR", str(tmp_path))
    cache.write("kernels", cache.digest(1), b"code")
    (notes := tmp_path / "kernels/notes.txt").write_text("mine")
    assert main(["cache", "info"]) == main(["cache", "clear"]) == 0
    assert "Removed 1 " in capsys.readouterr().out
    assert list(notes.parent.iterdir()) == [notes]


@pytest.mark.parametrize(("words", "status"), [(["--version"], 0), ([], 2), (["cache"], 2), (["doctor", "-x"], 2)])
def test_usage(words, status):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == status


@pytest.mark.parametrize(
    ("name", "hint"), [("debugdir", "mean 'debug_dir'"), ("triton.cudagraph", "mean 'triton.cudagraphs'")]
)
def test_a_wrong_option_gets_a_hint(name, hint):
    with pytest.raises(ValueError, match=hint):
        resolve(options={name: True})
