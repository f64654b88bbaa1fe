"""What a custom op means to tracing, for the cache key.

A compiled graph calls the op by name, so its kernel may change. But its fake implementation, its gradient and any
decomposition are Python that runs only while tracing. Their source would not show a change in a helper or a global,
so the op is run on fake tensors, forward and backward, and the key holds every op that this comes to.
"""

from typing import Any

import torch
from torch import Tensor, fx

from fusegen.torch_internals.aot_cache import declared_effect, probing
from fusegen.torch_internals.operators import (
    DecomposingMode,
    FakeTensor,
    OpOverload,
    OpOverloadPacket,
    schema_of,
    tree_leaves,
    tree_map,
    tree_map_only,
)

_KNOWN = ("aten.", "prims.", "prim.", "fusegen.")


def is_custom(target: Any) -> bool:
    return isinstance(target, OpOverload | OpOverloadPacket) and not str(target).startswith(_KNOWN)


class _Log(DecomposingMode):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.tensors: dict[int, tuple[int, Tensor]] = {}  # by id, which holding the tensor keeps unique
        self.is_complete = True

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        number, _ = self.tensors.setdefault(id(value), (len(self.tensors), value))
        return f"{number} {_layout(value)}"

    def note(self, *facts: Any) -> None:
        self.lines.append(repr(tree_map(self._describe, facts)))

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        # A real tensor would become a constant, whose values the log lacks. Collectives must trace alike on all ranks.
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self.is_complete &= all(type(tensor) is FakeTensor for tensor in tensors) and "c10d" not in op.namespace
        result = op(*args, **kwargs)
        declared = (str(schema_of(op)), sorted(map(str, op.tags)), declared_effect(op)) if is_custom(op) else ()
        self.note(str(op), declared, args, kwargs, result)
        return result


def _layout(tensor: Tensor) -> str:
    return repr((tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset()))


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _needing_gradients(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.requires_grad]


def _examples(node: fx.Node) -> Any:
    """Its arguments and its result, as Dynamo saw them."""
    given = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["example_value"])
    return *given, node.meta.get("example_value")


def call_facts(node: fx.Node) -> str:
    """Calls with equal facts behave alike."""
    return repr((str(node.target), tree_map_only(Tensor, lambda t: (_layout(t), t.requires_grad), _examples(node))))


def behaviour(node: fx.Node) -> list[str] | None:
    """None if it cannot be told."""
    *given, example = _examples(node)
    log = _Log()
    with probing(), torch.set_grad_enabled(bool(_needing_gradients(example))):
        args, kwargs = tree_map_only(Tensor, lambda t: _like(t).requires_grad_(t.requires_grad), given)
        with log:
            log.note(args, kwargs, node.is_impure())
            log.note(result := node.target(*args, **kwargs))
            if (outputs := _needing_gradients(result)) and (inputs := _needing_gradients((args, kwargs))):
                log.note(torch.autograd.grad(outputs, inputs, [*map(_like, outputs)], allow_unused=True))
    return log.lines if log.is_complete else None
