"""`fusegen.save`: exports a module, compiles it whole, builds its kernels, and writes one file."""

import contextlib
import inspect
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram

from fusegen.backend import compile_whole
from fusegen.config import Options, resolve
from fusegen.errors import CompileError
from fusegen.runtime.artifact import Artifact, Body
from fusegen.runtime.builds import platform_facts
from fusegen.shipping import archive
from fusegen.shipping.exported import Exported, Flat, as_exported, flatten
from fusegen.shipping.exporting import Example
from fusegen.shipping.inputs import holds
from fusegen.shipping.plain import to_json
from fusegen.shipping.variants import MAX_SIZE_CASES, export_variants, groups_of
from fusegen.torch_internals.aot_export import PROMOTING_OPS, Tracing

_HEADER = re.compile(r"\A(?:(?:# |//).*\n)+")  # a kernel's, which quotes the user's paths and lines


def _exported(model: Any, args: Sequence[Any] | None, kwargs: Any, dynamic_shapes: Any) -> list[Exported]:
    if isinstance(model, ExportedProgram):
        if not (args is None and kwargs is None and dynamic_shapes is None):
            raise TypeError("fusegen.save: an ExportedProgram already has its example inputs and dynamic shapes")
        return [as_exported(model)]
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"fusegen.save takes a torch.nn.Module or an ExportedProgram, not a {type(model).__name__}")
    if not isinstance(args, tuple | list) and not (args is None and kwargs):
        raise TypeError("fusegen.save needs a module's example inputs, as a tuple: fusegen.save(module, path, (x,))")
    return export_variants(Example(model, tuple(args or ()), dict(kwargs or {}), dynamic_shapes))


def _positional(model: Any, known: list[str]) -> list[str]:
    """An example's keyword argument may be passed by position later, if the module allows that."""
    parameters = inspect.signature(model.forward).parameters.values() if isinstance(model, torch.nn.Module) else ()
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return names if names[: len(known)] == known else known


def _ops_called(artifact: Artifact) -> list[str]:
    if artifact.obstacle:
        raise ValueError(f"fusegen cannot save this model, because {artifact.obstacle}")
    wrappers = "\n".join(part.files["wrapper.py"] for part in artifact.parts())
    ops = sorted(set(re.findall(r"^\w+ = torch\.ops\.([\w.]+)$", wrappers, re.MULTILINE)))
    if own := [op for op in ops if op.startswith("fusegen.")]:  # they belong to the compiler, and may change
        raise ValueError(
            f"fusegen cannot save this model, because it has no kernel for {own[0]}. "
            "On the CPU that needs a C++ compiler, and a cpu_target other than 'aten'"
        )
    return ops


def _signature(flat: Flat, artifact: Artifact, mutated: Sequence[int]) -> dict[str, Any]:
    specs = enumerate(flat.signature["inputs"], len(flat.weights))
    devices = {str(tensor.device) for tensor in flat.examples if isinstance(tensor, torch.Tensor)}
    ops = _ops_called(artifact)
    promoting = sorted(flat.graph.meta[PROMOTING_OPS].intersection(ops))
    default_dtype = {"default_dtype": [to_json(torch.get_default_dtype()), promoting]} if promoting else {}
    return flat.signature | {
        "inputs": [spec | {"is_written": position in mutated} for position, spec in specs],
        "written_weights": [name for position, name in enumerate(flat.weights) if position in mutated],
        "devices": sorted(devices | {str(device) for part in artifact.parts() for _, device, _ in part.expected}),
        "ops": ops,
        **default_dtype,
    }


def _without_headers(artifact: Artifact) -> Artifact:
    bodies = {name: Body(_without_headers(c.artifact)) for name, c in artifact.constants.items() if isinstance(c, Body)}
    files = {name: _HEADER.sub("", source) for name, source in artifact.files.items()}
    return artifact._replace(files=files, constants={**artifact.constants, **bodies})


class _Compiled(NamedTuple):
    saved: archive.Saved
    exported: Exported
    symbols: Mapping[sympy.Symbol, str]
    hints: Mapping[str, int]

    def serves(self, ones: Sequence[sympy.Symbol]) -> bool:
        """Whether it takes the example's sizes with these symbols at 1."""
        values = {name: 1 if symbol in ones else self.hints[name] for symbol, name in self.symbols.items()}
        conditions = self.saved.signature["conditions"]
        with contextlib.suppress(ZeroDivisionError):
            return {*self.exported.pinned} <= {*ones} and all(holds(condition, values) for condition in conditions)
        return False


def _compiled(exported: Exported, model: Any, options: Options) -> _Compiled:
    with (tracing := Tracing()).compiling():
        flat = flatten(exported, tracing)
        artifact, mutated = compile_whole(flat.graph, flat.examples, options, type(model).__name__)
        signature = _signature(flat, artifact, mutated) | {"conditions": tracing.conditions()}
    signature["positional"] = _positional(model, signature["positional"])
    saved = archive.Saved(_without_headers(artifact), flat.weights, signature, platform_facts())
    return _Compiled(saved, exported, flat.symbols, {name: size.node.hint for name, size in tracing.symbols.items()})


def _at_sizes_of_one(first: _Compiled, model: Any, options: Options) -> Iterator[_Compiled]:
    """Compiling may assume that a size is not 1, as for a reshape that would then be a view. These serve that size."""
    known, ranges = [first], first.saved.signature["symbols"]
    for ones in groups_of([symbol for symbol, name in first.symbols.items() if ranges[name][0] == 1]):
        if not any(program.serves(ones) for program in known):
            with contextlib.suppress(ValueError, CompileError):  # such as where the trace has assumed it too
                known.append(_compiled(first.exported._replace(pinned=ones), model, options))
                yield known[-1]


def save(
    model: torch.nn.Module | ExportedProgram,
    path: str | os.PathLike[str],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Compiles a model for inference, and writes it with its weights and built kernels for `fusegen.load`.

    A module needs example inputs. They and `dynamic_shapes` are those of `torch.export.export`.
    `mode` and `options` are those of `torch.compile`.
    """
    path, chosen = Path(path), resolve(mode, options)
    if path.is_dir() or not path.resolve().parent.is_dir():  # found now, and not after the compile
        raise OSError(f"fusegen.save needs the path of a file in a folder that exists, not {path}")
    first, *others = _exported(model, args, kwargs, dynamic_shapes)
    programs = [_compiled(first, model, chosen)]
    for exported in others:
        with contextlib.suppress(ValueError, CompileError):  # the saved model then refuses this variant's calls
            programs.append(_compiled(exported, model, chosen))
    pinned = (other for program in programs for other in _at_sizes_of_one(program, model, chosen))
    archive.write(path, [program.saved for program in (*programs, *itertools.islice(pinned, MAX_SIZE_CASES - 1))])
