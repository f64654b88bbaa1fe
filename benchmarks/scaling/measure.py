"""The graphs that are scaled, and the measurement of one compile."""

import time
import tracemalloc

import torch

from benchmarks.backends import configure_process
from benchmarks.checking import build_seeded, check_against_eager, first_calls, make_step
from benchmarks.timing import DEVICE
from benchmarks.workload import Setup, Workload

WARM_UP_SIZE = 4


def chain(on, ops):
    """Pointwise ops, each on the last one's result. The chain is a contraction, so rounding errors do not grow."""

    def fn(x, y):
        for _ in range(ops // 4):
            x = (x.sin() * 0.5 + y).tanh()
        return x

    return Workload(fn, tuple(on.randn(8, 128, dtype=torch.float32) for _ in range(2)))


def cat(on, count):
    """One concatenation of tensors of several widths."""
    return Workload(lambda xs: torch.cat(xs, 1), ([on.randn(4, 8 + i % 5, dtype=torch.float32) for i in range(count)],))


GRAPHS = {"chain": chain, "cat": cat}


class Compile:
    """One compile of one graph, in a worker. Tracing allocations is slow, so a compile measures time or memory."""

    def __init__(self, graph, size, backend, options, cache, *, trace_memory):
        self.graph, self.size, self.backend, self.options, self.cache = graph, size, backend, options, cache
        self.trace_memory = trace_memory

    def measure(self):
        configure_process(self.cache)
        self.compile_and_run(WARM_UP_SIZE)
        torch._dynamo.reset()
        return self.compile_and_run(self.size)

    def compile_and_run(self, size):
        inner = torch._dynamo.lookup_backend(self.backend)
        keywords = {"options": self.options} if self.options and self.backend == "fusegen" else {}
        fields = {}

        def measured_backend(graph_module, example_inputs):
            if self.trace_memory:
                tracemalloc.start()
            start = time.perf_counter()
            compiled = inner(graph_module, example_inputs, **keywords)
            if self.trace_memory:
                fields["backend_mb"] = tracemalloc.get_traced_memory()[1] / 2**20
                tracemalloc.stop()
            else:
                fields["backend_s"] = time.perf_counter() - start
            return compiled

        def build(on):
            return GRAPHS[self.graph](on, size)

        setup = Setup(DEVICE)
        work = build_seeded(build, setup)
        compiled = torch.compile(work.fn, backend=measured_backend, fullgraph=True, dynamic=False)
        outcome = first_calls(work, make_step(work, compiled))
        fields["error"] = check_against_eager(outcome, build, setup)
        return fields if self.trace_memory else fields | {"first_s": outcome.first_s}
