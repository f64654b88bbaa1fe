"""Memory that CUDA graphs share.

A replay allocates nothing, so between captures PyTorch's allocator takes a pool to be empty. The pool itself knows
which outputs are on loan to callers. It occupies those before a capture, which therefore leaves them alone.
"""

import bisect
import contextlib
import functools
import itertools
import sys
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage as Storage

from fusegen.runtime.collector import without_garbage_collection
from fusegen.torch_internals.cuda import allocating_from
from fusegen.torch_internals.tensors import storage_id, storage_use_count, tensor_use_count, unowned_storage

# The allocator rounds a request up to a unit, and serves small and large ones from separate segments.
UNIT, LARGEST_SMALL = 512, 2**20

_one_capture = threading.RLock()  # emptying the allocator's cache would break another thread's capture


@dataclass(eq=False)
class Output:
    """One result of a graph, in all its recordings."""

    is_kept: bool = False  # its caller holds it for too long to lend it, and so gets a copy


def alias(storage: Storage, graph: torch.cuda.CUDAGraph) -> Storage:
    """The same memory, which the allocator may count as free. The pool lasts as long as any of its graphs."""
    other: Any = unowned_storage(storage.data_ptr(), storage.device, storage.nbytes())
    other.graph = graph
    return other


def placed(storage: Storage, like: torch.Tensor) -> torch.Tensor:
    """A tensor with the same dtype, layout and lazy bits, on other memory."""
    return like.data.set_(storage, like.storage_offset(), like.shape, like.stride())


def lies_in_a_pool(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "graph")


class Loan:
    """The pool memory of a recording's output, which callers borrow. `beside` was on loan during that recording."""

    def __init__(self, storage: Storage, output: Output, beside: frozenset[Output]) -> None:
        self.storage, self.output, self.beside = storage, output, beside
        self.identity, self._own_references = storage_id(storage), 0
        self.tensors: dict[int, torch.Tensor] = {}  # by their place among the results
        dtype = torch.uint8 if storage.nbytes() % 4 else torch.int32
        self.words = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)  # all of it, for copying

    def mark_idle(self) -> None:
        """Takes the present reference count as the baseline. Any further reference is a caller's."""
        self._own_references += self.holders()

    def holders(self) -> int:
        """How many tensors, and references to the storage itself, the callers have."""
        return storage_use_count(self.identity) + sys.getrefcount(self.storage) - self._own_references


def surrendered(args: list[Any], loans: Mapping[int, Loan]) -> set[Loan]:
    """Of the loans at these positions, those that only `args` refers to, such as a backward pass's saved tensors."""
    unshared = (n for n in loans if sys.getrefcount(args[n]) == 2 and tensor_use_count(args[n]) == 1)
    alone = Counter(loans[n] for n in unshared)
    return {loan for loan, tensors in alone.items() if loan.holders() == tensors}


class Segment(NamedTuple):
    start: int
    end: int
    is_small: bool
    is_empty: bool = True

    def holds(self, address: int) -> bool:
        return self.start <= address < self.end

    def pieces(self, cuts: Iterable[int]) -> list[int]:
        """Sizes that fill the segment, and that the allocator will take from it, divided as near the cuts as can be."""
        ends = [self.start]
        for cut in sorted(cut for cut in {*cuts, self.end} if self.start < cut <= self.end):
            if self.is_small:
                ends += [*range(ends[-1] + LARGEST_SMALL, cut, LARGEST_SMALL), cut]
            elif cut == self.end or min(cut - ends[-1], self.end - cut) > LARGEST_SMALL:
                ends.append(cut)
        return [end - start for start, end in itertools.pairwise(ends)]


def _ends(storage: Storage) -> tuple[int, int]:
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes() + -storage.nbytes() % UNIT


@contextlib.contextmanager
def _allocating_from(pool: Any, stream: torch.cuda.Stream) -> Iterator[None]:
    with torch.cuda.stream(stream), allocating_from(pool, stream.device_index):
        yield


@functools.cache
def _pool_of_workspaces(device: int) -> Any:
    pool = torch.cuda.graph_pool_handle()
    with allocating_from(pool, device, keeps_pool=True):
        return pool


def make_workspaces(stream: torch.cuda.Stream) -> None:
    """Allocates cuBLAS's workspace for this stream and thread, in a pool of its own.

    Allocated lazily, it would pin a large free block, and a graph would lose it when PyTorch clears the workspaces.
    """
    with _one_capture, _allocating_from(_pool_of_workspaces(stream.device_index), stream):
        square = torch.zeros(16, 16, dtype=torch.float32, device=stream.device)
        torch.addmm(square[0], square, square @ square)


class Pool:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream, self.id = stream, torch.cuda.graph_pool_handle()
        self.is_open = True  # to further captures
        self.lent: set[Loan] = set()  # some may have come back
        self.anchor: torch.cuda.CUDAGraph | None = None  # PyTorch ends a pool with its last graph

    def in_use(self, *ignoring: Collection[Loan]) -> set[Loan]:
        others = self.lent.difference(*ignoring)
        returned = {loan for loan in others if not loan.holders()}
        self.lent -= returned
        return others - returned

    def segments(self) -> list[Segment]:
        return [
            Segment(s["address"], s["address"] + s["total_size"], s["segment_type"] == "small", not s["active_size"])
            for s in torch.cuda.memory_snapshot(self.id, include_traces=False)
        ]

    def occupy(self) -> dict[Loan, Storage] | None:
        """Allocations on the very memory of the loans in use. None if the allocator's settings put them elsewhere."""
        if not (loans := self.in_use()):
            return {}
        cuts = [end for loan in loans for end in _ends(loan.storage)]
        segments, unsplit = self.segments(), torch.cuda.memory_stats()["max_split_size"]
        taken: dict[int, Storage] = {}

        def take(sizes: list[int]) -> bool:
            for size in sizes:
                storage = Storage(size, device=self.stream.device)
                taken[storage.data_ptr()] = storage
                if not any(segment.holds(storage.data_ptr()) for segment in segments):
                    return False
            return True

        # A request gets the tightest free block. So fill the pool, then empty and divide one segment at a time.
        with _allocating_from(self.id, self.stream):
            if not take([size for segment in segments for size in segment.pieces(())]):
                return None
            for segment in (segment for segment in segments if not 0 < unsplit <= segment.end - segment.start):
                for address in list(filter(segment.holds, taken)):
                    del taken[address]
                if not take(segment.pieces(cuts)):
                    return None
        starts, occupied = sorted(taken), {}
        for loan in loans:
            start = starts[bisect.bisect(starts, loan.storage.data_ptr()) - 1]
            offset, size = loan.storage.data_ptr() - start, loan.storage.nbytes()
            if not 0 <= offset <= taken[start].nbytes() - size:
                return None
            occupied[loan] = taken[start][offset : offset + size]
        return occupied

    def begin_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        graph.capture_begin(self.id, capture_error_mode="thread_local")

    def end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as between two calls on the host
            graph.capture_end()
        self.anchor = graph

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        self.is_open = False
        with torch.cuda.stream(self.stream):
            yield
        # Memory that a library kept may overlap an earlier graph's outputs, so the pool then takes no more graphs.
        self.is_open = all(segment.is_empty for segment in self.segments())


class Lane:
    """The graphs that are replayed on one stream. They run one at a time, which lets them share."""

    def __init__(self, device: int) -> None:
        self.stream, self.lock = torch.cuda.Stream(device), threading.Lock()  # the stream is for capturing
        self.shared: weakref.ref[Pool] | None = None

    @contextlib.contextmanager
    def prepared(self, shares: bool, calls_libraries: bool) -> Iterator[tuple[Pool, dict[Loan, Storage]]]:
        """A pool to capture in, with its loans occupied."""
        with _one_capture, without_garbage_collection():  # collecting a graph would break the capture
            torch.cuda.current_stream().synchronize()
            torch.cuda.empty_cache()  # a pool cannot use what the warm-up left cached, nor free it while capturing
            if calls_libraries:
                make_workspaces(self.stream)
                self.stream.synchronize()
            pool = self.shared() if shares and self.shared else None
            occupied = pool.occupy() if pool and pool.is_open else None
            if pool is None or occupied is None:
                pool, occupied = Pool(self.stream), {}
                self.shared = weakref.ref(pool) if shares else self.shared
            yield pool, occupied


@functools.cache
def lane_of(device: int, stream: int) -> Lane:
    return Lane(device)
