"""Pauses Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    if was_enabled:  # otherwise another thread may be about to enable it again
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
