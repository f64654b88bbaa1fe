"""Recognises the ways in which written-out attention takes its softmax: plain, stabilised by hand, or with a sink."""

from typing import Any, NamedTuple

import torch
from torch import fx

from fusegen.capture.attention.calls import arguments_of, example_of, is_plain_tensor, name_of, shape_of

CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")


class Softmax(NamedTuple):
    logits: fx.Node  # of the scores' shape
    readers: list[fx.Node]  # of those
    steps: list[fx.Node]  # in order, from there to the weights. Nothing else reads any of them
    dropout: Any  # None if it is not known
    dtype: torch.dtype  # that it is taken in
    sink: fx.Node | None = None  # a further column, which takes its share and is then dropped


def _dropout_rate(step: fx.Node) -> Any:
    given = arguments_of(step, "input", "p", "train" if step.target is torch.dropout else "training", "inplace")
    is_training = given and given.get("training", given.get("train", True))
    return None if not given or isinstance(is_training, fx.Node) else given.get("p", 0.5) if is_training else 0.0


def _is_last(dim: Any, node: fx.Node) -> bool:
    return type(dim) is int and dim in (-1, example_of(node).dim() - 1)


def _is_along_rows(softmax: fx.Node) -> bool:
    names = ("_stacklevel", "dtype") if softmax.target is torch.nn.functional.softmax else ("dtype",)
    return _is_last((arguments_of(softmax, "input", "dim", *names) or {}).get("dim"), softmax)


def _can_merge(step: fx.Node, dtype: torch.dtype) -> bool:
    """Into a kernel that keeps the weights in float32, rounds them once to `dtype`, and passes their gradient back."""
    if len(step.users) != 1 or not step.args or not is_plain_tensor(step.args[0]) or not is_plain_tensor(step):
        return False
    before, after = example_of(step.args[0]), example_of(step)
    is_alike = (before.device, before.requires_grad) == (after.device, after.requires_grad)
    return is_alike and after.dtype in (dtype, torch.float32)


def _less_peak(node: fx.Node) -> list[fx.Node]:
    """If it is x less each row's maximum, which no softmax notices: the nodes from x to it."""
    if name_of(node) != "sub" or len(node.args) != 2 or node.kwargs or not all(map(is_plain_tensor, node.args)):
        return []
    (x, peak), steps = node.args, [node]
    while peak.args and (name_of(peak), *peak.args[1:]) in (("detach",), ("getitem", 0), ("getattr", "values")):
        steps.insert(0, peak)
        peak = peak.args[0]
    given = arguments_of(peak, "input", "dim", "keepdim") or {}
    is_peak = name_of(peak) in ("max", "amax") and given.get("input") is x and given.get("keepdim") is True
    is_peak = is_peak and sum(name_of(step).startswith("get") for step in steps) == (name_of(peak) == "max")
    indices = [user for user in peak.users if name_of(user) == "getitem" and not user.users]
    is_private = all(len(step.users.keys() - indices) == 1 for step in (peak, *steps))
    is_whole = example_of(x).requires_grad == example_of(node).requires_grad
    return [peak, *indices, *steps] if is_peak and is_whole and is_private and _is_last(given.get("dim"), x) else []


def _scores_and_sink(join: fx.Node, cut: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """If a cat adds one column, and the slice drops it again."""
    given = arguments_of(join, "tensors", "dim") if name_of(join) in ("cat", "concat") else None
    parts, index = (given or {}).get("tensors"), cut.args[1]
    if not given or not isinstance(parts, list | tuple) or len(parts) != 2 or not (isinstance(index, tuple) and index):
        return None
    *leading, last = index
    is_open = all(each is ... or (isinstance(each, slice) and each == slice(None)) for each in leading)
    if not (is_open and isinstance(last, slice) and last.step is None and _is_last(given.get("dim"), join)):
        return None
    if (last.start is not None and last.stop is not None) or not all(map(is_plain_tensor, parts)):
        return None
    scores, sink = parts if last.start is None else parts[::-1]
    is_whole = example_of(join).requires_grad == any(example_of(part).requires_grad for part in parts)
    is_column = shape_of(scores) == shape_of(cut) and shape_of(sink) == [*(shape_of(cut) or [])[:-1], 1]
    return (scores, sink) if is_whole and is_column and all(example_of(x).is_floating_point() for x in parts) else None


def softmax_beneath(weights: Any, dtype: torch.dtype) -> Softmax | None:
    """For weights that are going to be rounded to `dtype`."""
    steps: list[fx.Node] = []
    while name_of(weights) in ("softmax", "dropout", "getitem", *CASTS) and _can_merge(weights, dtype):
        steps.insert(0, weights)
        if name_of(weights) == "softmax":
            break
        weights = weights.args[0]
    rates = [rate for step in steps if name_of(step) == "dropout" and (rate := _dropout_rate(step)) != 0]
    cuts = [step for step in steps if name_of(step) == "getitem"]
    if not steps or name_of(steps[0]) != "softmax" or not _is_along_rows(steps[0]) or rates[1:] or cuts[1:]:
        return None
    shift = _less_peak(steps[0].args[0])
    logits, readers = (shift[-1].args[0], [shift[0], shift[-1]]) if shift else (steps[0].args[0], steps[:1])
    found = Softmax(logits, readers, shift + steps, next(iter(rates), 0.0), example_of(steps[0]).dtype)
    if not cuts:
        return found
    if {*logits.users} != {*readers} or not (parts := _scores_and_sink(logits, cuts[0])):
        return None
    return found._replace(logits=parts[0], readers=[logits], steps=[logits, *found.steps], sink=parts[1])
