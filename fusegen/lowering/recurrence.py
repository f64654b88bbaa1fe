"""A loop whose step is pointwise in its carries becomes one recurrence. Any other may still be one launch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusegen.capture.own_ops import own
from fusegen.ir.buffers import Buffer, View, axes_of, coords_of
from fusegen.ir.expr import STEP, Expr, is_negative, node, recurrence, rewrite, store, substitute
from fusegen.ir.index import ZERO, Axis, Index, index_of
from fusegen.ir.program import Call, Loop, Program, Steps
from fusegen.ir.sizes import Size, contiguous_strides, product
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.reducing.reductions import accumulable
from fusegen.lowering.registry import Unsupported, aten, lowers
from fusegen.lowering.values import Value, broadcast_shape

LARGEST_SOLVE = 64  # rows. A thread holds a whole column


def _results_of(step: Program) -> list[Value]:
    """Each as a formula of reads of the step's inputs."""
    formulas: dict[Buffer, Expr] = {}

    def inlined(read: Expr) -> Expr | None:
        if read.op != "read" or read.buffer not in formulas:
            return None
        coords = dict(zip(axes_of(read.buffer.shape), read.indices, strict=True))
        return substitute(formulas[read.buffer], coords, read.mask)

    for loop in step.operations:
        if not (isinstance(loop, Loop) and loop.inlinable) or loop.has("load"):
            raise Unsupported
        (formulas[loop.writes[0]],) = rewrite(loop.stores[0].args[:1], inlined)
    if not all(isinstance(view, View) and view.is_whole and view.buffer in formulas for view in step.outputs):
        raise Unsupported
    return [Value(view.shape, formulas[view.buffer]) for view in step.outputs]


def _in_the_loop(
    results: Sequence[Value], given: Mapping[Any, Value], carries: Mapping[Any, Expr], place: Index
) -> Sequence[Expr]:
    """A given tensor with one more dimension than the step's own input is sliced."""

    def outer(read: Expr) -> Expr:
        if read.buffer not in carries:
            value = given[read.buffer]
            return value.at([place, *read.indices][-value.rank :] if value.rank else [], read.mask)
        if read.indices != coords_of(read.buffer.shape):  # one lane needs another's
            raise Unsupported
        return carries[read.buffer].to(read.dtype)

    def rule(new: Expr) -> Expr | None:
        if new.op == "cast" and new.args[0].op == "cast" and new.args[0].args[0].op == "state":
            state = new.args[0].args[0]  # it holds only what its own type does
            return state if new.dtype is state.dtype and new.args[0] in narrowed else None
        return outer(new) if new.op == "read" and (new.buffer in carries or new.buffer in given) else None

    narrowed = {state.to(buffer.dtype) for buffer, state in carries.items()}
    return rewrite([result.expr for result in results], rule)


@lowers(own.recur.default)
def recur(builder: Builder, _: str, count: Size, reverse: bool, starts: Any, slices: Any, others: Any, *__: Any) -> Any:
    if builder.step is None or builder.step.constant_buffers:
        raise Unsupported
    results, inputs = _results_of(builder.step), [given.value for given in builder.step.inputs]
    shape = broadcast_shape(results)
    if any(own not in (1, wanted) for each in results for own, wanted in zip(each.shape[::-1], shape[::-1])):
        raise Unsupported
    time, lanes, wide = Axis(len(shape), count), axes_of(shape), [*map(accumulable, starts)]
    names = (builder.unique_name("state") for _ in starts)
    states = [node("state", x.dtype, (), (index_of(time),), name) for x, name in zip(wide, names, strict=True)]
    given = dict(zip(inputs[len(starts) :], (*slices, *others)))
    place = -index_of(time) + (count - 1) if reverse else index_of(time)
    made = _in_the_loop(results, given, dict(zip(inputs, states)), place)
    nexts = [new.to(state.dtype) for new, state in zip(made, states)]
    values = rewrite(made, known=recurrence(nexts, [x.expr for x in wide], states))
    stores, outputs = [], []
    for number, (value, result) in enumerate(zip(values, results, strict=True)):
        is_last_only = number < len(starts)
        whole = shape if is_last_only else (count, *shape)
        buffer = builder.temporary(whole, value.dtype, "last" if is_last_only else "states")
        mask = ~is_negative(index_of(time) - count + 1) if is_last_only else None
        stores.append(store(buffer, buffer.offset([*[place] * (not is_last_only), *coords_of(shape)]), value, mask))
        own = [ZERO] * (len(shape) - result.rank) + [*coords_of(result.shape)]
        steps = [] if is_last_only else [index_of(Axis(result.rank, count))]
        outputs.append(Value((*whole[: len(steps)], *result.shape), Value.of(buffer).at([*steps, *own])))
    builder.emit(lanes, [time], stores)
    return outputs


def _is_dense(view: View) -> bool:
    return view.buffer.span == product(view.shape) and view.strides == contiguous_strides(view.shape)


def in_one_launch(
    builder: Builder, step: Program, count: Size, reverse: bool, starts: Sequence[Value], slices: Any, others: Any
) -> list[Value | Buffer]:
    """The step takes the slices that it stores its stacked results in, the carries, the slices and the other Views.

    A carry takes turns between the halves of one buffer, so that no step overwrites what it reads.
    """
    nexts = {view.buffer.storage: view for view in step.outputs}
    is_own = len(nexts) == len(starts) and step.given.isdisjoint(nexts) and all(map(_is_dense, nexts.values()))
    if not is_own or any(view.dtype for view in (*slices, *others, *step.outputs)):
        raise Unsupported
    if not (planned := builder.support.plan_step(step)):
        raise Unsupported
    axis, made = Axis(STEP, count), [builder.new_buffer(spec) for spec in builder.out[len(starts) :]]
    time = -index_of(axis) + (count - 1) if reverse else index_of(axis)
    pairs = [builder.fill(builder.temporary((2, *x.shape), x.dtype, "carry"), x).expr.buffer for x in starts]
    given = [
        *((stack, time * stack.strides[0]) for stack in made),
        *((pair, index_of(axis) % 2 * pair.strides[0]) for pair in pairs),
        *((view.buffer, time * view.strides[0] + view.offset) for view in slices),
        *((view.buffer, index_of(view.offset)) for view in others),
    ]
    places: dict[Any, tuple[Buffer, Index]] = dict(zip((each.value for each in step.inputs), given))
    versions = tuple(map(builder.next_version, pairs))
    places |= {new: (pair, (index_of(axis) + 1) % 2 * pair.strides[0]) for new, pair in zip(nexts, versions)}
    written = dict.fromkeys(buffer.storage for operation in planned.operations for buffer in operation.writes)
    scratch = {old: builder.temporary([old.span], old.dtype, old.label) for old in written if old not in places}
    steps = Steps(
        axis,
        planned,
        places | {old: (new, ZERO) for old, new in scratch.items()},
        arrivals := builder.temporary([1], torch.int32, "arrivals"),
    )
    args, results = (*map(View.whole, pairs), *slices, *others), [*made, *scratch.values(), arrivals]
    place = (builder.origin,), len(builder.operations), builder.fences
    paths = tuple(((number,), result) for number, result in enumerate(results))
    builder.operations.append(
        Call("fusegen.recur", "", args, {}, paths, "support", *place, mutates=versions, steps=steps)
    )
    last = index_of(count) % 2
    return [
        *(Value(x.shape, Value.of(pair).at([last, *coords_of(x.shape)])) for x, pair in zip(starts, versions)),
        *made,
    ]


@lowers(aten.linalg_solve_triangular.default)
def solve_triangular(
    builder: Builder, matrix: Value, given: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    """Each lane solves for one column. Its carries are what is left of the rows to come, and move up at every step."""
    size, rank = matrix.shape[-1], max(matrix.rank, given.rank)
    if type(size) is not int or not 2 <= size <= LARGEST_SOLVE or given.dtype not in (torch.float32, torch.float64):
        raise Unsupported
    batch = broadcast_shape([Value(x.shape[:-2], x.expr) for x in (matrix, given)])
    turn, lanes = (1 if left else -1), axes_of((*batch, given.shape[-1 if left else -2]))
    *outer, column = map(index_of, lanes)
    time = index_of(axis := Axis(len(lanes), size))

    def row(number: Index) -> Index:
        return -number + (size - 1) if upper == left else number

    def at(x: Value, first: Index, second: Index, mask: Expr | None = None) -> Expr:
        own = [ZERO if extent == 1 else place for extent, place in zip(x.shape[:-2], outer[rank - x.rank :])]
        return x.at([*own, *(first, second)[::turn]], mask)

    states = [node("state", given.dtype, (), (time,), builder.unique_name("state")) for _ in range(size)]
    found = states[0] if unitriangular else states[0] / at(matrix, row(time), row(time))
    # Beyond the last row, nothing reads what they hold.
    below = (at(matrix, row(time + n), row(time), is_negative(time + n - size)) for n in range(1, size))
    nexts = [*(state - weight * found for state, weight in zip(states[1:], below, strict=True)), found]
    starts = [at(given, row(index_of(n)), column) for n in range(size)]
    (value,) = rewrite([found], known=recurrence(nexts, starts, states))
    result = builder.temporary((*batch, *(size, lanes[-1].extent)[::turn]), given.dtype, "solved")
    builder.emit(lanes, [axis], [store(result, result.offset([*outer, *(row(time), column)[::turn]]), value)])
    return Value.of(result)
