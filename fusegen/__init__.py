"""A torch.compile backend that fuses PyTorch programs into Triton kernels: torch.compile(f, backend="fusegen")."""

import importlib
from typing import TYPE_CHECKING, Any

# Not lazy: importing the module of the same name would then hide the function.
from fusegen.explain import explain
from fusegen.switch import replace_inductor

if TYPE_CHECKING:
    from fusegen.errors import CheckError, CompileError
    from fusegen.shipping.archive import LoadError
    from fusegen.shipping.loading import load
    from fusegen.shipping.saving import save

# Each name's module is imported on first use, so that loading a saved model never imports the compiler.
_LAZY = {
    "CheckError": "fusegen.errors",
    "CompileError": "fusegen.errors",
    "LoadError": "fusegen.shipping.archive",
    "load": "fusegen.shipping.loading",
    "save": "fusegen.shipping.saving",
}

__all__ = ["CheckError", "CompileError", "LoadError", "explain", "load", "replace_inductor", "save"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fusegen' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
