"""Control flow: the host decides, and each branch or loop body is a compiled graph of its own."""

from collections.abc import Callable, Sequence
from typing import Any

Body = Callable[[list[Any]], Sequence[Any]]


def cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Sequence[Any]:
    return (if_true if predicate else if_false)(list(operands))


def while_loop(goes_on: Body, body: Body, carried: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    initial = carried
    while goes_on([*carried, *others])[0]:
        carried = body([*carried, *others])
    # The results never share memory with the arguments.
    return [x.clone() if hasattr(x, "clone") else x for x in carried] if carried is initial else carried


CONTROL_FLOW = {"cond": cond, "while_loop": while_loop}
