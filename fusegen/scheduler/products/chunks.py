"""Split-K with no launch of its own for the total: the loops that read a product add up its chunks as they load."""

from collections.abc import Sequence
from dataclasses import replace

from fusegen.ir.expr import Expr, load, rewrite
from fusegen.ir.index import volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints, next_power_of_2
from fusegen.scheduler.cost.product_profile import inner_loops
from fusegen.scheduler.plans import Nest
from fusegen.scheduler.products.merges import covers, stored_values
from fusegen.scheduler.tiling.candidates import powers
from fusegen.scheduler.tiling.origins import Makers, with_own_origins
from fusegen.scheduler.tiling.split_k import MAX_UNROLLED, partial_products, with_unrolled_totals

LEAST_SPAN = 256


def spans_for_readers(nest: Nest, hints: Hints) -> list[int]:
    """Powers of two, so that any tiling's steps divide them. There are none unless it fills its results alike."""
    dot, first = nest.dots[0], nest.stores[0]
    length = volume(dot.combined_axes)
    is_one_loop = len(inner_loops(nest)) == 1 and not dot.args[2:] and type(length) is int
    if not is_one_loop or nest.inner or nest.segment or nest.batch.extent != 1 or nest.is_unrolled:
        return []
    is_filled = first.axes == set(nest.outer) and covers([load(first.buffer, first.indices[0])], hints)
    if not is_filled or any(each.mask or each.data[1] or each.indices != first.indices for each in nest.stores):
        return []
    whole = next_power_of_2(length)
    return [span for span in powers(max(whole // MAX_UNROLLED, LEAST_SPAN), whole) if span < length]


def split_into_readers(
    nest: Nest, span: int, readers: Sequence[Loop], hints: Hints, makers: Makers
) -> tuple[Nest, list[Loop]] | None:
    """The product of the chunks, and the readers, which also take over its epilogue."""
    first, buffers = partial_products(nest, span, f"_{nest.writes[0].name}_partial", at := nest.stores[0].indices[0])
    results, merged = with_unrolled_totals(nest, first, buffers, at), []
    first, _ = with_own_origins([first, nest], makers)
    epilogue = tuple(origin for origin in nest.origins if origin not in first.origins)
    for reader in readers:
        known: dict[Expr, Expr] = {}
        for result in results:
            loads = [each for each in reader.loads if each.buffer is result.buffer]
            is_read_once = all(each.axes == set(reader.axes) for each in loads)
            if not is_read_once or (values := stored_values(result, loads, hints)) is None:
                return None
            known |= values
        origins = tuple(dict.fromkeys(epilogue + reader.origins))
        merged.append(replace(reader, stores=rewrite(reader.stores, known=known), origins=origins))
    return first, merged
