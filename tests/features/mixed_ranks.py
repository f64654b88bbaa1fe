"""Rank 0 is compiled. Rank 1 runs in eager, and is late. Rank 0 must send and get just what it would in eager.

`python -m tests.features.mixed_ranks LIBRARY STORE_FILE 2 RANK [CASE...]`
"""

import contextlib
import datetime
import functools
import sys
import time

import torch
import torch._functorch.config
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch.compiler import nested_compile_region
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

ops = torch.ops._c10d_functional
wait = collectives.wait_tensor
WORLD = "0"  # the default group's name
CASES = {}


def case(fn=None, trains=False, settings=contextlib.nullcontext):
    if fn is None:
        return functools.partial(case, trains=trains, settings=settings)
    CASES[fn.__name__] = fn, trains, settings
    return fn


def total(x, how="sum"):
    return wait(ops.all_reduce(x, how, WORLD))


def gathered(x):
    return wait(ops.all_gather_into_tensor(x, 2, WORLD))


class Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, shard):
        return gathered(shard)

    @staticmethod
    def backward(ctx, grad):
        return wait(ops.reduce_scatter_tensor(grad.contiguous(), "sum", 2, WORLD))


# Results in flight


@case
def transposed_inputs(x, w):
    sent = collectives.broadcast(x.t() * 2, 1, WORLD)
    first, second = collectives.all_reduce_coalesced([x.t() + 1, w[:, ::2]], "sum", WORLD)
    return sent + 1, first * 2, second - 1, collectives.all_reduce(w.t(), "max", WORLD) + 1


@case
def the_second_of_a_coalesced_pair_alone(x, w):
    return collectives.all_gather_into_tensor_coalesced([x + 1, w * 2], WORLD)[1] + 1


@case
def a_view_is_waited_for(x, w):
    return wait(ops.broadcast(x.t() * 2, 1, WORLD)[1:].t()) + 1


@case
def the_result_is_read_and_not_the_waits(x, w):
    result = ops.all_reduce(x * 2, "sum", WORLD)
    row = result[1]
    wait(result)
    return result + 1, row * 2, w @ w


@case
def results_are_returned_in_flight(x, w):
    return ops.broadcast(x.t() * 2, 1, WORLD), ops.broadcast(w.t() * 2, 1, WORLD)[1:]


@case
def a_result_crosses_a_graph_break_in_flight(x, w):
    result = ops.broadcast(x.t() * 2, 1, WORLD)
    torch._dynamo.graph_break()
    wait(result)
    return result + 1


@torch.compiler.disable
def total_in_flight(x):
    return collectives.all_reduce(x, "sum", WORLD)


def shifted(x):
    torch._dynamo.graph_break()  # what follows is a graph of its own
    return x + 1


@case
def an_input_arrives_in_flight(x, w):
    """The same graph is compiled for a plain tensor first, and so lies in the cache."""
    return shifted(x), shifted(total_in_flight(x)), shifted(x)


@case(trains=True)
def a_result_is_saved(x, w):
    return x.t() * wait(ops.broadcast(x.detach().t() * 2, 1, WORLD)) + w.sum()


@case
def in_place(x, w):
    y, out = x * 2, torch.empty(8, 6)
    wait(ops.all_reduce_(y, "sum", WORLD))
    wait(ops.all_gather_into_tensor_out(y, 2, WORLD, out=out))
    return y + 1, out + 1


@case
def in_place_on_a_transposed_tensor(x, w):
    y = x.t() * 2
    dist.all_reduce(y)
    dist.all_reduce(w.t())
    return y + 1, w


def compiling_sends():
    is_offered = hasattr(torch._dynamo.config, "enable_p2p_compilation")
    return torch._dynamo.config.patch({"enable_p2p_compilation": True} if is_offered else {})


@case(settings=compiling_sends)
def send_and_receive(x, w):
    received, other = torch.zeros(4, 6), 1 - dist.get_rank()
    for request in (dist.isend(x * 2, other), dist.irecv(received, other)):
        request.wait()
    return received + 1


# What is sent


@case
def small_ones_stay_apart(x, w):
    loss, count = x * 2, w + 1
    dist.all_reduce(loss)
    dist.all_reduce(count)
    return loss, count


@case(trains=True)
def equal_ones_are_not_merged(x, w):
    return (x @ w) * total(x.detach()) + total(x.detach())


@case
def unused_ones_are_not_dropped(x, w):
    total(x * 2)
    ops.all_reduce(w, "max", WORLD)
    return total(x) + 1


@case(trains=True)
def unused_ones_run_in_the_forward_pass_alone(x, w):
    total(x.detach())
    ops.all_reduce(w.detach(), "max", WORLD)
    return (x @ w).sin() * total(x.detach(), "min")


class Regathered(torch.autograd.Function):
    """As in FSDP, the backward pass gathers the weight again. It needs no gradient for that."""

    @staticmethod
    def forward(ctx, x, shard):
        ctx.save_for_backward(x, shard)
        return x @ gathered(shard)

    @staticmethod
    def backward(ctx, grad):
        x, shard = ctx.saved_tensors
        total(x, "max")
        weight = gathered(shard)
        return grad @ weight.t(), wait(ops.reduce_scatter_tensor(x.t() @ grad, "sum", 2, WORLD))


@case(trains=True)
def the_backward_passes_own_stay_there(x, w):
    return Regathered.apply(Regathered.apply(x, w[:3]).sin(), w[3:])


@case(trains=True, settings=lambda: torch._functorch.config.patch(activation_memory_budget=0.0))
def under_a_memory_budget(x, w):
    return (x @ Gathered.apply(w[:3])).sin() * total(x.detach())


def block(x, w):
    """A checkpoint repeats the first three, in this order, though the backward pass needs the third first."""
    first, second = Gathered.apply(w[:3]), Gathered.apply(w[3:, :2].contiguous())
    unread = total(x.detach().sum(0))
    return (x @ first).sin() + F.pad(x @ second, (0, 4)) + unread + total(x.detach(), "max")


@case(trains=True)
def checkpoints(x, w):
    for _ in range(2):
        x = checkpoint(block, x, w, use_reentrant=False)
    return (x @ Gathered.apply(w[:3])).sin()


@case(trains=True)
def checkpoints_that_run_to_their_end(x, w):
    return checkpoint(
        block, checkpoint(block, x, w, use_reentrant=True), w, use_reentrant=False, early_stop=False
    ).sin()


@case(trains=True)
def a_checkpoint_within_a_checkpoint(x, w):
    def outer(x, w):
        return checkpoint(block, x @ Gathered.apply(w[:3, :6] * 2), w, use_reentrant=False).sin()

    return checkpoint(outer, x, w, use_reentrant=False)


@case(trains=True)
def a_checkpoint_that_ends_in_a_function(x, w):
    return checkpoint(lambda x, w: Regathered.apply(x + 1, w[:3]), x, w, use_reentrant=False)


@case(trains=True)
def a_checkpoint_with_dropout(x, w):
    """The gradients cancel only if the backward pass sees the forward's mask."""

    def dropped(x, w):
        return F.dropout(x @ Gathered.apply(w[:3]), 0.5)

    y = checkpoint(dropped, x, w, use_reentrant=False)
    return (y - 2 * (x @ Gathered.apply(w[:3])) * (y != 0)) / 100 + 1


saving_gathers = functools.partial(create_selective_checkpoint_contexts, [ops.all_gather_into_tensor.default])


@case(trains=True)
def a_selective_checkpoint(x, w):
    return checkpoint(block, x, w, use_reentrant=False, context_fn=saving_gathers).sin()


@case(trains=True)
def dtensor_in_a_checkpoint(x, w):
    def sharded(x, w):
        rows = DTensor.from_local(x, MESH, [Shard(0)]).redistribute(MESH, [Replicate()])
        h = (rows @ DTensor.from_local(w, MESH, [Shard(1)])).sin()
        return (h @ DTensor.from_local(w, MESH, [Shard(0)])).redistribute(MESH, [Shard(0)]).to_local()

    return checkpoint(sharded, x, w, use_reentrant=False).sin()


@nested_compile_region
def region(x, w):
    return (x @ w).sin() * total(x.detach())


@case(trains=True)
def regions(x, w):
    region(x.detach(), w.detach())
    return region(x, w) + region(x, w)


def observe(fn, trains):
    """The results, the gradients, and the collectives of each pass. The other rank holds them to their sizes."""
    torch.manual_seed(dist.get_rank())
    args = [torch.randn(rows, 6, requires_grad=trains) for rows in (4, 6)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        time.sleep(0.2 * dist.get_rank())
        results = fn(*args)
        results = [wait(each) for each in results] if isinstance(results, tuple) else [results]
        dist.barrier()
        if trains:
            results[0].square().sum().backward()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    sent = [event.name for event in events if event.name.startswith("c10d::")]
    return [*results, *(arg.grad for arg in args)], sent


def check(fn, trains):
    wanted, wanted_sent = observe(fn, trains)
    runs = torch.compile(fn, backend="fusegen") if dist.get_rank() == 0 else fn
    for _ in range(2):  # rank 1 is late only once the other has compiled
        found, sent = observe(runs, trains)
        assert sent == wanted_sent, (sent, wanted_sent)
        torch.testing.assert_close(found, wanted, check_stride=not trains)


if __name__ == "__main__":
    library, store, count, rank, *chosen = sys.argv[1:]
    dist.init_process_group(library, f"file://{store}", datetime.timedelta(seconds=200), int(count), int(rank))
    MESH = init_device_mesh("cpu", (2,))
    for name in chosen or CASES:
        print(name, flush=True)
        fn, trains, settings = CASES[name]
        with settings():
            check(fn, trains)
    dist.destroy_process_group()
