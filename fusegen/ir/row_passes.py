"""How many passes over a row its reductions need, and in which pass each value is known."""

import math
from collections.abc import Sequence

import torch

from fusegen.ir.expr import Expr, value_of
from fusegen.ir.index import Axis, index_of


def passes_before(nodes: Sequence[Expr], cols: Axis) -> dict[Expr, int]:
    """For each node, how many passes over the columns must be complete before its value is known."""
    passes: dict[Expr, int] = {}
    for node in nodes:
        finishes_pass = node.op == "reduce" and cols in node.combined_axes
        passes[node] = max((passes[source] for source in node.inputs), default=0) + finishes_pass
    return passes


def pass_count(nodes: Sequence[Expr], cols: Axis) -> int:
    passes = passes_before(nodes, cols)
    return max(passes[node] + (node.op == "store" and cols in node.axes) for node in nodes)


def picked_column(reduction: Expr, cols: Axis) -> Expr | None:
    """Where the reduction is the maximum of a row that is -inf but for one column: that column."""
    element = reduction.args[0]
    if reduction.data != "max" or element.op != "where" or not element.args[2].is_const(-math.inf):
        return None
    column, test = value_of(index_of(cols)).to(torch.int32), element.args[0]
    is_picked = test.op == "eq" and test.args[0] is column and test.args[1].axes and cols not in test.args[1].axes
    return test.args[1] if is_picked else None
