"""Lists launches from all over the ranges of a graph's dynamic sizes, so that their variants can be built ahead."""

import contextlib
import itertools
import math
import random
from collections.abc import Iterator, Sequence

import sympy
import torch

from fusegen.codegen.kernels import example_arguments
from fusegen.codegen.text import python_of
from fusegen.codegen.triton.kernel import INT32_MAX
from fusegen.codegen.wrapper import PRINTERS, Generated
from fusegen.ir.sizes import Hints, Size, is_size, symbols_in
from fusegen.scheduler.plans import Launch, Schedule
from fusegen.torch_internals.aot_export import size_range

LARGEST_SIZE = 2**16  # that is tried where there is no upper bound
MAX_POINTS = 2048  # sets of sizes, for each launch


def _values(symbol: sympy.Symbol, hints: Hints) -> list[int]:
    """Blocks change at powers of two, and each comes with a size that is a multiple of 16 and with one that is not."""
    low, high = size_range(symbol)
    high = high or max(LARGEST_SIZE, low, hints(symbol))
    steps = (2**power + extra for power in range(high.bit_length()) for extra in (0, 1))
    return sorted(n for n in {low, low + 1, high, high - 1, high - high % 16, *steps} if low <= n <= high)


def _points(values: Sequence[Sequence[int]]) -> Iterator[Sequence[int]]:
    if math.prod(map(len, values)) <= MAX_POINTS:
        return itertools.product(*values)
    draw = random.Random(0).choice
    return ([draw(some) for some in values] for _ in range(MAX_POINTS))


def _arguments(launch: Launch, margin: Size, hints: Hints) -> set[tuple[int, ...]]:
    """Those of the launch at each point where `margin` is not negative, and indices fit in 32 bits."""
    printed = PRINTERS[launch.language](launch)
    sizes = [margin, launch.reach, *(argument for argument in printed.arguments if is_size(argument))]
    symbols = sorted(symbols_in(sizes), key=str)
    # As Python, because sympy takes a hundred times as long.
    source = f"lambda {', '.join(map(str, symbols))}: [{', '.join(map(python_of, sizes))}]"
    evaluate, found = eval(source, {"math": math, "torch": torch}), set()
    template = list(example_arguments(launch, printed, hints))
    first = 2 if launch.table else 0
    places = [first + n for n, argument in enumerate(printed.arguments) if is_size(argument)]
    for point in _points([_values(symbol, hints) for symbol in symbols]):
        with contextlib.suppress(ArithmeticError):  # guards may rule the point out
            room, reach, *numbers = evaluate(*point)
            if room >= 0 and reach <= INT32_MAX:
                for place, number in zip(places, numbers, strict=True):
                    template[place] = int(number)
                found.add(tuple(template))
    return found


def possible_launches(schedule: Schedule, generated: Generated) -> Iterator[tuple[str, torch.device, tuple[int, ...]]]:
    """Of Triton kernels. A C++ kernel has only one variant."""
    cases: list[tuple[Launch, Size]] = []
    for step in (step for step in schedule.steps if isinstance(step, Launch)):
        size, limit, short = step.if_short or (0, -1, None)
        cases += [(step, size - limit - 1), *([(short, limit - size)] if short else [])]
    for launch, margin in cases:
        if launch.language == "triton":
            for arguments in _arguments(launch, margin, schedule.program.hints):
                yield generated.kernel_of[launch], launch.parts[0].nest.device, arguments
