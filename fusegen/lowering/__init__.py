"""ATen graphs to loop IR. Each family of ops has a module, which registers its lowerings when imported."""

from fusegen.lowering.calls.emit import LIBRARY
from fusegen.lowering.graph import lower
from fusegen.lowering.ops.elementwise import activations, arithmetic, creation, foreach, random, special  # noqa: F401
from fusegen.lowering.ops.movement import concatenation, indexing, padding, sampling, scatter, views  # noqa: F401
from fusegen.lowering.ops.reducing import attention, depthwise, histogram, losses, matvec, norms, pooling, reductions  # noqa: F401
from fusegen.lowering.registry import LOWERINGS

__all__ = ["LIBRARY", "LOWERINGS", "lower"]
