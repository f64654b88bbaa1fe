"""Plain Python values as JSON. What JSON lacks becomes an object whose one key names the kind."""

from collections.abc import Callable
from typing import Any

import torch

_READERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": frozenset,
    "dict": dict,
    "torch": lambda name: getattr(torch, name),
    "device": torch.device,
}


def to_json(value: Any) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [*map(to_json, value)]
        case tuple():
            return {"tuple": [*map(to_json, value)]}
        case frozenset():
            return {"set": [*map(to_json, sorted(value))]}
        case dict():
            return {"dict": [[to_json(key), to_json(item)] for key, item in value.items()]}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": str(value).removeprefix("torch.")}
        case torch.device():
            return {"device": str(value)}
    raise ValueError(f"fusegen cannot save {value!r}, which is not plain data, as part of a model's inputs or outputs")


def from_json(data: Any) -> Any:
    if isinstance(data, dict):
        ((kind, content),) = data.items()
        return _READERS[kind](from_json(content))
    return [*map(from_json, data)] if isinstance(data, list) else data
