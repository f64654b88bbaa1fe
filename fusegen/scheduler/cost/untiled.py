"""Events for work that has no kernel to count from: a library's product, or a loop at the best that it could do."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusegen.ir.buffers import View
from fusegen.ir.expr import Expr
from fusegen.ir.index import Axis, volume
from fusegen.ir.ops import cost_of
from fusegen.ir.program import Call, Loop, Operation, views_in
from fusegen.ir.sizes import Hints, product
from fusegen.scheduler.cost.accesses import alignment_of
from fusegen.scheduler.cost.counts import access_bytes, buffer_bytes, is_plain_product, kind_of, traffic
from fusegen.scheduler.cost.model import Usage, microseconds
from fusegen.scheduler.kernels.products import is_bounded
from fusegen.scheduler.plans import COL, COL_CHUNK, Nest
from fusegen.scheduler.target import GROUP_ROWS, VECTOR_BYTES, WIDEST_TILE, Cpu, Gpu, Target

Events = Mapping[str, float]
SPLIT_PRODUCTS = 6  # of bfloat16, for one of float32
LIBRARY_TILE = 128  # channels
LIBRARY_WHOLE_LENGTH = 4096  # if the card would idle, it splits an inner axis that is longer
LIBRARY_WINDOW = 32  # taps of an image. With more, and a whole tile of channels, it may use no tensor cores
PACKED_WIDTHS, PACKED_CHANNELS, MANY_GROUPS = (4, 8, 16), 32, 8  # it multiplies several of many narrow groups as one


def spread_out(events: Events, launches: Events, gpu: Gpu) -> Usage:
    """Of a kernel that shares these events out evenly, with a program on each processor and no waits."""
    shares = {name: count / gpu.processors for name, count in events.items()}
    return Usage(np.array([gpu.processors]), gpu.schedulers).add(shares, is_pipelined=1).add(launches)


@functools.lru_cache(maxsize=1024)  # layers repeat
def _spread_microseconds(events: Any, launches: Any, gpu: Gpu) -> float:
    return float(microseconds(spread_out(dict(events), dict(launches), gpu), gpu)[0])


def spread_microseconds(events: Events, launches: Events, gpu: Gpu) -> float:
    return _spread_microseconds(tuple(events.items()), tuple(launches.items()), gpu)


def _products(dot: Expr, loop: Loop, hints: Hints) -> float:
    """Multiply-adds. The batch of a dot with bounds shares its inner axis out."""
    batch = volume(frozenset().union(*(bound.axes for bound in dot.args[2:])))
    # Attention does as much work again after its scores, and is taken to skip half of them.
    axes = dot.axes if loop.walks else [axis for axis in loop.axes if axis.id != COL_CHUNK]
    if dot not in loop.outer_dots and isinstance(loop, Nest):  # each tile of columns makes it again
        axes = [*dot.axes, Axis(COL, -(-hints(loop.cols.extent) // WIDEST_TILE))]
    return hints(volume(axes)) * hints(volume(dot.combined_axes)) / max(hints(batch), 1)


def _events_of_call(call: Call, hints: Hints) -> dict[str, float]:
    """Of a call that is no plain product. Most count only by their bytes."""
    views, is_backward, products = [*views_in(call.args)], "backward" in call.name, 0.0
    shapes = [[*map(hints, view.shape)] for view in views if len(view.shape) > 2]
    if "scaled_dot_product" in call.name and shapes[2:]:  # taken to be causal
        products = math.prod(shapes[0]) * shapes[2][-2] * (2.5 if is_backward else 1)
    elif "convolution" in call.name and call.kind == "library" and shapes[1:]:
        image, (_, *window) = (shapes[0], shapes[2]) if is_backward else (map(hints, call.writes[0].shape), shapes[1])
        products = math.prod([*image, *window]) * len(call.writes)
    elif "addmm_" in call.name:
        products = hints(product([*views[0].shape, views[1].shape[1]])) * views[1].buffer.dtype.itemsize / 2
    read = (min(hints(product(v.shape)) * v.buffer.dtype.itemsize, buffer_bytes(v.buffer, hints)) for v in views)
    return {"bytes": sum(read) + sum(buffer_bytes(buffer, hints) for buffer in call.writes), "products": products}


def _events_of_loop(loop: Loop, hints: Hints, threads: int) -> dict[str, float]:
    everywhere = {axis for axis in loop.axes if axis.extent != 1}
    events = defaultdict[str, float](float, bytes=traffic(loop, hints))
    for node in (node for node in loop.nodes if node.axes == everywhere and node.op not in ("load", "store")):
        events[kind_of(node)] += cost_of(node.op) * hints(volume(everywhere)) / threads
    events["atomic_bytes"] = sum(access_bytes(store, hints) for store in loop.stores if store.data[1])
    for dot in loop.dots:
        is_plain = is_plain_product(dtype := dot.args[0].dtype, dot.data)
        share = 1 / threads if is_plain else SPLIT_PRODUCTS if dot.data == "split" else dtype.itemsize / 2
        events["plain_products" if is_plain else "products"] += _products(dot, loop, hints) * share
    return events


def events_of(operation: Operation, hints: Hints, target: Target) -> dict[str, float]:
    work = operation if isinstance(operation, Loop) else operation.as_loop or operation
    threads = target.schedulers * target.warp_size if isinstance(target, Gpu) else 1
    return _events_of_loop(work, hints, threads) if isinstance(work, Loop) else _events_of_call(work, hints)


def least_microseconds_of(operation: Operation, hints: Hints, target: Target) -> float:
    """No tiling is predicted to take less."""
    events = events_of(operation, hints, target)
    if isinstance(target, Gpu):
        return spread_microseconds(events, {"launches": 1}, target)
    assert isinstance(target, Cpu)
    moved = events.pop("bytes") + events.pop("atomic_bytes", 0)  # a CPU is known only by its peak rates
    return moved / target.bytes_per_microsecond + sum(events.values()) / target.instructions_per_microsecond


def _is_aligned(access: Expr, hints: Hints) -> bool:
    along = (axis for axis in access.axes if access.indices[0].is_contiguous_along(axis))
    return any(alignment_of(access.indices[0], None, axis, hints(axis.extent), hints) > 1 for axis in along)


def _convolution_events(bare: Nest, args: Sequence[Any], hints: Hints) -> dict[str, float]:
    """cuDNN pads channels to its tiles, and has slow paths on which it first copies its tensors."""
    is_gradient = isinstance(args[2], View) and len(args[2].shape) > 1
    x, weights, _, stride, _, _, is_transposed, _, groups = args[is_gradient:][:9]
    items, _, *sides = map(hints, x.shape if is_transposed else args[0].shape if is_gradient else bare.writes[0].shape)
    (made, given, *window), groups, itemsize = map(hints, weights.shape), hints(groups), x.buffer.dtype.itemsize
    made, stride = made // groups, max(map(hints, stride))
    is_narrow = made == given and made in PACKED_WIDTHS
    is_packed = is_narrow and groups >= MANY_GROUPS and groups * made % PACKED_CHANNELS == 0
    if is_packed:
        groups, made, given = groups * made // PACKED_CHANNELS, PACKED_CHANNELS, PACKED_CHANNELS
    taps = items * math.prod([*sides, *window]) * groups * itemsize / 2
    moved = sum(buffer_bytes(buffer, hints) for buffer in (*bare.reads, *bare.writes))
    spreads = is_transposed != is_gradient and not (is_gradient and args[-1][1])
    small_tiles = -(-made * 2 // LIBRARY_TILE) * -(-given * 2 // LIBRARY_TILE)
    is_large = math.prod(window[-2:]) > LIBRARY_WINDOW
    is_slow_volume = groups > 1 and len(window) == 3 and (stride > 1 or math.prod(window) > LIBRARY_WINDOW)
    is_plain = _is_plain(bare) or (is_slow_volume if spreads else is_large and given >= LIBRARY_TILE)
    return {
        "bytes": moved,
        "library_plain_products": is_plain * taps * made * given,
        "convolution_taps": taps * -(-made // LIBRARY_TILE) * -(-given * 4 // LIBRARY_TILE),
        "large_window_bytes": is_large * math.prod([made, given, *window]) * groups * itemsize,
        "regrouped_bytes": moved * (groups > 1 and (made != given or made.bit_count() > 1)),
        "padded_bytes": moved * bool(made * itemsize % VECTOR_BYTES or given * itemsize % VECTOR_BYTES),
        "strided_bytes": moved * (stride > max(window)),
        "spread_taps" if spreads else "strided_taps": taps * small_tiles * (stride > 1 and not is_packed),
    }


def _is_plain(bare: Nest) -> bool:
    return is_plain_product(bare.dots[0].args[0].dtype, bare.dots[0].data)


def library_events(bare: Nest, function: object, args: Sequence[Any], hints: Hints, gpu: Gpu) -> tuple[Events, Events]:
    """As `spread_out` takes them. With many tile sizes, and its last wave shared out, it runs near its limits."""
    (dot,), results = bare.dots, max(hints(volume(bare.axes)), 1)
    dtype, products = dot.args[0].dtype, _products(dot, bare, hints)
    is_plain, segments = _is_plain(bare), volume(bare.segment.combined_axes) if bare.segment else 1
    name = {1: "fp8" if dtype.is_floating_point else "int8", 2: "half", 4: "tf32"}[dtype.itemsize]
    rows, cols = (-(-hints(axis.extent) // GROUP_ROWS) for axis in (bare.rows, bare.cols))
    is_idle = hints(bare.batch.extent * segments) * rows * cols < gpu.processors
    launches = {
        "launches": 1 + gpu.overlapped_cycles / gpu.launch_cycles,  # a library's kernels do not start early
        "library_calls": 1,
        f"library_{'plain' if is_plain else name}_steps": min(products / results, LIBRARY_WHOLE_LENGTH) * is_idle,
    }
    if "convolution" in str(function):
        return _convolution_events(bare, args, hints), launches
    matrices = [*bare.stores, *(side for side in dot.args[:2] if side.op == "load")]
    is_unaligned = not is_plain and not all(_is_aligned(access, hints) for access in matrices)
    events = {
        "bytes": traffic(bare, hints),
        "library_plain_products" if is_plain else f"library_{name}_products": products,
        "library_results": results * max(bare.stores[0].dtype.itemsize / 2, 1) * (1 + (bare.batch.extent != 1)),
        "library_grouped_products": products * (segments != 1 or is_bounded(dot)),
        "library_unaligned_products": products * is_unaligned,
    }
    return events, launches
