"""The differential test finds the kinds of fault that it is meant to find, and shrinks them."""

from unittest import mock

import pytest
import torch

from fusegen.capture.attention import matching
from fusegen.codegen import wrapper
from tests.fuzz import reach
from tests.fuzz.check import judge
from tests.fuzz.draw import draw
from tests.fuzz.program import Line, Program, Size
from tests.fuzz.shrink import shrink

SIMPLE = Program(
    (Size("N", 1000),),
    (Line("x", "randn([N], WORK)"),),
    (Line("a", "x.cos()"), Line("b", "x.sin()"), Line("c", "b * 2")),
    ("a", "c"),
    dtype=torch.float32,
)


def with_kernels_edited(old, new):
    def edited(launch):
        printed = printers[launch.language](launch)
        return printed._replace(code=printed.code.replace(old, new))

    printers = dict(wrapper.PRINTERS)
    return mock.patch.dict(wrapper.PRINTERS, triton=edited)


@pytest.mark.parametrize(
    ("old", "new", "symptom"),
    [
        ("col < 1000", "col < 1001", "wrote after a buffer"),
        ("col < 1000", "col < 999", "not finite"),
        ("* 2.0", "* 2.0001", "the error's norm"),
    ],
    ids=["guard band", "poison", "value"],
)
def test_a_wrong_kernel_is_noticed(old, new, symptom, device):
    with with_kernels_edited(old, new):
        outcome = judge(SIMPLE, device)
    assert outcome["verdict"] == "failed" and symptom in outcome["detail"]


def test_a_failure_shrinks(device):
    with with_kernels_edited("libdevice.sin", "libdevice.tanh"):
        smallest = shrink(SIMPLE, lambda program: judge(program, device)["verdict"] == "failed")
    assert [line.code for line in smallest.lines] == ["x.sin()"] and smallest.sizes[0].value < 16


def test_it_reports_what_a_program_reached(device):
    reached = judge(SIMPLE, device)["reached"]
    assert {"inline", "1D"} <= reached <= {*reach.everything(), "arrange_nests"} and "attention" not in reached


def test_it_finds_a_matcher_that_goes_by_names(device):
    def bare_name(node):
        target = getattr(node, "target", "")
        return target if isinstance(target, str) else getattr(target, "__name__", "")

    programs = (draw(seed, device, only=["written_out"]) for seed in range(400))
    lookalikes = (program for program in programs if "namesakes.matmul" in program.source())
    with mock.patch.object(matching, "name_of", bare_name):
        assert any(judge(program, device)["verdict"] == "failed" for program in lookalikes)
