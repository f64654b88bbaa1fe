"""The pages of a plan for a GPU, and of graphs with collectives or loops, in a browser."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.debug.helpers import only
from tests.gpu_code import plan


class Block(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        hidden = nn.functional.gelu(self.up(self.norm(x)))
        return (x + self.down(hidden)).float().square().mean()


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    torch._dynamo.reset()
    root = tmp_path_factory.mktemp("dump")
    plan(Block().bfloat16(), torch.zeros(2048, 256, dtype=torch.bfloat16), backward=True, debug_dir=root)
    return root


def test_the_first_view_ranks_kernels_and_calls_by_predicted_time(page, dump):
    page.goto(only(dump.glob("*_backward/index.html")).as_uri())
    assert page.locator("#time").is_visible() and "predicted" in page.inner_text("header")
    names = page.locator("#time .chip").all_inner_texts()
    times = [float(cell.get_attribute("data-number")) for cell in page.locator("#time td:nth-child(3)").all()]
    assert "aten.mm" in names and times == sorted(times, reverse=True)
    assert page.inner_text("article:visible > p .chip") == names[0]
    page.locator("#time .chip[data-kind=kernel]").first.click()
    assert "registers" in page.inner_text("article:visible > p")


def test_each_boundary_links_to_both_lines_and_gives_both_times(page, dump):
    page.goto(only(dump.glob("*_forward/index.html")).as_uri() + "#tab=refusals")
    rows = page.locator("#refusals tbody tr").all()
    assert len(rows) >= 2 and all(row.inner_text().count("µs") == 2 for row in rows)
    assert all(row.locator(".place").count() == 2 for row in rows)


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (1440, 900)])
def test_no_table_is_cut_off(page, dump, width, height):
    page.set_viewport_size({"width": width, "height": height})
    for path in dump.glob("*/index.html"):
        page.goto(path.as_uri())
        for tab in page.get_by_role("tab").all():
            tab.click()
            assert (
                tab.bounding_box()["x"] + tab.bounding_box()["width"] <= page.locator("#left").bounding_box()["width"]
            )
            assert page.locator("[role=tabpanel]:visible").evaluate("pane => pane.scrollWidth <= pane.clientWidth")


def test_collectives_link_to_the_work_that_hides_them(page, tmp_path):
    def fn(x, weight):
        return collectives.all_reduce(x * 2, "sum", dist.group.WORLD) + 1, weight @ weight

    dist.init_process_group("fake", store=FakeStore(), world_size=8, rank=0)
    try:
        torch.compile(fn, backend="fusegen", options={"debug_dir": tmp_path})(torch.ones(4096), torch.ones(64, 64))
    finally:
        dist.destroy_process_group()
    page.goto(only(tmp_path.glob("*/index.html")).as_uri())
    page.get_by_role("tab", name="Collectives").click()
    start, hiding = page.locator("#collectives .chip").all()
    assert "all_reduce" in start.inner_text()
    hiding.click()
    assert page.inner_text("article:visible > p .chip") == "aten.mm"


def test_a_rolled_loop_is_listed_with_its_line(page, tmp_path):
    def fn(xs):
        states = [xs[0]]
        for x in xs[1:]:
            states.append(states[-1] / 2 + x)
        return torch.stack(states)

    torch.compile(fn, backend="fusegen", options={"debug_dir": tmp_path})(torch.ones(13, 4))
    page.goto(only(tmp_path.glob("*/index.html")).as_uri())
    page.get_by_role("tab", name="Loops").click()
    assert f"test_gpu_page.py:{fn.__code__.co_firstlineno + 3}" in page.inner_text("#loops")
    assert "12 steps were rolled into a loop" in page.inner_text("#loops")
