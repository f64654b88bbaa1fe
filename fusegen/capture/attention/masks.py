"""Follows the tensors of Dynamo's graph that depend on no tensor input, and proves what a mask lets through.

The nodes that touch such tensors are run again on fake tensors. That reduces the many spellings of Python to ATen
ops, and shows every write and every view, so a formula never outlives the contents that it describes.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from fusegen.capture.attention.calls import example_of, name_of
from fusegen.capture.attention.formulas import Element, Facts, Formula, formula_of, plain
from fusegen.ir.sizes import Size
from fusegen.torch_internals.operators import (
    DecomposingMode,
    HigherOrderOperator,
    base_name,
    enable_python_dispatcher,
    named_arguments,
    schema_of,
    tree_leaves,
    tree_map,
    without_dispatch_modes,
    written_arguments,
)

aten = torch.ops.aten

# The lowest float32 and bfloat16 are below this. Added to a score, they give a weight of exactly zero.
_SHUTS_OUT = -(2.0**127)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Formulas(DecomposingMode):
    """Derives a formula for the result of each op that runs under it, and drops those of mutated tensors."""

    def __init__(self) -> None:
        super().__init__()
        # By storage and then by the tensor's id. Holding the tensor keeps that id from being used again.
        self.held: dict[StorageWeakRef, dict[int, tuple[Tensor, Formula]]] = {}
        self.escaped: set[StorageWeakRef | None] = set()  # storages that opaque code may mutate

    @staticmethod
    def _storage(tensor: Tensor) -> StorageWeakRef | None:
        return StorageWeakRef(tensor.untyped_storage()) if tensor.layout is torch.strided else None

    def of(self, tensor: Tensor) -> Formula | None:
        return self.held.get(self._storage(tensor), {}).get(id(tensor), (None, None))[1]

    def watches(self, tree: Any) -> bool:
        return any(self._storage(tensor) in self.held for tensor in _tensors(tree))

    def give_up(self, tree: Any) -> None:
        for storage in map(self._storage, _tensors(tree)):
            self.held.pop(storage, None)
            self.escaped.add(storage)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        formula = self._derive(op, result, args, kwargs) if isinstance(result, Tensor) else None
        if schema_of(op).is_mutable:
            if torch.Tag.inplace_view in op.tags or formula is None:
                self.give_up(self._written(op, args, kwargs) if base_name(op) != "set_" else args)
            for tensor in self._written(op, args, kwargs):
                self.held.get(self._storage(tensor), {}).clear()
        if formula is not None and (storage := self._storage(result)) is not None and storage not in self.escaped:
            self.held.setdefault(storage, {})[id(result)] = result, formula
        return result

    @staticmethod
    def _written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
        named = named_arguments(op, args, kwargs)
        return _tensors([named[name] for name in written_arguments(op)])

    def _derive(self, op: Any, result: Tensor, args: Any, kwargs: Any) -> Formula | None:
        if op is aten.lift_fresh.default and type(args[0]) is Tensor and args[0].numel() == 1:  # torch.tensor(0.0)
            with without_dispatch_modes():
                value = args[0].item()
            return Formula(result, lambda facts, coords: value)
        given = _tensors((args, kwargs))
        if base_name(op).startswith("new_") or base_name(op).endswith("_like"):  # they read no element
            given = given[1:]
        if any(self.of(tensor) is None for tensor in given):
            return None
        if schema_of(op).is_mutable and sum(self._storage(tensor) == self._storage(result) for tensor in given) > 1:
            return None  # it may read what it has just written
        args, kwargs = tree_map(lambda arg: self.of(arg) if isinstance(arg, Tensor) else plain(arg), (args, kwargs))
        return formula_of(op, result, args, kwargs)


class Masks:
    """Visits a graph's nodes in order, and gives the formula of a mask's contents at the current node."""

    def __init__(self) -> None:
        self.formulas = _Formulas()
        self.values: dict[fx.Node, Any] = {}

    def formula(self, node: fx.Node) -> Formula | None:
        value = self.values.get(node)
        return self.formulas.of(value) if isinstance(value, Tensor) and not example_of(node).requires_grad else None

    def hand_over(self, sources: Sequence[Any], receivers: Sequence[fx.Node]) -> None:
        for source, receiver in zip(sources, receivers, strict=True):
            if isinstance(source, fx.Node) and source in self.values:
                self.values[receiver] = self.values[source]

    def give_up(self, nodes: Sequence[fx.Node]) -> None:
        self.formulas.give_up([self.values.get(node) for node in nodes])

    def visit(self, node: fx.Node) -> None:
        if node.op in ("placeholder", "get_attr", "output"):
            return
        sources = node.all_input_nodes
        examples = [example_of(source) for source in (node, *sources)]
        is_watched = self.formulas.watches([self.values.get(source) for source in sources])
        is_factory = isinstance(examples[0], Tensor) and not _tensors(examples[1:])
        if not (is_watched or is_factory or name_of(node).startswith("new_")):
            return
        try:
            self.values[node] = self._run(node, _tensors(examples)[0].fake_mode)
        except Exception:  # whatever cannot be followed may have done anything to its arguments
            self.give_up(sources)

    def _run(self, node: fx.Node, fake_mode: Any) -> Any:
        if node.op == "call_module" or isinstance(node.target, HigherOrderOperator):
            raise NotImplementedError
        shapes = fake_mode.shape_env
        fresh = shapes.ignore_fresh_unbacked_symbols() if shapes else contextlib.nullcontext()
        with fake_mode, enable_python_dispatcher(), fresh, torch.no_grad():
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._stand_in)
            with self.formulas:
                if node.op == "call_method":
                    result = getattr(args[0], node.target)(*args[1:], **kwargs)
                else:
                    result = node.target(*args, **kwargs)
        if _layouts(result) != _layouts(example_of(node)):  # autocast, for one, is not replayed
            self.formulas.give_up(result)
            raise NotImplementedError
        return result

    def _stand_in(self, node: fx.Node) -> Any:
        """The node's value, or a fresh fake tensor, because Dynamo's own example must not be mutated."""
        if node in self.values:
            return self.values[node]
        return tree_map(_unknown_like, node.meta["example_value"])


def _unknown_like(x: Any) -> Any:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) if isinstance(x, Tensor) else x


def _layouts(tree: Any) -> list[Any]:
    return [(tensor.dtype, *map(plain, tensor.shape)) for tensor in _tensors(tree)]


def _element(mask: Formula, rows: Size, columns: Size, above_diagonal: bool) -> Element:
    """What every element above the diagonal is, or else every element on or below it."""
    facts = Facts()
    batch = [facts.below(extent) for extent in mask.shape[:-2]]
    if above_diagonal:
        row = facts.below(rows)
        column = facts.below(columns, least=row + 1)
    else:
        column = facts.below(columns)
        row = facts.below(rows, least=column)
    try:
        return mask.at(facts, [*batch, row, column])
    except (RecursionError, RuntimeError, OverflowError):  # too long a chain, or a constant beyond its type
        return None


def classify(mask: Formula, rows: Size, columns: Size) -> str | None:
    """Gives "open" if the mask surely lets everything through, and "causal" if it surely equals `is_causal`."""

    def is_open(element: Element) -> bool:
        return element is True if mask.dtype is torch.bool else isinstance(element, float) and element == 0

    def is_shut(element: Element) -> bool:
        return element is False or (isinstance(element, float) and element <= _SHUTS_OUT)

    if not is_open(_element(mask, rows, columns, above_diagonal=False)):
        return None
    above = _element(mask, rows, columns, above_diagonal=True)
    return "open" if columns == 1 or is_open(above) else "causal" if is_shut(above) else None
