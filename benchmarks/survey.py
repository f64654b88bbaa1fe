"""Run many trials in a few long-lived workers, which compile side by side and are timed while the others are paused.

Rows have no first call, since a used worker starts warm, and no wall time, since the profiler stays attached and the
compilers' own subprocesses keep the host busy.
"""

import gc
import time
from collections import Counter, deque
from contextlib import contextmanager
from multiprocessing.connection import wait

import torch

from benchmarks.race import WARM_UP_CALLS
from benchmarks.timing import ON_GPU, device_falls_quiet, kernel_profile
from benchmarks.workers import TIMING_PATIENCE_S, DeviceUser, Worker, dismiss


class Bench(DeviceUser):
    """What a worker holds: one trial at a time."""

    def __init__(self):
        self.trial = None
        self.is_new = True
        self.left_over = 0  # bytes that earlier trials never gave back

    def prepare(self, trial):
        if self.is_new:
            self.is_new = False
            gc.freeze()  # each trial collects garbage, and need not walk through all of torch for that
            if ON_GPU:
                self.start_profiler()
        self.trial, self.left_over = trial, torch.cuda.memory_allocated() if ON_GPU else 0
        fields = trial.prepare()
        del fields["first_s"]
        return fields

    def await_quiet(self):
        return {"quiet": device_falls_quiet(self.touch_device)}

    def time(self):
        if not ON_GPU:
            return {}
        torch.cuda.reset_peak_memory_stats()
        for _ in range(WARM_UP_CALLS):
            self.trial.step()
        peak = torch.cuda.max_memory_allocated() - self.left_over
        return {"peak_mb": peak / 2**20} | kernel_profile(self.trial.step)

    def finish(self):
        self.trial.check_again()
        self.trial = None
        torch.compiler.reset()  # or the next draw of this workload would be compiled for dynamic sizes
        gc.collect()
        if ON_GPU:
            torch._C._cuda_clearCublasWorkspaces()  # so that they count in the peak of every row that needs them
            torch.cuda.empty_cache()


class Job:
    """A trial on its way through a worker. Its stages are "prepare", "ready", "finish" and "done"."""

    def __init__(self, worker, trial, patience_s):
        self.worker, self.trial, self.patience_s = worker, trial, patience_s
        self.row = trial.new_row()
        self.begin("prepare", trial)

    @property
    def is_busy(self):
        return self.stage in ("prepare", "finish")

    def begin(self, stage, *args):
        self.stage, self.deadline = stage, time.monotonic() + self.patience_s
        self.worker.request(stage, *args)

    def record(self, fields):
        self.row |= fields
        if "failed" in fields:  # a fault can leave the CUDA context broken, so this worker gets no other trial
            self.stage = "done"
            self.worker.end("failed")
            dismiss([self.worker])

    def take_reply(self):
        self.stage = "ready" if self.stage == "prepare" else "done"
        self.record(self.worker.reply(self.deadline))

    def ask(self, method):
        return self.worker.call(method, patience_s=min(self.patience_s, TIMING_PATIENCE_S))


def take_replies(jobs):
    """Wait until a busy job has replied, died or run out of time."""
    busy = [job for job in jobs if job.is_busy]
    replied = wait([job.worker.pipe for job in busy], min(job.deadline for job in busy) - time.monotonic())
    for job in busy:
        if job.worker.pipe in replied or job.deadline <= time.monotonic():
            job.take_reply()


@contextmanager
def paused(jobs):
    """The pause does not count against these jobs' patience."""
    start = time.monotonic()
    try:
        for job in jobs:
            job.worker.pause()
        yield
    finally:
        for job in jobs:
            job.worker.resume()
            job.deadline += time.monotonic() - start


def time_ready_jobs(jobs):
    """Time each job that is ready. Returns False, with none timed, if the paused ones keep the device busy."""
    ready, busy = [job for job in jobs if job.stage == "ready"], [job for job in jobs if job.is_busy]
    if not ready:
        return True
    with paused(busy):
        if busy and not ready[0].ask("await_quiet").get("quiet"):
            return False
        for job in ready:
            job.record(job.ask("time"))
    for job in ready:
        if job.stage == "ready":
            job.begin("finish")
    return True


def advance(jobs):
    take_replies(jobs)
    if not time_ready_jobs(jobs):  # a pause does not stop a kernel that hangs, but ending its process does
        while any(job.is_busy for job in jobs):
            take_replies(jobs)
        time_ready_jobs(jobs)


def run_in_pool(context, trials, size, patience_s):
    """Yield each trial with its row, as it is done."""
    waiting, jobs, idle = deque(trials), [], []
    try:
        while waiting or jobs:
            while waiting and len(jobs) < size:
                jobs.append(Job(idle.pop() if idle else Worker(context, Bench()), waiting.popleft(), patience_s))
            advance(jobs)
            for job in [job for job in jobs if job.stage == "done"]:
                jobs.remove(job)
                if not job.worker.ended:
                    idle.append(job.worker)
                yield job.trial, job.row
    finally:
        for job in jobs:
            job.worker.end("interrupted")
        dismiss(idle + [job.worker for job in jobs])


def run_with_retries(context, trials, size, patience_s):
    """Yield rows. A trial that found the device's memory taken runs again at the end, alone."""
    crowded_out = []
    for trial, row in run_in_pool(context, trials, size, patience_s):
        if size > 1 and "out of memory" in row.get("failed", ""):
            crowded_out.append(trial)
        else:
            yield row
    for _, row in run_in_pool(context, crowded_out, 1, patience_s):
        yield row


def run_survey(context, trials, jobs, patience_s):
    """Yield one row for each trial. A workload's rows come together and in order, since they are compared."""
    missing, rows = Counter(trial.label for trial in trials), {}
    for row in run_with_retries(context, trials, jobs, patience_s):
        label = row["workload"]
        rows[label, row["backend"]] = row
        missing[label] -= 1
        if not missing[label]:
            yield from (rows[label, trial.backend] for trial in trials if trial.label == label)
