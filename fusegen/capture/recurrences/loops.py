"""A loop as one call in Dynamo's graph, with its own rule for autograd."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fusegen.capture.attention.calls import example_of
from fusegen.capture.attention.ops import order_of
from fusegen.capture.nodes import hint
from fusegen.capture.recurrences.hoisting import OverSteps, a_step_behind
from fusegen.capture.recurrences.steps import Shape, Steps, Unrolled, trace_steps
from fusegen.torch_internals.aot_cache import cacheable
from fusegen.torch_internals.operators import enter_autocast, exit_autocast, faking, set_grad_enabled
from fusegen.torch_internals.tensors import is_overwritten, without_autocast

MANY_STEPS = 24  # about where the kernel of an unrolled loop grows too large
# A value of every step may be stored if it is no larger than this, or than so many times the loop's largest operand.
LEAST_ROOM, GROWTH = 2**30, 4
ROOM_OF_FEW_STEPS = 2**27  # such a loop is often written to save memory


class Note(NamedTuple):
    """What became of one of the user's loops."""

    stack_trace: str
    text: str


class Run(NamedTuple):
    shape: Shape
    wanted: tuple[bool, ...]  # for each of the step's results: a carry's last value, or another's every value
    is_reversed: bool


def _stacked(steps: Steps, run: Run) -> list[fx.Node]:
    results = zip(steps.forward.graph.output_node().args[0], run.wanted, strict=True)
    return [node for n, (node, is_wanted) in enumerate(results) if is_wanted and n >= run.shape.carries]


def _is_behind(steps: Steps, run: Run, carry: int) -> bool:
    """True if only the carry's next values are stored anyway. Its value before a step is then read from those."""
    graph, stacked = steps.forward.graph, _stacked(steps, run)
    return graph.output_node().args[0][carry] in stacked and graph.find_nodes(op="placeholder")[carry] not in stacked


def _forward(steps: Steps, run: Run, count: Any, operands: Sequence[Any]) -> tuple[list[Any], list[Tensor], OverSteps]:
    """The results, and the value of each remembered carry before every step."""
    shape, over = run.shape, OverSteps(steps.forward, operands, *run.shape[:2], count)
    finals = [n for n in range(shape.carries) if run.wanted[n]]
    stacked = _stacked(steps, run)
    states = [over.results[n] if _is_behind(steps, run, n) else over.nodes[n] for n in shape.remembered]
    last, values, _ = over.run(finals, [*stacked, *states], [], run.is_reversed)
    made = iter([*last, *values])
    return [next(made).clone() if is_wanted else None for is_wanted in run.wanted], [*made], over


def _backward(
    steps: Steps, run: Run, count: Any, operands: Sequence[Any], states: Sequence[Tensor], grads: Sequence[Any]
) -> tuple[list[Any], OverSteps]:
    """A gradient for each operand, from one for each result that is wanted."""
    shape = run.shape
    before, varying = dict(zip(shape.remembered, states, strict=True)), shape.carries + shape.slices
    for n in (n for n in shape.remembered if _is_behind(steps, run, n)):
        before[n] = a_step_behind(before[n], operands[n], run.is_reversed)
    carried = [
        torch.zeros_like(operands[n]) if grads[n] is None else grads[n] for n in shape.trained if n < shape.carries
    ]
    incoming = [grads[n] for n in shape.differentiable if n >= shape.carries]
    slices = [*map(before.get, range(shape.carries)), *operands[shape.carries : varying], *incoming]
    assert steps.backward
    over = OverSteps(steps.backward, [*carried, *slices, *operands[varying:]], len(carried), len(slices), count)
    nodes = {n: node for n, node in zip(shape.trained, over.results, strict=True) if node is not None}
    finals = [place for place, n in enumerate(shape.trained) if n < shape.carries and operands[n].requires_grad]
    each, summed = (
        [n for n in nodes if low <= n < high] for low, high in ((shape.carries, varying), (varying, math.inf))
    )
    parts = over.run(finals, [nodes[n] for n in each], [nodes[n] for n in summed], not run.is_reversed)
    found = dict(
        zip([*(shape.trained[place] for place in finals), *each, *summed], (g for part in parts for g in part))
    )
    return [found.get(n) for n in range(len(operands))], over


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Steps, run: Run, count: Any, *operands: Any) -> tuple[Any, ...]:
        results, states, _ = _forward(steps, run, count, operands)
        ctx.plan, ctx.numbers = (steps, run, count), {n: x for n, x in enumerate(operands) if not isinstance(x, Tensor)}
        ctx.save_for_backward(*(None if n in ctx.numbers else x for n, x in enumerate(operands)), *states)
        ctx.mark_non_differentiable(
            *(x for n, x in enumerate(results) if x is not None and n not in run.shape.differentiable)
        )
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = [ctx.numbers.get(n, x) for n, x in enumerate(ctx.saved_tensors)]
        steps, run, count = ctx.plan
        given = len(saved) - len(run.shape.remembered)
        with without_autocast():
            return None, None, None, *_backward(steps, run, count, saved[:given], saved[given:], grads)[0]


@cacheable
def loop(forward: fx.GraphModule, backward: Any, settings: Any, count: Any, *operands: Any) -> Sequence[Any]:
    """The step's graphs already have the casts that autocast made."""
    run = Run(Shape(*settings[0]), *settings[1:])
    count = count or operands[run.shape.carries].shape[0]
    with without_autocast(), torch.set_grad_enabled(torch.is_grad_enabled() and backward is not None):
        return _Loop.apply(Steps(forward, backward, run.shape), run, count, *operands)


@cacheable
def laid_out(x: Tensor, order: Sequence[int]) -> Tensor:
    """A copy whose dimensions lie in memory in that order."""
    if [*order] == sorted(order):
        return x.clone(memory_format=torch.contiguous_format)
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def add_call(graph: fx.Graph, like: fx.Node, example: Any, fn: Callable[..., Any], *args: Any) -> fx.Node:
    """At the graph's insertion point, and on the user's line of the node that it is like."""
    node = graph.call_function(fn, args)
    node.meta = {key: like.meta[key] for key in ("stack_trace", "custom") if key in like.meta} | {
        "example_value": example
    }
    return node


def copy_like(value: fx.Node, like: fx.Node) -> fx.Node:
    """With that node's strides, in memory of its own."""
    return add_call(value.graph, like, example_of(like), laid_out, value, order_of(example_of(like)))


@contextlib.contextmanager
def modes_at(place: fx.Node) -> Iterator[None]:
    """Autocast and the mode of autograd, as the graph has set them by then."""
    entered, has_gradients = dict[fx.Node, None](), torch.is_grad_enabled()
    for node in itertools.takewhile(lambda node: node is not place, place.graph.nodes):
        if node.target is set_grad_enabled:
            has_gradients = node.args[0]
        elif node.target is enter_autocast:
            entered[node] = None
        elif node.target is exit_autocast:
            entered.pop(node.args[0], None)
    with contextlib.ExitStack() as stack:
        for mode in (*(torch.autocast(*node.args) for node in entered), torch.set_grad_enabled(has_gradients)):
            stack.enter_context(mode)
        yield


def _is_under_a_transform(place: fx.Node) -> bool:
    """Such as vmap."""
    earlier = itertools.takewhile(lambda node: node is not place, place.graph.nodes)
    names = [getattr(node.target, "__name__", "") for node in earlier]
    return sum(name.endswith("_increment_nesting") - name.endswith("_decrement_nesting") for name in names) > 0


def size_of(tensor: Tensor) -> int:
    """In bytes."""
    return math.prod(map(hint, tensor.shape)) * tensor.element_size()


class Planned(NamedTuple):
    """A loop that is known to trace, with the examples of its results."""

    steps: Steps
    run: Run
    examples: Sequence[Any]
    sizes: Sequence[fx.Node]  # its last operands
    stores_results: bool  # True if the results that it stacks are too large to store, unless the user's program does


def plan_loop(step: Callable[..., Any], operands: Sequence[Any], place: fx.Node, count: Any, run: Run) -> Planned:
    """`operands` are examples, and the slices among them are stacked. `run.shape` needs only its two counts."""
    if _is_under_a_transform(place):
        raise Unrolled("it stands inside one of torch.func's transforms")
    carries, slices, graph = *run.shape[:2], place.graph
    sizes = [n for n in graph.find_nodes(op="placeholder") if isinstance(example_of(n), torch.SymInt)]
    given, operands = len(operands), [*operands, *map(example_of, sizes)]

    def wanted(*args: Any) -> list[Any]:
        results = step(*args[:given])
        return [x if n < carries or run.wanted[n] else torch.zeros((), device=x.device) for n, x in enumerate(results)]

    try:
        with faking(operands):
            with torch.enable_grad():
                first = [x[0] if carries <= n < carries + slices else x for n, x in enumerate(operands)]
            with modes_at(place):
                steps = trace_steps(wanted, first, run.shape, run.wanted)
            with torch.no_grad(), without_autocast():
                run = run._replace(shape=steps.shape)
                results, states, over = _forward(steps, run, count, operands)
                stored = [] if steps.backward else over.stored  # the gradient would keep as much of an unrolled loop
                if steps.backward:
                    later = _backward(steps, run, count, operands, states, results)[1]
                    stored = [later.values[n] for n in later.results[carries + slices :] if n in later.values]
    except Unrolled:
        raise
    except Exception as error:  # as for an op that has no batching rule, or no derivative
        raise Unrolled(f"its body cannot be traced alone: {str(error).strip().splitlines()[0]}") from error
    least = LEAST_ROOM if hint(count) >= MANY_STEPS else ROOM_OF_FEW_STEPS
    room = max(least, GROWTH * max((size_of(x) for x in operands if isinstance(x, Tensor)), default=0))
    largest = max((size_of(x) for x in results if x is not None), default=0)
    if any(size_of(x) > max(room, GROWTH * largest) for x in stored):
        raise Unrolled("a value of all its steps together would take too much memory")
    return Planned(steps, run, results, sizes, largest > room and not steps.backward)


def add_loop(planned: Planned, like: fx.Node, count: Any, operands: Sequence[Any]) -> fx.Node:
    """At the graph's insertion point. The gradient may read operands that eager's does not, so it gets copies of those
    that the program overwrites."""
    graph, module, bodies = like.graph, like.graph.owning_module, list[fx.Node | None]()
    for body in planned.steps[:2]:
        name = next(name for n in range(2**31) if not hasattr(module, name := f"loop_step_{n}"))
        bodies.append(graph.get_attr(name) if body and module.add_submodule(name, body) else None)
    kept = (
        add_call(graph, like, example_of(x), torch.clone, x) if is_overwritten(example_of(x)) else x for x in operands
    )
    settings = tuple(planned.run.shape), *planned.run[1:]
    return add_call(graph, like, planned.examples, loop, *bodies, settings, count, *kept, *planned.sizes)
