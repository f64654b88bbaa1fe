"""What a page links to what: the user's lines, the graph's nodes, and the kernels and calls that compute them."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import fx

from fusegen.codegen.kernels import short_op
from fusegen.debug.page.memory import memory_of
from fusegen.debug.ranking import grouped, times_of
from fusegen.debug.stages import Stages, launches_of, places
from fusegen.debug.summary import launches_by_kernel, summarize
from fusegen.ir.buffers import Buffer
from fusegen.ir.dtypes import short_name
from fusegen.ir.program import Call, Origin
from fusegen.lowering.nodes import example_of, origin_of
from fusegen.scheduler.plans import Work

HUES = (210, 130, 45, 275, 175, 85, 240, 60, 150, 195)  # none is near red, which marks a fallback
_PRECEDENCE = ("fallback", "kernel", "library")


class Link(NamedTuple):
    """Following it shows a kernel or a call in the right pane, and marks a node and its line."""

    text: str
    work: str  # a kernel's name, or a call's key
    node: str = ""
    is_place: bool = False  # it also turns to the source


class Node(NamedTuple):
    name: str
    call: str
    type: str
    origin: Origin
    works: list[str]


def bytes_text(count: float) -> str:
    power = sum(count >= 1000**n for n in (1, 2, 3))
    return f"{count / 1000**power:.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB')[power]}"


def time_text(microseconds: float) -> str:
    return f"{microseconds:,.{int(microseconds < 100)}f} µs"


def type_text(tensor: Buffer | torch.Tensor) -> str:
    return f"{short_name(tensor.dtype)}{list(tensor.shape)}"


def tensors_text(buffers: Iterable[Buffer]) -> list[str]:
    return list(dict.fromkeys(f"{buffer.storage.name} {type_text(buffer)}" for buffer in buffers))


class Facts:
    """A *work* is what the right pane can show: a kernel, or the calls of one op at one line and one shape."""

    def __init__(self, stages: Stages) -> None:
        assert stages.schedule and stages.generated
        self.stages, self.schedule, self.generated = stages, stages.schedule, stages.generated
        self.report, self.memory, self.launches = summarize([stages]), memory_of(stages), launches_by_kernel(stages)
        self.hues = dict(zip(self.launches, itertools.cycle(HUES)))
        self.times, self.groups = times_of(stages), grouped(stages)
        self._keys = {work: key for key, works in self.groups.items() for work in works if isinstance(work, Call)}
        self.calls = {key: call for call, key in reversed(self._keys.items())}  # the first of each group
        self.at_node: dict[str, dict[str, None]] = defaultdict(dict)
        self.at_line: dict[tuple[str, int], dict[str, None]] = defaultdict(dict)
        for step in self.schedule.steps:
            works = [(self._keys[step], step.origins)] if isinstance(step, Call) and step in self._keys else []
            works += [(self.generated.kernel_of[launch], launch.origins) for launch in launches_of(step)]
            for work, origins in works:
                for origin in origins:
                    self.at_node[origin.node][work] = self.at_line[origin.file, origin.line][work] = None
        self.nodes = [self._node(node) for node in stages.graph.graph.nodes if node.op == "call_function"]

    def _node(self, node: fx.Node) -> Node:
        origin, example = origin_of(node), example_of(node)
        sources = [source.meta.get("user_name") or source.name for source in node.all_input_nodes]
        arguments = ", ".join(sources[:5] + ["..."] * (len(sources) > 5))
        maker = node.args[0] if node.target is operator.getitem else node
        kind = type_text(example) if isinstance(example, torch.Tensor) else ""
        return Node(node.name, f"{short_op(origin)}({arguments})", kind, origin, list(self.at_node[maker.name]))

    def work_of(self, step: Work) -> str:
        return self._keys.get(step, "") if isinstance(step, Call) else self.generated.kernel_of[launches_of(step)[0]]

    def kind(self, work: str) -> str:
        return self.calls[work].kind if work in self.calls else "kernel"

    def foremost(self, works: Iterable[str]) -> str:
        """The one that a line or a node is painted as, and that picking it shows."""
        return min(works, key=lambda work: _PRECEDENCE.index(self.kind(work)))

    def link(self, work: str, origin: Origin | None = None) -> Link:
        if call := self.calls.get(work):
            return Link(call.name.removesuffix(".default"), work, (origin or call.origins[0]).node)
        return Link(work, work, origin.node if origin else "")

    def places(self, work: str, origins: Iterable[Origin]) -> list[Link]:
        """A link for each of their lines, which keeps this work in view although the line may have others."""
        firsts: dict[tuple[str, int], Origin] = {}
        for origin in origins:
            firsts.setdefault((origin.file, origin.line), origin)
        return [Link(places([place]), work, firsts[place].node, True) for place in sorted(firsts) if place[0]]
