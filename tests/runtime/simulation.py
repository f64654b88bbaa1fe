"""CUDA graphs and the caching allocator's pools, imitated on the CPU so that the rules for sharing run without a GPU.

A replay computes its results from copies of its inputs. It then fills all the memory that its capture allocated with
NaN, and stores the results there.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from unittest import mock

import torch

from fusegen import backend
from fusegen.runtime.cuda_graphs import pool, recording, replay
from fusegen.runtime.cuda_graphs.pool import LARGEST_SMALL, UNIT
from fusegen.runtime.tensors import span_of
from fusegen.runtime.triton import driver


class Thread(threading.local):
    pool = graph = None  # what it allocates from, and captures


thread = Thread()


def unowned(address, size):
    return torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)


def placed(storage, like):
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


def same_memory(tensor):
    return placed(unowned(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()), tensor)


class Allocator:
    """Best fit, with small and large requests in separate segments. It stands for a pool's handle."""

    def __init__(self):
        self.segments, self.taken = [], {}

    def gaps(self, segment):
        start, end = segment.data_ptr(), segment.data_ptr() + segment.nbytes()
        blocks = sorted(block for block in self.taken.copy().items() if start <= block[0] < end)
        edges = [start, *itertools.chain(*blocks), end]
        return [(high - low, low) for low, high in zip(edges[::2], edges[1::2])]

    @staticmethod
    def is_small(segment):
        return segment.nbytes() == 2 * LARGEST_SMALL

    def allocate(self, requested):
        size = requested + -requested % UNIT
        is_small = size <= LARGEST_SMALL
        gaps = (gap for segment in self.segments if self.is_small(segment) == is_small for gap in self.gaps(segment))
        if not (fitting := [gap for gap in gaps if gap[0] >= size]):
            self.segments.append(torch.UntypedStorage(2 * LARGEST_SMALL if is_small else max(size, 20 * LARGEST_SMALL)))
            return self.allocate(requested)
        room, start = min(fitting)
        self.taken[start] = start + (size if is_small or room - size > LARGEST_SMALL else room)
        storage = unowned(start, requested)
        weakref.finalize(storage, self.taken.pop, start)
        return storage

    def snapshot(self, include_traces):
        return [
            {
                "address": segment.data_ptr(),
                "total_size": segment.nbytes(),
                "segment_type": "small" if self.is_small(segment) else "large",
                "active_size": segment.nbytes() - sum(room for room, _ in self.gaps(segment)),
            }
            for segment in self.segments
        ]


class Node:
    """One kernel that is passed all of a graph's inputs."""

    def __init__(self, graph):
        self.graph = graph
        self.positions = [n for n, arg in enumerate(graph.inputs) if isinstance(arg, torch.Tensor)]
        self.addresses = [graph.inputs[n].data_ptr() for n in self.positions]

    def update(self, addresses):
        for n, address in zip(self.positions, addresses, strict=True):
            old = self.graph.inputs[n]
            storage = unowned(address, span_of(old) * old.itemsize)
            self.graph.inputs[n] = old.new_empty(0).set_(storage, 0, old.shape, old.stride())


class Graph:
    def __init__(self, keep_graph=False):
        self.is_instantiated = not keep_graph

    def instantiate(self):
        self.is_instantiated = True

    def capture_begin(self, pool, capture_error_mode):
        self.pool, thread.graph = pool, self

    def capture_end(self):
        thread.graph = None

    def compute(self):
        inputs = [
            placed(arg.untyped_storage().clone(), arg) if isinstance(arg, torch.Tensor) else arg for arg in self.inputs
        ]
        return inputs, self.call(list(inputs))

    def capture(self, call, args):
        self.call, self.inputs = call, [same_memory(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        inputs, examples = self.compute()
        storages = {copy.untyped_storage()._cdata: n for n, copy in enumerate(inputs) if isinstance(copy, torch.Tensor)}
        tensors = {n: example for n, example in enumerate(examples) if isinstance(example, torch.Tensor)}
        bases = {n: storages.get(example.untyped_storage()._cdata) for n, example in tensors.items()}
        results = dict(enumerate(examples))
        results |= {
            n: placed(args[base].untyped_storage(), tensors[n]) for n, base in bases.items() if base is not None
        }
        largest = max(arg.nbytes for arg in args if isinstance(arg, torch.Tensor))
        args.clear()  # so that even the first allocation may take an input's memory
        self.scratch = [unowned(self.pool.allocate(size).data_ptr(), size) for size in (UNIT, largest)]
        self.outputs = {}
        for n in (n for n, base in bases.items() if base is None):
            results[n] = placed(self.pool.allocate(tensors[n].untyped_storage().nbytes()), tensors[n])
            self.outputs[n] = same_memory(results[n])
        return list(results.values())

    def replay(self):
        assert self.is_instantiated
        _, results = self.compute()
        for storage in self.scratch:
            storage.fill_(255)
        for n, output in self.outputs.items():
            output.copy_(results[n])


@contextlib.contextmanager
def _allocating_from(allocator, stream):
    thread.pool = allocator
    yield
    thread.pool = None


@contextlib.contextmanager
def simulated_gpu():
    """For graphs that mutate no input."""
    replayer = replay.Replayer.__init__

    def capturable(self, call, *rest):
        @functools.wraps(call)
        def run(args, **named):
            return thread.graph.capture(functools.partial(call, **named), args) if thread.graph else call(args)

        replayer(self, run, *rest)

    def is_tensor(arg):
        return isinstance(arg, torch.Tensor)

    stand_ins = {
        torch.cuda: {
            "CUDAGraph": Graph,
            "graph_pool_handle": Allocator,
            "memory_snapshot": Allocator.snapshot,
            "memory_stats": lambda: {"max_split_size": -1},
            "get_allocator_backend": lambda: "native",
            "is_current_stream_capturing": lambda: False,
            "get_sync_debug_mode": lambda: 0,
            "set_sync_debug_mode": lambda mode: None,
            "current_stream": mock.Mock,
            "stream": contextlib.nullcontext,
            "device": contextlib.nullcontext,
        },
        backend: {"plan_replay": lambda *_: replay.Replay()},
        driver: {"updates_graphs": lambda: True, "kernel_nodes": lambda graph, device: [Node(graph)]},
        pool: {"Storage": lambda size, device: thread.pool.allocate(size), "_allocating_from": _allocating_from},
        recording: {"on_gpu": is_tensor},
        replay: {"on_gpu": is_tensor, "current_stream": lambda device: 0},
        replay.Replayer: {"__init__": capturable},
    }
    with contextlib.ExitStack() as stack:
        with mock.patch.object(torch.cuda, "Stream"):
            stand_ins[replay]["lane_of"] = mock.Mock(return_value=pool.Lane(0))
        for owner, names in stand_ins.items():
            stack.enter_context(mock.patch.multiple(owner, create=True, **names))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        yield
