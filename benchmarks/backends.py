"""The contestants: `eager`, `native`, or NAME[:MODE] as torch.compile takes them."""

import os
from dataclasses import dataclass

import torch
import torch._functorch.config

UNCOMPILED = ("eager", "native")


@dataclass(frozen=True)
class CompileSettings:
    dynamic: bool | None = None
    options: dict | None = None  # for fusegen alone

    def compile(self, fn, backend):
        name, _, mode = backend.partition(":")
        options = self.options if name == "fusegen" else None
        return torch.compile(fn, backend=name, mode=mode or None, dynamic=self.dynamic, options=options)


def configure_process(cache):
    """Give this process's compilers their caches under the folder `cache`, and the same AOTAutograd settings."""
    torch._functorch.config.guess_tangent_strides_as_outputs = True  # the default after torch 2.11
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSEGEN_CACHE_DIR"):
        os.environ[variable] = os.path.join(cache, variable)
