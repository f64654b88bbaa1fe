"""What the later stages can do with an op, as far as capturing needs to know."""

from typing import Any, NamedTuple


class OpSupport(NamedTuple):
    lowered: frozenset[Any]  # become loops, which fuse
    library: frozenset[Any]  # are called, and stay whole
