"""Gives a program's inputs and its wrapper's buffers poisoned memory, with a guard band on either side."""

import contextlib
from unittest import mock

import torch

BAND_BYTES = 2**16
POISON = 0xFF  # NaN in every floating type
# Around results. It is huge or NaN too, but other bits than a kernel would write there if it read beyond its inputs.
OTHER_POISON = 0x7F


class GuardedMemory:
    def __init__(self):
        self.blocks = []

    def _storage(self, size, device, band):
        """A slice of a storage, so that a tensor on it has no offset."""
        block = torch.full((size + 2 * BAND_BYTES,), band, dtype=torch.uint8, device=device)
        block[BAND_BYTES:-BAND_BYTES] = POISON
        self.blocks.append((block, band))
        return block.untyped_storage()[BAND_BYTES : BAND_BYTES + size]

    def empty(self, shape, strides, dtype, device):
        span = 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))
        storage = self._storage(span * dtype.itemsize, device, OTHER_POISON)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)

    def copy_of(self, tensor):
        """With all of its storage."""
        storage = self._storage(tensor.untyped_storage().nbytes(), tensor.device, POISON)
        storage.copy_(tensor.untyped_storage())
        copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()).requires_grad_(
            tensor.requires_grad
        )

    @contextlib.contextmanager
    def serving_wrappers(self):
        """Those that are loaded meanwhile."""
        allocators = {f"empty_{kind}": lambda *layout, kind=kind: self.empty(*layout, kind) for kind in ("cpu", "cuda")}
        with mock.patch.multiple("fusegen.runtime", **allocators):
            yield

    def assert_bands_intact(self):
        for block, poison in self.blocks:
            for side, band in (("before", block[:BAND_BYTES]), ("after", block[-BAND_BYTES:])):
                assert (band == poison).all(), f"a kernel wrote {side} a buffer of {len(block) - 2 * BAND_BYTES} bytes"
        self.blocks.clear()
