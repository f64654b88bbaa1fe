"""PyTorch's own ways to carry compiled code to another machine."""

from unittest import mock

import pytest
import torch
from torch.compiler._cache import CacheArtifactManager

from fusegen.runtime import cache
from tests.shipping.helpers import on_another_machine


def step(x, total):
    total += x.detach().sum()
    return x.softmax(-1).square().sum()


def check(compiled, device, rows=4):
    x, total = torch.randn(rows, 40, device=device, requires_grad=True), torch.zeros((), device=device)
    found, wanted = compiled(x, total), step(x, wanted_total := torch.zeros_like(total))
    torch.testing.assert_close((found, total), (wanted, wanted_total))
    torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(wanted, x))


def precompiled(fn, *args):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        return torch.compile(fn, backend="fusegen", fullgraph=True).aot_compile((args, {}))


FRESH = """
import json, sys, torch
from unittest import mock
torch.set_num_threads(1)
torch.compiler.load_cache_artifacts(open("artifacts", "rb").read())
assert "fusegen" not in sys.modules
from fusegen import lowering
from fusegen.runtime.cpp import toolchain
from fusegen.runtime.triton import building
from tests.shipping.test_precompiled import check, step
compiling = lowering.lower = toolchain._compile = building.compile_variant = mock.Mock(side_effect=AssertionError)
building.workers().build = compiling
with mock.patch.object(toolchain, "compiler", lambda: None), mock.patch("fusegen.runtime.cache.read", compiling):
    loaded = torch.compiler.load_compiled_function(open("function", "rb"))
    for rows in (4, 7):
        check(loaded, "{device}", rows)
check(torch.compile(step, backend="fusegen"), "{device}")
print(json.dumps(compiling.call_count))
"""


@pytest.mark.quick
def test_a_second_machine_compiles_nothing(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEGEN_CACHE_DIR", str(tmp_path / "first"))
    with CacheArtifactManager.with_fresh_cache():
        check(torch.compile(step, backend="fusegen"), device)
        (tmp_path / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    torch._dynamo.reset()
    x = torch.randn(4, 40, device=device, requires_grad=True)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=8)
    compiled = precompiled(step, x, torch.zeros((), device=device))
    check(compiled, device)
    compiled.save_compiled_function(str(tmp_path / "function"))
    assert on_another_machine(FRESH.replace("{device}", device), tmp_path) == 0


def add_into(x, y):
    return x.add_(y) * 2


def branch(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def test_what_a_precompiled_function_refuses(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEGEN_CPU_TARGET", "aten")
    precompiled(add_into, torch.ones(4), torch.ones(4)).save_compiled_function(str(path := tmp_path / "function"))
    with path.open("rb") as file:
        loaded, base = torch.compiler.load_compiled_function(file), torch.ones(5)
    assert loaded(torch.ones(4), torch.ones(4)).tolist() == [4] * 4
    with pytest.raises(RuntimeError, match="overlap in memory"):
        loaded(base[:4], base[1:])
    with (
        path.open("rb") as file,
        mock.patch.object(cache, "source_digest", lambda: "another version"),
        pytest.raises(RuntimeError, match="another version of fusegen"),
    ):
        torch.compiler.load_compiled_function(file)
    with pytest.raises(RuntimeError, match="holds Python objects"):
        precompiled(branch, base).save_compiled_function(str(path))
