"""The manual's programs run, and the generated code that it quotes is what comes out."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, languages):
    return re.findall(rf"```(?:{languages})\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run(page, folder):
    (script := folder / "manual.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    runpy.run_path(str(script))


def test_recurrences(tmp_path, capsys):
    run("docs/recurrences.md", tmp_path)
    assert "16 steps were rolled into a loop" in capsys.readouterr().out


def test_debugging(tmp_path, capsys):
    run("docs/debugging.md", tmp_path)
    printed = capsys.readouterr().out
    assert "must run between them" in printed and "add_relu_0, of layer_0_0 (inference), disagrees" in printed


def test_quick_start(tmp_path, capsys):
    run("README.md", tmp_path)
    assert "add_relu_softmax_0" in capsys.readouterr().out


def test_quoted_code(tmp_path):
    run("docs/walkthrough.md", tmp_path)
    dumped = "".join(path.read_text() for path in tmp_path.glob("dump/**/*") if path.suffix in (".py", ".txt"))
    quotes = blocks("docs/walkthrough.md", "text|py") + blocks("README.md", "py")
    assert len(quotes) == 5 and not [quote for quote in quotes if quote not in dumped]
