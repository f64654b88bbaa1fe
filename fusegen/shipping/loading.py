"""`fusegen.load`: from a saved file to a callable, with no tracing, and with no compiler if its binaries fit."""

import contextlib
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fusegen.runtime.builds import platform_facts
from fusegen.runtime.triton.building import card_of
from fusegen.shipping import archive, structures
from fusegen.shipping.archive import LoadError, Saved
from fusegen.shipping.inputs import Inputs
from fusegen.shipping.plain import from_json
from fusegen.torch_internals.tensors import without_function_modes


class _Program:
    def __init__(self, saved: Saved, call: Callable[[list[Any]], Any], plain_outputs: bool) -> None:
        signature = saved.signature
        self.call, self.weights, self.changing = call, dict(saved.weights), signature["written_weights"]
        self.arguments, self.positional = signature["arguments"], signature["positional"]
        self.ordered_keywords = signature.get("ordered_keywords", [])
        self.default_dtype = from_json(signature.get("default_dtype"))
        names = (pair for name, tree in self.arguments.items() for pair in structures.slot_names(tree, name))
        self.inputs = Inputs(signature, dict(names))
        self.outputs = structures.builder(signature["outputs"], plain_outputs)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        named = dict(zip(self.positional, args), **kwargs)
        if len(named) != len(args) + len(kwargs) or named.keys() != self.arguments.keys():
            given = ", ".join([f"{len(args)} by position", *kwargs])
            raise TypeError(f"fusegen: the model was saved with the arguments {', '.join(self.arguments)}; got {given}")
        if wanted := self.ordered_keywords:
            structures.check_order([name for name in kwargs if name in wanted], wanted, "its keyword arguments")
        slots = [None] * len(self.inputs.specs)
        for name, tree in self.arguments.items():
            structures.flatten_into(slots, named[name], tree, name)
        return slots

    def accept(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        """The flat inputs as they were given, and as the wrapper needs them."""
        given = self._flatten(args, kwargs)
        if self.default_dtype and self.default_dtype[0] != torch.get_default_dtype():
            dtype, ops = self.default_dtype
            raise ValueError(f"fusegen: {ops[0]} needs the default dtype {dtype}, not {torch.get_default_dtype()}")
        return given, self.inputs.conformed(given, self.weights, self.changing)

    def run(self, given: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        outputs = self.call([*self.weights.values(), *inputs])
        for slot in self.inputs.written:
            if inputs[slot].data_ptr() != given[slot].data_ptr():
                given[slot].copy_(inputs[slot])
            torch.autograd.graph.increment_version(given[slot])
        return outputs


class Model:
    """A loaded model. `weights` has its parameters and buffers by name, which may be read and written in place."""

    def __init__(self, programs: Sequence[_Program]) -> None:
        self._programs = programs

    @property
    def weights(self) -> Mapping[str, torch.Tensor]:
        return dict(self._programs[0].weights)

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Program, list[Any], list[Any]]:
        """The first program that accepts the call. If none does, the main one says why."""
        try:
            return self._programs[0], *self._programs[0].accept(args, kwargs)
        except ValueError:
            for program in self._programs[1:]:
                with contextlib.suppress(ValueError):
                    return program, *program.accept(args, kwargs)
            raise

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), without_function_modes():
            program, given, inputs = self._choose(args, kwargs)
            outputs = program.run(given, inputs)
        return program.outputs(outputs)


def _differences(saved: Saved) -> list[str]:
    """Why the binaries in the file may not serve here."""
    here, parts = platform_facts(), [*saved.artifact.parts()]
    builds = [part.builds for part in parts if part.builds]
    found = [f"{key} {value}, not {here.get(key)}" for key, value in saved.platform.items() if value != here.get(key)]
    if missing := sorted({name for some in builds for name in some.missing_instructions()}):
        found.append(f"a processor with {', '.join(missing)}")
    cards = {card for some in builds for built in some.kernels.values() for _, card in built.binaries}
    cards -= {card_of(device.index) for part in parts for _, device, _ in part.expected if device.type == "cuda"}
    return found + [f"an sm_{card.arch} GPU" for card in cards]


def _check_ops(saved: Saved, path: Path) -> None:
    for name in saved.signature["ops"]:
        try:
            operator.attrgetter(name)(torch.ops)
        except AttributeError:
            advice = "If it is a custom op, import the module that defines it first"
            raise LoadError(f"{path} calls torch.ops.{name}, which does not exist here. {advice}.") from None


def _loaded(saved: Saved, path: Path) -> Callable[[list[Any]], Any]:
    _check_ops(saved, path)
    if any(device.startswith("cuda") for device in saved.signature["devices"]):
        torch.cuda.init()
    try:
        return saved.artifact.load(waits=True)
    except Exception as error:
        origin = f", which were built for {' and for '.join(found)}" if (found := _differences(saved)) else ""
        raise LoadError(f"fusegen can neither use nor rebuild the kernels in {path}{origin}: {error}") from error


def load(path: str | os.PathLike[str], *, plain_outputs: bool = False) -> Model:
    """Loads what `fusegen.save` wrote. The file is code, so load only one that you trust.

    With `plain_outputs`, dicts and tuples stand in for a library's output classes, and the library is not imported.
    """
    with without_function_modes():
        with torch.inference_mode(False):  # so that buffers can be written in any mode
            programs = archive.read(path := Path(path))
        return Model([_Program(saved, _loaded(saved, path), plain_outputs) for saved in programs])
