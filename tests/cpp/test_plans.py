"""Every kind of plan, with each vector width and compiler."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import fusegen
import tests.conformance.cases  # noqa: F401
from fusegen.runtime.cpp import toolchain
from tests.compare import assert_bounds_error, assert_matches_eager
from tests.conformance import error_case
from tests.conformance.registry import CASES, ERROR_CASES
from tests.cpp import programs
from tests.cpp.programs import PROGRAMS, check


@pytest.mark.parametrize("name", CASES)
def test_conformance(name):
    assert_matches_eager(*CASES[name]("cpu"), exact=name.startswith("exact_"))


@pytest.mark.parametrize("name", ERROR_CASES)
def test_raises_like_eager(name):
    error_case.check(name, "fusegen", "cpu")


@pytest.mark.quick
@pytest.mark.parametrize("program", PROGRAMS)
def test_tiles_and_splits(program):
    check(program, target="tiny")


@pytest.mark.parametrize("program", [programs.pointwise, programs.scans, programs.column_sums, programs.resampling])
def test_dynamic_sizes(program):
    check(program, dynamic=True, target="tiny")


def test_an_operand_that_is_the_same_over_each_run():
    def fn(x, scale, rows):
        gate = scale.sigmoid()
        centred = (x - (x * gate).mean((1, 2), keepdim=True)) * gate
        return (x * scale).sum(1), (x / scale).softmax(1), x[rows].sum(1), centred

    def make_args():
        torch.manual_seed(0)
        return torch.randn(4, 20, 32), torch.rand(4, 1, 1) + 1, torch.tensor([3, 0, 0, 2])

    assert_matches_eager(fn, make_args)


def test_a_result_in_place_waits_for_the_last_pass():
    def fn(x, w, residual):
        hidden = residual + x @ w
        total = residual.sum(-1, keepdim=True)
        return hidden, hidden * hidden.abs().amax(-1, keepdim=True), residual.add_(1) * total

    def make_args():
        torch.manual_seed(0)
        return tuple(torch.randint(-4, 5, (rows, 32)).float() for rows in (4, 32, 4))

    assert_matches_eager(fn, make_args, exact=True)


def test_a_scatter_that_becomes_a_select_still_checks_its_index():
    compiled = torch.compile(lambda x, ids: torch.zeros_like(x).scatter(1, ids, 1.0).sum(1), backend="fusegen")
    assert_bounds_error(compiled, (torch.ones(2, 9), torch.tensor([[1], [9]])))


def test_a_second_pass_keeps_the_last_of_several_writes():
    def fn(x, target, rows):
        return target.index_put((rows,), x - x.amax(0))

    def make_args():
        torch.manual_seed(0)
        return torch.randn(40, 64), torch.zeros(3, 64), torch.arange(40) % 3

    assert_matches_eager(fn, make_args, exact=True)


def test_programs_reach_every_strategy():
    seen = " ".join(
        kernel.strategy
        for fn, args in (program() for program in PROGRAMS)
        for kernel in fusegen.explain(fn, options={"target": "tiny"})(*args).kernels
    )
    wanted = ("1D", "transposed", "held", "looped", "split reduction", "split scan", "column sums", "table")
    assert not [strategy for strategy in wanted if strategy not in seen]


@pytest.mark.parametrize(("side", "cpu_target", "launches"), [(64, "cpp", 2), (8, "cpp", 1), (64, "interpreter", 1)])
def test_only_large_cpu_loops_look_their_coordinates_up(side, cpu_target, launches):
    def fn(x):
        return torch.nn.functional.interpolate(x, scale_factor=2, mode="bilinear")

    report = fusegen.explain(fn, options={"cpu_target": cpu_target})(torch.randn(2, 4, side, side))
    assert len(report.kernels) == launches


@pytest.mark.parametrize("compiler", [*(f"g++ -DFG_VECTOR_BYTES={width}" for width in (16, 32, 64)), "clang++"])
@pytest.mark.parametrize("program", [programs.scans, programs.partial_vectors])
def test_other_widths_and_compilers(program, compiler, monkeypatch):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    check(program)


@pytest.mark.usefixtures("three_threads")
def test_threads_share_the_work_and_repeat_their_results():
    def fn(x, y):
        return x * y.t(), x.softmax(1), x.mean(0), x.var(), x.flatten().cumsum(0)

    args = torch.randn(300, 701), torch.randn(701, 300)
    compiled = torch.compile(fn, backend="fusegen")
    torch.testing.assert_close(compiled(*args), fn(*args))
    torch.testing.assert_close(compiled(*args), compiled(*args), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("FUSEGEN_TEST_SANITIZER"), reason="set FUSEGEN_TEST_SANITIZER=1; it takes minutes"
)
def test_under_address_sanitizer(pytestconfig):
    def library(name):
        return subprocess.check_output([*toolchain.compiler(), f"-print-file-name={name}"], text=True).strip()

    settings = {
        "CXX": f"{toolchain.compiler()[0]} -fsanitize=address -O1",
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    subprocess.run(
        [sys.executable, "-m", programs.__name__], env=os.environ | settings, cwd=pytestconfig.rootpath, check=True
    )
