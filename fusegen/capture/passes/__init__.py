"""The graph passes, in the order in which they run. Each edits an fx.Graph in place.

A graph's role says where it stands:

| role               | graph                                                        |
|--------------------|--------------------------------------------------------------|
| dynamo             | Dynamo's own, before AOTAutograd chooses attention's kernels |
| joint              | forward and backward in one, before they are partitioned     |
| forward, backward  | the two halves after partitioning                            |
| inference          | a graph with no backward, which is never partitioned         |
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusegen.capture.attention.matching import generate_attention
from fusegen.capture.attention.relative import look_up_by_diagonal
from fusegen.capture.attention.simplify import simplify_attention
from fusegen.capture.collectives import drop_second_waits, reduce_in_memory_order
from fusegen.capture.passes.batching import batch_products
from fusegen.capture.passes.buckets import bucket_collectives
from fusegen.capture.passes.chunks.choice import chunk_rows
from fusegen.capture.passes.complex_pairs import split_complex
from fusegen.capture.passes.convolutions.calls import split_convolutions
from fusegen.capture.passes.convolutions.depthwise import replace_depthwise
from fusegen.capture.passes.convolutions.gaps import leave_gaps
from fusegen.capture.passes.convolutions.layouts import lay_out_convolutions
from fusegen.capture.passes.cumprod import replace_cumprod
from fusegen.capture.passes.host_constants import make_constants_on_the_gpu
from fusegen.capture.passes.matmul_padding import pad_matmuls
from fusegen.capture.passes.missing_gradients import expect_missing_gradients
from fusegen.capture.passes.redundancy import drop_clones, merge_repeats
from fusegen.capture.passes.regions import expose_regions, inline_inner_regions
from fusegen.capture.passes.rewrites import (
    check_one_hot,
    drop_unread_statistics,
    mask_relu_from_norm,
    order_overlapping_members,
    route_by_offsets,
    share_seeds,
)
from fusegen.capture.passes.sorts import narrow_sorts, share_sorts
from fusegen.capture.passes.summed_products import find_summed_products
from fusegen.capture.recurrences.passes import compile_loops, decompose_steps


class GraphPass(NamedTuple):
    run: Callable[..., Any]  # it may return notes for the report
    roles: tuple[str, ...]  # of the graphs that it runs on
    takes: str = ""  # its further arguments, by their name in backend.py
    option: str = ""  # that must be on


_WHOLE = ("joint", "inference")

GRAPH_PASSES = (
    # Needs attention as one call. Once AOTAutograd has traced it, a mask has already ruled out the fastest kernels.
    GraphPass(simplify_attention, ("dynamo",)),
    # After the masks that need not exist are gone, and before autograd, so that its backward pass is ours too.
    GraphPass(generate_attention, ("dynamo",), takes="attention"),
    # Before autograd, so that a step is traced and differentiated once. Attention in a body is found first, and keeps
    # its loop unrolled.
    GraphPass(compile_loops, ("dynamo",)),
    # Must precede autograd, whose own formula it replaces.
    GraphPass(replace_cumprod, ("dynamo",)),
    # Before AOTAutograd, which takes the op apart.
    GraphPass(check_one_hot, ("dynamo",)),
    # Before AOTAutograd, which makes the op functional.
    GraphPass(order_overlapping_members, ("dynamo",)),
    # Before AOTAutograd, which keeps the first trace that it makes of each region.
    GraphPass(inline_inner_regions, ("dynamo",)),
    # Needs Dynamo's graph, which still shows that the user's call was in place.
    GraphPass(reduce_in_memory_order, ("dynamo",)),
    # Before the choice of what to save, which must know what a region's results are.
    GraphPass(expose_regions, ("joint",)),
    # Before the choice of what to save, so that the backward pass is handed no tensor on the CPU.
    GraphPass(make_constants_on_the_gpu, _WHOLE),
    # Numbers the random draws. It must precede any merging of equal nodes, which would take two draws for one.
    GraphPass(share_seeds, _WHOLE),
    # After autograd, whose formulas are complex too, and before the choice of what to save, which must see real ops.
    GraphPass(split_complex, _WHOLE),
    # Needs both halves, and leaves the backward pass a vector to read where it would have saved a matrix.
    GraphPass(look_up_by_diagonal, _WHOLE),
    # These three change what the backward pass reads, so they must precede the choice of what to save.
    GraphPass(mask_relu_from_norm, _WHOLE),
    GraphPass(drop_unread_statistics, _WHOLE),
    GraphPass(route_by_offsets, _WHOLE),
    # Before the choice of what to save, so that the wide keys need not be.
    GraphPass(narrow_sorts, _WHOLE),
    # Needs both halves, and adds to what the backward pass reads.
    GraphPass(share_sorts, ("joint",), takes="would_sort"),
    # After autograd, whose gradients of such a sum are such sums too.
    GraphPass(find_summed_products, _WHOLE),
    # Before the layouts of convolutions are chosen, so that the sum of the bias's gradient joins the conversion.
    GraphPass(split_convolutions, _WHOLE, takes="is_gpu"),
    # Once each result has a call of its own.
    GraphPass(leave_gaps, _WHOLE, takes="is_gpu"),
    # These two need both halves, so that the forward and the backward pass can share one padded or converted copy.
    GraphPass(pad_matmuls, _WHOLE, takes="is_gpu"),
    GraphPass(lay_out_convolutions, _WHOLE, takes="is_gpu"),
    # Once convolutions have their layouts, and have lost their biases.
    GraphPass(replace_depthwise, _WHOLE, takes="is_gpu"),
    # Before the chunks, which are products of one shape too.
    GraphPass(batch_products, _WHOLE, takes="launch_bytes"),
    # After the padding, so that all chunks share one padded weight, and one padded gradient of it.
    GraphPass(chunk_rows, _WHOLE, takes="products"),
    # Last, because the passes above add copies and repeats. Those between dropped clones are then repeats too.
    GraphPass(drop_clones, ("forward", "backward", "inference")),
    GraphPass(merge_repeats, _WHOLE),
    # Before the buckets, whose members each have one wait.
    GraphPass(drop_second_waits, ("forward", "backward", "inference")),
    # After the clones are dropped, because its copies keep the members of a bucket from sharing memory.
    GraphPass(bucket_collectives, ("forward", "backward", "inference"), option="bucket_collectives"),
    # After the clones are dropped, so that it sees each gradient's last readers.
    GraphPass(expect_missing_gradients, ("backward",), takes="is_replayed"),
    GraphPass(decompose_steps, ("forward", "backward", "inference"), takes="decompositions"),
)
