"""A compiled graph as data that can be cached, and the callable that it loads into."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fusegen.runtime.builds import Builds, Launches, build_ahead
from fusegen.runtime.cuda_graphs.replay import Replay, Replayer, warn_not_captured
from fusegen.runtime.entry import Entry
from fusegen.runtime.loader import load_wrapper
from fusegen.runtime.triton.user_kernel import UserKernel


class Artifact(NamedTuple):
    files: Mapping[str, str]
    constants: Mapping[str, Any]
    expected: Sequence[tuple[str, torch.device, tuple[int, ...]]]  # likely launches: kernel, device and arguments
    replay: Replay | None = None
    folder: str | None = None  # where the files have been dumped
    entry: Entry = Entry()
    builds: Builds | None = None  # if it is to run where there is no compiler

    @property
    def is_portable(self) -> bool:
        """Whether it means the same in another process."""
        return self.folder is None and self.obstacle is None

    @property
    def obstacle(self) -> str | None:
        """Which of its constants, or of its bodies', has no meaning in another process."""
        constants = (constant for part in self.parts() for constant in part.constants.values())
        others = [constant for constant in constants if type(constant) not in (torch.Tensor, Body, UserKernel)]
        if reasons := [other.reason for other in others if isinstance(other, Unsavable)]:
            return reasons[0]
        return f"it needs a {type(others[0]).__name__}, which is a Python object" if others else None

    def parts(self) -> Iterator["Artifact"]:
        """Itself, and the bodies within it."""
        yield self
        for constant in self.constants.values():
            if isinstance(constant, Body):
                yield from constant.artifact.parts()

    def with_builds(self, possible: Launches) -> "Artifact":
        """With binaries for its expected launches, and for these."""
        kernels = load_wrapper(self.files, self.constants).kernels.loaded
        return self._replace(builds=build_ahead(kernels, self.expected, possible))

    def load(self, waits: bool = False) -> Callable[[list[Any]], Any]:
        """Unless it `waits`, GPU kernels build in the background, and their errors come with the first call."""
        return self.entry.around(self._load_wrapper(waits))

    def _load_wrapper(self, waits: bool) -> Callable[[list[Any]], Any]:
        constants = {name: _loaded(constant, waits) for name, constant in self.constants.items()}
        wrapper = load_wrapper(self.files, constants, self.folder, self.builds)
        variants = {}
        on_gpus = ((wrapper.kernels.loaded[name], on, args) for name, on, args in self.expected if on.type == "cuda")
        longest_first = sorted(on_gpus, key=lambda launch: -len(launch[0].source))  # they take longest to build
        for kernel, device, arguments in longest_first:
            kernel.start(variant := kernel.variant(arguments), device.index)
            variants[kernel.name, variant, device.index] = kernel
        wrapper.kernels.library.build()
        for (_, variant, index), kernel in variants.items() if waits else ():
            kernel.prepare(variant, index)
        if self.replay is None:
            return wrapper.call
        if self.replay.obstacle:
            warn_not_captured(self.replay.obstacle)
            return wrapper.call
        return Replayer(wrapper.call, self.replay, getattr(wrapper, "numbers_of", None))


class Body:
    """That of a branch, a loop or a region, as a constant that can be saved."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact

    def __reduce__(self) -> Any:
        return Body, (self.artifact,)

    @functools.cached_property
    def _call(self) -> Callable[[list[Any]], Any]:
        return self.artifact.load()

    def __call__(self, args: list[Any]) -> Any:
        """For the tools that run a wrapper without its Artifact."""
        return self._call(args)


class Unsavable(NamedTuple):
    """A function that works only in this process, and why."""

    function: Callable[..., Any]
    reason: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _loaded(constant: Any, waits: bool) -> Any:
    if isinstance(constant, Body):
        return constant.artifact.load(waits)
    return constant.load() if isinstance(constant, UserKernel) else constant
