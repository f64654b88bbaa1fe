"""Programmatic dependent launch: a kernel's programs start as those of the one before it end, and wait on the GPU.

No kernel lets the next start sooner. Its programs would crowd on the processors that are free first, which was
measured to cost more than loading weights early gains.
"""

from dataclasses import replace

from fusegen.scheduler.plans import Context, Launch, Schedule
from fusegen.scheduler.target import Gpu


def overlap_launches(schedule: Schedule, context: Context) -> Schedule:
    def overlapped(launch: Launch) -> Launch:
        target = context.target_of(launch.nests[0].device)
        return replace(launch, starts_early=isinstance(target, Gpu) and target.overlapped_cycles > 0)

    return schedule.with_each_launch(overlapped)
