"""The entry point: FX graph -> ATen graph -> loop IR -> schedule -> source -> callable."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusegen import capture, lowering, scheduler, tuning
from fusegen.capture.attention.matching import AttentionSupport
from fusegen.capture.boundary.global_state import allows_tf32, convolves_in_tf32
from fusegen.capture.decompositions.table import decompositions
from fusegen.capture.tracing import trace_whole
from fusegen.codegen import entry_of, generate
from fusegen.config import Options, resolve
from fusegen.debug import observe
from fusegen.debug.stages import PassRun, Stages
from fusegen.ir.buffers import View
from fusegen.ir.program import Call
from fusegen.lowering.nodes import results_of
from fusegen.runtime import cache
from fusegen.runtime.artifact import Artifact, Body
from fusegen.runtime.cuda_graphs.replay import forget_recordings
from fusegen.runtime.triton.building import workers
from fusegen.scheduler.cost.counts import least_microseconds
from fusegen.scheduler.launches.cuda_graphs import plan_replay, with_free_numbers
from fusegen.scheduler.launches.steps import plan_step
from fusegen.scheduler.loops.scatter_sums import combine_scatter_sums
from fusegen.scheduler.plans import Context, Schedule
from fusegen.scheduler.target import Gpu, with_smaller_tiles
from fusegen.targets import attention_readiness, generates_for, machine_facts, plans_for_gpu, target_of
from fusegen.torch_internals import warn_of_unchecked_version
from fusegen.torch_internals.aot_cache import is_precompiling
from fusegen.tuning.misfits import misfit
from fusegen.tuning.variants import possible_launches

Observer = Callable[[Stages], None]
NODES_PER_WORKER = 20

_OPS = capture.OpSupport(frozenset(lowering.LOWERINGS) - lowering.LIBRARY, lowering.LIBRARY)


@dataclasses.dataclass
class Compiler:
    """Takes the graphs that come of one of Dynamo's through the stages."""

    options: Options
    observer: Observer | None = None
    earlier: list[PassRun] = dataclasses.field(default_factory=list)  # the passes on Dynamo's and the joint graph
    # Read now, while Dynamo's guard for it holds. A backward graph is compiled later.
    allows_tf32: bool = dataclasses.field(default_factory=allows_tf32)
    convolves_in_tf32: bool = dataclasses.field(default_factory=convolves_in_tf32)
    builds_ahead: bool = False  # every graph gives an Artifact with its binaries, for a process with no compiler
    saved_names: dict[str, str] = dataclasses.field(default_factory=dict)  # the forward graph's, by node
    runs: int = 1  # of a body, in one call of the user's function

    def improve(self, graph: fx.GraphModule, role: str, name: str) -> None:
        with observe.leaving_evidence(stages := Stages(name, role, graph, self.earlier), self.options):
            _run_graph_passes(stages, self.options)

    def compile(self, graph: fx.GraphModule, role: str, name: str, is_body: bool = False) -> Any:
        """An Artifact, or a function of the list of inputs. The body of a branch or loop skips the graph passes."""
        for node in graph.graph.find_nodes(op="placeholder") if role == "backward" else ():
            node.meta.setdefault("user_name", self.saved_names.get(node.name))
        stages = Stages(name, role, graph, list(self.earlier), runs=self.runs)
        run_stages = functools.cache(lambda: self._run_stages(stages, is_body))
        compiled = observe.compile_watched(stages, self.options, run_stages)
        if role == "forward":
            self.saved_names = _output_names(stages)
        if self.observer:
            self.observer(stages)
        if self.builds_ahead:
            assert stages.schedule and stages.generated
            with stages.running("building the kernels"):
                return run_stages().with_builds(possible_launches(stages.schedule, stages.generated))
        return compiled

    def _run_stages(self, stages: Stages, is_body: bool) -> Artifact:
        if not is_body:
            _run_graph_passes(stages, self.options)
        card = Context(self.options, functools.partial(target_of, options=self.options))
        for context in (card, card._replace(target_of=lambda device: with_smaller_tiles(card.target_of(device)))):
            artifact = self._generate(stages, context, has_dots=True)
            assert stages.generated
            if not (problem := misfit(stages.generated, card)):
                return artifact
        warnings.warn(f"fusegen leaves the products and attention of {stages.name} to ATen. {problem}", stacklevel=2)
        without_dots = card._replace(options=dataclasses.replace(self.options, products="library"))
        return self._generate(stages, without_dots, has_dots=False)

    def _generate(self, stages: Stages, context: Context, has_dots: bool) -> Artifact:
        options = self.options

        def compile_body(body: fx.GraphModule, name: str, is_region: bool, runs: int) -> Callable[[list[Any]], Any]:
            inner = dataclasses.replace(self, options=dataclasses.replace(options, cuda_graphs=False))
            inner.earlier, inner.saved_names, inner.runs = [], {}, self.runs * runs
            compiled = inner.compile(body, stages.role, f"{stages.name}_{name}", is_body=not is_region)
            if not isinstance(compiled, Artifact):
                return compiled
            return Body(compiled) if self.builds_ahead else compiled.load()

        def has_tf32(device: torch.device) -> bool:
            return device.type == "cuda" and context.target_of(device).has_tf32

        support = lowering.Support(
            functools.partial(generates_for, options=options),
            lambda device: context.target_of(device).language == "triton",
            lambda device: self.allows_tf32 and has_tf32(device),
            options.products != "library",
            has_dots,
            functools.partial(plan_step, context=context, passes=scheduler.TO_NESTS),
            lambda device: self.convolves_in_tf32 and has_tf32(device),
        )
        with stages.running("the lowering"):
            stages.program = lowering.lower(stages.graph, support, compile_body, is_saved=self.builds_ahead)
        stages.schedule, stages.target_of = Schedule(stages.program), context.target_of
        for run in (*scheduler.PASSES, *tuning.PASSES):
            with stages.running(run.__name__):
                stages.schedule = run(stages.schedule, context)
        program = stages.schedule.program
        with stages.running("code generation"):
            replay = (
                plan_replay(program, options.record_collectives) if options.cuda_graphs and program.operations else None
            )
            if is_replayed := bool(replay and not replay.obstacle):
                stages.schedule = with_free_numbers(stages.schedule)
            stages.generated = generate(stages.schedule, is_replayed)
            entry = entry_of(program, checks_inputs=stages.role == "backward")
        return Artifact(stages.generated.files, program.constants, stages.generated.expected, replay, entry=entry)


def _output_names(stages: Stages) -> dict[str, str]:
    """By node: the buffer that each output lies in. A second view of one is named as such."""
    assert stages.program
    names: dict[str, str] = {}
    for node, output in zip(results_of(stages.graph.graph.output_node()), stages.program.outputs, strict=True):
        if isinstance(output, View) and node.name not in names:
            name = output.buffer.storage.name
            names[node.name] = f"{name}_view" if name in names.values() else name
    return names


def _would_sort(nodes: Sequence[fx.Node], options: Options) -> bool:
    """True if the scheduler would sort the positions of the scatter among these nodes."""
    graph, context = fx.Graph(), Context(options, functools.partial(target_of, options=options))
    copies: dict[fx.Node, fx.Node] = {}
    for node in nodes:
        for source in (source for source in node.all_input_nodes if source not in copies):
            copies[source] = graph.placeholder(source.name)
            copies[source].meta["val"] = source.meta["val"]
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[nodes[-1]]])
    support = lowering.Support(functools.partial(generates_for, options=options), bool, bool, False)
    schedule = combine_scatter_sums(Schedule(lowering.lower(fx.GraphModule({}, graph), support)), context)
    return any(isinstance(op, Call) and op.kind == "library" for op in schedule.program.operations)


def _launch_bytes(device: torch.device, options: Options) -> float:
    gpu = target_of(device, options) if plans_for_gpu(device, options) else None
    return least_microseconds(0, gpu) * gpu.bytes_per_microsecond if isinstance(gpu, Gpu) else 0


def _run_graph_passes(stages: Stages, options: Options) -> None:
    support = AttentionSupport(functools.partial(attention_readiness, options=options), not options.eager_random)
    arguments: dict[str, list[Any]] = {
        "": [],
        "attention": [support],
        "decompositions": [decompositions(_OPS, options.eager_random)],
        "would_sort": [functools.partial(_would_sort, options=options)],
        "is_gpu": [functools.partial(plans_for_gpu, options=options)],
        "is_replayed": [options.cuda_graphs],
        "launch_bytes": [functools.partial(_launch_bytes, options=options)],
        "products": [functools.partial(plans_for_gpu, options=options), options.products != "library"],
    }
    for run, roles, takes, option in capture.GRAPH_PASSES:
        if stages.role in roles and (not option or getattr(options, option)):
            with stages.running(run.__name__) as notes:
                notes += run(stages.graph.graph, *arguments[takes]) or ()


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    observer: Observer | None = None,
    name: str | None = None,  # a label that torch.compile hands to every backend
) -> Callable[..., Any]:
    """What torch.compile calls. `observer` is shown every forward and backward graph once it is compiled."""
    chosen = resolve(mode, options)
    cache.size_limit()  # reports a bad setting here, because AOTAutograd swallows the errors of its cache
    warn_of_unchecked_version()
    if any(getattr(example, "is_cuda", False) for example in example_inputs):  # they start up while the graph is traced
        workers().start(len(graph.graph.nodes) // NODES_PER_WORKER + 8 * chosen.autotune)
    # A cached graph has no stages to show, so a watched compile skips that cache. Its kernels are still cached.
    is_watched = observer is not None or observe.is_wanted(chosen)
    key = None if is_watched else cache.digest(chosen, machine_facts(chosen), cache.source_digest())
    compiler = Compiler(chosen, observer, builds_ahead=is_precompiling())
    return capture.trace(graph, example_inputs, compiler, _OPS, chosen, key)


def compile_whole(
    graph: fx.GraphModule, fakes: Sequence[Any], options: Options, name: str
) -> tuple[Artifact, list[int]]:
    """What `fusegen.save` calls. It also gives the positions of the inputs that the graph mutates."""
    warn_of_unchecked_version()
    return trace_whole(graph, fakes, Compiler(options, builds_ahead=True), _OPS, options, name)


compile_graph.reset = forget_recordings  # type: ignore[attr-defined]  # torch.compiler.reset() calls it
