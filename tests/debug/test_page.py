"""The pages of a small training step, on Triton and on C++, as a user meets them in a browser."""

import configparser
import fnmatch
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusegen.debug import page as package
from fusegen.runtime.cpp import toolchain
from tests.debug.helpers import only

ROWS, WIDTH = 32, 16
GRAPHS = {"forward": "Net_*_forward", "backward": "Net_*_backward", "optimizer": "SGD_step_*"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, window):
        hidden = self.up(x).tanh()  # </div><script>document.body.remove()</script><!-- backward -->

        flat = hidden.view(-1, WIDTH)
        counts = torch.histc(flat.detach(), WIDTH)
        smooth = F.conv1d(x.cos().double()[None], window)[0]  # no kernel multiplies float64
        return ((hidden * counts + smooth).exp()).sum().sqrt()


@pytest.fixture(scope="module", params=["triton", "cpp"])
def dump(request, tmp_path_factory):
    if request.param == "cpp" and not toolchain.compiler():
        pytest.skip("needs a C++ compiler")
    root = tmp_path_factory.mktemp("dump #1") / request.param
    target = "cpp" if request.param == "cpp" else "interpreter"
    options = {"debug_dir": root, "target": "tiny", "cpu_target": target, "products": "generated"}
    torch._dynamo.reset()
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, foreach=True)
    torch.compile(net, backend="fusegen", options=options)(
        torch.rand(ROWS, WIDTH), torch.zeros(ROWS, ROWS, 1, dtype=torch.float64)
    ).backward()
    torch.compile(optimizer.step, backend="fusegen", options=options)()
    return root


@pytest.fixture
def visit(page, dump):
    """Opens a graph's page, and a tab."""

    def visit(graph, tab="Source"):
        page.goto(only(dump.glob(f"{GRAPHS[graph]}/index.html")).as_uri())
        page.get_by_role("tab", name=tab).click()
        return page

    return visit


def line(page, text):
    return page.locator("#source .row", has_text=text)


def shown(page):
    """The name of the kernel or the call in the right pane."""
    return page.locator("article:visible > p .chip").inner_text()


def column(page, number):
    return page.locator(f"[role=tabpanel]:visible td:nth-child({number})")


def numbers(cells):
    return [float(cell.get_attribute("data-number")) for cell in cells.all()]


def test_it_needs_no_network_and_keeps_text_as_text(dump):
    for path in dump.rglob("index.html"):
        text = path.read_text(encoding="utf-8")
        assert not re.search(r"https?://|\bsrc=|<link|@import", text) and text.count("<script>") == 1
    text = only(dump.glob("*_forward/index.html")).read_text(encoding="utf-8")
    assert "&lt;script&gt;document.body" in text and text.count("Backward graph") == 1


def test_the_assets_are_packaged():
    (setup := configparser.ConfigParser()).read(Path(__file__).parents[2] / "setup.cfg")
    patterns = ["*.py", *setup["options.package_data"]["*"].split(", ")]
    names = [path.name for path in (Path(package.__file__).parent / "assets").glob("*.*")]
    assert "__init__.py" in names and all(any(fnmatch.fnmatch(name, each) for each in patterns) for name in names)


def test_a_line_shows_the_start_of_its_kernels_code(visit):
    page = visit("forward")
    page.set_viewport_size({"width": 1280, "height": 300})
    line(page, "tanh").click()
    assert page.locator("#work").evaluate("pane => (pane.scrollTop = 1000, pane.scrollTop)") > 0
    line(page, "exp()").click()
    assert page.locator("#work").evaluate("pane => pane.scrollTop") == 0
    first = page.locator("article:visible > .code > div").first
    assert re.match("@kernel|@triton|FG_PROGRAM", first.inner_text()) and first.bounding_box()["y"] < 150
    assert "exp(" in page.locator("#graph .lit").all_inner_texts()[-2]


def test_computed_in_stays_while_its_kernels_are_visited(visit):
    page = visit("forward")
    line(page, "exp()").click()
    names = page.locator("#choices .chip").all_inner_texts()
    assert len(names) >= 2
    for name in reversed(names):
        page.locator("#choices").get_by_text(name, exact=True).click()
        assert shown(page) == name and page.locator("#choices .chip").all_inner_texts() == names


def test_only_lines_of_the_graph_get_a_message(visit):
    page = visit("forward")
    line(page, "histc").click()
    for idle in (line(page, re.compile(r"^\d+$")).first, line(page, "def forward")):
        idle.click()
        assert shown(page) == "aten.histc" and "Computed in" in page.inner_text("#choices")
    line(page, "hidden.view").click()
    assert "Nothing runs for this" in page.inner_text("#choices")


def test_a_refusals_links_lead_to_its_own_kernels(visit):
    page = visit("forward", "Not fused")
    assert "Replace aten.histc" in page.inner_text("#refusals")
    for cell in (column(page, 1).first, column(page, 2).first):
        page.get_by_role("tab", name="Not fused").click()
        kernel, place = cell.locator(".chip").inner_text(), cell.locator(".place").inner_text()
        cell.locator(".place").click()
        assert shown(page) == kernel
        assert place.endswith(":" + page.inner_text("#source [aria-selected=true]:visible .number"))


def test_a_library_calls_link_leads_to_the_call(visit):
    page = visit("forward", "Calls")
    page.locator("#calls tr", has_text="convolution").locator(".place").click()  # its line has a kernel too
    assert shown(page) == "aten.convolution" and "window" in page.inner_text("article:visible")
    assert "convolution(" in page.inner_text("#graph [aria-selected=true]")


def test_only_fallbacks_are_red(visit):
    page = visit("forward")
    colours = page.locator("#graph .row[data-kind]").evaluate_all(
        "rows => rows.map(row => [row.dataset.node, getComputedStyle(row).borderLeftColor.match(/\\d+/g).map(Number)])"
    )
    assert [node for node, (red, green, blue) in colours if red > 2 * max(green, blue)] == ["histc"]


def test_a_finishing_kernel_lights_only_its_own_ops(visit):
    page = visit("forward")
    page.locator("[data-node=sqrt]").click()
    lit = page.locator("#graph .lit").evaluate_all("rows => rows.map(row => row.dataset.node)")
    assert lit == ["sum_1", "sqrt"]


def test_tables_sort(visit):
    page = visit("forward", "Time")
    times = numbers(column(page, 2))
    assert times == sorted(times, reverse=True) and len(set(times)) > 2
    page.get_by_role("button", name="Share").click()
    assert numbers(column(page, 2)) == sorted(times)
    page.get_by_role("button", name="Kernel or call").click()
    names = column(page, 1).locator(".chip").all_inner_texts()
    assert names == sorted(names, key=lambda name: name.replace(".", "~"))


def test_a_picked_kernel_marks_its_row_and_shows_its_lines(visit):
    page = visit("forward", "Time")
    (row := page.locator("#time tr", has_text="exp")).locator(".chip").click()
    assert page.locator("#time tr[aria-current=true]").all_inner_texts() == [row.inner_text()]
    lines = page.locator("article:visible .lines")
    assert ".exp()).sum()" in lines.inner_text() and lines.bounding_box()["y"] + lines.bounding_box()["height"] <= 721


def test_reload_and_back_keep_the_selection(visit):
    page = visit("forward")
    line(page, "histc").click()
    page.get_by_role("tab", name="Calls").click()
    page.locator("#calls .chip", has_text="convolution").click()
    page.reload()
    assert shown(page) == "aten.convolution" and page.locator("#calls").is_visible()
    page.go_back()
    page.go_back()
    assert shown(page) == "aten.histc" and "histc" in page.inner_text("#source [aria-selected=true]:visible")


def test_line_numbers_can_be_read(visit):
    page = visit("forward")
    line(page, "tanh").click()

    def luminance(element, style):
        colour = element.evaluate(f"it => getComputedStyle(it).{style}")
        linear = [((int(n) / 255 + 0.055) / 1.055) ** 2.4 for n in re.findall(r"\d+", colour)[:3]]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    row = page.locator("#source .lit").first
    assert luminance(row, "backgroundColor") / luminance(row.locator(".number"), "color") >= 4.5


@pytest.mark.parametrize("graph", ["forward", "backward"])
def test_memory_marks_its_peak_and_counts_saved_activations(visit, graph):
    page = visit(graph, "Memory")
    mark, peak = page.locator("#peak").bounding_box(), page.locator(".peak .live").bounding_box()
    assert peak["x"] < mark["x"] < peak["x"] + peak["width"]
    assert peak["height"] == max(bar.bounding_box()["height"] for bar in page.locator("rect.live").all())
    assert f"{sum(numbers(column(page, 2))) / 1000:.1f} kB" in page.inner_text("figcaption b")
    saved = page.locator("#memory tr", has_text="saved activation").locator("[data-number]")
    assert 4 * ROWS * WIDTH in numbers(saved)


def test_an_optimizers_kernel_names_the_parameters(visit):
    page = visit("optimizer")
    page.click("article:visible summary")
    assert "up_weight float32[16, 16]" in page.inner_text("article:visible dl")
    assert "up.bias.grad" in page.inner_text("#graph") and not re.search(r"arg\d", page.text_content("main"))
    page.get_by_role("tab", name="Partitions").click()
    page.click("#partitions summary")
    assert "up_bias" in page.inner_text("#partitions")


def test_products_have_their_verdicts(visit, dump):
    page = visit("forward", "Products")
    choice, reason = (column(page, number).first.inner_text() for number in (2, 3))
    schedule = only(dump.glob("*_forward/schedule.txt")).read_text()
    assert choice == "called" if dump.name == "cpp" else f"product addmm is {choice}: {reason}" in schedule
    column(page, 1).locator(".chip").first.click()
    assert "addmm" in shown(page)


def test_the_keyboard_reaches_lines_nodes_tabs_and_tables(visit):
    page = visit("forward")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    press("Tab", "Home", "ArrowDown", "ArrowDown")
    assert shown(page) == "aten.histc"
    press("Tab", "ArrowUp", "End")
    assert page.evaluate("document.activeElement.closest('#graph') && document.activeElement.ariaSelected") == "true"
    press("Shift+Tab", "Shift+Tab", "ArrowLeft", "Tab", "Enter")
    assert page.inner_text("#time [aria-sort]") == "Kernel or call"
    press(*["Tab"] * page.locator("#time th").count(), "Enter")
    assert shown(page) == column(page, 1).locator(".chip").first.inner_text()


def test_the_panes_are_roomy_on_a_laptop(visit):
    page = visit("forward")
    boxes = {pane: page.locator(pane).bounding_box() for pane in ("#source", "#graph", "#work")}
    assert min(box["width"] for box in boxes.values()) > 600 and boxes["#work"]["height"] > 600
    assert page.locator("#work").evaluate("pane => pane.scrollWidth <= pane.clientWidth")
    page.get_by_role("tab", name="Time").click()
    assert page.locator("#time").bounding_box()["height"] > 600


def test_graphs_link_to_each_other_and_to_the_index(visit):
    page = visit("forward")
    for link, title in (("Backward graph", "(backward)"), ("Forward graph", "(forward)"), ("All graphs", "")):
        page.get_by_role("link", name=link).click()
        assert page.inner_text("h1").endswith(title)
    assert page.locator("tbody tr").count() == 3
    page.get_by_role("link", name="SGD_step").click()
    assert page.inner_text("h1").startswith("SGD_step")
