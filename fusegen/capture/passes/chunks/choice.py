"""Chooses, for each wide product, whether it runs in chunks, and how the backward pass gets its gradients."""

from collections.abc import Collection, Sequence

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusegen.capture.nodes import (
    IsGpu,
    bytes_of,
    can_spell,
    example,
    following,
    hint,
    is_elementwise,
    is_view,
    late_sources,
    readers_of,
    shape_of,
    with_sources,
)
from fusegen.capture.passes.chunks.early import at_unit_scale, scale_of, scale_saved
from fusegen.capture.passes.chunks.regions import Edits, Region, elements, is_product
from fusegen.capture.passes.chunks.rows import PRODUCTS, REDUCTIONS
from fusegen.capture.passes.chunks.writing import write_chunks
from fusegen.torch_internals.aot_autograd import tangents_of

aten = torch.ops.aten

# Each chunk rounds the weight's gradient once more. With this many, its error is still under twice eager's.
MAX_CHUNKS = 5
LEAST_ROWS = 1024  # of a chunk, for its products to hide the traffic of adding to that gradient
LEAST_BYTES = 2**27  # of a chunk's result
LEAST_GROWTH = 2  # of a wide product's rows, from its operand to its result
TIME_WEIGHT = 2  # a share of the time is worth so many times that share of the memory

# Beside pointwise ops and views, those that a product's kernel can work out in its operand.
_PLACING = {*PRODUCTS, aten.scatter.src, aten.scatter_add.default, aten.constant_pad_nd.default}
_PLACING |= {aten.slice_backward.default}
_MULTIPLYING = (*PRODUCTS, aten.bmm.default, aten.baddbmm.default)


def _multiplies(product: fx.Node) -> int:
    return elements(product) * hint(example(product.args[-2]).shape[-1])


def _chunk_count(product: fx.Node) -> int:
    (rows, cols), inner = map(hint, example(product).shape), hint(example(product.args[-1]).shape[0])
    is_wide = cols >= LEAST_GROWTH * inner and example(product).is_floating_point()
    return min(MAX_CHUNKS, rows // LEAST_ROWS, bytes_of(product) // LEAST_BYTES) * is_wide


def _kept(region: Region, backward: Collection[fx.Node]) -> set[fx.Node]:
    """The forward pass's narrow results, which the backward pass reads whole."""
    return {node for node in region.rows if node not in region.wide and node not in backward}


def _can_write(region: Region, rim: Sequence[fx.Node], whole: Collection[fx.Node] = ()) -> bool:
    """False if a chunk would need a result that takes all the chunks, or rows that the region has not followed."""
    needed, merged = region.needed(rim, whole), {node for node in rim if node not in region.rows}
    if any(source in region.steps for product in region.products for source in product.all_input_nodes):
        return False
    return all(merged.isdisjoint(node.all_input_nodes) for node in needed) and late_sources(needed, rim) is not None


def _is_one_epilogue(region: Region) -> bool:
    """True if the product's own kernel can make all the reductions in one pass, and store nothing wide."""
    needed, (product, *others) = region.needed(region.rim, ()), region.products
    is_one_pass = all(node in region.wide or node in region.rim for node in needed)
    is_one_pass &= not any(source in region.rim for node in needed for source in node.all_input_nodes)
    by_rows = all(node.target in REDUCTIONS and region.steps[node].made for node in region.rim)
    return is_one_pass and by_rows and not others and example(product).element_size() == 2


def _recomputing_pays(region: Region, backward: Collection[fx.Node], count: int) -> bool:
    """Time is counted in the graph's multiplies. Memory is its inputs, their gradients and its products' results."""
    graph = region.products[0].graph
    products = [node for node in graph.nodes if node.target in _MULTIPLYING]
    held = [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
    memory = sum(map(bytes_of, [*held, *(node for node in products if node not in backward)]))
    time = 1 + sum(map(_multiplies, region.products)) / sum(map(_multiplies, products))
    return time**TIME_WEIGHT * (1 - sum(map(bytes_of, region.products)) * (1 - 1 / count) / memory) < 1


def _may_be_early(region: Region, rim: Sequence[fx.Node], backward: Collection[fx.Node]) -> bool:
    """Not under checkpointing, nor where several products would each hold a large gradient of one weight."""
    weight = (product := region.products[0]).args[-1]
    while is_view(weight) or weight.target in (aten._to_copy.default, aten.constant_pad_nd.default):
        weight = weight.args[0]
    casts = [weight, *(user for user in readers_of(weight) if elements(user) >= elements(weight))]
    uses = sum(node.target in PRODUCTS and node not in backward for cast in casts for node in readers_of(cast))
    is_shared = uses > len(region.products) and 2 * sum(map(bytes_of, rim)) > bytes_of(product)
    return not is_shared and not any("recompute" in node.meta for node in region.wide)


def _write_early(region: Region, rim: Sequence[fx.Node], backward: Collection[fx.Node], count: int) -> bool:
    """The backward pass keeps the whole region, for the rare case. The scheduler stores nothing wide of that."""
    wide = [node for node in region.needed(rim, _kept(region, backward)) if node in region.wide]
    is_pointwise = all(is_elementwise(node) or is_view(node) or node.target in _PLACING for node in wide)
    if not (is_pointwise and _may_be_early(region, rim, backward) and (found := scale_of(rim, backward))):
        return False
    scale, between = found
    inner = with_sources(wide, backward.__contains__)
    exits, copies = [node for node in rim if node not in inner], at_unit_scale(scale, between, region.edits)
    both = Region(region.products[0], region.edits)
    forward = [node for node in both.rim if node not in backward]
    if both.escapes or not {copies[node] for node in exits} <= {*forward} or not _can_write(both, forward):
        return False  # the copies stay unread
    results = write_chunks(both, forward, (), count)
    for node in (node for node in wide if node not in backward):
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    saved = {node: results[copies[node]] for node in exits}
    for node in saved.values():
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    late = following([node for node in rim if node in inner])
    is_narrow = {node: elements(node) < region.least for node in between}
    slopes = [n for n in between if is_narrow[n] and n not in late and not all(is_narrow.get(u, True) for u in n.users)]
    scale_saved(scale, slopes, saved, region.edits)
    return True


def _write(region: Region, backward: Collection[fx.Node], count: int, may_generate: bool) -> bool:
    forward, rim = ([node for node in region.rim if (node in backward) == side] for side in (False, True))
    narrow = _kept(region, backward)
    if all(node.target in PRODUCTS for node in forward) or any(node in backward for node in region.products):
        return False  # it is no loss, but a layer
    if region.escapes:  # where the caller holds the result, its gradient has no memory to take over
        whole = {*narrow, *region.products, *(node for node, _ in region.escapes)}
        is_returned = all(reader.op == "output" and node not in backward for node, reader in region.escapes)
        return bool(is_returned and rim and _can_write(region, rim, whole) and write_chunks(region, rim, whole, count))
    if not _can_write(region, forward) or not (
        _can_write(region, rim, narrow) if rim else not _is_one_epilogue(region)
    ):
        return False
    if rim and may_generate and _write_early(region, rim, backward, count):
        return True
    is_checkpointed = any("recompute" in node.meta for node in region.products)
    if rim and not (is_checkpointed or _recomputing_pays(region, backward, count)):
        return False
    for some, whole in ((forward, set()), (rim, narrow))[: 1 + bool(rim)]:
        write_chunks(region, some, whole, count)
    return True


def chunk_rows(graph: fx.Graph, is_gpu: IsGpu, may_generate: bool) -> None:
    """`may_generate` is false if all products must be the library's."""
    seen = following(tangents_of(graph))
    for product in [node for node in graph.nodes if is_product(node) and is_gpu(example(node).device)]:
        if product in seen or (count := _chunk_count(product)) < 2 or not can_spell(graph, shape_of(product)):
            continue
        region = Region(product, edits := Edits())
        seen.update(region.products)
        if _write(region, following(tangents_of(graph)), count, may_generate):
            seen.update(edits.replaced)
            edits.finish(region.steps)
        else:
            edits.undo()
