"""Decides whether and how a program can be replayed from CUDA graphs."""

from dataclasses import replace

import sympy

from fusegen.ir.buffers import Buffer
from fusegen.ir.program import Call, Constant, Loop, Program, views_in
from fusegen.ir.sizes import symbols_in
from fusegen.runtime.cuda_graphs.replay import Replay
from fusegen.scheduler.plans import Allocate, Launch, Schedule


def _is_attention(call: Call) -> bool:
    return call.kind == "library" and len(call.writes) > 1 and not call.effects.is_opaque


def _obstacle(program: Program, calls: list[Call]) -> str:
    """What stands in the way, as a clause that follows "because". Empty if nothing does."""
    written = [buffer for operation in program.operations for buffer in operation.writes]
    inputs = [given.value for given in program.inputs if isinstance(given.value, Buffer)]
    on_gpus = {buffer.device for buffer in (*written, *inputs) if buffer.device.type == "cuda"}
    # Attention returns its random state on the CPU, and does not read it back while it is captured.
    states = {buffer for call in calls if _is_attention(call) for buffer in call.writes}
    on_host = [b for b in written if b.device.type != "cuda" and b not in states]
    on_host += [b for b in inputs if b.device.type != "cuda" and b.shape]
    transfers = [
        call for call in calls if call.kind != "library" and len({b.device for b in call.reads + call.writes}) > 1
    ]
    started = {buffer for call in calls if call.effects.holds_inputs for buffer in call.writes}
    awaited = {view.buffer for call in calls if call.effects.is_wait for view in views_in(call.args)}
    custom = {b for call in calls if call.effects.is_opaque and not call.effects.is_wait for b in call.writes} - started
    obstacles = {
        "it does not wait for a collective": started - awaited,
        "it waits for a collective that it did not start": awaited & (program.given | custom),
        "it does not run on exactly one GPU": len(on_gpus) != 1,
        "it works on CPU tensors too": on_host or transfers,
        "its sizes depend on its data": any(c.effects.is_fence and c.results and not c.effects.is_wait for c in calls),
        "it takes an object that is not a tensor or a number": any(given.value is None for given in program.inputs),
        "a call returns an object that is not a tensor": any(
            isinstance(result, Constant) for call in calls if call.effects.is_opaque for _, result in call.results
        ),
    }
    return next((reason for reason, holds in obstacles.items() if holds), "")


def plan_replay(program: Program, records_collectives: bool) -> Replay:
    calls = [operation for operation in program.operations if isinstance(operation, Call)]
    if obstacle := _obstacle(program, calls):
        return Replay(obstacle)
    written = {buffer.storage for operation in program.operations for buffer in operation.writes}
    states = {buffer for call in calls for buffer in call.random_state}
    return Replay(
        device=next(buffer.device.index for buffer in written | program.given if buffer.device.type == "cuda"),
        mutated=frozenset(n for n, given in enumerate(program.inputs) if given.value in written),
        random_state=tuple(n for n, given in enumerate(program.inputs) if given.value in states),
        calls_libraries=any(not call.name.startswith("fusegen.") for call in calls),
        draws=any(call.effects.draws or (call.effects.is_opaque and call.effects.waits != "yes") for call in calls),
        records_collectives=records_collectives,
    )


def pinned_inputs(schedule: Schedule) -> list[int]:
    """Those that a call or a cooperative launch touches, or whose memory is reused. No recording can follow them."""
    works = (s for s in schedule.steps if isinstance(s, Call) or (isinstance(s, Launch) and s.steps))
    pinned = {buffer.storage for work in works for buffer in (*work.reads, *work.writes)}
    pinned |= {step.reuses for step in schedule.steps if isinstance(step, Allocate) and step.reuses}
    return [n for n, given in enumerate(schedule.program.inputs) if given.value in pinned]


def _free_symbols(program: Program) -> set[sympy.Symbol]:
    """Those of the inputs on which the size of no tensor and of no loop depends."""
    buffers = {*program.given, *(buffer for operation in program.operations for buffer in operation.writes)}
    sizes = [size for buffer in buffers for size in (*buffer.shape, *buffer.strides)]
    sizes += [axis.extent for loop in program.operations if isinstance(loop, Loop) for axis in loop.axes]
    return symbols_in(given.value for given in program.inputs) - symbols_in(sizes)


def _free_scalars(program: Program) -> set[Buffer]:
    """The inputs on the CPU that only kernels on the GPU read."""
    passed = (op.reads if isinstance(op, Call) or op.device.type == "cpu" else () for op in program.operations)
    on_host = {i.value for i in program.inputs if isinstance(i.value, Buffer) and i.value.device.type == "cpu"}
    return on_host.difference(buffer.storage for buffers in passed for buffer in buffers)


def with_free_numbers(schedule: Schedule) -> Schedule:
    """For a program that is replayed. Its kernels then load what they would be passed, so one recording serves all."""
    if not (free := frozenset((*_free_symbols(schedule.program), *_free_scalars(schedule.program)))):
        return schedule
    return replace(schedule, free=free).with_each_launch(lambda launch: replace(launch, free=free))
