"""Inductor's place in `torch.compile`, and the names and values of its settings. None of its compiler is used.

Dynamo imports the module of settings itself, so reading it costs a compile nothing.
"""

from collections.abc import Collection
from typing import Any

import torch


def _settings() -> Any:
    from torch._inductor import config

    return config


def option_names() -> Collection[str]:
    return _settings()._config.keys()


def changed_settings() -> dict[str, Any]:
    """What has been assigned in `torch._inductor.config`. The private names are left out, because torch sets them."""
    config = _settings()
    entries = config._config
    touched = [name for name in entries if not name.startswith("_") and not config._is_default(name)]
    values = {name: getattr(config, name, entries[name].default) for name in touched}
    return {name: value for name, value in values.items() if value != entries[name].default}


def redirect(backend: str) -> None:
    """Sends to `backend` whatever asks Dynamo for Inductor.

    It patches the class that `torch.compile` wraps Inductor in, and so reaches every reference to that function.
    Subclasses, such as AOTInductor's, are left alone.
    """
    from torch._dynamo.backends import registry

    compiler: Any = registry.lookup_backend(backend)
    wrapper: Any = torch._TorchCompileInductorWrapper
    stock_call = wrapper.__call__

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is not wrapper or not args:  # copying and unpickling pass none
            return object.__new__(cls)
        mode, options, dynamic = args[:3]
        return torch._TorchCompileWrapper(backend, mode, options, dynamic)

    def call(self: Any, graph: Any, inputs: Any, **kwargs: Any) -> Any:
        """For what was given to `torch.compile` earlier. Its mode has become Inductor's options by now."""
        if type(self) is not wrapper:
            return stock_call(self, graph, inputs, **kwargs)
        return compiler(graph, inputs, options=self.config | (kwargs.get("config_patches") or {}))

    wrapper.__new__, wrapper.__call__ = staticmethod(new), call
    registry.lookup_backend("inductor")  # registers it now, since a later registration would find its name taken
    registry._COMPILER_FNS["inductor"] = compiler
