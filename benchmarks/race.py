"""Run (workload, backend) pairs: each in a process of its own, compiled side by side and timed alone."""

import gc

import torch

from benchmarks.backends import UNCOMPILED, configure_process
from benchmarks.checking import build_seeded, check_against_eager, first_calls, make_step
from benchmarks.timing import ON_GPU, kernel_profile, synchronize, wall_us
from benchmarks.workers import TIMING_PATIENCE_S, DeviceUser, call_together, workers_for
from benchmarks.workloads import WORKLOADS

WARM_UP_CALLS = 4 if ON_GPU else 2


class Trial(DeviceUser):
    """One backend on one workload. Its methods run in a worker, and each returns fields of the result's row."""

    def __init__(self, name, backend, setup, settings, cache, label=None):
        self.name, self.backend, self.setup, self.settings, self.cache = name, backend, setup, settings, cache
        self.label = label or name  # tells apart the draws of one workload

    def new_row(self):
        return {"workload": self.label, "group": WORKLOADS[self.name].group, "backend": self.backend}

    def prepare(self):
        configure_process(self.cache)
        fields = self.compile_and_check()
        gc.collect()
        for _ in range(WARM_UP_CALLS):
            self.step()
        synchronize()
        torch.cuda.empty_cache()
        return fields

    def compile_and_check(self):
        build = WORKLOADS[self.name].build
        work = self.work = build_seeded(build, self.setup)
        if self.backend in UNCOMPILED:
            fn = work.native if self.backend == "native" else work.fn
        else:
            fn = self.settings.compile(work.fn, self.backend)
        self.step = make_step(work, fn)
        outcome = first_calls(work, self.step)
        fields = {"first_s": outcome.first_s, "floor_bytes": work.floor_bytes}
        if self.backend not in UNCOMPILED:
            fields["error"] = check_against_eager(outcome, build, self.setup)
        return fields

    def time_wall(self):
        if not ON_GPU:
            return {"wall_us": wall_us(self.step)}
        torch.cuda.reset_peak_memory_stats()
        elapsed = wall_us(self.step)
        peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        return {"wall_us": elapsed, "peak_mb": peak / 2**20, "reserved_mb": reserved / 2**20}

    def time_kernels(self):
        return kernel_profile(self.step)

    def check_again(self):
        """A first call is never replayed from a CUDA graph. This comes last, as it changes what the allocator holds."""
        may_replay = ":" in self.backend or (self.backend == "fusegen" and self.settings.options)
        if may_replay and not self.work.state:  # one with state has been checked over three calls
            outcome = first_calls(self.work, self.step)
            check_against_eager(outcome, WORKLOADS[self.name].build, self.setup)
            torch.cuda.empty_cache()


def run_batch(context, trials, patience_s):
    """One row for each trial."""
    rows = [trial.new_row() for trial in trials]
    with workers_for(context, trials) as workers:

        def record(worker, row, fields):
            row.update(fields)
            if "failed" in row:
                worker.end("failed")

        def one_at_a_time(method):
            for worker, row in zip(workers, rows):
                if "failed" not in row:
                    record(worker, row, worker.call(method))

        for worker, row, fields in zip(workers, rows, call_together(workers, "prepare", patience_s)):
            record(worker, row, fields)
        one_at_a_time("time_wall")
        if ON_GPU:
            call_together(workers, "start_profiler", TIMING_PATIENCE_S)
            one_at_a_time("time_kernels")
        one_at_a_time("check_again")
    return rows


def run_race(context, trials, jobs, patience_s):
    """Yield one row for each trial."""
    for start in range(0, len(trials), jobs):
        yield from run_batch(context, trials[start : start + jobs], patience_s)
