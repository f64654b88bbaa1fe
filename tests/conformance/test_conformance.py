import subprocess
import sys

import pytest

import tests.conformance.cases  # noqa: F401
from tests.compare import assert_matches_eager, assert_no_fallbacks
from tests.conformance import error_case
from tests.conformance.registry import CASES, ERROR_CASES, LARGE_CASES


def by_topic(table):
    return [pytest.param(name, id=f"{build.__module__.rpartition('.')[2]}-{name}") for name, build in table.items()]


def check(build, device, config):
    backend = config.getoption("backend")
    fn, make_args = build(device)
    assert_matches_eager(fn, make_args, exact=build.__name__.startswith("exact_"), backend=backend)
    if backend == "fusegen" and not config.getoption("allow_fallbacks"):
        assert_no_fallbacks(fn, make_args())


@pytest.mark.quick
@pytest.mark.parametrize("name", by_topic(CASES))
def test_matches_eager(name, device, pytestconfig):
    check(CASES[name], device, pytestconfig)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE_CASES)
def test_matches_eager_on_large_inputs(name, device, pytestconfig):
    check(LARGE_CASES[name], device, pytestconfig)


@pytest.mark.quick
@pytest.mark.parametrize("name", ERROR_CASES)
def test_raises_like_eager(name, device, pytestconfig):
    backend = pytestconfig.getoption("backend")
    if device == "cpu":
        error_case.check(name, backend, device)
        return
    command = [sys.executable, "-m", error_case.__name__, name, backend, device]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr[-3000:]
