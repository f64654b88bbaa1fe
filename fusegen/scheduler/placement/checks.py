"""Takes the checks of indices out of long products, and into small loops of their own.

A failing check calls a function, and ptxas makes each multiply wait for the last in any kernel that has a call.
"""

import torch

from fusegen.ir.buffers import dense_buffer
from fusegen.ir.expr import Expr, store, value_of, walk, where
from fusegen.ir.index import flatten, volume
from fusegen.ir.program import Loop, Operation
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.counts import least_microseconds
from fusegen.scheduler.loops.guards import rare_operations
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.plans import Context, Nest, Schedule
from fusegen.scheduler.target import GROUP_ROWS, Gpu, Target

SHARE = 0.05  # of the product's time, that the loops may take


def _unchecked(node: Expr) -> Expr | None:
    if node.op != "checked":
        return None
    return where((node.args[0] >= 0) & (node.args[0] < value_of(node.indices[0].const)), node.args[0], 0)


def _checking(check: Expr, name: str, like: Loop, hints: Hints) -> Loop:
    """Nothing reads what it stores."""
    axes = sorted(check.axes, key=lambda axis: -axis.id)
    buffer = dense_buffer(name, torch.int32, like.device, [volume(axes)], "checked")
    stores = (store(buffer, flatten(axes), check.to(torch.int32)),)
    return normalize(Loop(tuple(axes), (), stores, like.origins[-1:], like.position, like.fences), hints)


def _apart(product: Nest, name: str, hints: Hints, gpu: Target) -> list[Loop]:
    checks, (taken, tiling) = [node for node in product.nodes if node.op == "checked"], product.candidates[0]
    needs_product = any(node.op in ("dot", "reduce", "segment") for node in walk(checks))
    moved = sum(hints(volume(check.axes)) * (check.dtype.itemsize + torch.int32.itemsize) for check in checks)
    if not (checks and isinstance(gpu, Gpu) and gpu.has_descriptors and tiling.row_block >= GROUP_ROWS):
        return [product]  # only a warp group's multiplies are asynchronous
    if needs_product or least_microseconds(moved, gpu) > SHARE * taken:
        return [product]
    loops = (_checking(check, f"{name}_{number}", product, hints) for number, check in enumerate(checks))
    return [*loops, product.rewritten(_unchecked)]


def move_checks(schedule: Schedule, context: Context) -> Schedule:
    program, operations = schedule.program, list[Operation]()
    rare = rare_operations(program, context.target_of)  # whose inputs may hold anything
    for number, each in enumerate(program.operations):
        if isinstance(each, Nest) and each.dots and not (each.walks or each in rare) and context.has_library:
            operations += _apart(each, f"_checked_{number}", program.hints, context.target_of(each.device))
        else:
            operations.append(each)
    return schedule.with_operations(operations)
