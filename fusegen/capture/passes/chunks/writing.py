"""Writes a region anew for each chunk of its rows, and joins or merges the chunks' results."""

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusegen.capture.nodes import contiguous, example, is_elementwise, is_pure, is_tensor, late_sources, shape_of
from fusegen.capture.passes.chunks.regions import Region, elements
from fusegen.capture.passes.chunks.rows import PERMUTES, PRODUCTS, Rows, is_reshape, works_apart
from fusegen.capture.passes.chunks.spellings import cast
from fusegen.ir.sizes import Size, canon, product
from fusegen.torch_internals.operators import FloorDiv

aten = torch.ops.aten

ROW_TILE = 128


def _bounds(rows: Size, count: int) -> list[tuple[Size, Size]]:
    if type(rows) is int:
        starts: list[Any] = list(range(0, rows, -(-rows // (count * ROW_TILE)) * ROW_TILE))
    else:
        starts = [canon(number * FloorDiv(rows, count)) for number in range(count)]
    return list(zip(starts, [*starts[1:], rows], strict=True))


def _chunk_shape(node: fx.Node, rows: Rows, count: Size) -> list[Size]:
    return [count if dim == rows.dims[0] else 1 if dim in rows.dims else n for dim, n in enumerate(shape_of(node))]


def _rows_first(rows: Rows, rank: int) -> tuple[list[int], list[int]]:
    """That order of the dimensions, and its inverse."""
    order = [*rows.dims, *(dim for dim in range(rank) if dim not in rows.dims)]
    return order, [order.index(dim) for dim in range(rank)]


class _Writer:
    def __init__(self, region: Region, anchor: fx.Node) -> None:
        self.region, self.anchor, self.flattened = region, anchor, functools.cache(self._flattened)
        self.insert, self.source = region.edits.before(anchor), anchor

    def add(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """The backward pass is handed nothing wide, and need not repeat a chunk for anything narrow."""
        node = self.insert(op, *args, **kwargs)
        for key in ("recompute", "ac_graph_id"):
            node.meta.pop(key, None)
        if self.source in self.region.wide:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        node.meta["stack_trace"] = self.source.meta.get("stack_trace")
        return node

    def reshaped(self, x: fx.Node, shape: Sequence[Size]) -> fx.Node:
        if shape_of(x) == tuple(shape):
            return x
        if [n for n in shape_of(x) if n != 1] != [n for n in shape if n != 1]:
            x = contiguous(self.add, x)
        return self.add(aten.view.default, x, list(shape))

    def permuted(self, x: fx.Node, order: list[int]) -> fx.Node:
        return x if order == sorted(order) else self.add(aten.permute.default, x, order)

    def _flattened(self, x: fx.Node, rows: Rows, rank: int) -> fx.Node:
        """With all the product's rows along its first dimension."""
        shape, sizes = [1] * (rank - example(x).dim()) + [*shape_of(x)], dict(zip(rows.dims, rows.sizes, strict=True))
        if (full := [sizes.get(dim, size) for dim, size in enumerate(shape)]) != [*shape_of(x)]:
            x = self.add(aten.expand.default, x, full)
        x = self.permuted(x, _rows_first(rows, rank)[0])
        rest = shape_of(x)[len(rows.dims) :]
        if rows.cut:
            whole, place, before, after = rows.cut
            x = self.reshaped(x, [*whole[:place], canon(whole[place] - before - after), *whole[place + 1 :], *rest])
            x = self.add(aten.constant_pad_nd.default, x, [0, 0] * (example(x).dim() - place - 1) + [before, after])
        return self.reshaped(x, [product(rows.cut[0] if rows.cut else rows.sizes), *rest])

    def joined(self, parts: Sequence[fx.Node], rows: Rows) -> fx.Node:
        order, back = _rows_first(rows, example(parts[0]).dim())
        x = self.permuted(self.add(aten.cat.default, list(parts), rows.dims[0]), order)
        rest = shape_of(x)[len(rows.dims) :]
        if rows.cut:
            whole, place, before, after = rows.cut
            x = self.add(aten.slice.Tensor, self.reshaped(x, [*whole, *rest]), place, before, whole[place] - after)
        return contiguous(self.add, self.permuted(self.reshaped(x, [*rows.sizes, *rest]), back))

    def merged(self, node: fx.Node, parts: Sequence[fx.Node]) -> Any:
        rows, add, self.source = self.region.steps[node].made, self.add, node
        if not isinstance(example(node), torch.Tensor):
            lists = [[add(operator.getitem, part, n) for part in parts] for n in range(len(example(node)))]
            return [self.joined(each, rows) for each in lists] if rows else self._merged_statistics(*lists)
        merge = aten.amax.default if node.target is aten.gather.default else node.target
        if rows:
            return self.joined(parts, rows)
        return cast(add, add(merge, add(aten.stack.default, list(parts)), [0]), example(node).dtype)

    def _merged_statistics(self, peaks: list[fx.Node], logs: list[fx.Node]) -> list[fx.Node]:
        add = self.add
        peak = add(aten.amax.default, each := add(aten.stack.default, peaks), [0])
        terms = add(aten.add.Tensor, add(aten.stack.default, logs), add(aten.sub.Tensor, each, peak))
        terms = add(aten.masked_fill.Scalar, terms, add(aten.eq.Scalar, each, -math.inf), -math.inf)
        return [peak, add(aten.logsumexp.default, terms, [0])]


class _Chunk:
    def __init__(self, writer: _Writer, start: Size, stop: Size) -> None:
        self.writer, self.region, self.add = writer, writer.region, writer.add
        self.start, self.stop, self.count = start, stop, canon(stop - start)
        self.values: dict[fx.Node, fx.Node] = {}
        self.laid_out: dict[fx.Node, fx.Node] = {}
        self.part = functools.cache(self._part)

    def _part(self, x: fx.Node, rows: Rows, rank: int) -> fx.Node:
        """Of an operand that is broadcast to that rank."""
        if x in self.values:
            return self.values[x]
        shape = shape_of(x) if is_tensor(x) else ()
        own_rows = rows.shifted(len(shape) - rank)
        if all(dim < 0 or shape[dim] == 1 for dim in own_rows.dims):
            return x
        has_all = min(own_rows.dims) >= 0 and tuple(shape[dim] for dim in own_rows.dims) == rows.sizes
        if has_all and elements(x) >= self.region.least and x not in self.region.rows and is_pure(x):
            is_filled = x.target in (aten.expand.default, aten.full.default, aten.new_zeros.default)
            is_along = works_apart(x, own_rows) and len(shape_of(x.args[0])) == len(shape)
            if is_filled or is_along or (is_elementwise(x) and self._is_on_one_device(x)):
                return self._repeated(x, own_rows, own_rows, len(shape))  # or else it might be stored whole
        flat = self.add(aten.slice.Tensor, self.writer.flattened(x, rows, rank), 0, self.start, self.stop)
        spread = self.writer.reshaped(flat, [self.count, *[1] * (len(rows.dims) - 1), *shape_of(flat)[1:]])
        return self.writer.permuted(spread, _rows_first(rows, rank)[1])

    @staticmethod
    def _is_on_one_device(node: fx.Node) -> bool:
        return node.target is not aten._to_copy.default or example(node.args[0]).device == example(node).device

    def _repeated(self, node: fx.Node, given: Rows, made: Rows | None, rank: int) -> fx.Node:
        def operand(source: fx.Node) -> fx.Node:
            return source if node.target is aten.new_zeros.default else self.part(source, given, rank)

        args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
        if node.target in (aten.expand.default, aten.slice_backward.default, aten.new_zeros.default, aten.full.default):
            assert made
            place = int(node.target is not aten.full.default)
            args = (*args[:place], _chunk_shape(node, made, self.count), *args[place + 1 :])
        return self.add(node.target, *args, **kwargs)

    def operands(self, node: fx.Node) -> list[fx.Node]:
        """Of a product."""
        (given, made), (*bias, left, right) = self.region.steps[node], node.args
        if made and made.dims == (0,):
            return [*bias, self._by_rows(left, made), right]
        if made:
            return [left, self._by_rows(right, made)]
        return [self._by_rows(left, given._replace(dims=(1,))), self._by_rows(right, given._replace(dims=(0,)))]

    def _by_rows(self, x: fx.Node, rows: Rows) -> fx.Node:
        """A wide operand is laid out as the product was, so that it can take that one's place in memory."""
        if x not in self.region.wide:
            return self.part(x, rows, 2)
        base = x
        while base.target in PERMUTES and base.args[0] in self.values and example(base.args[0]).dim() == 2:
            base = base.args[0]
        order = _rows_first(self.region.rows[base], 2)[0]
        if base not in self.laid_out:
            part = self.part(base, self.region.rows[base], 2)
            self.laid_out[base] = contiguous(self.add, self.writer.permuted(part, order))
        return self.writer.permuted(self.laid_out[base], _rows_first(rows, 2)[0])

    def _gathered(self, node: fx.Node, rows: Rows) -> fx.Node:
        """Across the rows. Positions in other chunks give -inf."""
        add, (x, dim, index) = self.add, node.args[:3]
        own_index = add(aten.sub.Tensor, index, self.start)
        inside = add(aten.clamp.default, own_index, 0, canon(self.count - 1))
        picks = add(aten.gather.default, self.part(x, rows, example(x).dim()), dim, inside)
        return add(aten.masked_fill.Scalar, picks, add(aten.ne.Tensor, inside, own_index), -math.inf)

    def _restored(self, node: fx.Node, x: fx.Node, given: Rows) -> fx.Node:
        """With zeros in the rows that the slice had dropped."""
        shape = [size if dim in given.dims else 1 for dim, size in enumerate(shape_of(node.args[0]))]
        ones = self.add(aten.full.default, shape, True, dtype=torch.bool, device=example(x).device)
        is_dropped = self.add(aten.bitwise_not.default, self.part(ones, given, len(shape)))
        return self.add(aten.masked_fill.Scalar, x, is_dropped, 0)

    def value(self, node: fx.Node) -> fx.Node:
        (given, made), first = self.region.steps[node], node.args[0]
        if node.target is operator.getitem:
            return self.add(operator.getitem, self.values[first], node.args[1])
        if node.target in PRODUCTS:
            return self.add(node.target, *self.operands(node), **node.kwargs)
        if node.target is aten.gather.default and not made:
            return self._gathered(node, given)
        rank = len(shape_of(node if is_elementwise(node) or node.target is aten.expand.default else first))
        if made and is_reshape(node):
            x = self.part(first, given, example(first).dim())
            return self.writer.reshaped(x, _chunk_shape(node, made, self.count))
        if made and made.cut != given.cut:
            x = self.part(first, given, rank)
            return x if made.cut else self._restored(node, x, given)
        return self._repeated(node, given, made, rank)


def write_chunks(region: Region, rim: Sequence[fx.Node], whole: Collection[fx.Node], count: int) -> dict[fx.Node, Any]:
    """Replaces these nodes of the rim, and gives what stands for each."""
    needed, anchor = region.needed(rim, whole), min(rim)
    for node in late_sources(needed, rim) or ():
        anchor.prepend(node)
    writer, sums = _Writer(region, anchor), dict[fx.Node, fx.Node]()
    parts = {node: list[fx.Node]() for node in rim if node.target not in PRODUCTS or region.steps[node].made}
    for bounds in _bounds(shape_of(region.products[0])[0], count):
        chunk = _Chunk(writer, *bounds)
        for node in needed:
            writer.source = node
            made = (
                writer.add(aten.addmm.default, sums[node], *chunk.operands(node)) if node in sums else chunk.value(node)
            )
            chunk.values[node] = made
            if node in parts:
                parts[node].append(made)
            elif node in rim:
                sums[node] = made
    results = sums | {node: writer.merged(node, each) for node, each in parts.items()}
    for node, result in results.items():
        region.edits.replace(node, result)
    return results
