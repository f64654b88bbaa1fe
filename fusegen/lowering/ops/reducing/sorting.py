"""Sorts and top-k along one dimension. A row of keys that fits in registers goes through a bitonic network.

A longer one is generated only where few of its keys need sorting: for top-k, and where all but the largest are masked.
The library's radix sort takes half as long as a network and merges over all of them.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fusegen.ir.buffers import Buffer, axes_of, coords_of
from fusegen.ir.expr import TRUE, Expr, apply, combine, const, is_negative, store, value_of, walk, where
from fusegen.ir.index import ZERO, Index, Loaded, index_of
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Size, next_power_of_2
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.elementwise.arithmetic import is_nan
from fusegen.lowering.ops.movement.views import reshaped
from fusegen.lowering.ops.reducing.sort_keys import Keys
from fusegen.lowering.registry import Unsupported, aten, lowers
from fusegen.lowering.values import Value

HELD = 4096  # keys that one program can sort
QUICK = 1024  # and that it sorts sooner than the library, unless they are many and wide
FEW = 2**19  # elements, whose network takes about as long as a few launches
WAYS = 4  # runs that a pass merges
MOST_PAIRS = 2**22  # that are compared where elements are too wide for a key
ROOM = 512  # for the elements that a mask leaves, which are sorted sooner if they fit
_PEAKS = ("max", "argmax", "exponentials", "sort")  # the combiners that find a row's largest elements


def _in_chunks(keys: Value, length: int) -> Value:
    *leading, count = keys.shape
    return keys.reindex([*leading, count // length, length], lambda at: [*at[:-2], at[-2] * length + at[-1]])


def _sorted(keys: Value, kept: int) -> Expr:
    """Along the last dimension. Only the first so many are right."""
    limit = const(next_power_of_2(max(kept, 2)), keys.dtype)
    return combine("scan", "sort", [keys.expr, limit], axes_of(keys.shape)[-1:])[0]


def _count_above(key: Expr, keys: Value, leading: Sequence[Index], start: Index, length: int) -> Expr:
    """By a binary search of the sorted run that starts there."""
    count, left = const(0, torch.int32), length
    while left:
        step = max(left // 2, 1)
        probe = keys.at([*leading, start + index_of(Loaded(count, length - step + 1)) + (step - 1)])
        count, left = where(probe > key, count + step, count), left - step
    return count


def _merged(keys: Value, length: int, ways: int) -> tuple[list[Size], Expr, Index]:
    """Merges each `ways` runs of that length. Gives the loop's shape, and at each point a key and its new place."""
    shape = [*keys.shape[:-1], keys.shape[-1] // (ways * length), ways, length]
    *leading, group, run, place = coords_of(shape)
    key, rank = keys.at([*leading, (group * ways + run) * length + place]), value_of(place).to(torch.int32)
    for other in range(1, ways):
        rank += _count_above(key, keys, leading, (group * ways + (run + other) % ways) * length, length)
    return shape, key, group * (ways * length) + index_of(Loaded(rank, ways * length))


def _ways(chunks: int) -> tuple[int, ...]:
    """Of each pass: the fewest passes whose product is at least the number of chunks, with the fewest searches."""
    passes = next(n for n in itertools.count(1) if WAYS**n >= chunks)
    enough = (ways for ways in itertools.product(range(2, WAYS + 1), repeat=passes) if math.prod(ways) >= chunks)
    return min(enough, key=lambda ways: math.prod(ways) * sum(ways))


class _Sorter:
    """Fills the results with the first `kept` elements of each row in the order, and with their positions."""

    def __init__(self, builder: Builder, x: Value, dim: int, kept: int, is_descending: bool) -> None:
        self.builder, self.dim, self.kept, self.is_descending = builder, dim, kept, is_descending
        self.leading, self.count = [*x.shape[:dim], *x.shape[dim + 1 :]], int(x.shape[dim])
        self.x = x.reindex([*self.leading, self.count], lambda at: [*at[:dim], at[-1], *at[dim:-1]])
        self.results = [builder.result_buffer(spec) for spec in builder.out]

    def _keys(self, step: int = 1) -> tuple[Value, Keys]:
        """Padded to a multiple of the step."""
        *at, position = coords_of(shape := (*self.leading, -(-self.count // step) * step))
        coding, is_real = Keys(self.x.dtype, shape[-1], self.is_descending), is_negative(position - self.count)
        return Value(shape, coding.of(self.x.at([*at, position], is_real), position, is_real)), coding

    def _row(self, shape: Sequence[Size]) -> tuple[Index, ...]:
        return coords_of(shape)[: len(self.leading)]

    def _emit(self, shape: Sequence[Size], stores: Sequence[Expr]) -> None:
        axes, is_scan = axes_of(shape), any(node.op == "scan" for node in walk(stores))
        self.builder.emit(*((axes[:-1], axes[-1:]) if is_scan else (axes, ())), stores)

    def _finish(self, shape: Sequence[Size], place: Index, found: Sequence[Expr], mask: Expr = TRUE) -> None:
        at, mask = self._row(shape), mask & is_negative(place - self.kept)
        offsets = (result.offset([*at[: self.dim], place, *at[self.dim :]]) for result in self.results)
        self._emit(shape, [store(*each, mask) for each in zip(self.results, offsets, found, strict=True)])

    def _first_keys(self, keys: Value, kept: int, mask: Expr = TRUE) -> Value:
        result, at = self.builder.temporary([*keys.shape[:-1], kept], keys.dtype, "keys"), coords_of(keys.shape)
        self._emit(
            keys.shape, [store(result, result.offset(at), _sorted(keys, kept), mask & is_negative(at[-1] - kept))]
        )
        return Value.of(result)

    def by_network(self) -> None:
        keys, coding = self._keys()
        self._finish(keys.shape, coords_of(keys.shape)[-1], coding.results(_sorted(keys, self.kept)))

    def by_pairs(self) -> None:
        """An element's place is the number of those that precede it."""
        x = self.x
        *row, own, other = coords_of(shape := (*x.shape, self.count))
        ours, theirs = x.at([*row, own]), x.at([*row, other])
        less, more = (ours, theirs) if self.is_descending else (theirs, ours)
        is_tied = ours.eq(theirs) | (is_nan(ours) & is_nan(theirs))
        precedes = where(is_tied, is_negative(other - own), (less < more) | is_nan(more))
        (rank,) = self.builder.reduce("sum", [Value(shape, precedes.to(torch.int32))], [x.rank], ["rank"])
        place = index_of(Loaded(rank.at([*coords_of(x.shape), ZERO]), self.count))
        self._finish(x.shape, place, [x.expr, value_of(coords_of(x.shape)[-1])])

    def by_leaders(self, groups: Sequence[int]) -> None:
        """The first k keys all lie in the k groups whose own first keys are the largest. Those are found likewise."""
        keys, coding = self._keys(math.prod(groups))
        levels = []
        for group in groups:
            levels.append(chunks := _in_chunks(keys, group))
            keys = reshaped(self.builder.reduce("max", [chunks], [keys.rank], ["leader"])[0], chunks.shape[:-1])
        for chunks in reversed(levels):
            best, (count, group) = self._first_keys(keys, self.kept), chunks.shape[-2:]
            *row, number = coords_of(shape := (*self.leading, self.kept * group))
            led = levels[0].shape[-2] * groups[0] // count  # elements, by each leader
            chosen = coding.position(best.at([*row, number // group])) >> led.bit_length() - 1
            keys = Value(shape, chunks.at([*row, index_of(Loaded(chosen, count)), number % group]))
        self._finish(shape, number, coding.results(_sorted(keys, self.kept)))

    def _by_merging(self, is_needed: Value) -> None:
        """For the rows that need it, which are expected to be none."""

        def needed(shape: Sequence[Size]) -> Expr:
            return apply("rarely", is_needed.at([*self._row(shape), ZERO]))

        *earlier, last = plan = _ways(-(-self.count // HELD))
        keys, coding = self._keys(HELD * math.prod(plan))
        chunks, length = _in_chunks(keys, HELD), HELD
        keys = reshaped(self._first_keys(chunks, HELD, needed(chunks.shape)), keys.shape)
        for ways in earlier:
            (shape, key, place), longer = (
                _merged(keys, length, ways),
                self.builder.temporary(keys.shape, keys.dtype, "keys"),
            )
            self._emit(shape, [store(longer, longer.offset([*self._row(shape), place]), key, needed(shape))])
            keys, length = Value.of(longer), length * ways
        shape, key, place = _merged(keys, length, last)
        self._finish(shape, place, coding.results(key), needed(shape))

    def past_the_masked(self) -> None:
        """Those that are -inf are in order already. The others are gathered and sorted, if there is room for them."""
        builder, x, count, (keys, coding) = self.builder, self.x, self.count, self._keys()
        is_open = x.widen().map(lambda element: element.ne(-math.inf))
        (running,) = builder.scan("sum", [is_open.to(torch.int32)], x.rank - 1)
        opened = running.reindex([*self.leading, 1], lambda at: [*at[:-1], index_of(count - 1)])
        *row, position = coords_of(x.shape)
        few, earlier = builder.temporary([*self.leading, HELD], keys.dtype, "keys"), running.expr - 1
        slot = few.offset([*row, index_of(Loaded(earlier, HELD))])
        self._emit(x.shape, [store(few, slot, keys.expr, is_open.expr & (earlier < HELD))])
        place = value_of(position).to(torch.int32) - running.expr
        place = place + opened.expr if self.is_descending else place
        found = const(-math.inf, x.dtype), value_of(position)
        self._finish(x.shape, index_of(Loaded(place, count)), found, ~is_open.expr)

        is_many = opened.expr > ROOM
        for room, fits in (ROOM, ~is_many), (HELD, apply("rarely", is_many & (opened.expr <= HELD))):
            *row, slot = coords_of(shape := (*self.leading, room))
            is_used = (number := value_of(slot).to(torch.int32)) < opened.expr
            gathered = Value(shape, where(is_used, Value.of(few).at([*row, slot]), torch.iinfo(keys.dtype).min))
            at = index_of(Loaded(number if self.is_descending else number + (count - opened.expr), count))
            self._finish(shape, at, coding.results(_sorted(gathered, room)), is_used & fits)
        self._by_merging(opened.map(lambda total: total > HELD))


def _formula(builder: Builder, elements: Sequence[Expr]) -> list[Expr]:
    """Their nodes, and those of the pointwise values that they read."""
    nodes: dict[Expr, None] = {}
    while found := walk(elements, nodes):
        nodes |= dict.fromkeys(found)
        elements = [builder.computed[n.buffer] for n in found if n.op == "read" and n.buffer in builder.computed]
    return [*nodes]


def _is_cut(builder: Builder, x: Value) -> bool:
    """True if elements became -inf by a comparison with their row's largest. Few are then expected to be left."""
    selects = (node for node in _formula(builder, [x.expr]) if node.op == "where")
    tests = [node.args[0] for node in selects if any(side.is_const(-math.inf) for side in node.args[1:])]
    sources = {node.buffer for node in _formula(builder, tests) if node.op == "read"}
    writers = (loop for loop in builder.operations if isinstance(loop, Loop) and not sources.isdisjoint(loop.writes))
    return any(node.data in _PEAKS for loop in writers for node in loop.nodes if node.op in ("reduce", "scan"))


def _groups(count: int, kept: int) -> list[int]:
    """For one level of leaders, or for two if one would leave too many keys to sort. None, if two would too."""
    # With one level it sorts count / group keys, and then kept * group.
    least = -(-count // HELD)
    single = next_power_of_2(max(min(math.isqrt(count // kept), HELD // (2 * kept) + 1), least))
    twice = max(next_power_of_2(math.isqrt(least - 1) + 1), 4)
    groups = [single] if single <= HELD // kept else [twice, twice]
    return groups if 4 <= groups[0] <= HELD // kept else []


def _first(builder: Builder, x: Value, dim: int, kept: Size | None, is_descending: bool) -> list[Buffer]:
    count, elements = x.shape[dim] if x.rank else 1, builder.hints(x.numel)
    kept = count if kept is None else kept
    has_key = x.dtype.is_signed if x.dtype.itemsize > 1 else not x.dtype.is_floating_point
    if type(count) is not int or type(kept) is not int or count < 2 or not (kept and elements and has_key):
        raise Unsupported
    if not builder.runs_triton(builder.device):
        raise Unsupported
    sorter = _Sorter(builder, x, x.dim(dim), kept, is_descending)
    if x.dtype.itemsize == 8:
        if elements * count > MOST_PAIRS:
            raise Unsupported
        sorter.by_pairs()
    elif (groups := _groups(count, kept)) and (count > QUICK or elements > FEW):
        sorter.by_leaders(groups)
    elif count <= (QUICK // 2 if kept == count and x.dtype.itemsize > 2 and elements > FEW else QUICK):
        sorter.by_network()
    elif count > HELD and x.dtype.is_floating_point and _is_cut(builder, x):
        sorter.past_the_masked()
    else:
        raise Unsupported
    return sorter.results


@lowers(aten.sort.default, aten.sort.stable)
def sort(builder: Builder, x: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Buffer]:
    return _first(builder, x, dim, None, descending)


@lowers(aten.topk.default)
def topk(builder: Builder, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Buffer]:
    return _first(builder, x, dim, k, largest)
