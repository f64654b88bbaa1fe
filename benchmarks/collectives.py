"""How much communication the scheduler hides, in a Llama layer whose weights are sharded over the ranks.

    python -m benchmarks.collectives gloo        # times a step over gloo on this machine, with and without overlap
    python -m benchmarks.collectives simulated   # what the link model predicts for eight H100s; nothing runs

The layer gathers each weight before it uses it, and reduce-scatters each gradient, inside the graph.
The run with overlap also has buckets, which join the two norms' collectives; `--no-buckets` gives the default options.
"""

import argparse
import statistics
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F

from fusegen.backend import compile_graph
from fusegen.debug.exchanges import exchanges_of
from fusegen.scheduler.collectives.order import Memory


class Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, shard):
        return collectives.wait_tensor(collectives.all_gather_tensor(shard, 0, dist.group.WORLD))

    @staticmethod
    def backward(ctx, grad):
        return collectives.wait_tensor(collectives.reduce_scatter_tensor(grad, "sum", 0, dist.group.WORLD))


def layer(x, shards):
    def normed(x, name):
        return F.rms_norm(x, x.shape[-1:], Gathered.apply(shards[name]))

    def linear(x, name):
        return F.linear(x, Gathered.apply(shards[name]))

    h = normed(x, "norm")
    heads = [linear(h, name).unflatten(-1, (-1, 128)).transpose(1, 2) for name in ("query", "key", "value")]
    x = x + linear(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2), "out")
    h = normed(x, "later_norm")
    return x + linear(F.silu(linear(h, "gate")) * linear(h, "up"), "down")


def inputs(batch, length, width, hidden, make):
    shapes = dict.fromkeys(("norm", "later_norm"), (width,))
    shapes |= dict.fromkeys(("query", "key", "value", "out"), (width, width))
    shapes |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    shards = {name: make(rows // dist.get_world_size(), *rest) for name, (rows, *rest) in shapes.items()}
    return make(batch, length, width), shards


def step(compiled, x, shards):
    y = compiled(x, shards)
    torch.autograd.grad(y, [x, *shards.values()], y.detach())


def _time_rank(rank, count, store, compared):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=count, rank=rank)
    args = inputs(1, 256, 1024, 2816, lambda *shape: (torch.randn(shape) / 32).requires_grad_())
    compiled = [torch.compile(layer, backend="fusegen", options=options) for options in compared]
    times = [], []
    for _ in range(17):  # in turns, so that both meet the same noise
        for fn, taken in zip(compiled, times):
            dist.barrier()
            start = time.perf_counter()
            step(fn, *args)
            taken.append(time.perf_counter() - start)
    if rank == 0:
        without, with_it = (1000 * statistics.median(taken[2:]) for taken in times)
        print(f"{count} ranks over gloo: a step takes {without:.0f} ms without overlap, and {with_it:.0f} ms with it")
    dist.destroy_process_group()


def _uninitialised(graph):
    """Stands in for a compiled graph."""
    examples = torch.fx.map_arg(graph.graph.output_node().args[0], lambda node: node.meta["val"])
    return lambda _: [x if x is None else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in examples]


def compiled_graphs(fn, args, **options):
    """Of its forward and backward graphs, planned for an H100."""
    graphs = []

    def backend(graph, examples):
        return compile_graph(graph, examples, options={"target": "sm_90", **options}, observer=graphs.append)

    torch.compiler.reset()
    with mock.patch("fusegen.runtime.artifact.Artifact.load", lambda _: _uninitialised(graphs[-1].graph)):
        step(torch.compile(fn, backend=backend, fullgraph=True), *args)
    return graphs


def predictions(**options):
    """For a layer of a 7B Llama with 8,192 tokens on each of eight ranks: the microseconds on the link, those of them
    that have independent work beside them, those that are hidden, and the peak of memory in bytes."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), world_size=8, rank=0)
    try:
        args = inputs(2, 4096, 4096, 11008, lambda *shape: torch.empty(shape, dtype=torch.bfloat16, requires_grad=True))
        found = compiled_graphs(layer, args, **options)
    finally:
        dist.destroy_process_group()
    exchanges = [exchange for stages in found for exchange in exchanges_of(stages)]
    return (
        sum(each.on_the_link for each in exchanges),
        sum(min(each.on_the_link, each.independent) for each in exchanges),
        sum(each.on_the_link - each.exposed for each in exchanges),
        max(Memory(stages.schedule.program).live.max() for stages in found),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=("gloo", "simulated"))
    parser.add_argument("--ranks", type=int, default=2, help="over gloo")
    parser.add_argument("--buckets", action=argparse.BooleanOptionalAction, default=True, help="beside the overlap")
    args = parser.parse_args()
    compared = {"overlap_collectives": False}, {"overlap_collectives": True, "bucket_collectives": args.buckets}
    if args.kind == "gloo":
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_time_rank, (args.ranks, f"{folder}/store", compared), args.ranks)
        return
    for label, options in zip(("without", "with"), compared):
        total, hideable, hidden, peak = predictions(**options)
        print(
            f"simulated, {label} overlap: {total:.0f} us on the link, {hideable:.0f} us with "
            f"independent work beside it, {hidden / hideable:.0%} of that hidden, a peak of {peak / 2**20:.0f} MB"
        )


if __name__ == "__main__":
    main()
