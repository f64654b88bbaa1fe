import os
import shutil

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


@pytest.fixture(scope="module")
def browser():
    missing = pytest.fail if os.environ.get("FUSEGEN_TESTS_NEED_BROWSER") else pytest.skip
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("needs chromium on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("needs playwright, to drive chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """No script may fail, and nothing but files may be asked for."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 720}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith("file:") or faults.append(request.url))
    yield page
    page.close()
    assert not faults
