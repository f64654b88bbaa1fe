import pytest

from fusegen.debug import timing
from fusegen.runtime.cpp import toolchain


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "BUDGET", 1e-9)


@pytest.fixture(params=["triton", "cpp"])
def either_device(request, device, monkeypatch):
    """`device` with Triton kernels, and the CPU with C++ kernels."""
    if request.param == "cpp" and not toolchain.compiler():
        pytest.skip("needs a C++ compiler")
    monkeypatch.setenv("FUSEGEN_CPU_TARGET", "cpp" if request.param == "cpp" else "interpreter")
    return "cpu" if request.param == "cpp" else device
