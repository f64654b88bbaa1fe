"""Times the cost model's best candidates for each launch on the card, on scratch tensors, and keeps the fastest."""

import contextlib
import functools
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fusegen.codegen.kernels import NAME, Printed, example_arguments, name_stem
from fusegen.codegen.triton.kernel import print_kernel
from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import walk
from fusegen.ir.index import volume
from fusegen.ir.sizes import Hints, Size, is_size
from fusegen.runtime import cache, current_stream
from fusegen.runtime.loader import load_kernel
from fusegen.runtime.triton.building import Card, card_of
from fusegen.scheduler.launches.memory import with_barrier
from fusegen.scheduler.plans import Context, Launch, Nest, Schedule
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.tiling.gpu import part_of
from fusegen.torch_internals.cuda import keep_gpu_busy
from fusegen.torch_internals.operators import unset_fake_temporarily

ROUNDS = 5
LONGEST_HEAD_START = 10**8  # cycles
CLEAR_GAIN = 0.99  # a smaller one is noise, and the model's choice stays
NEAR_BEST = 1.05


def _integer_ranges(nests: Iterable[Nest], hints: Hints) -> dict[Buffer, tuple[int, bool]]:
    """For each tensor of positions: the extent that its values lie in, and whether they are the ends of groups."""
    found: dict[Buffer, tuple[int, bool]] = {}
    for nest in nests:
        limits = [(node.args[0], node.indices[0].const, False) for node in nest.nodes if node.op == "checked"]
        limits += [(nest.segment.args[0], nest.rows.extent, True)] if nest.segment else []
        limits += [(bound, volume(dot.combined_axes), True) for dot in nest.dots for bound in dot.args[2:]]
        for value, extent, are_ends in limits:
            loads = (node for node in walk([value]) if node.op == "load" and not node.dtype.is_floating_point)
            found |= {load.buffer.storage: (hints(extent), are_ends) for load in loads}
    return found


def scratch_tensors(nests: Iterable[Nest], hints: Hints) -> Callable[[Buffer], torch.Tensor]:
    """Indices are spread over their range, because equal ones would all hit the cache, or collide in atomics."""
    ranges = _integer_ranges(nests, hints)

    @functools.cache
    def tensor(buffer: Buffer) -> torch.Tensor:
        (limit, are_ends), size = ranges.get(buffer, (2, False)), hints(buffer.span)
        if are_ends:
            return (torch.arange(1, size + 1, device=buffer.device) * limit // size).to(buffer.dtype)
        values = torch.empty(size, dtype=torch.float32, device=buffer.device)
        low, high = (0.5, 1.5) if buffer.dtype.is_floating_point else (0, limit)
        return values.uniform_(low, high, generator=torch.Generator(buffer.device)).to(buffer.dtype)

    return tensor


def _microseconds(run: Callable[[], object], flush: torch.Tensor, head_start: int = 2_000_000) -> float:
    """Each run starts with nothing of its own in the cache, as it would among other kernels."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(ROUNDS)]
    run()
    keep_gpu_busy(head_start)  # lets the launches queue up, so that the host's pace is not measured
    for start, stop in events:
        flush.max()  # a write would leave dirty lines, which the timed kernel would have to evict
        start.record()
        run()
        stop.record()
    if events[0][0].query() and head_start < LONGEST_HEAD_START:
        return _microseconds(run, flush, 4 * head_start)
    events[-1][1].synchronize()
    return statistics.median(start.elapsed_time(stop) * 1000 for start, stop in events)


class Built(NamedTuple):
    """A launch that is ready to be timed. Its kernel builds in the background."""

    kernel: Any
    printed: Printed
    programs: Size
    binary: Future[Any]

    def launch(self, tensor: Callable[[Buffer], torch.Tensor], hints: Hints) -> None:
        args = [tensor(a) if isinstance(a, Buffer) else hints(a) if is_size(a) else 1 for a in self.printed.arguments]
        self.kernel.launch(current_stream(torch.cuda.current_device()), (hints(self.programs),), *args)


def built(launch: Launch, hints: Hints, card: Card) -> Built:
    kernel = load_kernel(NAME, (printed := print_kernel(launch)).code)
    kernel.checks_bounds = False  # an index that is computed from scratch values is clamped all the same
    variant = kernel.variant(example_arguments(launch, printed, hints))
    return Built(kernel, printed, launch.programs, kernel.build(variant, card))


def time_runs(runs: Sequence[Callable[[], object]], gpu: Gpu) -> list[float]:
    """Infinite for one whose kernel fails to build or to load."""
    flush, times = torch.zeros(gpu.cache_bytes // 2, device="cuda"), [math.inf] * len(runs)
    for number, run in enumerate(runs):
        with contextlib.suppress(Exception):
            times[number] = _microseconds(run, flush)
    return times


def _time_launches(launches: Sequence[Launch], hints: Hints, gpu: Gpu) -> list[float]:
    tensor, card = scratch_tensors(launches[0].nests, hints), card_of(torch.cuda.current_device())
    return time_runs([functools.partial(built(launch, hints, card).launch, tensor, hints) for launch in launches], gpu)


def _alternatives(launch: Launch, hints: Hints, gpu: Gpu) -> dict[str, Launch]:
    """By their tilings, the launch itself first. Tables, partitions and blocks that each call picks have no others."""
    part = launch.parts[0]
    if not launch.is_alone or launch.if_short or any(type(n) is not int for n in part.tiling[:3]):
        return {}
    found = {"": launch}
    for _, tiling in part.candidates[1:]:
        other = part_of(part.nest, tiling._replace(span=part.tiling.span), hints, gpu, part.candidates)
        if other != part:
            found[str(tiling._replace(span=0))] = with_barrier(replace(launch, parts=(other,)))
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
        sizes = [hints(size) for size in (launch.programs, *printed.arguments) if is_size(size)]
        key = cache.digest(printed.code, sizes, gpu, cache.source_digest())
        if key not in chosen and (stored := cache.read("tuning", key)) is not None:
            chosen[key] = stored.decode()
        if chosen.get(key) not in others:
            with torch.cuda.device(device), unset_fake_temporarily():
                times = dict(zip(others, _time_launches([*others.values()], hints, gpu), strict=True))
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
