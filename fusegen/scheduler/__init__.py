"""Makes every decision: what is stored, what shares a kernel, how kernels are tiled, and in which order they run."""

from collections.abc import Callable

import torch

from fusegen.config import Options
from fusegen.ir.program import Program
from fusegen.ir.verify import verify
from fusegen.scheduler.dependencies import without_dead_code
from fusegen.scheduler.fusion import fuse
from fusegen.scheduler.inline import inline
from fusegen.scheduler.layouts import choose_layouts
from fusegen.scheduler.lookups import add_lookups
from fusegen.scheduler.memory import plan_memory
from fusegen.scheduler.nests import arrange
from fusegen.scheduler.order import order
from fusegen.scheduler.pieces import cut_selects
from fusegen.scheduler.plans import Schedule
from fusegen.scheduler.recompute import recompute
from fusegen.scheduler.simplify import simplify_reductions
from fusegen.scheduler.split import split_reductions
from fusegen.scheduler.target import Target


def schedule(program: Program, options: Options, target_of: Callable[[torch.device], Target]) -> Schedule:
    program = inline(without_dead_code(program), options.max_kernel_args)
    program = choose_layouts(simplify_reductions(program, options.max_kernel_args))
    program, refusals = fuse(program, target_of, options.max_kernel_args)
    program = cut_selects(recompute(program, options.max_kernel_args), target_of)
    program = split_reductions(arrange(add_lookups(program, target_of), target_of), target_of)
    verify(program)
    return Schedule(program, plan_memory(program, order(program, options, target_of)), refusals)
