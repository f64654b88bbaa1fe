"""Worker processes. Each holds one object and runs its methods on request, so the parent decides who uses the GPU."""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import time
import traceback
from contextlib import contextmanager, suppress

import torch

from benchmarks.timing import DEVICE, ON_GPU, start_profiler

TIMING_PATIENCE_S = 60 if ON_GPU else 240
EXIT_PATIENCE_S = 1


def failure():
    """The reply that reports the exception being handled."""
    return {"failed": traceback.format_exc()[-3000:]}


def serve(pipe, target):
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            return
        try:
            reply = getattr(target, method)(*args) or {}
        except Exception:
            reply = failure()
        pipe.send(reply)


class Worker:
    """A process that holds a copy of `target`. Every reply is a dict, which has the key "failed" after a fault."""

    def __init__(self, context, target):
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, target))
        self.process.start()
        theirs.close()
        self.ended = None  # why the process is gone

    def request(self, method, *args):
        if not self.ended:
            try:
                self.pipe.send((method, args))
            except OSError:
                self.end("the process died")

    def reply(self, deadline):
        if not self.ended:
            try:
                if self.pipe.poll(max(0, deadline - time.monotonic())):
                    return self.pipe.recv()
                self.end("out of time")
            except (EOFError, OSError):
                self.end("the process died")
        return {"failed": self.ended}

    def call(self, method, *args, patience_s=TIMING_PATIENCE_S):
        self.request(method, *args)
        return self.reply(time.monotonic() + patience_s)

    def pause(self):
        """Kernels that it has queued still run, and so do its subprocesses."""
        self.send_signal(signal.SIGSTOP)

    def resume(self):
        self.send_signal(signal.SIGCONT)

    def send_signal(self, number):
        if self.process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def end(self, reason):
        self.ended = self.ended or reason
        self.process.kill()


def call_together(workers, method, patience_s):
    for worker in workers:
        worker.request(method)
    deadline = time.monotonic() + patience_s
    return [worker.reply(deadline) for worker in workers]


def dismiss(workers):
    """Return once these processes are gone, and with them their kernels and their memory on the device."""
    for worker in workers:
        worker.pipe.close()
    deadline = time.monotonic() + EXIT_PATIENCE_S
    for worker in workers:
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.end("finished")
    for worker in workers:
        worker.process.join(TIMING_PATIENCE_S)


@contextmanager
def workers_for(context, targets):
    workers = []
    try:
        for target in targets:
            workers.append(Worker(context, target))
        yield workers
    finally:
        dismiss(workers)


class DeviceUser:
    """Requests that any worker's object can answer."""

    def touch_device(self):
        torch.zeros(1, device=DEVICE).item()

    def start_profiler(self):
        start_profiler()


def start_fork_server(imports=()):
    """Begin importing torch and `imports` in the process that workers are forked from. Returns at once.

    No compiler is imported ahead, since that is part of what a first call costs.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", *imports])
    if imports:
        # Libraries call torch.cuda.is_available() as they load. Asked through NVML, it leaves forking possible.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    multiprocessing.forkserver.ensure_running()
    return context


def usable_context(context):
    """`context`, unless an import broke its server or initialised CUDA there: then one that starts workers afresh."""
    try:
        with workers_for(context, [DeviceUser()]) as (worker,):
            if "failed" not in worker.call("touch_device"):
                return context
    except (EOFError, OSError):
        pass
    print("Forked workers cannot use the device, so each worker imports its own libraries.", file=sys.stderr)
    return multiprocessing.get_context("spawn")
