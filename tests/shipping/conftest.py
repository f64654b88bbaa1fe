import pytest


@pytest.fixture(autouse=True)
def cpp_on_the_cpu(monkeypatch):
    monkeypatch.setenv("FUSEGEN_CPU_TARGET", "cpp")
