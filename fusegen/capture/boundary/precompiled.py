"""What the backend returns to `torch.compile(...).aot_compile`: a function that PyTorch can save and load."""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fusegen.capture.boundary.eager_calls import CallChecks
from fusegen.runtime import cache
from fusegen.torch_internals.aot_artifacts import append_checksums, is_loading_a_damaged_file, mend_import_guards
from fusegen.torch_internals.aot_cache import SerializableCallable, Store, function_of
from fusegen.torch_internals.aot_export import global_name
from fusegen.torch_internals.tensors import is_zero_tensor

DIGEST_BYTES = hashlib.sha256().digest_size


def entry_store(entries: list[bytes]) -> Store:
    """Finds nothing, and keeps what it is given in the list."""
    return Store(None, lambda key: (), lambda key, content: entries.append(content))


def _facts(tensor: Any) -> dict[str, Any]:
    if not isinstance(tensor, Tensor):
        return {"type": type(tensor).__name__}
    facts = {
        "type": "Tensor" if type(tensor) is torch.nn.Parameter else type(tensor).__name__,
        "dtype": tensor.dtype,
        "device": tensor.device,
        "layout": tensor.layout,
        "requires_grad": tensor.requires_grad,
        "conjugate, negative and zero bits": (tensor.is_conj(), tensor.is_neg(), is_zero_tensor(tensor)),
    }
    if tensor.layout is torch.strided and not tensor.is_nested:
        facts |= {"shape": tuple(tensor.shape), "strides": tensor.stride()}
    return facts


class Global(NamedTuple):
    """A tensor that the function reaches through a global. `aot_compile` drops Dynamo's guards on those."""

    position: int
    name: str
    facts: dict[str, Any]  # a dynamic size or stride is None, and is left to the guards on sizes

    def check(self, given: Any) -> None:
        if (found := _facts(given)) == self.facts:
            return
        for key, wanted in self.facts.items():
            actual: Any = found.get(key)
            if key in ("shape", "strides") and actual is not None and len(actual) == len(wanted):
                actual = tuple(None if old is None else new for old, new in zip(wanted, actual, strict=True))
            if actual != wanted:
                raise RuntimeError(
                    f"fusegen: the global {self.name} had the {key} {wanted} when the function was compiled, "
                    f"and now has {found.get(key)}"
                )


def globals_of(graph: fx.GraphModule, inputs: Sequence[Any]) -> list[Global]:
    found = []
    for position, (node, example) in enumerate(zip(graph.graph.find_nodes(op="placeholder"), inputs)):
        if isinstance(example, Tensor) and (name := global_name(node)):
            facts, traced = _facts(example), _facts(node.meta["example_value"])
            for key in {"shape", "strides"} & facts.keys():
                facts[key] = tuple(_if_static(size) for size in traced[key])
            found.append(Global(position, name, facts))
    return found


def _if_static(size: Any) -> int | None:
    return None if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else int(size)


class Precompiled(SerializableCallable):
    """`entries` has AOTAutograd's entry, whose artifacts carry their binaries, unless it could not make one."""

    def __init__(
        self,
        call: Callable[..., Any],
        entries: Sequence[bytes],
        checks: CallChecks,
        tensors: Sequence[Global],
        obstacles: Sequence[str] = (),
    ) -> None:
        self.obstacles = obstacles
        self.call, self.entries, self.checks, self.globals = call, entries, checks, tensors
        append_checksums(Precompiled)

    def __call__(self, *args: Any) -> Any:
        for tensor in self.globals:
            tensor.check(args[tensor.position])
        return self.call(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "Precompiled") -> bytes:
        reasons = [*fn.obstacles]
        if fn.checks.attributes:
            reasons.append("its graph holds tensors of its own, as it does for an optimizer's state")
        if reasons or not fn.entries:
            reason = reasons[0] if reasons else "PyTorch could not serialize its graph"
            raise RuntimeError(f"fusegen cannot save {fn.checks.name}, because {reason}")
        content = cache.source_digest().encode() + pickle.dumps((fn.entries[0], fn.checks, fn.globals))
        return content + hashlib.sha256(content).digest()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Precompiled":
        content, digest = data[:-DIGEST_BYTES], data[-DIGEST_BYTES:]
        if not content.startswith(version := cache.source_digest().encode()):
            raise RuntimeError(
                "This function was saved with another version of fusegen, or its file is damaged. Compile it again, "
                "or use fusegen.save, whose files later versions can load."
            )
        if hashlib.sha256(content).digest() != digest or is_loading_a_damaged_file():
            raise RuntimeError("fusegen: the file of this compiled function is damaged: its checksum does not match")
        mend_import_guards()  # PyTorch loads the guards next
        entry, checks, tensors = pickle.loads(content.removeprefix(version))
        return cls(checks.around(function_of(entry), None), [entry], checks, tensors)
