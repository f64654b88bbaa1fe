"""Finding the compiler, building, caching and launching."""

import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch

import fusegen
from fusegen import targets
from fusegen.runtime.cpp import toolchain
from fusegen.runtime.cpp.library import Library


def block(x, y):
    return ((x.softmax(1) @ y).tanh() @ y).sigmoid().cumsum(1)


def test_auto_picks_cpp_unless_a_gpu_is_named(monkeypatch):
    monkeypatch.delenv("FUSEGEN_CPU_TARGET")
    assert "fusegen.h" in fusegen.explain(torch.relu)(torch.randn(5)).kernels[0].source
    pytest.importorskip("triton")
    assert "triton.jit" in fusegen.explain(torch.relu, options={"target": "sm_90"})(torch.randn(5)).kernels[0].source


def test_without_a_compiler_ops_run_in_aten_after_one_warning(monkeypatch, recwarn):
    monkeypatch.delenv("FUSEGEN_CPU_TARGET")
    monkeypatch.setenv("CXX", "no-such-compiler")
    targets._warn_of_no_compiler.cache_clear()
    x = torch.randn(4, 4)
    for fn in (block, torch.add):
        torch.testing.assert_close(torch.compile(fn, backend="fusegen")(x, x), fn(x, x))
    assert sum("Install g++" in str(warning.message) for warning in recwarn) == 1
    with pytest.raises(Exception, match=r"Install g\+\+"):
        torch.compile(torch.mul, backend="fusegen", options={"cpu_target": "cpp"})(x, x)


def test_a_graph_takes_at_most_two_compiler_calls_and_then_none(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEGEN_CACHE_DIR", str(tmp_path))
    x = torch.randn(20, 20)
    for allowed in ((1, 2), (0,)):
        torch._dynamo.reset()
        with mock.patch.object(toolchain, "_compile", wraps=toolchain._compile) as calls:
            assert len(fusegen.explain(block)(x, x).kernels) > 2
        assert calls.call_count in allowed


def test_a_refused_kernel_shows_the_compilers_message():
    library = Library()
    library.add("broken", "\nint x = missing;")
    with pytest.raises(toolchain.BuildError, match=r"broken\.cpp:2"):
        library.build()


def test_python_runs_on_during_a_kernel():
    source = """#include "fusegen.h"
    struct Arguments { fg::Launch launch; volatile int32_t* flags; };
    FG_ENTRY fg::Fault launch_waits(const Arguments& args) {
        args.flags[0] = 1;
        for (int64_t turn = 0; turn < 10'000'000'000; turn++) if (args.flags[1]) return fg::NO_FAULT;
        return fg::INDEX_OUT_OF_RANGE;
    }"""
    flags = torch.zeros(2, dtype=torch.int32)

    def answer():
        while not flags[0]:
            pass
        flags[1] = 1

    library = Library()
    kernel = library.add("waits", source)
    library.build()
    threading.Thread(target=answer, daemon=True).start()
    kernel.launch(None, (1,), flags)


@pytest.mark.slow
def test_needs_no_triton_and_runs_on_pytorchs_threads():
    script = """
import os, sys
sys.modules["triton"] = None
import torch
torch.set_num_threads(3)
x = torch.randn(1000, 1000)
fn = lambda x: x.softmax(1).log()
compiled = torch.compile(fn, backend="fusegen", options={"check": True})
torch.testing.assert_close(compiled(x), fn(x))
if sys.platform == "linux":
    assert len({line.split()[-1] for line in open("/proc/self/maps") if "omp" in line.rpartition("/lib")[2][:5]}) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
