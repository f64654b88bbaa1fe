"""The options. Each can also be set by an environment variable, such as FUSEGEN_DEBUG_DIR for `debug_dir`.

Inductor's options, settings and variables are translated into them.
"""

import difflib
import functools
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from fusegen.torch_internals import inductor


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
    overlap_collectives: bool = True  # run other work while they are in flight
    bucket_collectives: bool = False  # send small ones together, which all ranks must then do alike
    record_collectives: bool = False  # in CUDA graphs, which all ranks must then record and replay in step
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

# Inductor's switches, and ours. One of ours is on if any of its counterparts is.
_FROM_INDUCTOR = {
    "triton.cudagraphs": "cuda_graphs",
    "fallback_random": "eager_random",
    "trace.enabled": "debug_dir",
    "max_autotune": "autotune",
    "max_autotune_pointwise": "autotune",
    "max_autotune_gemm": "autotune",
    "coordinate_descent_tuning": "autotune",
}
INDUCTOR_VARIABLES = {
    f"TORCHINDUCTOR_{name.removeprefix('triton.').upper()}": name
    for name, ours in _FROM_INDUCTOR.items()
    if ours in ("cuda_graphs", "autotune")
}
_TRACE_DIR = "torch_compile_debug"
# No warning for these: fusegen behaves so anyway, they serve a switch above, or torch sets or reads them itself.
_UNREMARKABLE = {"emulate_precision_casts", "deterministic", "trace.debug_dir"}
_UNREMARKABLE |= {
    f"TORCHINDUCTOR_{name}"
    for name in "EMULATE_PRECISION_CASTS DETERMINISTIC CACHE_DIR FORCE_DISABLE_CACHES AUTOGRAD_CACHE".split()
}
_UNREMARKABLE |= {"TORCHINDUCTOR_COMPILE_THREADS"}  # it sizes a pool that never starts
_NEAREST = {
    "trace.graph_diagram": "debug_dir",
    "benchmark_kernel": "debug_dir",
    "nan_asserts": "check",
    "cpu_backend": "cpu_target",
    "max_autotune_gemm_backends": "products",
}

# A mode is a preset of options.
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
    "max-autotune": {"autotune": True, "cuda_graphs": True},
    "lite": {"products": "library", "attention": "library", "eager_random": True},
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


def _unknown(kind: str, name: Any, ours: Iterable[str], others: Iterable[str] = ()) -> ValueError:
    hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(str(name), [*ours, *others], 1))
    return ValueError(f"fusegen has no {kind} {name!r}.{hint} The {kind}s are: {', '.join(ours)}")


@functools.cache
def _warn_ignored(name: str) -> None:
    hint = f" The nearest option is {_NEAREST[name]!r}." if name in _NEAREST else ""
    warnings.warn(f"fusegen ignores Inductor's {name!r}, which has no meaning here.{hint}", stacklevel=2)


def _translated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Our options for those of Inductor's that have a meaning here. It warns of the others."""
    chosen: dict[str, Any] = {}
    for name, value in settings.items():
        if ours := _FROM_INDUCTOR.get(name):
            if value not in (True, False, None):
                raise ValueError(f"fusegen: {name} must be True or False, not {value!r}")
            chosen[ours] = chosen.get(ours) or bool(value)
        elif name not in _UNREMARKABLE:
            _warn_ignored(name)
    if chosen.pop("debug_dir", False):
        chosen["debug_dir"] = _checked("debug_dir", settings.get("trace.debug_dir") or _TRACE_DIR, "trace.debug_dir")
    return chosen


def _inductor_environment() -> dict[str, bool]:
    """By the names of their settings, where those are translated. Inductor takes only "1" for on."""
    variables = {name: text for name, text in os.environ.items() if name.startswith("TORCHINDUCTOR_") and text}
    return {INDUCTOR_VARIABLES.get(name, name): text == "1" for name, text in variables.items()}


def _from_options(options: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    foreign = {}
    for name in (name for name in options if name not in names):
        spelled = str(name).replace("-", "_")  # Inductor takes either
        if spelled not in inductor.option_names():
            raise _unknown("option", name, names, inductor.option_names())
        foreign[spelled] = options[name]
    return _translated(foreign) | {name: _checked(name, options[name], name) for name in names if name in options}


def resolve(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Options:
    """Options win over the mode, the mode over our variables, and those over Inductor's settings and variables."""
    names = [field.name for field in fields(Options)]
    if mode is not None and mode not in MODES:
        raise _unknown("mode", mode, MODES)
    chosen = _translated(_inductor_environment() | inductor.changed_settings())
    for name in names:
        if text := os.environ.get(variable := f"FUSEGEN_{name.upper()}", "").strip():
            chosen[name] = _checked(name, _from_text(name, text), variable)
    return Options(**chosen | MODES[mode or "default"] | _from_options(options or {}, names))
