"""The memory that is live at each step of a graph, without its inputs and the libraries' own workspaces."""

from collections.abc import Iterator
from typing import NamedTuple

from fusegen.debug.stages import Stages
from fusegen.ir.buffers import Buffer
from fusegen.ir.program import Call, views_in
from fusegen.scheduler.cost.counts import buffer_bytes
from fusegen.scheduler.plans import Allocate, Free, Work
from fusegen.torch_internals.naming import saved_positions


class Moment(NamedTuple):
    step: Work
    live: int  # bytes
    saved: int  # those among them that the forward pass saves for the backward pass


class Memory(NamedTuple):
    moments: list[Moment]
    peak: int  # the position of the first moment with the most
    at_peak: dict[Buffer, int]
    saved: frozenset[Buffer]

    @property
    def peak_bytes(self) -> int:
        return sum(self.at_peak.values())


def _saved(stages: Stages) -> frozenset[Buffer]:
    """The saved activations, which a forward graph returns and a backward graph is given."""
    assert stages.schedule
    program = stages.schedule.program
    returned = [program.outputs[position] for position in saved_positions(stages.graph.graph.output_node())]
    return program.saved | ({view.buffer.storage for view in views_in(returned)} - program.given)


def _live(stages: Stages) -> Iterator[tuple[Work, dict[Buffer, int]]]:
    assert stages.schedule
    program = stages.schedule.program
    given = (given.value for given in program.inputs if isinstance(given.value, Buffer))
    live = {buffer: buffer_bytes(buffer, program.hints) for buffer in given if buffer in program.saved}
    for step in stages.schedule.steps:
        if isinstance(step, Allocate):
            live.pop(step.reuses or step.buffer, None)
            live[step.buffer] = buffer_bytes(step.buffer, program.hints)
        elif isinstance(step, Free):
            for buffer in step.buffers:
                live.pop(buffer, None)
        else:
            made = step.writes if isinstance(step, Call) else ()
            live |= {b: buffer_bytes(b, program.hints) for b in made if b.is_strided and not (b.previous or b.aliases)}
            yield step, live


def memory_of(stages: Stages) -> Memory:
    saved, moments, peak, at_peak = _saved(stages), list[Moment](), 0, {}
    for step, live in _live(stages):
        moments.append(Moment(step, sum(live.values()), sum(size for b, size in live.items() if b in saved)))
        if len(moments) == 1 or moments[-1].live > moments[peak].live:
            peak, at_peak = len(moments) - 1, dict(live)
    return Memory(moments, peak, at_peak, saved)
