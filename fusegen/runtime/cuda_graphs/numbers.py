"""Numbers that change from call to call, such as a position or a learning rate, without a new recording.

A recording holds its kernels' arguments, so its kernels load such numbers from memory instead.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch


class Numbers(NamedTuple):
    """All that a wrapper makes of its free inputs, in one call."""

    inputs: Sequence[int] = ()
    device: str = ""
    loaded: Sequence[tuple[Any, torch.dtype]] = ()  # by kernels
    recorded: Sequence[Any] = ()  # a recording holds only for these values
    returned: Mapping[int, Any] = {}  # by the position of the result

    def in_memory(self) -> list[torch.Tensor]:
        """By kernels, which unlike copies neither wait nor read the host's memory later."""
        return [torch.full((), value, dtype=dtype, device=self.device) for value, dtype in self.loaded]


class Slots:
    """Where one recording's kernels find their numbers."""

    def __init__(self, numbers: Numbers) -> None:
        self.tensors = numbers.in_memory()
        self.held = [repr(value) for value, _ in numbers.loaded]  # as text, because -0.0 equals 0.0

    def fill(self, numbers: Numbers) -> None:
        for n, (value, _) in enumerate(numbers.loaded):
            if (text := repr(value)) != self.held[n]:
                self.tensors[n].fill_(value)
                self.held[n] = text
