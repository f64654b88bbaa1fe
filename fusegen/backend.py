"""The entry point: FX graph -> ATen graph -> loop IR -> schedule -> source -> callable."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fusegen import capture, lowering
from fusegen.autotune import tune
from fusegen.codegen import generate
from fusegen.config import Options, resolve
from fusegen.debug import observe
from fusegen.debug.stages import Stages
from fusegen.errors import blame
from fusegen.ir.program import Call, Program
from fusegen.ir.verify import verify
from fusegen.runtime import cache
from fusegen.runtime.artifact import Artifact, Replay
from fusegen.scheduler import schedule
from fusegen.scheduler.replay import obstacle_to_replay
from fusegen.targets import generates_for, machine_facts, target_of

_OPS = capture.OpSupport(frozenset(lowering.LOWERINGS) - lowering.LIBRARY, lowering.LIBRARY)


def _replay(program: Program) -> Replay:
    if obstacle := obstacle_to_replay(program):
        return Replay(obstacle)
    written = {buffer.storage for operation in program.operations for buffer in operation.writes}
    return Replay(
        device=next(buffer.device.index for buffer in written | program.given if buffer.device.type == "cuda"),
        mutated=tuple(n for n, given in enumerate(program.inputs) if given.value in written),
        may_synchronize=any(isinstance(op, Call) and op.kind == "fallback" for op in program.operations),
    )


def compile_aten(stages: Stages, options: Options) -> Artifact:
    """Takes `stages.graph` through the stages, and leaves each one's result there."""
    targets = functools.partial(target_of, options=options)

    def compile_body(body: fx.GraphModule, name: str) -> Callable[[list[Any]], Any]:
        inner = Stages(f"{stages.name}_{name}", stages.role, body)
        return compile_aten(inner, dataclasses.replace(options, cuda_graphs=False)).load()

    with blame("the lowering"):
        is_generated = functools.partial(generates_for, options=options)
        stages.program = program = lowering.lower(stages.graph, is_generated, compile_body)
        verify(program)
    with blame("the scheduler"):
        stages.schedule = schedule(program, options, targets)
    if options.autotune:
        with blame("tuning"):
            stages.schedule = tune(stages.schedule, targets)
    with blame("code generation"):
        stages.generated = generate(stages.schedule)
    replay = _replay(stages.schedule.program) if options.cuda_graphs and stages.schedule.program.operations else None
    return Artifact(stages.generated.files, program.constants, stages.generated.expected, replay)


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    observer: Callable[[Stages], None] | None = None,
) -> Callable[..., Any]:
    """What torch.compile calls. `observer` is shown every forward and backward graph once it is compiled."""
    chosen = resolve(mode, options)

    def compile_one(aten_graph: fx.GraphModule, role: str, name: str) -> Any:
        stages = Stages(name, role, aten_graph)
        compiled = observe.compile_watched(stages, chosen, compile_aten)
        if observer:
            observer(stages)
        return compiled

    # A cached graph has no stages to show, so whoever watches gets a fresh compile. Its kernels are still cached.
    is_watched = observer is not None or observe.is_wanted(chosen)
    key = None if is_watched else cache.digest(chosen, machine_facts(chosen), cache.source_digest())
    return capture.trace(graph, example_inputs, compile_one, _OPS, chosen, key)
