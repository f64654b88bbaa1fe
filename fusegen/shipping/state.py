"""Snapshots of the Python state that a call can reach, to find what it changes and to undo that.

The walk follows attributes, containers, classes, closures and default arguments, and the methods and globals that the
functions on its way name.
"""

import collections
import contextlib
import functools
import numbers
import operator
import pickle
import random
import sys
import types
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from fusegen.torch_internals.tensors import attributes_set_on, storage_id_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_VALUES = (type(None), numbers.Number, str, bytes, range, slice, torch.device, np.generic, types.BuiltinFunctionType)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# Their caches and counters change during any trace, and do not belong to the model.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "sympy", "triton", "fusegen"}
_OPAQUE = (
    "logging",
    "typing",
    "importlib",
    "_frozen_importlib",
    "torch._",
    "torch.fx",
    "torch.utils._",
    "sympy",
    "triton",
)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class Place(NamedTuple):
    """The items or the attributes of one object."""

    holder: Any
    contents: dict[Any, Any]
    spelling: str  # of a key, after the holder's path
    names: frozenset[str] | None = None  # of a namespace, only these are watched


def _is_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(filter(str.isidentifier, code.co_names)).union(*inner)  # pytest adds others to asserts


def _attributes(thing: Any, names: Sequence[str]) -> Place:
    """Read without `__getattr__`, which may run anything."""
    found = {}
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
            found[name] = object.__getattribute__(thing, name)
    return Place(thing, found, ".{}", frozenset(names))


def _namespace(scope: dict[str, Any], names: frozenset[str], spelling: str) -> Place:
    """Imports are left out, since they cannot be undone."""
    names = frozenset(name for name in names if not isinstance(scope.get(name), types.ModuleType))
    return Place(scope, {name: scope[name] for name in sorted(names) if name in scope}, spelling, names)


def _namespaces(function: types.FunctionType) -> Iterator[tuple[str, Place]]:
    """The globals that it names, in its own module and in the modules that it names."""
    names, scopes = _names_in(function.__code__), [function.__globals__]
    for scope in scopes:
        if not _is_library(name := scope.get("__name__")):
            yield str(name), _namespace(scope, names, ".{}")
            modules = (scope[name] for name in sorted(names) if isinstance(scope.get(name), types.ModuleType))
            scopes += [vars(module) for module in modules if all(vars(module) is not known for known in scopes)]


def _places(thing: Any) -> Iterator[Place]:
    kind = type(thing)
    if issubclass(kind, type):
        if not _is_library(thing.__module__):
            own = {name: item for name, item in vars(thing).items() if name[:2] != "__" or callable(item)}
            yield from (Place(thing, own, ".{}"), _attributes(thing, ["__bases__"]))
        return
    if issubclass(kind, dict):
        yield Place(thing, dict(dict.items(thing) if kind is not collections.OrderedDict else thing), "[{!r}]")
    elif issubclass(kind, list | tuple | collections.deque):
        yield Place(thing, dict(enumerate(thing)), "[{}]")
    elif issubclass(kind, set):
        yield Place(thing, dict.fromkeys(thing), "[{!r}]")
    elif kind is types.FunctionType:
        yield _attributes(thing, ["__closure__", "__defaults__", "__kwdefaults__"])
    elif kind is types.GeneratorType and thing.gi_frame:
        yield Place(None, {"position": thing.gi_frame.f_lasti, **thing.gi_frame.f_locals}, ".{}")
    elif issubclass(kind, types.MethodType | staticmethod | classmethod | property | functools.partial):
        yield _attributes(thing, ["__func__", "__self__", "fget", "fset", "func", "args", "keywords"])
    elif kind is types.CellType:
        yield _attributes(thing, ["cell_contents"])
    is_opaque = str(kind.__module__).startswith(_OPAQUE) and not issubclass(kind, torch.nn.Module)
    if is_opaque or issubclass(kind, types.ModuleType):
        return
    if isinstance(scope := _attributes(thing, ["__dict__"]).contents.get("__dict__"), dict):
        yield Place(scope, dict(scope), ".{}")
    if not _is_library(kind.__module__):
        slots = (name for base in kind.__mro__ for name, item in vars(base).items() if _is_slot(item))
        yield from (_attributes(thing, [*slots]), Place(None, {"__class__": kind}, ".{}"))


def _needs_naming(holder: Any, name: Any, item: Any) -> bool:
    """Whether it is a method that runs only if some code names it. To follow all would walk whole libraries."""
    if not (isinstance(holder, type) and type(item) in (types.FunctionType, classmethod, staticmethod, property)):
        return False
    return name[:2] != "__" or (name == "__init__" and issubclass(holder, torch.nn.Module))


def _is_slot(item: Any) -> bool:
    return isinstance(item, types.MemberDescriptorType)


def _summary(thing: Any, places: Sequence[Place]) -> Any:
    """What must be equal for two objects to act alike, given that what they hold does."""
    kind = type(thing)
    if is_tensor(thing):
        return id(thing), memory_of(thing)
    if issubclass(kind, _VALUES + SYMBOLIC):
        return kind, repr(thing)
    if issubclass(kind, np.ndarray | bytearray):
        return zlib.crc32(thing.tobytes() if isinstance(thing, np.ndarray) else thing)
    if issubclass(kind, weakref.ref):
        return id(thing())
    if kind is not types.GeneratorType and issubclass(kind, (Iterator, *_GENERATORS)) and not places:
        return _position(thing)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return thing.getstate()
    if kind is types.FunctionType:
        return thing.__code__
    if issubclass(kind, type) or not places:
        return id(thing)
    return kind, [[*map(_spelled, place.contents)] for place in places if place.spelling != ".{}"]


def _position(iterator: Any) -> Any:
    """An iterator or a random generator that is written in C shows its state only to pickle."""
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        if isinstance(iterator, _GENERATORS):
            return pickle.dumps(iterator)
        return [_shallow(part) for part in iterator.__reduce__()[1:]]
    return object.__repr__(iterator), operator.length_hint(iterator)


def _shallow(part: Any) -> Any:
    if isinstance(part, tuple):
        return [*map(_shallow, part)]
    return _position(part) if isinstance(part, Iterator) else len(part) if isinstance(part, list) else _spelled(part)


def _spelled(key: Any) -> Any:
    """A key as a path shows it. The repr of a tensor, or of any other object, could run ops."""
    if isinstance(key, tuple):
        return tuple(map(_spelled, key))
    if isinstance(key, SYMBOLIC):
        return str(key)
    return key if isinstance(key, (*_VALUES, torch.dtype)) else f"{type(key).__name__} at {id(key):#x}"


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share a storage."""
    with contextlib.suppress(RuntimeError):
        return storage_id_of(tensor)
    return id(tensor)


def _put(holder: Any, key: Any, value: Any) -> None:
    put: Callable[..., None] = operator.setitem if isinstance(holder, dict | Sequence) else object.__setattr__
    (setattr if isinstance(holder, type) else put)(holder, key, value)


def _restore(place: Place) -> None:
    holder, contents = place.holder, place.contents
    if isinstance(holder, list | collections.deque | set) and place.names is None:
        items = [*(contents if isinstance(holder, set) else contents.values())]
        if len(holder) != len(items) or any(map(operator.is_not, holder, items)):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(items)
        return
    if holder is None or isinstance(holder, tuple) or place.names == frozenset():
        return
    if isinstance(holder, type) and place.names is None:
        now = next(_places(holder)).contents
    elif isinstance(holder, dict) and place.names is None:
        now = dict(dict.items(holder))
    elif isinstance(holder, dict):
        now = _namespace(holder, place.names or frozenset(), "").contents
    else:
        now = _attributes(holder, [*(place.names or ())]).contents
    for key in now.keys() - contents.keys():
        (operator.delitem if isinstance(holder, dict) else delattr)(holder, key)
    for key, value in contents.items():
        if key not in now or now[key] is not value:
            _put(holder, key, value)


class Snapshot:
    """All that can be reached from the roots, by path, such as `self.cache.keys[0]`."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.objects: dict[str, Any] = {}
        self.registered: set[str] = set()  # the paths of parameters and buffers
        self.summaries: dict[str, Any] = {}
        self._parents: dict[str, tuple[str, Any, Any]] = {}
        self._places: list[Place] = []
        self._rebuilt: dict[str, list[Any]] = {}
        self._names = {"forward"}
        self._unnamed: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)  # methods, by name
        self._waiting, seen = collections.deque(roots.items()), dict[int, str]()
        while self._waiting:
            path, thing = self._waiting.popleft()
            if path in self.objects:  # a global that several functions name
                continue
            self.objects[path] = thing
            if issubclass(type(thing), (Tensor, *_VALUES, *SYMBOLIC)):
                self.summaries[path] = _summary(thing, ())
                if is_tensor(thing) and seen.setdefault(id(thing), path) == path:
                    self._add(path, Place(None, attributes_set_on(thing), ".{}"))
            elif seen.setdefault(id(thing), path) != path and type(thing) is not tuple:
                self.summaries[path] = seen[id(thing)]
            else:
                self._visit(path, thing)

    def _visit(self, path: str, thing: Any) -> None:
        places = [*_places(thing)]
        self.summaries[path] = _summary(thing, places)
        if issubclass(type(thing), torch.nn.Module):  # so that paths read as they are written
            tables = [vars(thing).get(name, {}) for name in _MODULE_TABLES]
            places += [Place(table, dict(table), ".{}") for table in tables if isinstance(table, dict)]
            self.registered.update(f"{path}.{name}" for table in tables[1:] for name in table.keys())  # noqa: SIM118
        for place in places:
            self._add(path, place)
        if type(thing) is types.FunctionType:
            self._names |= (names := _names_in(thing.__code__))
            self._waiting.extend(method for name in sorted(names) for method in self._unnamed.pop(name, ()))
            for name, place in _namespaces(thing):
                self._add(name, place)

    def _add(self, path: str, place: Place) -> None:
        self._places.append(place)
        for key, item in place.contents.items():
            if not (isinstance(key, str) and key in _MODULE_TABLES):
                is_idle = _needs_naming(place.holder, key, item) and key not in self._names
                child = path + place.spelling.format(_spelled(key))
                (self._unnamed[key] if is_idle else self._waiting).append((child, item))
                self._parents[child] = path, place.holder, key

    @functools.cached_property
    def holders(self) -> Mapping[int, int]:
        """For each storage, the number of paths that lead to it."""
        return collections.Counter(memory_of(thing) for thing in self.objects.values() if is_tensor(thing))

    def differences(self, other: "Snapshot") -> list[str]:
        ours, theirs = self.summaries, other.summaries
        return [path for path in ours | theirs if path not in ours or path not in theirs or ours[path] != theirs[path]]

    def put(self, path: str, value: Any) -> None:
        """Changes the live object, and not the snapshot. A tuple is replaced in its own holder."""
        parent, holder, key = self._parents[path]
        if isinstance(holder, tuple):
            items = self._rebuilt.setdefault(parent, [*holder])
            items[key] = value
            self.put(parent, tuple.__new__(type(holder), items))
        else:
            _put(holder, key, value)

    def restore(self) -> None:
        for place in self._places:
            _restore(place)


def is_tensor(thing: Any) -> TypeGuard[Tensor]:
    """`isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(thing), Tensor)


def random_states() -> dict[str, Any]:
    """Roots for the generators behind `random.random` and `numpy.random.rand`."""
    return {
        "the state of random": hash(random.getstate()),
        "the state of numpy.random": pickle.dumps(np.random.get_state()),
    }
