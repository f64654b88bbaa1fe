"""What the backend returns to `torch.compile(...).aot_compile`: a function that PyTorch can save and load."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from fusegen.capture.boundary.eager_calls import CallChecks
from fusegen.runtime import cache
from fusegen.torch_internals.aot_cache import SerializableCallable, Store, function_of


def entry_store(entries: list[bytes]) -> Store:
    """Finds nothing, and keeps what it is given in the list."""
    return Store(None, lambda key: (), lambda key, content: entries.append(content))


class Precompiled(SerializableCallable):
    """`entries` has AOTAutograd's entry, whose artifacts carry their binaries, unless it could not make one."""

    def __init__(self, call: Callable[..., Any], entries: Sequence[bytes], checks: CallChecks) -> None:
        self.call, self.entries, self.checks = call, entries, checks

    def __call__(self, *args: Any) -> Any:
        return self.call(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "Precompiled") -> bytes:
        if not fn.entries or fn.checks.attributes:
            raise RuntimeError(
                f"fusegen cannot save {fn.checks.name}, because its graph holds Python objects, as it does for "
                "torch.cond, torch.while_loop, your own Triton kernels and an optimizer's state"
            )
        return cache.source_digest().encode() + pickle.dumps((fn.entries[0], fn.checks))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Precompiled":
        if not data.startswith(version := cache.source_digest().encode()):
            raise RuntimeError(
                "This function was saved with another version of fusegen. Compile it again, "
                "or use fusegen.save, whose files later versions can load."
            )
        entry, checks = pickle.loads(data.removeprefix(version))
        return cls(checks.around(function_of(entry), None), [entry], checks)
