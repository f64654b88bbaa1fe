"""Compiles Triton kernels, several at a time."""

import contextlib
import functools
import marshal
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fusegen.runtime import cache
from fusegen.runtime.formats import E4M3_OVERFLOWS_TO_NAN
from fusegen.runtime.triton import worker
from fusegen.runtime.triton.driver import Binary
from fusegen.runtime.triton.worker import Card, Compiled, Variant

NO_LINES = "TRITON_DISABLE_LINE_INFO"  # a profiler's source lines add a tenth to a build, so workers leave them out
PATIENCE_SECONDS = 0.5  # about as long as a worker takes to start


class SharedLock:
    """A readers-writer lock. Builds share it, and the interpreter, which patches Triton's globals, holds it alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.RLock())
        self._sharers = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._sharers += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._sharers)
            yield


TRITON_LOCK = SharedLock()


@functools.cache
def card_of(device_index: int) -> Card:
    facts = torch.cuda.get_device_properties(device_index)
    if torch.version.hip:
        return Card("hip", facts.gcnArchName.partition(":")[0], facts.warp_size)
    return Card("cuda", facts.major * 10 + facts.minor, 32)


def compile_variant(function: Any, variant: Variant, card: Card) -> Compiled:
    """In this process. It needs no GPU."""
    with TRITON_LOCK.shared():
        return worker.run_stages(function, variant, card)


# A child that is forked during Popen inherits one of its pipes, and Popen then waits until that child has ended.
_STARTING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_STARTING.acquire, after_in_parent=_STARTING.release, after_in_child=_STARTING.release)


class _Workers:
    """Processes that build kernels. Each leaves when it has been idle for a while, or when this process ends."""

    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self.idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def running(self) -> int:
        return sum(process.poll() is None for process in self.processes)

    def start(self, count: int) -> None:
        """Until so many are running."""
        command = [sys.executable, "-P", worker.__file__, str(E4M3_OVERFLOWS_TO_NAN)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        environment = {NO_LINES: "1", **os.environ}
        with _STARTING, contextlib.suppress(OSError):
            self.processes = [process for process in self.processes if process.poll() is None]
            for _ in range(min(count, _cores() - 1) - len(self.processes)):
                self.processes.append(subprocess.Popen(command, **pipes, env=environment, start_new_session=True))
                self.idle.put(self.processes[-1])

    def _take(self) -> Any:
        """An idle one, or None if none is running. A build that has to wait adds one."""
        while self.running():
            try:
                if (process := self.idle.get(timeout=PATIENCE_SECONDS)).poll() is None:
                    return process
            except queue.Empty:
                with _STARTING:
                    self.start(self.running() + 1)
        return None

    def build(self, request: tuple[Any, ...]) -> tuple[str, bytes, int, int] | None:
        """None if there is no worker, or if it failed. Building in this process then shows the error."""
        if not (process := self._take()):
            return None
        try:
            process.stdin.write(pickle.dumps(request))
            process.stdin.flush()
            reply = pickle.load(process.stdout)
        except BaseException as error:
            process.kill()
            if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                return None
            raise
        self.idle.put(process)
        return reply


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)


workers = functools.cache(_Workers)


def runnable(function: Any, variant: Variant, card: Card, source: str) -> Any:
    """A Binary for NVIDIA's driver, from the cache if it is there. Other cards get a kernel with Triton's launcher."""
    import triton

    if card.backend != "cuda":
        with TRITON_LOCK.shared():
            return triton.compile(*worker.triton_inputs(function, variant, card))
    versions = triton.__version__, torch.__version__, cache.source_digest()
    key = cache.digest(source, variant, card, *versions, os.environ.get(NO_LINES))

    def build() -> bytes:
        request = function.fn.__code__.co_filename, source, function.__name__, tuple(variant), tuple(card)
        built = workers().build(request) or compile_variant(function, variant, card).binary()
        return marshal.dumps((*built, card.warp_size * variant.warps))

    return Binary(*marshal.loads(cache.read_or_build("kernels", key, build)))


def shared_bytes_of(built: Any) -> int:
    """Of what `runnable` gives."""
    return built.shared_bytes if isinstance(built, Binary) else built.metadata.shared


@functools.cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_cores(), thread_name_prefix="fusegen-build")


worker.after_fork(pool.cache_clear)
worker.after_fork(workers.cache_clear)
