"""ATen graphs to loop IR. Each family of ops has a module, which registers its lowerings when imported."""

from fusegen.lowering import recurrence  # noqa: F401
from fusegen.lowering.builder import Support
from fusegen.lowering.calls.emit import LIBRARY
from fusegen.lowering.graph import lower
from fusegen.lowering.ops.attention import walks  # noqa: F401
from fusegen.lowering.ops.elementwise import (  # noqa: F401
    activations,
    arithmetic,
    creation,
    foreach,
    quantization,
    random,
    special,
)
from fusegen.lowering.ops.movement import bags, concatenation, indexing, padding, sampling, scatter, views  # noqa: F401
from fusegen.lowering.ops.reducing import (  # noqa: F401
    depthwise,
    histogram,
    losses,
    matvec,
    norms,
    pooling,
    reductions,
    sorting,
)
from fusegen.lowering.registry import LOWERINGS

__all__ = ["LIBRARY", "LOWERINGS", "Support", "lower"]
