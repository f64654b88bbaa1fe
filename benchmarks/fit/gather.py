"""Plans programs for an H200, with no GPU, and keeps some of the nests that the cost model was asked about."""

import contextlib
import random
from unittest import mock

import torch

from benchmarks.fit.records import CARDS, Case
from fusegen.backend import compile_graph
from fusegen.ir.expr import TRUE, WALKS, apply, const, node, value_of, walk
from fusegen.ir.index import index_of, volume
from fusegen.ir.kernel.values import as_load
from fusegen.ir.program import Call
from fusegen.ir.sizes import Hints
from fusegen.scheduler.kernels.attention import ranges_of
from fusegen.scheduler.placement import offers
from fusegen.scheduler.target import TARGETS
from fusegen.scheduler.tiling import ranking
from fusegen.scheduler.tiling.product_nests import product_nests
from fusegen.scheduler.tiling.proposals import proposals
from fusegen.scheduler.weights.packing import unpacks

MOST_NESTS, MOST_SHARED, MOST_CALLS = 10, 4, 4  # of one program
# Of these programs only the products are kept.
ONLY_PRODUCTS = ("any_convolution", "network_layer", "tf32_convolution", "float32_product", "summed_epilogue")
ONLY_CALLS = ("narrow_group_layer", "large_window_layer", "few_volumes_layer")


class _Planned(BaseException):
    """Raised in place of running the first graph."""


def _plan(workload, options):
    graphs, jobs, ranked = [], {}, ranking._ranked

    def noted(job, *args):
        jobs.setdefault(job, job.nest)
        return ranked(job, *args)

    def stop(*_):
        raise _Planned

    def backend(graph, inputs):
        compile_graph(graph, inputs, options={"target": "sm_90", **options}, observer=graphs.append)
        return stop

    torch._dynamo.reset()
    with (
        mock.patch.dict(TARGETS, sm_90=CARDS["H200"]),
        mock.patch.object(ranking, "_ranked", noted),
        mock.patch.object(offers, "ROUNDS", (offers._Placer.generate_alone,) * bool(options) + offers.ROUNDS),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        contextlib.suppress(_Planned),
    ):
        torch.compile(workload.fn, backend=backend, dynamic=False)(*workload.args)
    return graphs, jobs


def _calls(graphs, hints):
    found = {}
    for call in (op for stages in graphs for op in stages.program.operations if isinstance(op, Call) and op.as_loop):
        for nest in product_nests(call.as_loop, hints)[:1]:
            found[ranking._job(nest, hints)] = nest, (call.function, call.args, tuple(call.kwargs.items()))
    return [*found.values()]


def _can_be_timed(nest):
    """Scratch tensors cannot stand in for sorted positions."""
    return not (nest.merges and nest.is_unrolled) and bool(proposals(nest, Hints({}), CARDS["H200"]))


def _without_loaded_ranges(nest):
    """Nor for a mask's ranges. Those that move with the row become causal, and others whole, as the model assumes."""

    def ranged(old):
        if old.op not in WALKS or not any(each.op == "load" for each in walk(ranges_of(old))):
            return None
        length, moves = volume(old.combined_axes), any(nest.rows in each.axes for each in ranges_of(old))
        stop = apply("minimum", value_of(index_of(nest.rows) + 1), length) if moves else value_of(length)
        ranges = const(0, torch.int32), stop.to(torch.int32), TRUE
        return node(old.op, old.dtype, (*old.args[: WALKS[old.op]], *ranges), old.indices, old.data)

    return nest.rewritten(ranged)


def _is_direct(nest):
    return all(as_load(operand) for dot in nest.dots for operand in dot.args[:2])


def _has_whole_vectors(nest):
    return all(as_load(dot.args[0]).indices[0].is_contiguous_along(*dot.combined_axes) for dot in nest.dots)


def _in_tf32(old):
    return node("dot", old.dtype, old.args, old.indices, "tf32") if old.op == "dot" else None


def cases_of(name, workload, is_generated, seen):
    """`seen` has the structures of earlier programs' nests, which are not taken again."""
    graphs, jobs = _plan(workload, {"products": "generated", "attention": "generated"} if is_generated else {})
    is_static = not any(stages.program.hints.values for stages in graphs)
    nests = [
        (_without_loaded_ranges(nest), None)
        for job, nest in jobs.items()
        if job not in seen and is_static and _can_be_timed(nest)
    ]
    seen.update(jobs)
    draw = random.Random(name)
    if name.startswith(ONLY_PRODUCTS):
        nests = [(nest, call) for nest, call in nests if nest.dots and (_is_direct(nest) or draw.random() < 0.25)]
    if name.startswith(("thin_convolution", "shared_window")):
        nests = [(nest, call) for nest, call in nests if nest.dots and _is_direct(nest)]
    if name.startswith("shared_window"):
        nests = [(nest, call) for nest, call in nests if _has_whole_vectors(nest)]
        nests = [each for each in nests if each[0].dots[1:]] + [each for each in nests if not each[0].dots[1:]][:1]
        nests = nests[-MOST_SHARED:]
    if name.startswith("quantised_rows"):
        nests = [(nest, call) for nest, call in nests if nest.dots and unpacks(nest)]
    nests = [] if name.startswith(ONLY_CALLS) else nests
    calls = _calls(graphs, Hints({})) if is_static else []
    chosen = draw.sample(nests, min(len(nests), MOST_NESTS)) + draw.sample(calls, min(len(calls), MOST_CALLS))
    if name.startswith("tf32"):  # on CPU tensors, products are never lowered so
        chosen = [(nest.rewritten(_in_tf32), call) for nest, call in chosen]
    return [Case(name, number, *each) for number, each in enumerate(chosen)]
