"""The nesting of a model's inputs and outputs, as data.

A tree is {"slot": n} for the n-th flat input or output, {"value": v} for a constant, or a container:
{"class": "module:name", "kind": ..., "context": ..., "items": [trees]}. A dict with "is_ordered" must keep the order of
its keys.
"""

import collections
import functools
import importlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fusegen.shipping.archive import LoadError
from fusegen.shipping.plain import from_json, to_json
from fusegen.torch_internals.trees import fields_of, is_container, parts_of, put_together, taken_apart

Tree = Mapping[str, Any]
Builder = Callable[[Sequence[Any]], Any]

_BUILT_IN = {tuple: "tuple", list: "list", dict: "dict"}


def describe(spec: Any, leaves: Iterator[Tree], is_ordered: bool = False) -> Tree:
    """A TreeSpec as a tree with these leaves."""
    cls, context, children = parts_of(spec)
    if cls is None:
        return next(leaves)
    kind = _BUILT_IN.get(cls) or ("registered" if is_container(cls) else "namedtuple")
    items = [describe(child, leaves, is_ordered) for child in children]
    tree = {"class": _name_of(cls), "kind": kind, "context": to_json(context), "items": items}
    return tree | {"is_ordered": True} if is_ordered and issubclass(cls, dict) else tree


def check_order(given: Sequence[Any], wanted: Sequence[Any] | None, name: str) -> None:
    if wanted and given != wanted:
        raise ValueError(f"fusegen: the model depends on the order of {name}, which must be {wanted}, not {given}")


def _name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _keys(tree: Tree) -> list[Any] | None:
    """The names of a container's items, if its context has them. A dataclass's has those of its Nones beside them."""
    context = from_json(tree["context"])
    for keys in (context, *context[:1]) if isinstance(context, list) else ():
        if isinstance(keys, list) and len(keys) == len(tree["items"]) and not any(isinstance(k, list) for k in keys):
            return keys
    return None


def _items_of(value: Any, tree: Tree) -> Sequence[Any] | None:
    """None if the value is not this container. A list does for a tuple, and a dict for anything with keys."""
    if isinstance(value, dict) and (keys := _keys(tree)) is not None:
        return [value[key] for key in keys] if value.keys() == {*keys} else None
    if tree["kind"] == "registered":
        if _name_of(type(value)) != tree["class"] or not is_container(type(value)):
            return None
        items, context = taken_apart(value)
        return items if context == from_json(tree["context"]) else None
    return value if isinstance(value, list | tuple) and tree["kind"] != "dict" else None


def flatten_into(slots: list[Any], value: Any, tree: Tree, name: str) -> None:
    if "slot" in tree:
        slots[tree["slot"]] = value
    elif "value" in tree:
        wanted = from_json(tree["value"])
        if type(value) is not type(wanted) or repr(value) != repr(wanted):
            raise ValueError(f"fusegen: {name} was fixed at {wanted!r} when the model was saved, and is now {value!r}")
    else:
        items, count = _items_of(value, tree), len(tree["items"])
        if items is None or len(items) != count:
            contents = f"the keys {keys}" if (keys := _keys(tree)) else f"{count} items"
            raise TypeError(f"fusegen: {name} must be a {tree['class'].partition(':')[2]} with {contents}")
        if tree.get("is_ordered") and isinstance(value, dict):
            check_order([*value], _keys(tree), f"the keys of {name}")
        for number, (item, subtree) in enumerate(zip(items, tree["items"], strict=True)):
            flatten_into(slots, item, subtree, f"item {number} of {name}")


def slot_names(tree: Tree, name: str) -> Iterator[tuple[int, str]]:
    if "slot" in tree:
        yield tree["slot"], name
    elif "items" in tree:
        for key, item in zip(_keys(tree) or range(len(tree["items"])), tree["items"], strict=True):
            yield from slot_names(item, f"{name}[{key!r}]")


def _find_class(name: str) -> Any:
    """None if it cannot be imported."""
    module, _, path = name.partition(":")
    try:
        return operator.attrgetter(path)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def _container(tree: Tree, is_plain: bool) -> Builder:
    """What makes the container from its items."""
    kind, keys = tree["kind"], _keys(tree)
    if kind == "namedtuple":
        cls: Any = None if is_plain else _find_class(tree["class"])
        if not (isinstance(cls, type) and fields_of(cls) == keys):
            cls = collections.namedtuple(tree["class"].replace(":", ".").rpartition(".")[2], keys or [])  # type: ignore
        return lambda items: cls(*items)
    if kind == "registered" and not is_plain:
        if not is_container(cls := _find_class(tree["class"])):
            raise LoadError(
                f"The saved model returns a {tree['class']}, which cannot be imported or is not registered as a "
                "pytree. Install or register it, or pass plain_outputs=True to fusegen.load to get a dict or a tuple."
            )
        return functools.partial(put_together, cls, context=from_json(tree["context"]))
    if keys is not None:
        return lambda items: dict(zip(keys, items, strict=True))
    return list if kind == "list" else tuple


def builder(tree: Tree, is_plain: bool) -> Builder:
    """What makes the whole structure from the flat outputs."""
    if "slot" in tree:
        return operator.itemgetter(tree["slot"])
    if "value" in tree:
        value = from_json(tree["value"])
        return lambda _: value
    container, parts = _container(tree, is_plain), [builder(item, is_plain) for item in tree["items"]]
    return lambda slots: container([part(slots) for part in parts])
