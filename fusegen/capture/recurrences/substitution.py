"""Finds forward substitution that is written row by row, as `A[i, :i] += (A[i, :i, None] * A[:i, :i]).sum(0)`.

With L for the part of A below its diagonal and U for the rest, the new lower part N is L + tril(L N + L U).
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusegen.capture.attention.calls import arguments_of, example_of, is_plain_tensor, name_of
from fusegen.capture.boundary.global_state import allows_tf32
from fusegen.capture.recurrences import hazards
from fusegen.capture.recurrences.loops import Note, add_call
from fusegen.capture.recurrences.slices import cut_of
from fusegen.capture.recurrences.steps import Unrolled
from fusegen.capture.recurrences.templates import LEAST_STEPS
from fusegen.torch_internals.aot_cache import cacheable
from fusegen.torch_internals.operators import faking
from fusegen.torch_internals.tensors import storage_id_of, without_autocast

_VIEWS = ("getitem", "unsqueeze", "select", "narrow")


@cacheable
def substitute_rows(matrix: Tensor, is_strictly_lower: bool) -> None:
    with without_autocast():
        lower, upper = matrix.tril(-1), matrix.triu()
        given = lower if is_strictly_lower else lower + (lower @ upper).tril(-1)
        matrix.copy_(torch.linalg.solve_triangular(-lower, given, upper=False, unitriangular=True).tril(-1) + upper)


def _geometry(view: Tensor) -> object:
    steps = [repr(stride) for extent, stride in zip(view.shape, view.stride()) if repr(extent) != "1"]
    return storage_id_of(view), repr(view.shape), steps, repr(view.storage_offset())


def _geometry_of(base: fx.Node, index: Any) -> object:
    with faking([example_of(base)]), torch.no_grad():
        return _geometry(example_of(base)[index])


def _reading(node: Any, base: fx.Node, part: Any) -> set[fx.Node] | None:
    """The views and copies through which the node holds that part of the base."""
    chain: list[fx.Node] = []
    while node is not base:
        if (
            not isinstance(node, fx.Node)
            or name_of(node) not in (*_VIEWS, "clone")
            or not node.args
            or node.all_input_nodes != [node.args[0]]
        ):
            return None
        chain, node = [node, *chain], node.args[0]
    with faking([view := example_of(base)]), torch.no_grad():
        for each in (each for each in chain if name_of(each) != "clone"):
            call = getattr(Tensor, each.target) if each.op == "call_method" else each.target
            view = call(view, *each.args[1:], **each.kwargs)
    return {*chain} if _geometry(view) == _geometry_of(base, part) else None


def _either_way(node: Any, names: Sequence[str]) -> Sequence[Any]:
    return [node.args, node.args[::-1]] if name_of(node) in names and len(node.args) == 2 and not node.kwargs else []


def _step(write: fx.Node, row: int) -> set[fx.Node] | None:
    """The nodes of the step that this write ends, if that is the one for the row."""
    base, _, value = write.args
    cut, before = cut_of(write), slice(0, row)
    if not cut or _geometry_of(base, cut.entries) != _geometry_of(base, (..., row, before)):
        return None
    for own, total in _either_way(value, ("add", "iadd")):
        given = (name_of(total) == "sum" and arguments_of(total, "input", "dim")) or {}
        is_over_rows = given.get("dim") in (-2, example_of(base).dim() - 2)
        for column, square in _either_way(given["input"], ("mul",)) if is_over_rows else ():
            parts = (own, (..., row, before)), (column, (..., row, before, None)), (square, (..., before, before))
            if None not in (chains := [_reading(node, base, part) for node, part in parts]):
                return {write, value, total, given["input"]}.union(*filter(None, chains))
    return None


def _is_strictly_lower(matrix: fx.Node, first: fx.Node) -> bool:
    """True if it is plain from how it was made, and nothing has touched it since."""
    source = matrix.args[0] if name_of(matrix) == "neg" and matrix.args else matrix
    given = (name_of(source) == "tril" and arguments_of(source, "input", "diagonal")) or {}
    is_untouched = all(
        min(node.users) >= later for node, later in ((matrix, first), (source, matrix)) if node is not later
    )
    return given.get("diagonal") == -1 and is_untouched


def _replace(base: fx.Node, writes: Sequence[fx.Node]) -> list[Note]:
    like, memory = example_of(base), hazards.memory_of([base])
    if not all(steps := [_step(write, row) for row, write in enumerate(writes, 1)]):
        return []
    inside = set[fx.Node]().union(*filter(None, steps))
    first, last, trace = min(inside), writes[-1], writes[-1].meta.get("stack_trace") or ""
    is_in_order = all(write < min(step or ()) for write, step in zip(writes, steps[1:]))
    others = (node for node in hazards.between(first, last) if node not in inside)
    try:
        hazards.check_one_mode(first, last)
        is_shared = any(user not in inside for node in inside for user in node.users)
        if is_shared or not is_in_order or any(memory & hazards.memory_of(node.all_input_nodes) for node in others):
            raise Unrolled("other work reads or writes the matrix meanwhile")
        if like.dtype is not torch.float64 and (like.dtype is not torch.float32 or allows_tf32()):
            raise Unrolled("its products would be less precise than its own sums")
    except Unrolled as reason:
        return [Note(trace, f"a forward substitution was left unrolled, because {reason}")]
    with base.graph.inserting_before(last):
        add_call(base.graph, last, None, substitute_rows, base, _is_strictly_lower(base, first))
    for node in sorted(inside, reverse=True):
        base.graph.erase_node(node)
    return [Note(trace, f"{len(writes)} steps of a forward substitution became a triangular solve")]


def find_substitutions(graph: fx.Graph) -> list[Note]:
    writes = defaultdict[fx.Node, list[fx.Node]](list)
    for node in (node for node in graph.nodes if name_of(node) == "setitem" and is_plain_tensor(node.args[0])):
        writes[node.args[0]].append(node)
    notes = []
    for base, own in writes.items():
        if len(own) >= LEAST_STEPS - 1 and repr([*example_of(base).shape[-2:]]) == repr([len(own) + 1] * 2):
            notes += _replace(base, own)
    return notes
