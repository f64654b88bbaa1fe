"""PyTorch's own ways to carry compiled code to another machine."""

import io
import struct
from unittest import mock

import pytest
import torch
from torch.compiler._cache import CacheArtifactManager

from fusegen.runtime import cache
from tests.shipping.helpers import left_to_pytorch, on_another_machine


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
import io
import struct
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
    with pytest.raises(RuntimeError, match="no compiled form of this out_dtype"):
        precompiled(left_to_pytorch, base).save_compiled_function(str(path))


GAIN = torch.ones(8)


def gained(x):
    return x * GAIN * 1.2345


def saved(compiled, folder):
    compiled.save_compiled_function(str(folder / "function"))
    return (folder / "function").read_bytes()


def test_a_global_tensor_is_held_to_what_was_compiled(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", torch.randn(8))
    data = saved(precompiled(gained, x := torch.randn(4, 8)), tmp_path)

    def loaded_with(gain):
        return torch.compiler.load_compiled_function(io.BytesIO(data), f_globals=globals() | {"GAIN": gain})

    torch.testing.assert_close(loaded_with(gain := torch.randn(8))(x), x * gain * 1.2345)
    others = {
        "strides": torch.randn(8, 2)[:, 0],
        "dtype": gain.double(),
        "shape": gain[:1],
        "requires_grad": gain.clone().requires_grad_(),
        "device": gain.to("meta"),
        "conjugate, negative": torch._neg_view(gain),
        "type": 2.0,
    }
    for fact, other in others.items():
        with pytest.raises(RuntimeError, match=f"the global GAIN had the {fact}"):
            loaded_with(other)(x)


def test_a_tensor_in_a_closure_is_held_to_what_was_compiled():
    gain, x = torch.randn(8), torch.randn(4, 8)
    compiled = precompiled(lambda x: x * gain, x)
    torch.testing.assert_close(compiled(x), x * gain)
    gain.data = torch.randn(8, 2)[:, 0]
    with pytest.raises(RuntimeError, match="gain"):
        compiled(x)


def test_a_damaged_function_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", torch.full((8,), 7.125))
    data = saved(precompiled(gained, torch.randn(4, 8)), tmp_path)
    for number in (1.2345, 7.125):  # in a kernel, and in a tensor that PyTorch pickles
        constant = struct.pack("f", number)
        assert constant in data
        with pytest.raises(RuntimeError, match="is damaged"):
            torch.compiler.load_compiled_function(io.BytesIO(data.replace(constant, struct.pack("f", 2))))
