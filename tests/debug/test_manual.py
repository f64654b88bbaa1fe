import re
import runpy
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs/debugging.md"


def test_the_examples_run(tmp_path, capsys):
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    (script := tmp_path / "manual.py").write_text("\n".join(blocks), encoding="utf-8")
    runpy.run_path(str(script))
    printed = capsys.readouterr().out
    assert "must run between them" in printed and "add_relu_0, of layer_0_0 (inference), disagrees" in printed
