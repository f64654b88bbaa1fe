"""Spells an einsum that is a batched matrix product as a matmul, in which form attention is matched."""

import string
from typing import Any

import torch
from torch import fx

from fusegen.capture.attention.calls import example_of, is_plain_tensor
from fusegen.capture.attention.formulas import plain


def _subscripts(equation: str, ranks: list[int]) -> list[str] | None:
    """Of both operands and the result, with letters for an ellipsis."""
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    if len(terms) != 3 or "->" not in equation:
        return None
    return [term.replace("...", spare[: rank - len(term) + 3]) for term, rank in zip(terms, ranks, strict=True)]


def _call(before: fx.Node, function: Any, *args: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    node.meta = dict(before.meta)
    return node


def _permuted(before: fx.Node, x: fx.Node, given: str, wanted: str) -> fx.Node:
    if given == wanted:
        return x
    node = _call(before, torch.permute, x, order := [*map(given.index, wanted)])
    node.meta["example_value"] = example_of(x).permute(order)
    return node


def as_matmul(einsum: fx.Node) -> None:
    """Replaces it, if a matmul has the same result and strides."""
    equation, *operands = einsum.args
    operands = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or len(operands) != 2 or not all(map(is_plain_tensor, operands)):
        return
    examples = [*map(example_of, (*operands, einsum))]
    if not (terms := _subscripts(equation, [each.dim() for each in examples])):
        return
    *given, made = terms
    sizes = {pair for term, each in zip(terms, examples) for pair in zip(term, map(plain, each.shape), strict=False)}
    shared = {*given[0]} & {*given[1]}
    batch, free, inner = [x for x in made if x in shared], [x for x in made if x not in shared], shared - {*made}
    is_regular = len(sizes) == len(dict(sizes)) and all(len({*term}) == len(term) == len(batch) + 2 for term in terms)
    if not is_regular or len(inner) != 1 or dict(sizes)[min(inner)] == 1:  # that is a product of elements
        return
    (rows, cols), (summed,), leading = free, inner, "".join(batch)
    product = examples[2].permute([*map(made.index, leading + rows + cols)])
    if not product.is_contiguous():
        return
    sides = sorted(zip(operands, given, strict=True), key=lambda side: cols in side[1])
    left, right = (_permuted(einsum, *side, leading + own) for side, own in zip(sides, (rows + summed, summed + cols)))
    (matmul := _call(einsum, torch.matmul, left, right)).meta["example_value"] = product
    einsum.replace_all_uses_with(_permuted(einsum, matmul, leading + rows + cols, made))
    einsum.graph.erase_node(einsum)
