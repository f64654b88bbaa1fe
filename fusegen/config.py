"""The options. Each can also be set by an environment variable, such as FUSEGEN_DEBUG_DIR for `debug_dir`."""

import difflib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Options:
    debug_dir: str | None = None  # write each graph's stages and code under this folder
    cpu_target: str = "auto"  # what runs ops on CPU tensors
    target: str = "auto"  # the GPU to plan Triton kernels for
    max_kernel_args: int = 250
    foreach_tables: bool = True  # launch members that share a body from one table
    products: str = "auto"  # whether matrix products are generated, or left to the library
    attention: str = "auto"  # and attention
    eager_random: bool = False  # draw the very numbers that eager would, in ATen
    cuda_graphs: bool = False  # replay each graph's launches as one CUDA graph
    autotune: bool = False  # time other tilings on the card
    edits_dir: str | None = None  # run the edited kernels that are found in this earlier dump
    check: bool = False  # compare each kernel with its ops run in eager


_CHOICES = {
    "cpu_target": ("auto", "cpp", "interpreter", "aten"),
    "target": ("auto", "sm_90", "gfx942", "tiny"),
    **dict.fromkeys(("products", "attention"), ("auto", "library", "generated")),
}
_RANGES = {"max_kernel_args": range(4, 4001)}
_SWITCHES = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)
_FROM_INDUCTOR = {
    "triton.cudagraphs": "cuda_graphs",
    "max_autotune": "autotune",
    "max_autotune_pointwise": "autotune",
    "coordinate_descent_tuning": "autotune",
    "fallback_random": "eager_random",
    "trace.enabled": "debug_dir",
    "trace.debug_dir": "debug_dir",
    "trace.graph_diagram": "debug_dir",
    "benchmark_kernel": "debug_dir",
    "nan_asserts": "check",
    "cpu_backend": "cpu_target",
}

# A mode is a preset of options.
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
    "max-autotune": {"autotune": True, "cuda_graphs": True},
}


def _checked(name: str, value: Any, source: str) -> Any:
    default = getattr(Options, name)
    if name in _CHOICES:
        valid, wanted = value in _CHOICES[name], f"one of {', '.join(map(repr, _CHOICES[name]))}"
    elif name in _RANGES:
        valid = type(value) is int and value in _RANGES[name]
        wanted = f"an integer from {_RANGES[name][0]} to {_RANGES[name][-1]}"
    elif isinstance(default, bool):
        valid, wanted = isinstance(value, bool), "True or False" if source == name else "1 or 0"
    else:
        valid, wanted = value is None or isinstance(value, str | os.PathLike), "a path"
    if not valid:
        raise ValueError(f"fusegen: {source} must be {wanted}, not {value!r}")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _from_text(name: str, text: str) -> Any:
    if isinstance(getattr(Options, name), bool):
        return _SWITCHES.get(text.lower(), text)
    if name in _CHOICES:
        return text.lower()
    return int(text) if name in _RANGES and text.isdecimal() else text


def _unknown(kind: str, name: Any, known: Iterable[str]) -> ValueError:
    if ours := _FROM_INDUCTOR.get(name):
        hint = f" That is Inductor's; the equivalent here is {ours!r}."
    else:
        hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(str(name), list(known), 1))
    return ValueError(f"fusegen has no {kind} {name!r}.{hint} The {kind}s are: {', '.join(known)}")


def resolve(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Options:
    """Options win over the mode, and the mode over the environment."""
    names = [field.name for field in fields(Options)]
    if mode is not None and mode not in MODES:
        raise _unknown("mode", mode, MODES)
    if unknown := [name for name in options or () if name not in names]:
        raise _unknown("option", unknown[0], names)
    chosen = {}
    for name in names:
        if text := os.environ.get(variable := f"FUSEGEN_{name.upper()}", "").strip():
            chosen[name] = _checked(name, _from_text(name, text), variable)
    chosen |= MODES[mode or "default"]
    return Options(**chosen | {name: _checked(name, value, name) for name, value in (options or {}).items()})
