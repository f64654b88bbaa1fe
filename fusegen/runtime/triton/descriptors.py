"""The rules of the copy engine (TMA). The scheduler proves them on symbolic sizes, and the interpreter checks them.

The hardware reports none of them well: it stops with an illegal instruction, or writes where it should not.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

PIECE_BYTES = 16  # the engine moves memory in aligned pieces of this size
MAX_RANK = 5
MAX_EXTENT = 2**31 - 1  # Triton passes extents and coordinates as int32
MAX_STRIDE_BYTES = 2**40 - 1


class Copy(NamedTuple):
    """One tile of a strided array. All but `itemsize` count elements, and may be symbolic."""

    itemsize: int
    start: Any  # of the array, from an aligned address
    shape: Sequence[Any]
    strides: Sequence[Any]
    first: Any  # the tile's coordinate in the last dimension, or a number that surely divides that
    width: Any  # the tile's extent there, likewise
    is_store: bool


def _divides(divisor: int, number: int) -> bool:
    return number % divisor == 0


def broken_rule(copy: Copy, divides: Callable[[int, Any], bool] = _divides) -> str | None:
    """The first rule that the copy may break. `divides` must say True only where it is sure."""
    piece = PIECE_BYTES // copy.itemsize
    *outer, last = copy.strides
    fits = all(type(n) is not int or 0 < n <= MAX_EXTENT for n in copy.shape) and all(
        type(n) is not int or 0 < n * copy.itemsize <= MAX_STRIDE_BYTES for n in outer
    )
    rules = {
        f"an array has at most {MAX_RANK} dimensions": len(copy.shape) <= MAX_RANK,
        "the last dimension has stride 1": last == 1,
        "extents and strides are positive, and fit in 31 and 40 bits": fits,
        "the array starts on a piece": divides(piece, copy.start),
        "the outer strides are whole pieces": all(divides(piece, stride) for stride in outer),
        "a tile starts on a piece": divides(piece, copy.first),
        "a tile's rows are whole pieces": divides(piece, copy.width),
        # A load gives zeros beyond the last element, but a store writes the rest of that element's piece.
        "the rows of an array that is stored to end on a piece": not copy.is_store or divides(piece, copy.shape[-1]),
    }
    return next((rule for rule, holds in rules.items() if not holds), None)
