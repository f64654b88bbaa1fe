"""Run the sweep: each worker compiles and checks many points, and then one point at a time is timed."""

import os
import time
import types

import torch

from benchmarks.backends import configure_process
from benchmarks.checking import build_seeded, check_against_eager, first_calls, make_step
from benchmarks.timing import ON_GPU, kernel_profile, synchronize, wall_us
from benchmarks.workers import TIMING_PATIENCE_S, DeviceUser, call_together, workers_for

QUEUED_PER_WORKER = 64


def with_own_code(fn):
    """A copy of `fn` that Dynamo treats as a new function, so points share no compiled code and no recompile limit."""
    return types.FunctionType(fn.__code__.replace(), fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)


class Station(DeviceUser):
    """A worker's compiled functions. Inputs are rebuilt for timing, since all points' inputs would fill the GPU."""

    def __init__(self, setup, settings, cache):
        self.setup, self.settings, self.cache = setup, settings, cache
        self.functions = {}

    def configure(self):
        configure_process(self.cache)

    def prepare(self, point, backend):
        try:
            return self.compile_and_check(point, backend)
        finally:
            torch.cuda.empty_cache()

    def compile_and_check(self, point, backend):
        work = build_seeded(point.build, self.setup)
        fn = work.fn if backend == "eager" else self.settings.compile(with_own_code(work.fn), backend)
        self.functions[point, backend] = fn
        outcome = first_calls(work, make_step(work, fn))
        fields = {"first_s": outcome.first_s, "floor_bytes": work.floor_bytes}
        if backend != "eager":
            fields["error"] = check_against_eager(outcome, point.build, self.setup)
        return fields

    def time(self, point, backend):
        try:
            return self.warm_up_and_time(point, backend)
        finally:
            torch.cuda.empty_cache()

    def warm_up_and_time(self, point, backend):
        step = make_step(build_seeded(point.build, self.setup), self.functions[point, backend])
        if not ON_GPU:
            return {"wall_us": wall_us(step)}
        for _ in range(4):
            step()
        synchronize()
        return kernel_profile(step)


def prepare_all(tasks, window, patience_s):
    """Each task's reply. Only `window` requests are outstanding, or full pipes would block both sides."""
    replies = []
    for start in range(0, len(tasks), window):
        batch = tasks[start : start + window]
        for worker, point, backend in batch:
            worker.request("prepare", point, backend)
        replies += [worker.reply(time.monotonic() + patience_s) for worker, _, _ in batch]
    return replies


def run_points(context, points, backends, *, setup, settings, cache, jobs, patience_s):
    """Yield one row for each point and backend."""
    stations = [Station(setup, settings, os.path.join(cache, "sweep")) for _ in range(min(jobs, len(points)))]
    with workers_for(context, stations) as workers:
        call_together(workers, "configure", patience_s)
        tasks = [(workers[i % len(workers)], point, backend) for i, point in enumerate(points) for backend in backends]
        prepared = prepare_all(tasks, QUEUED_PER_WORKER * len(workers), patience_s)
        if ON_GPU:
            call_together(workers, "start_profiler", TIMING_PATIENCE_S)
        for (worker, point, backend), fields in zip(tasks, prepared):
            if "failed" not in fields:
                fields |= worker.call("time", point, backend)
            names = {"workload": point.name, "group": point.family, "backend": backend}
            yield names | {"width": point.width, "dtype": point.dtype} | fields
