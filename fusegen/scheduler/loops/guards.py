"""Passes a condition that rarely holds on to the loops whose results only serve those that it guards."""

from dataclasses import replace

from fusegen.ir.expr import TRUE, Expr, rebuild, walk
from fusegen.ir.program import Call, Loop, Operation, Program
from fusegen.scheduler.loops.dependencies import in_order, users_of
from fusegen.scheduler.plans import Context, Schedule, TargetOf
from fusegen.scheduler.target import Gpu


def rare_operations(program: Program, target_of: TargetOf) -> dict[Operation, Expr]:
    """Each with the one condition, for all of its elements, without which nothing reads its results."""
    found: dict[Operation, Expr] = {}
    if not any(isinstance(op, Loop) and op.is_rare for op in program.operations):
        return found
    readers, overwritten = users_of(program.operations)[1], {b.previous for op in program.operations for b in op.writes}
    for operation in reversed(program.operations):
        conditions = {found.get(reader) for buffer in operation.writes for reader in readers[buffer]}
        is_private = not any(b.previous or b in overwritten or program.is_visible(b) for b in operation.writes)
        if isinstance(operation, Loop) and operation.guard and operation.is_rare:
            if isinstance(target_of(operation.device), Gpu):  # a CPU's kernel only masks its stores
                found[operation] = operation.guard
        elif is_private and len(conditions) == 1 and (condition := conditions.pop()):
            needed = {node.buffer for node in walk([condition]) if node.op == "load"}
            if needed.isdisjoint(operation.writes) and (
                operation.as_loop if isinstance(operation, Call) else not operation.walks
            ):
                found[operation] = condition
    return found


def guard_producers(schedule: Schedule, context: Context) -> Schedule:
    def guarded(loop: Operation) -> Operation:
        if not isinstance(loop, Loop) or loop.guard or not (condition := rare.get(loop)):
            return loop
        stores = (
            rebuild(store, (store.args[0], (store.mask or TRUE) & condition), store.indices) for store in loop.stores
        )
        return replace(loop, stores=tuple(stores))

    # A call that stays would read what a guarded loop has left unwritten, which does no harm to a product.
    rare = rare_operations(schedule.program, context.target_of)
    return schedule.with_operations(in_order([*map(guarded, schedule.program.operations)])) if rare else schedule
