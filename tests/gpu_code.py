"""Plan a function for a GPU and compile its kernels, with no GPU and without running anything."""

import contextlib
import re
from typing import NamedTuple
from unittest import mock

import torch

from fusegen.backend import compile_graph
from fusegen.runtime.loader import load_wrapper
from fusegen.runtime.triton.building import Card, compile_variant, pool
from fusegen.scheduler.cost.counts import traffic
from fusegen.scheduler.plans import Launch
from fusegen.scheduler.tiling import ranking
from fusegen.scheduler.tiling.proposals import proposals

CARDS = {"sm_90": Card("cuda", 90, 32), "gfx942": Card("hip", "gfx942", 64)}


class Planned(NamedTuple):
    graphs: list
    target: str

    @property
    def launches(self):
        """Where a call chooses between two plans, the one for the example's sizes."""
        steps = ((step, stages.program.hints) for stages in self.graphs for step in stages.schedule.steps)
        return [step.at(hints) for step, hints in steps if isinstance(step, Launch)]

    @property
    def moved_bytes(self):
        hints = self.graphs[0].program.hints
        return sum(traffic(nest, hints) for launch in self.launches for nest in launch.nests)

    def binaries(self):
        """Triton's compiled kernels, by name."""
        builds = {}
        for stages in self.graphs:
            kernels = load_wrapper(stages.generated.files, stages.program.constants).kernels.loaded
            for name, _, arguments in stages.generated.expected:
                kernel = kernels[name]
                builds[f"{stages.role} {name}"] = pool().submit(
                    compile_variant, kernel.function, kernel.variant(arguments), CARDS[self.target]
                )
        return {name: build.result() for name, build in builds.items()}


def plan(fn, *args, target="sm_90", dynamic=None, backward=False, runs=True, **options):
    """The arguments may be uninitialised: no kernel runs. Unless `runs`, no library call does either."""
    graphs, options = [], {"target": target, "cpu_target": "interpreter", **options}

    def backend(graph, inputs):
        compiled = compile_graph(graph, inputs, options=options, observer=graphs.append)
        return compiled if runs else lambda *_: [None] * len(graph.graph.output_node().args[0])

    with mock.patch("fusegen.runtime.triton.interpreter.interpret"):
        result = torch.compile(fn, backend=backend, dynamic=dynamic)(*args)
        if backward:
            result.backward()
    return Planned(graphs, target)


def with_gpu_passes():
    """The graph passes that are only for a GPU then run for any device and target."""
    return mock.patch("fusegen.backend.plans_for_gpu", return_value=True)


@contextlib.contextmanager
def with_tilings(choose):
    """`choose` turns the list of a nest's proposed tilings into those that are ranked. No cache keeps the plans."""
    ranking._proposed.cache_clear()
    with (
        mock.patch.object(ranking, "proposals", lambda *args: choose(list(proposals(*args)))),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
    ranking._proposed.cache_clear()


def memory_accesses(binary, width=16):
    """(at least `width` bytes, narrower) global loads and stores in the PTX."""
    accesses = re.findall(r"\b(?:ld|st)\.global\S*|cp\.async\S+ \[[^;]*0x10", binary.asm["ptx"])
    vector = r"\.(v4\.b32|v2\.b64)|cp\.async" + r"|\.v2\.b32" * (width == 8)
    wide = sum(bool(re.search(vector, access)) for access in accesses)
    return wide, len(accesses) - wide
