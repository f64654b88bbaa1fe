"""ATen graphs to loop IR. Each family of ops has a module, which registers its lowerings when imported."""

from fusegen.lowering import (  # noqa: F401
    activations,
    creation,
    foreach,
    histogram,
    indexing,
    joins,
    losses,
    matvec,
    norms,
    padding,
    pointwise,
    pooling,
    random,
    reductions,
    scatter,
    special,
    views,
)
from fusegen.lowering.calls import LIBRARY
from fusegen.lowering.graph import lower
from fusegen.lowering.registry import LOWERINGS

__all__ = ["LIBRARY", "LOWERINGS", "lower"]
