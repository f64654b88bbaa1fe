"""One recording of a wrapper. It reads its inputs at fixed addresses, and writes its outputs to a pool."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage as Storage

from fusegen.runtime.cuda_graphs.owners import Owner, address, marked
from fusegen.runtime.cuda_graphs.pool import Loan, Output, Pool, alias, placed, surrendered
from fusegen.runtime.cuda_graphs.rebinding import Bindings, is_rebindable
from fusegen.runtime.cuda_graphs.segments import Outcome, Segments
from fusegen.runtime.tensors import span_of
from fusegen.torch_internals.tensors import copy_all, set_lazy_bits, storage_id, storage_id_of

Wrapper = Callable[..., Sequence[Any]]
# The types that `_foreach_copy_` does not take on a GPU.
_COPIED_AS = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_COPIED_AS |= {torch.complex32: torch.int32, torch.float8_e8m0fnu: torch.uint8, torch.float4_e2m1fn_x2: torch.uint8}


def on_gpu(arg: Any) -> bool:
    return isinstance(arg, torch.Tensor) and arg.is_cuda


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements from the first to the last, gaps included, as they are stored and in a type that copies in bulk."""
    memory = tensor.as_strided([span_of(tensor)], [1])
    if memory.is_conj() or memory.is_neg():
        set_lazy_bits(memory := memory.data, False, False)
    return memory.view(_COPIED_AS[memory.dtype]) if memory.dtype in _COPIED_AS else memory


def _like(memory: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Undoes `memory_of`."""
    return tensor.data.set_(memory.untyped_storage(), 0, tensor.shape, tensor.stride())


def _is_its_memory(tensor: torch.Tensor) -> bool:
    """Whether `memory_of` changes only its shape."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or tensor.dtype in _COPIED_AS)


def _byte_offset(tensor: torch.Tensor) -> int:
    return tensor.storage_offset() * tensor.itemsize


class _PassedOn(NamedTuple):
    """An output that is an input, or a view of one."""

    source: int
    view: torch.Tensor | None = None  # as recorded, on memory that it does not own
    shift: int = 0  # bytes from the input's first element to the view's

    def of(self, args: list[Any]) -> Any:
        given, view = args[self.source], self.view
        if view is None:
            return given
        offset = (_byte_offset(given) + self.shift) // view.itemsize
        return view.data.set_(given.untyped_storage(), offset, view.shape, view.stride())


class Caller(NamedTuple):
    """The layer that a recording is for."""

    outputs: defaultdict[int, Output]
    owner: Owner | None
    parameters: Collection[int]  # inputs whose addresses led to this layer, and so need no check
    wrapper: Wrapper
    device: int


class Recording:
    """Inputs that move are copied to their places in `staged`. `occupied` is emptied."""

    def __init__(
        self,
        call: Wrapper,
        args: list[Any],
        staged: dict[int, torch.Tensor],
        caller: Caller,
        pool: Pool,
        occupied: dict[Loan, Storage],
        outcomes: list[Outcome],
    ) -> None:
        may_rebind = bool(caller.parameters) and is_rebindable(caller.wrapper)
        self.pool, self.segments, self.replays = pool, Segments(keeps_nodes=may_rebind), 0
        self.staged, self.owner = staged, caller.owner
        # Most inputs are copied as they are, which saves a view of each at every call.
        self.plain = {n for n in staged if _is_its_memory(args[n])}
        self.targets = [place.view(args[n].shape) if n in self.plain else place for n, place in staged.items()]
        fixed = [n for n in range(len(args)) if on_gpu(args[n]) and n not in staged]
        self.checked = sorted(set(fixed).difference(caller.parameters))
        self.addresses = [address(args[n]) for n in self.checked]
        by_identity = {loan.identity: loan for loan in occupied}
        borrowed = {n: by_identity[storage_id_of(args[n])] for n in fixed if storage_id_of(args[n]) in by_identity}
        free = surrendered(args, borrowed)
        self.consumed = {n: loan for n, loan in borrowed.items() if loan in free}  # inputs that it may write over
        self.spared = frozenset(occupied.keys() - free)  # it may write over all else in the pool
        self.results: list[Any] = []  # with None for what the next three supply
        self.tensors: dict[int, torch.Tensor] = {}
        self.passed_on: dict[int, _PassedOn] = {}
        self.repeats: dict[int, int] = {}  # autograd tells by a gradient's identity whether it is shared
        self.loans: list[Loan] = []
        with self.segments.capturing(pool, outcomes):
            self._capture(call, args, caller.outputs, occupied)
            occupied.clear()
        for loan in self.loans:
            marked(loan.storage, self.owner)
            loan.mark_idle()
        graphs = self.segments.graphs
        self.bindings = Bindings(caller.wrapper, args, fixed, graphs, caller.device) if may_rebind else None

    def _capture(
        self, call: Wrapper, args: list[Any], outputs: defaultdict[int, Output], occupied: dict[Loan, Storage]
    ) -> None:
        beside = frozenset(loan.output for loan in occupied)
        # A wrapper leaves an input alone if another tensor has its storage, as those in `args` now do.
        inputs = [arg.data if on_gpu(arg) else arg for arg in args]
        for n, place in self.staged.items():
            inputs[n] = _like(place, args[n])
        for n, loan in self.consumed.items():
            inputs[n] = placed(occupied[loan], args[n])
        for loan in set(self.consumed.values()):
            del occupied[loan]  # it returns to the pool when the wrapper is done with it
        given = {n: t for n, t in enumerate(inputs) if isinstance(t, torch.Tensor) and n not in self.consumed}
        self._sort_results(call(inputs), given, outputs, beside)

    def _sort_results(
        self,
        results: Sequence[Any],
        given: dict[int, torch.Tensor],
        outputs: defaultdict[int, Output],
        beside: frozenset[Output],
    ) -> None:
        inputs = {id(tensor): n for n, tensor in given.items()}
        bases = {storage_id_of(tensor): n for n, tensor in given.items()}
        segments = self.pool.segments()
        firsts: dict[int, int] = {}
        loans: dict[int, Loan] = {}
        self.results = [None if isinstance(result, torch.Tensor) else result for result in results]
        for n, result in enumerate(results):
            if not isinstance(result, torch.Tensor):
                continue
            storage = result.untyped_storage()
            if firsts.setdefault(id(result), n) != n:
                self.repeats[n] = firsts[id(result)]
            elif id(result) in inputs:
                self.passed_on[n] = _PassedOn(inputs[id(result)])
            elif (base := bases.get(storage_id(storage))) is not None:
                view = placed(alias(storage, self.segments.first), result)
                self.passed_on[n] = _PassedOn(base, view, _byte_offset(result) - _byte_offset(given[base]))
            elif any(segment.holds(storage.data_ptr()) for segment in segments):
                if storage_id(storage) not in loans:
                    loans[storage_id(storage)] = Loan(alias(storage, self.segments.first), outputs[n], beside)
                loan = loans[storage_id(storage)]
                self.tensors[n] = loan.tensors[n] = placed(loan.storage, result)
            else:  # empty, constant or on the CPU: no replay writes it
                self.tensors[n] = result
        self.loans = list(loans.values())

    def finds_inputs(self, args: list[Any]) -> bool:
        return [address(args[n]) for n in self.checked] == self.addresses

    def can_follow(self, args: list[Any]) -> bool:
        return self.bindings is not None and self.bindings.can_follow(args)

    def follow(self, args: list[Any]) -> bool:
        self.addresses = [address(args[n]) for n in self.checked]
        return self.bindings is not None and self.bindings.follow(args)

    def endangered(self, args: list[Any]) -> set[Loan]:
        """The loans that callers still hold, and that a replay could overwrite."""
        return self.pool.in_use(self.spared, surrendered(args, self.consumed) if self.consumed else ())

    def replay(self, args: list[Any], mutated: Collection[int]) -> list[Any]:
        if self.staged:
            copy_all(self.targets, [args[n] if n in self.plain else memory_of(args[n]) for n in self.staged])
        self.segments.replay()
        self.replays += 1
        for n in self.staged:
            if n in mutated:
                args[n].data.copy_(_like(self.staged[n], args[n]))
        results = list(self.results)
        for n, tensor in self.tensors.items():
            results[n] = tensor.data
        self.pool.lent.update(self.loans)
        if kept := [loan for loan in self.loans if loan.output.is_kept]:
            copies = [torch.empty_like(loan.words) for loan in kept]
            copy_all(copies, [loan.words for loan in kept])
            for loan, copy in zip(kept, copies, strict=True):
                storage = marked(copy.untyped_storage(), self.owner)
                for n, tensor in loan.tensors.items():
                    results[n] = placed(storage, tensor)
        for n, passed_on in self.passed_on.items():
            results[n] = passed_on.of(args)
        for n, first in self.repeats.items():
            results[n] = results[first]
        args.clear()
        return results
