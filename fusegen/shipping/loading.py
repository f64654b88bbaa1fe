"""`fusegen.load`: from a saved file to a callable, with no tracing, and with no compiler if its binaries fit."""

import operator
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from fusegen.runtime.builds import platform_facts
from fusegen.runtime.triton.building import card_of
from fusegen.shipping import archive, structures
from fusegen.shipping.archive import LoadError, Saved
from fusegen.shipping.inputs import Inputs


class Model:
    """A loaded model. `weights` has its parameters and buffers by name, which may be read and written in place."""

    def __init__(self, saved: Saved, call: Callable[[list[Any]], Any], plain_outputs: bool) -> None:
        signature = saved.signature
        self._call, self._weights, self._changing = call, dict(saved.weights), signature["written_weights"]
        self._arguments, self._positional = signature["arguments"], signature["positional"]
        names = (pair for name, tree in self._arguments.items() for pair in structures.slot_names(tree, name))
        self._inputs = Inputs(signature, dict(names))
        self._outputs = structures.builder(signature["outputs"], plain_outputs)

    @property
    def weights(self) -> Mapping[str, torch.Tensor]:
        return dict(self._weights)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        named = dict(zip(self._positional, args), **kwargs)
        if len(named) != len(args) + len(kwargs) or named.keys() != self._arguments.keys():
            given = ", ".join([f"{len(args)} by position", *kwargs])
            raise TypeError(
                f"fusegen: the model was saved with the arguments {', '.join(self._arguments)}; got {given}"
            )
        slots = [None] * len(self._inputs.specs)
        for name, tree in self._arguments.items():
            structures.flatten_into(slots, named[name], tree, name)
        return slots

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given: list[Any] = self._flatten(args, kwargs)
        with torch.no_grad():
            inputs = self._inputs.conformed(given, self._weights, self._changing)
            outputs = self._call([*self._weights.values(), *inputs])
            for slot in self._inputs.written:
                if inputs[slot].data_ptr() != given[slot].data_ptr():
                    given[slot].copy_(inputs[slot])
                torch.autograd.graph.increment_version(given[slot])
        return self._outputs(outputs)


def _differences(saved: Saved) -> list[str]:
    """Why the binaries in the file may not serve here."""
    here, builds = platform_facts(), saved.artifact.builds
    found = [f"{key} {value}, not {here.get(key)}" for key, value in saved.platform.items() if value != here.get(key)]
    if builds and (missing := builds.missing_instructions()):
        found.append(f"a processor with {', '.join(missing)}")
    cards = {card for built in builds.kernels.values() for _, card in built.binaries} if builds else set()
    cards -= {card_of(device.index) for _, device, _ in saved.artifact.expected if device.type == "cuda"}
    return found + [f"an sm_{card.arch} GPU" for card in cards]


def _check_ops(saved: Saved, path: Path) -> None:
    for name in saved.signature["ops"]:
        try:
            operator.attrgetter(name)(torch.ops)
        except AttributeError:
            advice = "If it is a custom op, import the module that defines it first"
            raise LoadError(f"{path} calls torch.ops.{name}, which does not exist here. {advice}.") from None


def load(path: str | os.PathLike[str], *, plain_outputs: bool = False) -> Model:
    """Loads what `fusegen.save` wrote. The file is code, so load only one that you trust.

    With `plain_outputs`, dicts and tuples stand in for a library's output classes, and the library is not imported.
    """
    with torch.inference_mode(False):  # so that buffers can be written in any mode
        saved = archive.read(path := Path(path))
    _check_ops(saved, path)
    if any(device.startswith("cuda") for device in saved.signature["devices"]):
        torch.cuda.init()
    try:
        call = saved.artifact.load(waits=True)
    except Exception as error:
        origin = f", which were built for {' and for '.join(found)}" if (found := _differences(saved)) else ""
        raise LoadError(f"fusegen can neither use nor rebuild the kernels in {path}{origin}: {error}") from error
    return Model(saved, call, plain_outputs)
