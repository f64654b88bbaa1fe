"""Worker processes that may crash, hang or lose their GPU without ending the run."""

import collections
import gc
import logging
import multiprocessing
import multiprocessing.connection
import os
import time
import warnings

import torch

from tests.opinfo import catalog
from tests.opinfo.judge import is_poisoned, judge


def _serve(connection, device, seed, verbose):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    if not verbose:
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)
    catalog.entries()
    gc.freeze()  # collections would otherwise walk the whole database, again and again
    while connection in multiprocessing.connection.wait([connection, multiprocessing.parent_process().sentinel]):
        outcome = judge(connection.recv(), device, seed, lambda o: connection.send(("if it dies", o)), verbose)
        must_end = is_poisoned(device)
        connection.send(("last" if must_end else "done", outcome))
        if must_end:
            return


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


def run_cases(cases, *, device, seed, jobs, timeout, deadline, verbose=False):
    """Yield a record for each case as it ends. Cases still running at the deadline are dropped."""
    context, pending, busy, idle = _context(device), collections.deque(cases), [], []
    try:
        while (pending or busy) and time.monotonic() < deadline:
            while pending and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(context, (device, seed, verbose)))
                busy[-1].begin(pending.popleft())
            multiprocessing.connection.wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if outcome := worker.poll(timeout):
                    busy.remove(worker)
                    idle += [worker] * worker.is_usable
                    yield worker.case._asdict() | outcome | {"seconds": round(time.monotonic() - worker.started, 2)}
    finally:
        for worker in busy + idle:
            worker.end()
