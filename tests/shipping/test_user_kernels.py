"""The user's own Triton kernels travel as source. With no GPU, the loading process runs them under the interpreter."""

import zipfile

import pytest
import torch
import triton
import triton.language as tl
from torch.export import Dim
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language import zeros_like

import fusegen
from fusegen.runtime.triton.user_kernel import UserKernel
from fusegen.shipping import archive
from tests.shipping.helpers import module_of, on_another_machine
from tests.shipping.test_precompiled import precompiled

FLOOR = tl.constexpr(-0.5)
KIND = tl.constexpr(tl.float32)


@pytest.fixture(autouse=True)
def dynamo_knows_triton(monkeypatch):
    """It looks for kernels only where there is a GPU."""
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)


def clipping_at(ceiling):
    @triton.jit
    def clipped(x, ceiling: tl.constexpr = ceiling):
        return tl.minimum(tl.maximum(x, zeros_like(x) + FLOOR), ceiling).to(KIND)

    return clipped


clip = clipping_at(1.5)


@triton.jit
def scale(x_ptr, out_ptr, factor, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, clip(tl.load(x_ptr + at, mask=at < n)) * factor, mask=at < n)


tuned_scale = triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 16)], key=["n"])(scale)


def launch(kernel, x, factor, **block):
    out, n = torch.empty_like(x), x.numel()
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, factor, n, **block)
    return out


@torch.library.triton_op("fusegen_shipping::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return launch(torch.library.wrap_triton(scale), x, 4, BLOCK=32)


def launches(x):
    in_a_body = torch.cond(x.abs().sum() >= 0, lambda a: launch(scale, a * 3, 5, BLOCK=8), torch.sin, (x,))
    return in_a_body, launch(scale, x + 1, 2, BLOCK=32).sin(), launch(tuned_scale, x * 2, 3), scaled(x)


def as_launches(x):
    a, b, c, d = (y.clamp(-0.5, 1.5) for y in (x * 3, x + 1, x * 2, x))
    return a * 5, (b * 2).sin(), c * 3, d * 4


FRESH = """
import json, sys, torch, triton, fusegen
torch.set_num_threads(1)
if not torch.cuda.is_available():  # nothing can be timed, so the last config wins
    triton.runtime.Autotuner._bench = lambda self, *args, config, **named: [config.kwargs["BLOCK"]] * 3
loaded = {loading}
for x, wanted in torch.load("cases.pt"):
    torch.testing.assert_close(loaded(x), wanted)
print(json.dumps("tests" in sys.modules))
"""


def needs_the_users_code(loading, inputs, folder):
    torch.save([(x, as_launches(x)) for x in inputs], folder / "cases.pt")
    interpreter = {} if inputs[0].is_cuda else {"TRITON_INTERPRET": "1"}
    return on_another_machine(FRESH.format(loading=loading), folder, **interpreter)


def test_a_saved_model_launches_them_in_a_fresh_process(device, tmp_path):
    model, inputs = module_of(lambda self, x: launches(x)), [torch.randn(n, device=device) for n in (40, 1, 200)]
    fusegen.save(model, tmp_path / "model", (inputs[0],), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert not needs_the_users_code('fusegen.load("model")', inputs, tmp_path)


def test_a_precompiled_function_launches_them_in_a_fresh_process(device, tmp_path):
    precompiled(launches, x := torch.randn(200, device=device)).save_compiled_function(str(tmp_path / "function"))
    assert not needs_the_users_code('torch.compiler.load_compiled_function(open("function", "rb"))', [x], tmp_path)


def test_the_saved_source_builds_for_a_gpu(tmp_path):
    model = module_of(lambda self, x, y: launch(scale, x + y, 2, BLOCK=32, num_warps=2))
    fusegen.save(model, tmp_path / "model", (*torch.randn(2, 40),))
    (saved,) = archive.read(tmp_path / "model")  # equal launches in other traces ask for no variant
    (kernel,) = (
        constant.module.kernel for constant in saved.artifact.constants.values() if type(constant) is UserKernel
    )
    assert [config.num_warps for config in kernel.configs] == [2]
    types = {"x_ptr": "*fp32", "out_ptr": "*fp32", "factor": "i32", "n": "i32", "BLOCK": "constexpr"}
    built = triton.compile(ASTSource(kernel.fn, types, {"BLOCK": 32}), target=GPUTarget("cuda", 90, 32))
    assert built.asm["cubin"] and "0f3FC00000" in built.asm["ptx"]  # the ceiling
    with zipfile.ZipFile(tmp_path / "model") as file:
        assert not any(__file__.encode() in file.read(name) for name in file.namelist())


@triton.jit
def through_a_module(x_ptr, out_ptr, factor, n, BLOCK: tl.constexpr):
    tl.store(out_ptr, tl.load(x_ptr) * archive.VERSION)


def test_a_refusal_names_the_kernel(tmp_path):
    def uses_a_module(x):
        return launch(through_a_module, x, 2, BLOCK=4)

    guessed, x = triton.heuristics({"BLOCK": lambda arguments: 4})(scale), torch.ones(4)
    with pytest.raises(ValueError, match="kernel through_a_module uses archive, a module"):
        fusegen.save(module_of(lambda self, x: uses_a_module(x)), tmp_path / "model", (x,))
    with pytest.raises(RuntimeError, match="kernel through_a_module uses archive, a module"):
        precompiled(uses_a_module, x).save_compiled_function(str(tmp_path / "function"))
    with pytest.raises(ValueError, match=r"kernel scale, because .* Heuristics"):
        fusegen.save(module_of(lambda self, x: launch(guessed, x, 2)), tmp_path / "model", (x,))
