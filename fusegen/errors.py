"""Errors that users see."""

import contextlib
from collections.abc import Iterator, Sequence

from fusegen.ir.program import Origin


class CompileError(RuntimeError):
    """A fault inside the compiler. The message names the stage, the op and the user's line."""


class CheckError(RuntimeError):
    """A kernel disagreed with eager, or made a NaN. `folder` holds a reproducer."""

    def __init__(self, message: str, kernels: Sequence[str] = (), folder: str | None = None) -> None:
        super().__init__(message)
        self.kernels, self.folder = list(kernels), folder


@contextlib.contextmanager
def blame(stage: str, origins: Sequence[Origin] = ()) -> Iterator[None]:
    """Turn a fault into a CompileError. The innermost use knows the most, so it wins."""
    try:
        yield
    except CompileError:
        raise
    except Exception as error:
        ops = ", ".join(list(dict.fromkeys(origin.op for origin in origins))[:8])
        placed = next((origin for origin in reversed(origins) if origin.file), None)
        where = f'\n  File "{placed.file}", line {placed.line}\n    {placed.code}' if placed else ""
        subject = f" of {ops}" if ops else ""
        raise CompileError(f"fusegen failed in {stage}{subject}: {type(error).__name__}: {error}{where}") from error
