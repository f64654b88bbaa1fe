"""Pads matmuls whose sizes are not multiples of the tensor cores' vectors. cuBLAS is several times slower on those.

Aligned strides alone do not help. The padding is pointwise, so it fuses into whatever produces the operand.
"""

import torch
from torch import fx

from fusegen.capture.nodes import IsGpu, example, hint, insert

aten = torch.ops.aten

ALIGNED, PADDED_TO = 8, 64  # elements
# A misaligned matmul does about 30 operations while one byte is copied. Padding must win clearly.
OPERATIONS_PER_BYTE = 100


def _missing(size: int | torch.SymInt) -> int:
    return -size % (PADDED_TO if size > 16 * PADDED_TO else ALIGNED) if type(size) is int and size % ALIGNED else 0


def _padded(matrix: fx.Node, rows: int, cols: int, user: fx.Node, made: dict[object, fx.Node]) -> fx.Node:
    if not (rows or cols):
        return matrix
    is_turned = False
    while matrix.target is aten.t.default:  # so that a matrix and its transpose share one padded copy
        matrix, rows, cols, is_turned = matrix.args[0], cols, rows, not is_turned
    if (matrix, rows, cols) not in made:
        made[matrix, rows, cols] = insert(user, aten.constant_pad_nd.default, matrix, [0, cols, 0, rows])
    return insert(user, aten.t.default, made[matrix, rows, cols]) if is_turned else made[matrix, rows, cols]


def _gaps(left: torch.Tensor, right: torch.Tensor) -> tuple[int, int, int]:
    """What to add to each of the three sizes: only those along which an operand or the result runs in memory."""
    (rows, inner), cols = left.shape, right.shape[1]
    left_by_rows, right_by_rows = (hint(matrix.stride(1)) == 1 for matrix in (left, right))
    gaps = _missing(rows) * (not left_by_rows), _missing(inner) * (left_by_rows or not right_by_rows), _missing(cols)
    rows, inner, cols = map(hint, (rows, inner, cols))
    areas = (
        rows * inner * bool(gaps[0] or gaps[1]),
        inner * cols * bool(gaps[1] or gaps[2]),
        rows * cols * bool(gaps[0] or gaps[2]),
    )
    return gaps if 2 * rows * inner * cols > OPERATIONS_PER_BYTE * 2 * left.element_size() * sum(areas) else (0, 0, 0)


def pad_matmuls(graph: fx.Graph, is_gpu: IsGpu) -> None:
    made: dict[object, fx.Node] = {}
    for node in [node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]:
        *bias, left, right = node.args
        result = example(node)
        if not is_gpu(result.device) or result.dtype not in (torch.float16, torch.bfloat16):
            continue
        if node.kwargs.get("alpha") == 0:  # another kernel may then treat NaN otherwise
            continue
        rows, inner, cols = _gaps(example(left), example(right))
        if not (rows or inner or cols) or (bias and (example(bias[0]).dim() != 1 or len(example(bias[0])) == 1)):
            continue
        bias = [insert(node, aten.constant_pad_nd.default, b, [0, cols]) if cols else b for b in bias]
        operands = _padded(left, rows, inner, node, made), _padded(right, inner, cols, node, made)
        product = insert(node, node.target, *bias, *operands, **node.kwargs)
        for dim, gap in enumerate((rows, cols)):
            product = insert(node, aten.slice.Tensor, product, dim, 0, result.shape[dim]) if gap else product
        if cols or rows:  # back to eager's layout; readers that we generate skip this copy
            product = insert(node, aten.clone.default, product, memory_format=torch.contiguous_format)
        node.replace_all_uses_with(product)
        graph.erase_node(node)
