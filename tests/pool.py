"""Worker processes that may crash, hang or lose their GPU without ending the run."""

import collections
import functools
import gc
import multiprocessing
import multiprocessing.connection
import os
import time

import torch


def is_poisoned(device):
    """After a device-side fault, every later CUDA call in the process fails."""
    try:
        torch.zeros(1, device=device).item()
    except Exception:
        return True
    return False


def _serve(connection, judge, prepare, device):
    torch.set_num_threads(1)
    prepare()
    gc.freeze()  # collections would otherwise walk all that has been imported, again and again
    while connection in multiprocessing.connection.wait([connection, multiprocessing.parent_process().sentinel]):
        outcome = judge(connection.recv(), lambda outcome: connection.send(("if it dies", outcome)))
        must_end = is_poisoned(device)
        connection.send(("last" if must_end else "done", outcome))
        if must_end:
            return


@functools.cache
def _context(device):
    """Forking saves each worker the imports, but works only if none of them has started CUDA."""
    fork = multiprocessing.get_context("fork")
    probe = fork.Process(target=lambda: os._exit(is_poisoned(device)))
    probe.start()
    probe.join()
    if probe.exitcode:
        print("Forked workers cannot use the device, so each starts afresh.", flush=True)
    return multiprocessing.get_context("spawn") if probe.exitcode else fork


class _Worker:
    def __init__(self, context, settings):
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, *settings), daemon=True)
        self.process.start()
        theirs.close()
        self.is_usable = True

    def begin(self, case):
        self.case, self.started, self.if_it_dies = case, time.monotonic(), {"verdict": "skipped"}
        self.connection.send(case)

    def end(self):
        self.is_usable = False
        self.process.kill()
        self.process.join()
        self.connection.close()

    def poll(self, timeout):
        """The outcome of its case, once there is one."""
        try:
            while self.connection.poll():
                kind, outcome = self.connection.recv()
                if kind == "last":
                    self.end()
                if kind != "if it dies":
                    return outcome
                self.if_it_dies = outcome
        except (EOFError, OSError):
            self.end()
            return {"detail": f"the process died with status {self.process.exitcode}"} | self.if_it_dies
        if time.monotonic() - self.started < timeout:
            return None
        self.end()
        return {"detail": f"no answer in {timeout} s"} | self.if_it_dies


def run_cases(cases, judge, prepare, *, device, jobs, timeout, deadline):
    """Yields each case with its outcome, a dict, as it ends. Cases still running at the deadline are dropped.

    A worker calls `prepare()` once. `judge(case, announce)` may announce what the outcome is if it dies from then on.
    """
    context, pending, busy, idle = _context(device), collections.deque(cases), [], []
    try:
        while (pending or busy) and time.monotonic() < deadline:
            while pending and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(context, (judge, prepare, device)))
                busy[-1].begin(pending.popleft())
            multiprocessing.connection.wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if outcome := worker.poll(timeout):
                    busy.remove(worker)
                    idle += [worker] * worker.is_usable
                    yield worker.case, outcome | {"seconds": round(time.monotonic() - worker.started, 2)}
    finally:
        for worker in busy + idle:
            worker.end()
