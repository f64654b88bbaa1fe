"""Sorts a scatter's updates by their places, so that those of one place can be added up before they are written."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from fusegen.ir.buffers import Buffer, View, dense_buffer
from fusegen.ir.expr import (
    TRUE,
    Expr,
    apply,
    atoms_of,
    combine,
    is_negative,
    load,
    node,
    read,
    store,
    substitute,
    value_of,
    walk,
    where,
)
from fusegen.ir.index import Axis, Index, Loaded, flatten, index_of, unflatten, volume
from fusegen.ir.program import Call, Loop, Operation
from fusegen.ir.sizes import Size, ceil_quotient

RUN = 16  # sorted updates that one thread adds up


class Sorts(NamedTuple):
    """What a graph's scatters share."""

    orders: Mapping[Buffer, Buffer]  # that the graph has for some vectors of positions
    users: Counter[Hashable]  # by job: how many scatters could use it
    made: dict[Hashable, tuple[Buffer, Buffer]]  # by job: the sorted keys, and their order


def clamped(value: Expr, extent: Size) -> Index:
    """Valid whatever the memory holds, as the scratch tensors do that a kernel is timed with."""
    inside = apply("minimum", apply("maximum", value, 0), value_of(extent - 1).to(value.dtype))
    return index_of(Loaded(inside.to(torch.int64), extent))


class SortedScatter:
    """An update's key is the part of its place that tensors give, or -1 if it is masked. Equal keys are sorted once."""

    def __init__(self, loop: Loop) -> None:
        self.loop, (self.update,), mask = loop, loop.stores, loop.stores[0].mask or TRUE
        offset = self.update.indices[0]
        indirect = Index(tuple(term for term in offset.terms if not isinstance(term[0], Axis)))
        self.kept = tuple(axis for axis in loop.axes if axis in offset.axes - indirect.axes - mask.axes)
        self.summed = tuple(axis for axis in loop.axes if axis not in self.kept)
        terms = tuple(term for term in offset.terms if term[0] not in self.kept)
        # A lone position is the key as it stands, so that it is the same for rows of any width.
        self.step: Size = terms[0][1] if len(terms) == 1 else 1
        place = index_of(terms[0][0]) if len(terms) == 1 else Index(terms)
        self.rest, self.count, last = offset - Index(terms), volume(self.summed), place.bounds[1]
        self.extent = self.update.buffer.span if last is None else last + 1
        bits = self.extent.bit_length() if type(self.extent) is int else 63
        dtype, self.bias = (torch.int16, 2**15 - 1) if bits <= 16 else (torch.int32 if bits < 32 else torch.int64, 0)
        self.key = (where(mask, value_of(place), -1) - self.bias).to(dtype)  # a radix sort takes a pass for each byte
        self.job = self.key, self.summed

    def given_order(self, sorts: Sorts) -> Buffer | None:
        """It serves if the key follows from one element of that vector alone, and each is taken once."""
        nodes, coords = walk([self.key]), tuple(map(index_of, self.summed))
        sources = [n for n in nodes if n.op in ("read", "load") or any(isinstance(a, Axis) for a in atoms_of([n]))]
        is_whole = len(sources) == 1 and sources[0] is node("read", sources[0].dtype, (), coords, sources[0].data)
        return sorts.orders.get(sources[0].buffer) if is_whole and sources[0].buffer.shape == (self.count,) else None

    def _sorting(self, sorts: Sorts) -> list[Operation]:
        keys, in_order, order = (
            dense_buffer(f"_{label}_{len(sorts.made)}", dtype, self.loop.device, [self.count], label)
            for label, dtype in (("keys", self.key.dtype), ("sorted", self.key.dtype), ("order", torch.int64))
        )
        given, offset = self.given_order(sorts), flatten(self.summed)
        self.keys, self.order = sorts.made.setdefault(self.job, (in_order, given or order))
        if self.keys is not in_order:
            return []
        if given:
            key = substitute(self.key, {self.summed[0]: clamped(read(given, [offset]), self.count)})
            return [replace(self.loop, outer=self.summed, stores=(store(in_order, offset, key),))]
        call = (
            "aten.sort.stable",
            "torch.sort",
            (View.whole(keys),),
            {"stable": True},
            (((0,), in_order), ((1,), order)),
        )
        return [
            replace(self.loop, outer=self.summed, stores=(store(keys, offset, self.key),)),
            Call(*call, "library", self.loop.origins, self.loop.position, self.loop.fences, trusted_layout=True),
        ]

    def _key_at(self, place: Index) -> Expr:
        """Beyond the last update it is -1."""
        is_inside, wide = is_negative(place - self.count), torch.promote_types(self.keys.dtype, torch.int32)
        return where(is_inside, read(self.keys, [place], is_inside).to(wide) + self.bias, -1)

    def _value_at(self, place: Index) -> Expr:
        number = clamped(read(self.order, [place], is_negative(place - self.count)), self.count)
        coords = unflatten(number, [axis.extent for axis in self.summed])
        return substitute(self.update.args[0], dict(zip(self.summed, coords, strict=True)))

    def _offset(self, key: Expr) -> Index:
        return self.rest + clamped(key, self.extent) * self.step

    def _added(self, key: Expr, value: Expr, is_last: Expr, axes: tuple[Axis, ...]) -> Expr:
        return store(self.update.buffer, self._offset(key), value, (key >= 0) & is_last, "sum", axes)

    def once_each(self, sorts: Sorts) -> list[Operation]:
        """Results then repeat bit for bit. The last update of each place writes its own value, or adds their sum."""
        if not self.summed:
            return [self.loop]
        sorting, target, along = self._sorting(sorts), self.update.buffer, Axis(self.loop.fresh_id, self.count)
        key, value = self._key_at(place := index_of(along)), self._value_at(place)
        is_last, offset = (key >= 0) & key.ne(self._key_at(place + 1)), self._offset(key)
        if target.previous and self.update.data[1]:
            value = load(target.previous, offset, is_last) + combine("scan", "last_run", [value, key], [along])[0]
        outer, inner = (self.kept, (along,)) if self.update.data[1] else ((along, *self.kept), ())
        written = store(target, offset, value, is_last)
        return [*sorting, replace(self.loop, outer=outer, inner=inner, stores=(written,))]

    def by_runs(self, sorts: Sorts) -> list[Operation]:
        """Each point takes RUN updates, and adds the sum of each run of equal keys among them with one atomic."""
        sorting, axes = (
            self._sorting(sorts),
            (group := Axis(self.loop.fresh_id, ceil_quotient(self.count, RUN)), *self.kept),
        )
        places = [index_of(group) * RUN + step for step in range(RUN)]
        keys, total, stores = [*map(self._key_at, places)], self._value_at(places[0]), []
        for key, later, place in zip(keys, keys[1:], places[1:]):
            stores.append(self._added(key, total, key.ne(later), axes))
            total = where(key.eq(later), total + self._value_at(place), self._value_at(place))
        stores.append(self._added(keys[-1], total, TRUE, axes))
        return [*sorting, replace(self.loop, outer=tuple(a for a in axes if a.extent != 1), stores=tuple(stores))]
