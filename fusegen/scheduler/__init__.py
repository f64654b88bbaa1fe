"""Makes every decision: what is stored, what shares a kernel, how kernels are tiled, and in which order they run.

Each pass takes a Schedule and the Context, and returns a new Schedule.
"""

from collections.abc import Callable

from fusegen.ir.verify import verify
from fusegen.scheduler.attention.nests import arrange_attention
from fusegen.scheduler.collectives.order import overlap_collectives
from fusegen.scheduler.fusion.vertical import fuse
from fusegen.scheduler.launches.memory import plan_memory
from fusegen.scheduler.launches.order import order_and_pack
from fusegen.scheduler.launches.steps import launch_steps
from fusegen.scheduler.loops.dependencies import drop_dead_code
from fusegen.scheduler.loops.factoring import total_by_rows
from fusegen.scheduler.loops.guards import guard_producers
from fusegen.scheduler.loops.inline import inline
from fusegen.scheduler.loops.layouts import choose_layouts
from fusegen.scheduler.loops.scatter_sums import combine_scatter_sums
from fusegen.scheduler.loops.small_reductions import simplify_reductions
from fusegen.scheduler.loops.split_ranges import split_ranges
from fusegen.scheduler.loops.unrolling import unroll_stencils
from fusegen.scheduler.placement.checks import move_checks
from fusegen.scheduler.placement.offers import place_pointwise_values, place_rare_values, place_values
from fusegen.scheduler.plans import Context, Schedule
from fusegen.scheduler.tiling.nests import arrange_nests
from fusegen.scheduler.tiling.split_reductions import split_reductions
from fusegen.scheduler.weights.packing import unpack_weights


def verify_program(schedule: Schedule, _: Context) -> Schedule:
    verify(schedule.program)
    return schedule


PASSES: tuple[Callable[[Schedule, Context], Schedule], ...] = (
    verify_program,  # first, so that a fault of the lowering is not blamed on a later pass
    drop_dead_code,  # before any pass counts a value's readers
    arrange_attention,  # needs to know which scores are stored after all; later passes leave its nests alone
    combine_scatter_sums,  # adds loops, which are then inlined and fused like the lowered ones
    inline,  # needs reads with one index for each dimension, which fusion flattens
    simplify_reductions,  # needs inlined operands to recognise a one-hot sum; it inlines again afterwards
    total_by_rows,  # needs inlined operands, to see which statistics a total reads
    choose_layouts,  # needs to know which values are stored, and must precede the flattening of reads
    fuse,  # needs final layouts, because it matches loops by their offsets
    place_rare_values,  # before any pass divides those loops to make them faster
    place_pointwise_values,  # needs fused loops that are still whole, to see what each reader loads anyway
    unroll_stencils,  # after fusion, which needs one element at each point of a loop
    split_ranges,  # after fusion, which needs whole loops; it leaves every loop in normal form
    unpack_weights,  # needs each field of a packed weight spelled out, as the pass before leaves them
    place_values,  # needs the loops as they would run beside library calls, to compare the two
    move_checks,  # needs the products' times, and adds loops that no pass may take for dead
    arrange_nests,  # needs normal form; from here on each loop is a Nest of rows and columns
    split_reductions,  # needs nests, and adds the loops that merge partial results
    guard_producers,  # needs every loop that there is going to be
    overlap_collectives,  # needs every nest; it renumbers the positions, which the order of launches then follows
    verify_program,  # the program does not change after this
    order_and_pack,  # needs every nest; it tiles them, and turns them into launches
    launch_steps,  # needs the loops over time to have their places, which they get as calls
    plan_memory,  # needs the final order, to know each buffer's last use
)
TO_NESTS = PASSES[: PASSES.index(order_and_pack)]  # those that the step of a loop goes through
