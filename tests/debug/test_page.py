import html
import json
import re
import shutil
import subprocess

import pytest
import torch

from tests.debug.helpers import compiled, only

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
# Appended to a copy of the page: it clicks as a user would, and reports what can be seen after each click.
TOUR = """<script>
const seen = (selector) => all(selector).filter((element) => element.getClientRects().length);
const click = (selector, text) => {
  seen(selector).find((element) => element.textContent.includes(text)).click();
  const texts = (selector) => seen(selector).map((element) => element.textContent).join("\\n");
  return {kernel: texts("article .chip"), source: texts("#source .lit"), graph: texts("#graph .lit"),
          below: texts("footer > div"), bars: seen("rect").length};
};
document.title = JSON.stringify([
  click("#source .row", "softmax"), click("#graph .row", "sin("), click("nav button", "Not fused"),
  click("nav button", "Library"), click("nav button", "Partitions"), click("nav button", "Memory"),
]);
</script>"""


def model(x, weight, others):
    before = x.sin()  # </div><script>document.body.remove()</script>
    mixed = torch.linalg.matrix_exp(before @ weight)
    return (before * mixed).softmax(-1), torch._foreach_neg(others)


@pytest.fixture
def page(device, tmp_path):
    x, weight, *others = torch.randn(8, 8, 8, device=device).unbind()
    compiled(model, debug_dir=tmp_path / "dump")(x.clone(), weight.clone(), [other.clone() for other in others])
    return only(tmp_path.glob("dump/*/index.html")).read_text(encoding="utf-8")


def test_it_needs_no_network_and_keeps_text_as_text(page):
    assert not re.search(r"https?://|\bsrc=|<link|@import", page)
    assert page.count("<script>") == 1 and "&lt;script&gt;document.body" in page


@pytest.mark.skipif(BROWSER is None, reason="needs chromium")
def test_clicks_link_source_graph_and_kernel(page, tmp_path):
    (path := tmp_path / "tour.html").write_text(page + TOUR, encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = [BROWSER, *flags, f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    line, node, refusals, calls, partitions, memory = json.loads(html.unescape(re.search("<title>(.*?)<", dom)[1]))
    assert "softmax" in line["kernel"] and "softmax(" in line["graph"] and "sin(" not in line["graph"]
    assert "sin" in node["kernel"] and "x.sin()" in node["source"]
    assert "must run between them" in refusals["below"]
    assert "fallbackaten.linalg_matrix_exp" in calls["below"] and "libraryaten.mm" in calls["below"]
    assert "64 elements" in partitions["below"]
    assert memory["bars"] >= 4
