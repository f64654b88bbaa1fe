"""A compiled graph as data that can be cached, and the callable that it loads into."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fusegen.runtime.builds import Builds, Launches, build_ahead
from fusegen.runtime.cuda_graphs.replay import Replay, Replayer, warn_not_captured
from fusegen.runtime.entry import Entry
from fusegen.runtime.loader import load_wrapper
from fusegen.runtime.triton.building import card_of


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
        return self.folder is None and all(type(constant) is torch.Tensor for constant in self.constants.values())

    def with_builds(self, possible: Launches) -> "Artifact":
        """With binaries for its expected launches, and for these."""
        kernels = load_wrapper(self.files, self.constants).kernels.loaded
        return self._replace(builds=build_ahead(kernels, self.expected, possible))

    def load(self, waits: bool = False) -> Callable[[list[Any]], Any]:
        """Unless it `waits`, GPU kernels build in the background, and their errors come with the first call."""
        return self.entry.around(self._load_wrapper(waits))

    def _load_wrapper(self, waits: bool) -> Callable[[list[Any]], Any]:
        wrapper = load_wrapper(self.files, self.constants, self.folder, self.builds)
        variants = {}
        for name, device, arguments in self.expected:
            if device.type == "cuda":
                kernel = wrapper.kernels.loaded[name]
                kernel.build(variant := kernel.variant(arguments), card_of(device.index))
                variants[name, variant, device.index] = kernel
        wrapper.kernels.library.build()
        for (_, variant, index), kernel in variants.items() if waits else ():
            kernel.prepare(variant, index)
        if self.replay is None:
            return wrapper.call
        if self.replay.obstacle:
            warn_not_captured(self.replay.obstacle)
            return wrapper.call
        return Replayer(wrapper.call, self.replay, getattr(wrapper, "numbers_of", None))
