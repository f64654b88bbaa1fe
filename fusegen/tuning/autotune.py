"""Times the cost model's best candidates for each launch on the card, on scratch tensors, and keeps the fastest."""

import contextlib
import functools
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusegen.codegen.kernels import NAME, Printed, example_arguments, name_stem
from fusegen.codegen.triton.kernel import print_kernel
from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import walk
from fusegen.ir.sizes import Hints, is_size
from fusegen.runtime import cache, current_stream
from fusegen.runtime.loader import load_kernel
from fusegen.runtime.triton.building import card_of
from fusegen.scheduler.launches.memory import with_barrier
from fusegen.scheduler.plans import Context, Launch, Schedule
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.tiling.gpu import part_of, peel_of
from fusegen.torch_internals.cuda import keep_gpu_busy
from fusegen.torch_internals.operators import unset_fake_temporarily

ROUNDS = 5
CLEAR_GAIN = 0.99  # a smaller one is noise, and the model's choice stays
NEAR_BEST = 1.05


def _index_limits(launch: Launch, hints: Hints) -> dict[Buffer, int]:
    """For each tensor of indices, the extent that its values are checked against."""
    checks = (node for nest in launch.nests for node in nest.nodes if node.op == "checked")
    return {
        node.buffer.storage: hints(check.indices[0].const)
        for check in checks
        for node in walk(check.args[:1])
        if node.op == "load" and not node.dtype.is_floating_point
    }


def _scratch(buffer: Buffer, hints: Hints, limit: int) -> torch.Tensor:
    """Indices are spread over their range, because equal ones would all hit the cache, or collide in atomics."""
    values = torch.empty(hints(buffer.span), dtype=torch.float32, device=buffer.device)
    low, high = (0.5, 1.5) if buffer.dtype.is_floating_point else (0, limit)
    return values.uniform_(low, high, generator=torch.Generator(buffer.device)).to(buffer.dtype)


def _microseconds(run: Callable[[], None], flush: torch.Tensor) -> float:
    """Each run starts with nothing of its own in the cache, as it would among other kernels."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(ROUNDS)]
    run()
    keep_gpu_busy(1_000_000)  # lets the launches queue up, so that the host's pace is not measured
    for start, stop in events:
        flush.max()  # a write would leave dirty lines, which the timed kernel would have to evict
        start.record()
        run()
        stop.record()
    events[-1][1].synchronize()
    return statistics.median(start.elapsed_time(stop) * 1000 for start, stop in events)


def time_launches(launches: Sequence[Launch], hints: Hints, gpu: Gpu) -> list[float]:
    """Infinite for one that fails to build or to load."""
    device, limits = launches[0].nests[0].device, _index_limits(launches[0], hints)
    tensor = functools.cache(lambda buffer: _scratch(buffer, hints, limits.get(buffer, 2)))
    flush, stream = torch.zeros(gpu.cache_bytes // 2, device=device), current_stream(device.index)
    kernels: list[tuple[Any, Printed]] = []
    for launch in launches:
        kernel = load_kernel(NAME, (printed := print_kernel(launch)).code)
        kernel.checks_bounds = False  # an index that is computed from scratch values is clamped all the same
        kernel.build(kernel.variant(example_arguments(launch, printed, hints)), card_of(device.index))
        kernels.append((kernel, printed))
    times = [math.inf] * len(launches)
    for number, (kernel, printed) in enumerate(kernels):
        args = [tensor(a) if isinstance(a, Buffer) else hints(a) if is_size(a) else 1 for a in printed.arguments]
        run = functools.partial(kernel.launch, stream, tuple(map(hints, printed.grid)), *args)
        with contextlib.suppress(Exception):
            times[number] = _microseconds(run, flush)
    return times


def _alternatives(launch: Launch, hints: Hints, gpu: Gpu) -> dict[str, Launch]:
    """By their tilings, the launch itself first. Tables, partitions and blocks that each call picks have no others."""
    part, *others = launch.parts
    if launch.table or others or any(type(n) is not int for n in (part.row_block, part.col_block, part.warps)):
        return {}
    nest, found = part.unexpanded or part.nest, {"": launch}
    peel = None if nest.multiplies else peel_of(nest, hints, gpu)
    for _, tiling in part.candidates[1:]:
        other = part_of(nest, tiling, peel, part.candidates)
        if other != part and not (launch.shares_y and other.row_programs > gpu.max_grid_y):
            found[str(tiling._replace(span=None))] = with_barrier(replace(launch, parts=(other,)))
    return found


def tune(schedule: Schedule, context: Context) -> Schedule:
    if not context.options.autotune:
        return schedule
    hints, best, losses = schedule.program.hints, dict[Any, Launch](), list[float]()
    launches = [s for s in schedule.steps if isinstance(s, Launch) and s.parts[0].nest.device.type == "cuda"]
    chosen: dict[str, str] = {}
    for number, launch in enumerate(launches, 1):
        gpu = context.target_of(device := launch.parts[0].nest.device)
        if not isinstance(gpu, Gpu) or len(others := _alternatives(launch, hints, gpu)) < 2:
            continue
        printed = print_kernel(launch)
        sizes = [hints(size) for size in (*printed.grid, *printed.arguments) if is_size(size)]
        key = cache.digest(printed.code, sizes, gpu, cache.source_digest())
        if key not in chosen and (stored := cache.read("tuning", key)) is not None:
            chosen[key] = stored.decode()
        if chosen.get(key) not in others:
            with torch.cuda.device(device), unset_fake_temporarily():
                times = dict(zip(others, time_launches([*others.values()], hints, gpu), strict=True))
            fastest = min(times, key=times.__getitem__)
            chosen[key] = fastest if times[fastest] < CLEAR_GAIN * times[""] else ""
            cache.write("tuning", key, chosen[key].encode())
            losses.append(times[""] / times[fastest])
            gain = f"{times['']:.1f} -> {times[chosen[key]]:.1f} us"
            print(f"fusegen: tuned launch {number} of {len(launches)}, {name_stem(launch)}: {gain}", file=sys.stderr)
        best[launch] = others[chosen[key]]
    if losses:
        near = (
            f"within {NEAR_BEST - 1:.0%} of the best for {sum(loss <= NEAR_BEST for loss in losses)} of {len(losses)}"
        )
        print(f"fusegen: the cost model's first choice was {near}", file=sys.stderr)
    return replace(schedule, steps=tuple(best.get(step, step) for step in schedule.steps))
