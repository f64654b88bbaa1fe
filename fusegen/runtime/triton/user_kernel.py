"""A Triton kernel of the user's, carried as source, so that a process without the user's code can launch it."""

import functools
import os
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusegen.runtime.loader import folder_in_memory, run_source

Grid = Sequence[int]


class UserKernel:
    """Each source is a module, which sees those before it as `modules`.

    The last defines `kernel`, and `constants`, its arguments that are not in the graph.
    """

    def __init__(self, name: str, sources: Sequence[str]) -> None:
        self.name, self.sources = name, sources

    def __reduce__(self) -> Any:
        return UserKernel, (self.name, self.sources)

    @functools.cached_property
    def module(self) -> types.ModuleType:
        return _run(tuple(self.sources))

    def load(self) -> Callable[..., None]:
        """Imports Triton, which builds the kernel at its first launch."""
        return functools.partial(_launch, self.module.kernel, self.module.constants)

    def __call__(self, grids: Sequence[Grid], arguments: Mapping[str, Any]) -> None:
        self.load()(grids, arguments)


@functools.lru_cache(maxsize=256)
def _run(sources: tuple[str, ...]) -> types.ModuleType:
    """Cached, so that the layers of a model share a kernel's builds and its tuning."""
    folder, modules = folder_in_memory(sources), list[types.ModuleType]()
    for number, source in enumerate(sources):
        modules.append(run_source(f"{folder}/{os.path.basename(folder)}_{number}.py", source, modules=[*modules]))
    return modules[-1]


def _launch(kernel: Any, constants: Mapping[str, Any], grids: Sequence[Grid], arguments: Mapping[str, Any]) -> None:
    """A tuned kernel has one grid, or one for each of its configs."""

    def grid_for(chosen: Mapping[str, Any]) -> Grid:
        fitting = [n for n, config in enumerate(kernel.configs) if config.kwargs.items() <= chosen.items()]
        return grids[max(fitting, key=lambda n: len(kernel.configs[n].kwargs))]

    kernel[tuple(grids[0]) if len(grids) == 1 else grid_for](**arguments, **constants)
