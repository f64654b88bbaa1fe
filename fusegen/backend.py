"""The entry point: FX graph -> ATen graph -> loop IR -> schedule -> source -> callable."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fusegen import capture, lowering
from fusegen.codegen import generate
from fusegen.config import Options, resolve
from fusegen.debug.dump import Dump
from fusegen.debug.stages import Stages
from fusegen.errors import blame
from fusegen.ir.verify import verify
from fusegen.runtime.building import card_of
from fusegen.runtime.folder import load_wrapper
from fusegen.scheduler import schedule
from fusegen.scheduler.target import H100, INTERPRETER, MI300, TARGETS, Target

_OPS = capture.OpSupport(frozenset(lowering.LOWERINGS), lowering.LIBRARY)


@functools.cache
def _card(index: int) -> Target:
    facts = torch.cuda.get_device_properties(index)
    like = MI300 if torch.version.hip else H100
    return replace(like, name=facts.name, processors=facts.multi_processor_count, cache_bytes=facts.L2_cache_size)


def _target(device: torch.device, options: Options) -> Target:
    if options.target != "auto":
        return TARGETS[options.target]
    return _card(device.index) if device.type == "cuda" else INTERPRETER


def _compile(stages: Stages, options: Options) -> Callable[[list[Any]], Any]:
    def generates_for(device: torch.device) -> bool:
        return device.type == "cuda" or (device.type == "cpu" and options.cpu_target != "aten")

    dump = Dump(options.debug_dir, stages)
    try:
        with blame("the lowering"):
            stages.program = lowering.lower(stages.graph, generates_for)
            verify(stages.program)
        with blame("the scheduler"):
            stages.schedule = schedule(stages.program, options, functools.partial(_target, options=options))
        with blame("code generation"):
            stages.generated = generate(stages.schedule)
    finally:
        dump.write()
    with blame("loading the generated code"):
        wrapper = load_wrapper(stages.generated.files, stages.program.constants, dump.folder)
    for name, device, arguments in stages.generated.expected:
        if device.type == "cuda":
            kernel = wrapper.kernels.loaded[name]
            kernel.build(kernel.variant(arguments), card_of(device.index))
    wrapper.call._boxed_call = True
    return wrapper.call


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

    def compile_aten(aten_graph: fx.GraphModule, role: str, name: str) -> Callable[[list[Any]], Any]:
        stages = Stages(name, role, aten_graph)
        compiled = _compile(stages, chosen)
        if observer:
            observer(stages)
        return compiled

    return capture.trace(graph, example_inputs, compile_aten, _OPS, chosen, eager_backward=observer is not None)
