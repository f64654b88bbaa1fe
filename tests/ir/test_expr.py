import math

import pytest
import torch

from fusegen.codegen.expressions import INFIX
from fusegen.codegen.triton import spelling
from fusegen.ir.buffers import coords_of, dense_buffer
from fusegen.ir.dtypes import convert
from fusegen.ir.expr import combine, const, read, rewrite, substitute, walk
from fusegen.ir.index import Axis, index_of
from fusegen.ir.ops import OPS

pytestmark = pytest.mark.quick


def test_constants_are_told_apart_by_type_and_bits():
    assert const(0.0, torch.float32) is not const(-0.0, torch.float32)
    assert const(1, torch.int32) is not const(True, torch.bool)
    assert const(math.nan, torch.float32) is const(math.nan, torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_constants_round_as_tensors_do(dtype):
    values = torch.randn(500, dtype=torch.float64) * 10.0 ** torch.randint(-40, 40, (500,))
    assert [convert(value, dtype) for value in values.tolist()] == values.float().to(dtype).tolist()


def test_deep_expressions_need_no_recursion():
    value = x = read(dense_buffer("x", torch.float32, torch.device("cpu"), [4], "x"), coords_of([4]))
    for _ in range(20_000):
        value = value + x
    assert len(walk(rewrite([value], lambda node: -x if node is x else None))) == 20_002


def test_a_substitution_cannot_take_points_from_a_reduction():
    axis, half = Axis(0, 8), Axis(0, 4)
    x = read(dense_buffer("x", torch.float32, torch.device("cpu"), [8], "x"), [index_of(axis)])
    (total,) = combine("reduce", "sum", [x], [axis])
    with pytest.raises(AssertionError, match="over 8 points one over 4"):
        substitute(x - total, {axis: index_of(half) * 2})


def test_every_scalar_op_has_a_triton_spelling():
    assert {*OPS, "field", "scaled_field", "tf32", "truncated"} == {*INFIX, *spelling.FUNCTIONS, *spelling.PREFIX}
