"""One rank of the distributed tests: `python -m tests.features.rank LIBRARY STORE_FILE WORLD_SIZE RANK`."""

import contextlib
import copy
import datetime
import functools
import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from fusegen import runtime
from fusegen.backend import compile_graph
from fusegen.debug.exchanges import exchanges_of
from fusegen.runtime.cuda_graphs import segments
from tests.compare import assert_matches_eager

GRAPHS = []


def backend(graph, inputs, **options):
    return compile_graph(graph, inputs, options=options, observer=GRAPHS.append)


bucketing = functools.partial(backend, bucket_collectives=True)


def starts(stages):
    return [exchange.start for exchange in exchanges_of(stages)]


def functional_collectives(device):
    world = dist.group.WORLD

    def fn(x):
        total = collectives.all_reduce(x.t() * 2, "sum", world)
        gathered = collectives.all_gather_tensor(x + 1, 0, world)
        scattered = collectives.reduce_scatter_tensor(gathered * 3, "sum", 0, world)
        swapped = collectives.all_to_all_single(x - 1, None, None, world)
        first, second = collectives.all_reduce_coalesced([x * 4, x[0] + 5], "max", world)
        return (total + 1).contiguous(), gathered.softmax(0), scattered + swapped, first * second

    assert_matches_eager(fn, lambda: (torch.arange(12.0, device=device).view(4, 3) + dist.get_rank(),), backend=backend)


def collectives_in_place(device):
    def fn(x):
        y = x * 2
        dist.all_reduce(y)
        dist.all_reduce(x)
        return x + y

    assert_matches_eager(fn, lambda: (torch.arange(6.0, device=device) + dist.get_rank(),), backend=backend)


def inputs_in_flight(device):
    """The last kernel to read `y` could write its result there, while the collective may still be reading it."""

    def fn(x):
        y = x * 2
        gathered = collectives.all_gather_tensor(y, 0, dist.group.WORLD)
        return (y + 1) @ x, gathered + 1

    assert_matches_eager(fn, lambda: (torch.ones(600, 600, device=device) * dist.get_rank(),), backend=backend)
    steps = GRAPHS[-1].schedule.steps
    start, wait = (n for n, step in enumerate(steps) if "c10d" in getattr(step, "name", ""))
    (sent,) = steps[start].reads
    assert not any(sent in (getattr(step, "reuses", None), *getattr(step, "buffers", ())) for step in steps[:wait])


class Stack(nn.Module):
    """Under DDP, Dynamo would skip an nn.Sequential, all of whose code is PyTorch's."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def twin_models(device):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.LayerNorm(16)) for _ in range(2)]
    model = Stack(blocks).to(device)
    return model, copy.deepcopy(model)


def assert_trains_alike(model, reference, device, shares_batch=False):
    """Each rank has a part of the batch, and the reference has all of it."""
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, foreach=False) for m in (model, reference)]
    for _ in range(3):
        batch = torch.randn(dist.get_world_size(), 4, 16).to(device)
        for m, x, optimizer in zip(
            (model, reference), (batch if shares_batch else batch[dist.get_rank()], batch), optimizers
        ):
            optimizer.zero_grad()
            m(x).sin().mean().backward()
            optimizer.step()
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(got.full_tensor() if isinstance(got, DTensor) else got, want)


def ddp(device):
    model, reference = twin_models(device)
    # With buckets this small, Dynamo splits the graph so that communication overlaps the backward pass.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1024
    model = DistributedDataParallel(model, bucket_cap_mb=0.002)
    assert_trains_alike(torch.compile(model, backend=backend), reference, device)
    assert sum(stages.role == "backward" for stages in GRAPHS) > 1


def fsdp(device):
    model, reference = twin_models(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for block in model.blocks:
        block.forward = torch.compile(block.forward, backend=backend)
        fully_shard(block, mesh=mesh)
    assert_trains_alike(fully_shard(model, mesh=mesh), reference, device)


def tensor_parallel(device):
    model, reference = twin_models(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for block in model.blocks:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert_trains_alike(torch.compile(model, backend=backend, fullgraph=True), reference, device, shares_batch=True)


def buckets(device):
    world, count = dist.group.WORLD, dist.get_world_size()

    def fn(x):
        gathered = [collectives.all_gather_tensor(part.contiguous(), 0, world) for part in (x, x[1], x[:2] + 1)]
        totals = [collectives.all_reduce(part, "sum", world) for part in (x * 2, x.sum(), gathered[1] + 1)]
        later = collectives.all_reduce(totals[0] + 1, "sum", world)
        scattered = [collectives.reduce_scatter_tensor(part * 3, "sum", 0, world) for part in gathered]
        largest = collectives.all_reduce(x + 2, "max", world)
        return [result + 0 for result in (*gathered, *totals, later, *scattered, largest)]

    x = torch.arange(15.0 * count, device=device).view(-1, 5) * (1 + dist.get_rank())
    assert_matches_eager(fn, lambda: (x.clone(),), backend=bucketing)
    assert [call.name.split(".")[1] for call in starts(GRAPHS[-1])] == [
        *("all_gather_into_tensor", "all_reduce", "all_reduce", "reduce_scatter_tensor", "all_reduce")
    ]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.later_norm = nn.LayerNorm(32), nn.LayerNorm(32)
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        h = self.norm(x)
        heads = (each(h).unflatten(-1, (-1, 8)).transpose(1, 2) for each in (self.query, self.key, self.value))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.later_norm(x))))


def with_ddp(model, device, compiled):
    return compiled(DistributedDataParallel(model))


def with_fsdp(model, device, compiled):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for block in model.blocks:
        block.forward = compiled(block.forward)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_tensor_parallelism(model, device, compiled):
    """Four ranks are two replicas of two shards, and only the replicas' batches may differ."""
    count = dist.get_world_size()
    mesh = init_device_mesh(device, (max(count // 2, 1), min(count, 2)), mesh_dim_names=("data", "tensor"))
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    for block in model.blocks:
        parallelize_module(block, mesh["tensor"], plan | {"out": RowwiseParallel(), "down": RowwiseParallel()})
    return compiled(model, dynamic=False)  # torch 2.14 cannot trace its gradient with a dynamic length, for any backend


class _Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx, grad):
        return collectives.wait_tensor(collectives.all_reduce(grad, "sum", dist.group.WORLD)) / dist.get_world_size()


def with_collectives_in_the_graph(model, device, compiled):
    def forward(x):
        weights = {name: _Averaged.apply(weight) for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, x)

    return compiled(forward)


def losses(parallel, device, compiled):
    """Each rank's batches have sizes of their own. One stays static, and one has a size of 1."""
    torch.manual_seed(0)
    model = Stack([Block() for _ in range(2)]).to(device)
    step, replica = parallel(model, device, compiled), dist.get_rank() // (1 + (parallel is with_tensor_parallelism))
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1, foreach=False), []
    torch.manual_seed(replica)
    for number in range(3):
        x = torch.randn(1 + replica, 5 + replica + number * (replica == 1), 32).to(device)
        optimizer.zero_grad()
        (loss := step(x).sin().mean()).backward()
        optimizer.step()
        found.append(loss.detach())
    return found


def transformers_train_alike(device):
    for parallel in (with_ddp, with_fsdp, with_tensor_parallelism, with_collectives_in_the_graph):
        print(parallel.__name__, flush=True)
        torch._dynamo.reset()
        GRAPHS.clear()
        got = losses(parallel, device, functools.partial(torch.compile, backend=bucketing))
        torch.testing.assert_close(got, losses(parallel, device, lambda fn, **_: fn))
    assert {len(starts(stages)) for stages in GRAPHS if stages.role == "backward"} == {1}


def recorded(device):
    """A single rank's collectives are recorded. Those of several run between the recorded parts."""

    def fn(x):
        gathered = collectives.all_gather_tensor(x + 1, 0, dist.group.WORLD)
        return collectives.all_reduce(x @ x, "sum", dist.group.WORLD) * 2 + gathered

    for ranks, options, is_whole in ((1, {}, True), (2, {}, False), (2, {"record_collectives": True}, True)):
        torch._dynamo.reset()
        compiled = torch.compile(fn, backend="fusegen", options={"cuda_graphs": True, **options})
        with (
            mock.patch.object(segments, "nccl_ranks", return_value=2) if ranks > 1 else contextlib.nullcontext(),
            mock.patch.object(segments.Segments, "replay", autospec=True, side_effect=segments.Segments.replay) as spy,
        ):
            for _ in range(6):
                torch.testing.assert_close(compiled(x := torch.randn(64, 64, device=device)), fn(x))
        assert spy.call_count == 5 and (len(spy.call_args.args[0].steps) == 1) == is_whole
    torch._dynamo.reset()


def between_graphs(device):
    """What a replay does with collectives that it could not record, with stand-ins for the graphs."""
    ops, x, outcomes = torch.ops._c10d_functional, torch.ones(4), []

    def call():
        name, settings = dist.group.WORLD.group_name, [None] * (len(ops.all_reduce.default._schema.arguments) - 3)
        first, second = (runtime.start(ops.all_reduce, x, how, name, *settings) for how in ("sum", "max"))
        runtime.finish(ops.wait_tensor, second[1:])
        return second, runtime.finish(ops.wait_tensor, first)

    with segments.observing(outcomes, records_collectives=True):
        call()
    with (
        mock.patch("torch.cuda.CUDAGraph"),
        mock.patch.object(segments, "empty_cuda", runtime.empty_cpu),
        (parts := segments.Segments()).capturing(mock.MagicMock(), outcomes),
    ):
        largest, total = call()
    x.fill_(dist.get_rank() + 1)
    parts.replay()
    assert largest.tolist() == [2] * 4 and total.tolist() == [3] * 4


SCENARIOS = (functional_collectives, collectives_in_place, inputs_in_flight, buckets, ddp, fsdp, tensor_parallel)


def main(library, store, count, rank):
    device = "cuda" if library == "nccl" else "cpu"
    timeout = datetime.timedelta(seconds=400)
    dist.init_process_group(library, f"file://{store}", timeout, world_size=int(count), rank=int(rank))
    for scenario in (*SCENARIOS * (int(count) < 4), transformers_train_alike):
        print(scenario.__name__, flush=True)
        torch._dynamo.reset()
        GRAPHS.clear()
        scenario(device)
        assert any(stages.generated.kernel_of for stages in GRAPHS), "no kernel was generated"
    if int(count) < 4:
        (recorded if library == "nccl" else between_graphs)(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
