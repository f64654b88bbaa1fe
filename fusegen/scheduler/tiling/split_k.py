"""Split-K: the chunks of the dots' inner axis become a batch of products, and a later loop adds those up."""

import functools
import operator
from dataclasses import replace

from fusegen.ir.buffers import Buffer, dense_buffer
from fusegen.ir.expr import Expr, combine, dot_product, load, rewrite, store, value_of
from fusegen.ir.index import Axis, Index, flatten, index_of, unflatten, volume
from fusegen.ir.sizes import ceil_quotient
from fusegen.scheduler.plans import BATCH, COL, ROW, Layout, Nest

MAX_UNROLLED = 8  # chunks that are added up without a reduction, so that any loop can do it


def partial_products(nest: Nest, span: int, name: str, at: Index) -> tuple[Nest, dict[Expr, Buffer]]:
    """The nest that stores each chunk's sums at the offset, and each dot's buffer."""
    (inner,), count = nest.dots[0].combined_axes, volume(nest.outer)
    chunks = Axis(BATCH, ceil_quotient(inner.extent, span))
    bounds = tuple(value_of(index_of(chunks) * span + start) for start in (0, span))
    buffers = {
        dot: dense_buffer(f"{name}_{number}", dot.dtype, nest.device, [volume([chunks, *nest.outer])], "partial")
        for number, dot in enumerate(nest.dots)
    }
    stores = (
        store(buffer, index_of(chunks) * count + at, dot_product(dot.args[0], dot.args[1], inner, dot.data, bounds))
        for dot, buffer in buffers.items()
    )
    return replace(nest, stores=tuple(stores), batch=chunks), buffers


def with_unrolled_totals(nest: Nest, first: Nest, buffers: dict[Expr, Buffer], at: Index) -> tuple[Expr, ...]:
    offsets = [at + chunk * volume(nest.outer) for chunk in range(first.batch.extent)]
    totals = {dot: [load(buffer, offset) for offset in offsets] for dot, buffer in buffers.items()}
    return rewrite(nest.stores, known={dot: functools.reduce(operator.add, terms) for dot, terms in totals.items()})


def split_inner_axis(nest: Nest, span: int, name: str) -> list[Nest]:
    """With a second nest that adds up the chunks, and does the rest of the work."""
    rows, cols, place = nest.rows, nest.cols, (nest.origins, nest.position, nest.fences)
    first, buffers = partial_products(nest, span, name, at := flatten([rows, cols]))
    if type(first.batch.extent) is int and first.batch.extent <= MAX_UNROLLED:
        stores = with_unrolled_totals(nest, first, buffers, at)
        return [first, Nest((rows, cols), (), stores, *place, rows=rows, cols=cols, layout=Layout.ROWS)]
    results, summed = Axis(ROW, volume([rows, cols])), Axis(COL, first.batch.extent)
    totals = {
        dot: combine("reduce", "sum", [load(buffer, flatten([summed, results]))], [summed])[0]
        for dot, buffer in buffers.items()
    }
    moved = dict(zip((rows, cols), unflatten(index_of(results), (rows.extent, cols.extent)), strict=True))
    stores = rewrite(nest.stores, axes=moved, known=totals)
    return [first, Nest((results,), (summed,), stores, *place, rows=results, cols=summed, layout=Layout.ACROSS)]
