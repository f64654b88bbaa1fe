"""Branches, loops and repeated regions as the host runs them. Each body is a compiled graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusegen.runtime.tensors import with_strides

Body = Callable[[list[Any]], Sequence[Any]]
Strides = Sequence[tuple[int, ...] | None]  # for each operand, those to convert it to, if it may have others


def _laid_out(operands: Sequence[Any], strides: Strides) -> list[Any]:
    return [x if wanted is None else with_strides(x, wanted) for x, wanted in zip(operands, strides, strict=True)]


def cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Sequence[Any]:
    return (if_true if predicate else if_false)(list(operands))


def while_loop(goes_on: Body, body: Body, carried: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    initial = carried
    while goes_on([*carried, *others])[0]:
        carried = body([*carried, *others])
    # The results never share memory with the arguments.
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in carried] if carried is initial else carried


def region(body: Body, operands: Sequence[Any], strides: Strides = ()) -> Sequence[Any]:
    return body(_laid_out(operands, strides) if strides else list(operands))


def scan(body: Body, operands: Sequence[Any], strides: Strides, carries: int, scanned: int) -> Sequence[Any]:
    """The operands are the carries, the tensors to step through, and what every step reads whole."""
    operands, steps = _laid_out(operands, strides), []
    carried, others = operands[:carries], operands[carries + scanned :]
    for slices in zip(*(x.unbind() for x in operands[carries : carries + scanned]), strict=True):
        results = body([*_laid_out(carried, strides[:carries]), *slices, *others])
        carried = list(results[:carries])
        steps.append(results[carries:])
    return [*carried, *(None if ys[0] is None else torch.stack(ys) for ys in zip(*steps, strict=True))]


def recur(body: Body, stacks: Any, count: int, reverse: bool, starts: Any, slices: Any, others: Any, sizes: Any) -> Any:
    """`fusegen.recur` as a loop of launches. `stacks` has the shape and type of each result that is stacked.

    The body takes dense carries, and returns them so.
    """
    carried, order = [x.contiguous() for x in starts], -1 if reverse else 1
    made = [carried[0].new_empty(shape, dtype=dtype) for shape, dtype in stacks]
    places, parts = (
        [*zip(*(x.unbind()[::order] for x in some), strict=True)] or [()] * count for some in (made, slices)
    )
    for own_places, own_parts in zip(places, parts, strict=True):
        carried = [*body([*own_places, *carried, *own_parts, *others, *sizes])]
    return [*carried, *made]
