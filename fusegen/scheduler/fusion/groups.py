"""Groups of loops that share one set of axes, and the test of whether two groups may become one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr, rewrite
from fusegen.ir.index import ZERO, Axis, Index, flatten, index_of
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Size, canon, exact_quotient, is_nonnegative

AxisMap = dict[Axis, Index]
Axes = frozenset[Axis]
Access = tuple[Buffer, Index | None]  # the offset is None where it depends on data


class Refused(Exception):
    """Two groups stay apart. The message says why, in the user's terms."""


def _image(axes: Axes, moved: Mapping[Axis, Index]) -> Axes:
    return frozenset(new for axis in axes for new in (moved[axis].axes if axis in moved else (axis,)))


class Placed(NamedTuple):
    """A member of a group: a loop, with its axes mapped onto the group's."""

    loop: Loop
    axes: AxisMap
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    visits: Axes  # those that it loops over
    combines: Axes
    scans: bool

    @property
    def keeps(self) -> Axes:
        """The axes that its results have."""
        return self.visits if self.scans else self.visits - self.combines

    def moved(self, moved: AxisMap) -> Placed:
        if not moved:
            return self
        reads, writes = (
            tuple((buffer, index and index.substitute(moved)) for buffer, index in accesses)
            for accesses in (self.reads, self.writes)
        )
        axes = {axis: index.substitute(moved) for axis, index in self.axes.items()}
        visits, combines = _image(self.visits, moved), _image(self.combines, moved)
        return Placed(self.loop, axes, reads, writes, visits, combines, self.scans)


@dataclass(frozen=True, eq=False)
class Group:
    axes: tuple[Axis, ...]
    members: tuple[Placed, ...]
    inner: Axes = frozenset()  # what its row reductions combine
    broadcasts: bool = False  # a row's result is used along that row, so one program must see the whole row
    sums_rows: bool = False  # it also has reductions over the other axes

    @staticmethod
    def of(loop: Loop) -> Group:
        def access(node: Expr) -> Access:
            is_plain = not node.indices[0].values and (node.op == "load" or not (node.mask or node.data[1]))
            return node.buffer, node.indices[0] if is_plain else None

        reads, writes = (tuple(dict.fromkeys(map(access, nodes))) for nodes in (loop.loads, loop.stores))
        axes = {axis: index_of(axis) for axis in loop.axes}
        member = Placed(loop, axes, reads, writes, frozenset(loop.axes), frozenset(loop.inner), loop.has("scan"))
        return Group(loop.axes, (member,), member.combines)

    def accesses(self) -> dict[Access, None]:
        return dict.fromkeys(access for member in self.members for access in (*member.writes, *member.reads))

    def as_loop(self) -> Loop:
        """One loop, in which values pass from member to member without going through memory."""
        if len(self.members) == 1:
            return self.members[0].loop
        stored: dict[Buffer, dict[Index, Expr]] = {}
        stores: list[Expr] = []

        def forward(node: Expr) -> Expr | None:
            return stored[node.buffer][node.indices[0]] if node.op == "load" and node.buffer in stored else None

        members = sorted(self.members, key=lambda member: member.loop.position)
        for member in members:
            stores += (own := rewrite(member.loop.stores, forward, member.axes))
            for store in own:
                stored.setdefault(store.buffer, {})[store.indices[0]] = store.args[0]
        outer, inner = (tuple(axis for axis in self.axes if (axis in self.inner) == side) for side in (False, True))
        origins = dict.fromkeys(origin for member in members for origin in member.loop.origins)
        fences = max(member.loop.fences for member in members)
        return Loop(outer, inner, tuple(stores), tuple(origins), members[0].loop.position, fences)


class _Alignment:
    """Refines two groups' axes into common ones, piece by piece."""

    def __init__(self, first: Sequence[Axis], second: Sequence[Axis]) -> None:
        self.own = (first, second)
        self.pieces: tuple[dict[Axis, list[tuple[Axis, Size]]], ...] = ({}, {})
        self.next_id = max((axis.id for axis in first), default=-1) + 1

    def new_axis(self, extent: Size) -> Axis:
        self.next_id += 1
        return Axis(self.next_id - 1, extent)

    def match(self, first: Index, second: Index) -> bool:
        """Pair up axes so that the two indices are equal. Fails unless they walk the same elements."""
        if not (first.is_affine and second.is_affine and first.const == second.const):
            return False
        terms: Any = first.terms, second.terms  # of axes only
        left: list[dict[Size, Any]] = [{step: (axis, axis.extent, 1) for axis, step in side} for side in terms]  # type: ignore[union-attr]
        if len(left[0]) < len(first.terms) or len(left[1]) < len(second.terms):
            return False
        while (step := next((step for step in left[0] if step in left[1]), None)) is not None:
            ours, theirs = left[0].pop(step), left[1].pop(step)
            extent = ours[1] if exact_quotient(theirs[1], ours[1]) is not None else theirs[1]
            common = ours[0] if extent == ours[0].extent and ours[2] == 1 else self.new_axis(extent)
            for side, (axis, remaining, scale) in enumerate((ours, theirs)):
                rest = exact_quotient(remaining, extent)
                if rest is None or (rest != 1 and canon(step * extent) in left[side]):
                    return False
                self.pieces[side].setdefault(axis, []).append((common, scale))
                if rest != 1:
                    left[side][canon(step * extent)] = (axis, rest, canon(scale * extent))
        return not left[0] and not left[1]

    def match_rest(self) -> bool:
        rest = [[axis for axis in self.own[side] if axis not in self.pieces[side]] for side in range(2)]
        if rest[0] and rest[1]:
            return self.match(*map(flatten, rest))
        self.pieces[0].update({axis: [(axis, 1)] for axis in rest[0]})
        self.pieces[1].update({axis: [(self.new_axis(axis.extent), 1)] for axis in rest[1]})
        return True

    def result(self) -> tuple[tuple[Axis, ...], AxisMap, AxisMap]:
        axes = (new for side in range(2) for axis in self.own[side] for new, _ in reversed(self.pieces[side][axis]))
        first, second = (
            {
                axis: sum((index_of(new) * scale for new, scale in pieces), ZERO)
                for axis, pieces in self.pieces[side].items()
                if pieces != [(axis, 1)]
            }
            for side in range(2)
        )
        return tuple(dict.fromkeys(axes)), first, second


def _check_memory(members: Sequence[Placed]) -> set[Axes]:
    """Refuses memory hazards. Returns the axes of each result that another member broadcasts."""
    written: dict[Buffer, list[tuple[Placed, Buffer, Index | None]]] = {}
    for member in members:
        for buffer, index in member.writes:
            written.setdefault(buffer.storage, []).append((member, buffer, index))
    if any(buffer is not writes[0][1] for writes in written.values() for _, buffer, _ in writes):
        raise Refused("one overwrites what the other wrote")
    broadcast: set[Axes] = set()
    for member in members:
        for buffer, index in member.reads:
            if any(alias.storage in written for alias in buffer.aliases):
                raise Refused("one writes memory that the other may read through a view")
            for writer, version, place in written.get(buffer.storage, ()):
                if index is None or index != place:
                    verb = "needs other elements of the result" if buffer is version else "still reads other elements"
                    raise Refused(f"one {verb} than the other writes at the same step")
                if buffer is version and writer.keeps != member.visits:
                    broadcast.add(writer.keeps)
    return broadcast


def _checked_group(axes: tuple[Axis, ...], members: tuple[Placed, ...], fastest: Axes) -> Group:
    every = frozenset(axes)
    combined = {member.combines for member in members if member.combines}
    if any(member.combines and member.visits != every for member in members):
        raise Refused("a reduction would be repeated for each element of the larger loop")
    if any(member.visits != every and every - member.visits not in combined for member in members):
        raise Refused("they loop over different numbers of elements")
    needed = {every - kept for kept in _check_memory(members)}
    if any(member.scans and len(member.combines) > 1 for member in members):
        raise Refused("a scan's axis would have to be divided")
    if len(combined) <= 1:
        return Group(axes, members, next(iter(combined), frozenset()), bool(needed))
    first = next(member.combines for member in members if member.combines)
    if combined != {first, every - first} or any(member.scans for member in members):
        raise Refused("they reduce over different axes")
    if len(needed) > 1:
        raise Refused("results of both row and column reductions are needed at every element")
    inner = next(iter(needed), first if first & fastest else every - first)
    over_rows = (member.loop for member in members if member.combines == every - inner)
    if any(node.op == "reduce" and node.data != "sum" for loop in over_rows for node in loop.nodes):
        raise Refused("they reduce over different axes")
    return Group(axes, members, inner, bool(needed), sums_rows=True)


def fastest_axes(members: Sequence[Placed]) -> Axes:
    """The axis along which most of the accesses that span a whole loop are contiguous."""
    votes: dict[Axis, int] = {}
    for member in members:
        for buffer, index in (*member.reads, *member.writes):
            for axis, step in index.terms if index else ():
                if step in (1, -1) and isinstance(axis, Axis):
                    votes[axis] = votes.get(axis, 0) + buffer.dtype.itemsize * 100 ** len(index.axes)  # type: ignore[union-attr]
    return frozenset(sorted(votes, key=lambda axis: -votes[axis])[:1])


def _shared_accesses(first: Group, second: Group) -> Iterator[tuple[Index, Index]]:
    theirs: dict[Buffer, list[Index]] = {}
    for buffer, index in second.accesses():
        if index is not None:
            theirs.setdefault(buffer.storage, []).append(index)
    pairs = [(i, j) for buffer, i in first.accesses() if i is not None for j in theirs.get(buffer.storage, ())]
    # Accesses that leave the fewest axes to guess come first.
    pairs.sort(key=lambda pair: -min(len(pair[0].axes) - len(first.axes), 0) - len(pair[1].axes))
    yield from list(dict.fromkeys(pairs))[:4]


def _reversal(first: Group, second: Group, ours: Index, theirs: Index) -> AxisMap:
    """A loop that reads a scan's result the other way round turns itself, as in the gradient of cumsum."""
    is_ordered = any(member.scans or None in dict(member.writes).values() for member in second.members)
    if is_ordered or not any(member.scans for member in first.members):
        return {}
    is_backwards = any(not is_nonnegative(step) for _, step in theirs.terms)
    opposed = (axis for axis in first.inner & ours.axes if is_nonnegative(ours.coefficient(axis)) == is_backwards)
    return {axis: -index_of(axis) + (axis.extent - 1) for axis in opposed}


def joined(first: Group, second: Group) -> Group:
    """The two groups as one, with their axes matched through memory that both touch."""
    if any(m.loop.recurs for m in second.members) and not any(m.scans for m in first.members):
        return joined(second, first)  # only the other can turn
    refusal: Refused | None = None
    for ours, theirs in _shared_accesses(first, second):
        alignment, turned = _Alignment(first.axes, second.axes), _reversal(first, second, ours, theirs)
        if alignment.match(ours.substitute(turned), theirs) and alignment.match_rest():
            axes, move_first, move_second = alignment.result()
            members = (
                *(member.moved(move_first) for member in first.members),
                *(member.moved(move_second).moved(turned) for member in second.members),
            )
            try:
                return _checked_group(axes, members, fastest_axes(members))
            except Refused as reason:
                refusal = refusal or reason
    raise refusal or Refused("they visit different elements, or in orders that cannot be matched")
