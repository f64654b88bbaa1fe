import pytest
import torch

from fusegen.runtime.cpp import toolchain


@pytest.fixture(autouse=True)
def cpp_target(monkeypatch):
    if toolchain.compiler() is None:
        pytest.skip("needs a C++ compiler")
    monkeypatch.setenv("FUSEGEN_CPU_TARGET", "cpp")


@pytest.fixture
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)
