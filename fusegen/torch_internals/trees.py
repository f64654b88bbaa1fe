"""Nested inputs and outputs. Unlike `operators`, this does not import sympy, so a saved model can use it."""

import collections
from collections.abc import Sequence
from typing import Any

from torch.utils import _pytree
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]


def is_container(kind: type) -> bool:
    """Whether the class has been registered with PyTorch as one."""
    return kind in _pytree.SUPPORTED_NODES


def fields_of(kind: Any) -> list[str] | None:
    """Those of a class of named tuples."""
    return list(kind._fields) if hasattr(kind, "_fields") else None


def taken_apart(value: Any) -> tuple[list[Any], Any]:
    """A container's items, and what else it takes to put it together again, such as its keys."""
    items, context = _pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)
    return list(items), context


def put_together(kind: type, items: Sequence[Any], context: Any) -> Any:
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(items, context)


def parts_of(spec: Any) -> tuple[Any, Any, list[Any]]:
    """A TreeSpec's class, which is None for a leaf, its context, and its children. A named tuple gives its fields."""
    children = [spec.child(n) for n in range(spec.num_children)]
    if spec.type is collections.namedtuple:
        return spec.context, list(spec.context._fields), children
    return spec.type, spec.context, children
