"""Settings and fixtures for every test."""

import os
import shutil
import tempfile
from unittest import mock

import pytest
import torch
import torch._dynamo

HAS_GPU = torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--backend", default="fusegen", help="the torch.compile backend for the conformance cases")
    parser.addoption("--allow-fallbacks", action="store_true", help="let conformance cases fall back to ATen")


def pytest_configure(config):
    cache = tempfile.mkdtemp(prefix="fusegen-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    os.environ["FUSEGEN_CACHE_DIR"] = cache
    os.environ.setdefault("FUSEGEN_CPU_TARGET", "interpreter")
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if not HAS_GPU and item.get_closest_marker("gpu"):
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """No test sees another's compiled code, random state or settings.

    On torch 2.11, threads that call a function compiled with `dynamic=True` can leave that set for the whole process.
    The Trainer of transformers leaves TF32 on, and Dynamo then copies that setting to the one for products.
    """
    torch._dynamo.reset()
    torch.manual_seed(0)
    precisions = {owner: owner.fp32_precision for owner in (torch.backends, torch.backends.cuda.matmul)}
    with torch._dynamo.config.patch(assume_static_by_default=True):
        yield
    for owner, precision in precisions.items():
        if owner.fp32_precision != precision:
            owner.fp32_precision = precision


@pytest.fixture
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def library_products(monkeypatch):
    """For tests that name the kernels beside a product, which some cards would fuse into it."""
    monkeypatch.setenv("FUSEGEN_PRODUCTS", "library")


def _counting(method):
    """A spy that keeps none of the graphs alive, as a mock's record of arguments would."""
    original, counter = getattr(torch.cuda.CUDAGraph, method), mock.Mock()
    with mock.patch.object(torch.cuda.CUDAGraph, method, lambda graph: (counter(), original(graph))):
        yield counter


@pytest.fixture
def replays():
    yield from _counting("replay")


@pytest.fixture
def captures():
    yield from _counting("capture_end")
