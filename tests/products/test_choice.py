"""The choice between generated products and the library, and what Triton makes of the kernels, with no GPU."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusegen
from fusegen.scheduler.plans import Call
from tests.gpu_code import plan
from tests.products.checks import BF16, randn


def planned(fn, *shapes, dynamic_rows=False, **settings):
    args = [torch.empty(shape, dtype=BF16) for shape in shapes]
    if dynamic_rows:
        torch._dynamo.mark_dynamic(args[0], 0)
    with mock.patch("fusegen.runtime.artifact.Artifact.load", lambda _: lambda args: [torch.empty(())]):
        return plan(fn, *args, **settings)


def calls(result):
    return [step.name for step in result.graphs[0].schedule.steps if isinstance(step, Call)]


def nearest(x, centroids):
    return (x @ centroids.t()).argmin(-1)


def test_a_bare_product_goes_to_the_library():
    assert calls(planned(lambda a, b: a @ b, (3072, 5120), (5120, 2048))) == ["aten.mm.default"]


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (nearest, [(50000, 96), (3000, 96)]),
        (lambda y, x, w: y + x @ w, [(9000, 1536), (9000, 32), (32, 1536)]),
        (lambda x, w, scale: F.linear(x, w * scale), [(8, 3072), (11008, 3072), (11008, 1)]),
    ],
    ids=["reduced", "thin", "scaled_weight"],
)
def test_a_product_is_generated_where_that_saves_most_of_the_traffic(fn, shapes):
    assert not calls(planned(fn, *shapes))


def test_a_costly_operand_is_not_recomputed_for_every_tile():
    assert calls(planned(lambda x, w: F.gelu(x) @ w, (8192, 4096), (4096, 4096)))


def test_a_tiling_that_suits_only_the_examples_size_is_not_taken():
    shapes, gated = [(16, 2048), (8192, 2048), (8192, 2048)], lambda x, a, b: F.linear(x, a) * F.linear(x, b)
    assert not calls(planned(gated, *shapes))
    torch._dynamo.reset()
    assert calls(planned(gated, *shapes, dynamic_rows=True))


@pytest.mark.parametrize("settings", [{"products": "library"}, {"target": "gfx942"}], ids=str)
def test_the_library_is_kept_on_request_and_on_cards_with_no_figures(settings):
    assert calls(planned(nearest, (50000, 96), (3000, 96), **settings))


def test_the_cpp_target_keeps_the_library():
    options = {"cpu_target": "cpp", "products": "generated"}
    assert fusegen.explain(nearest, options=options)(torch.randn(20, 16), torch.randn(30, 16)).library_calls


def test_the_dump_says_why(tmp_path):
    planned(lambda x, w: nearest(x @ w, w), (50000, 1024), (1024, 1024), debug_dir=tmp_path)
    lines = next(tmp_path.rglob("schedule.txt")).read_text().splitlines()
    first, second = (line for line in lines if line.startswith("product"))
    assert {first.split(":")[0], second.split(":")[0]} == {"product mm is called", "product mm_1 is generated"}
    assert "us, against" in first and "us, against" in second


def test_the_checker_compares_a_product_with_eager(device):
    options = {"products": "generated", "check": True}
    x, w = randn(device, 20, 32, dtype=torch.float32), randn(device, 32, 24, dtype=torch.float32)
    result = torch.compile(lambda x, w: (x @ w).relu(), backend="fusegen", options=options)(x, w)
    torch.testing.assert_close(result, (x @ w).relu())


@pytest.mark.quick
def test_a_large_product_uses_the_copy_engine_and_fits_the_card():
    (binary,) = planned(lambda a, b: a @ b.t(), (4096, 4096), (4096, 4096), products="generated").binaries().values()
    assert "wgmma.mma_async" in binary.asm["ptx"] and "cp.async.bulk.tensor" in binary.asm["ptx"]
    assert binary.metadata["shared"] <= 227 * 2**10


def test_a_product_compiles_for_amd():
    result = planned(nearest, (5000, 200), (3000, 200), products="generated", target="gfx942")
    assert any("v_mfma" in binary.asm["amdgcn"] for binary in result.binaries().values())


@pytest.mark.parametrize(("products", "calls"), [("auto", 0), ("library", 1)])
def test_the_option_covers_products_of_one_row(products, calls, device):
    x, weight = torch.randn(1, 16, device=device), torch.randn(16, 8, device=device)
    report = fusegen.explain(lambda x, weight: (x @ weight).relu(), options={"products": products})(x, weight)
    torch.testing.assert_close(report.result, (x @ weight).relu())
    assert len(report.library_calls) == calls
