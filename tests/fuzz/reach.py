"""Notes which passes changed a program, and which forms of kernel it became."""

import contextlib
import functools
import re
from unittest import mock

from fusegen import capture, scheduler
from fusegen.capture.boundary.global_state import nodes_in
from fusegen.debug import observe
from fusegen.debug.stages import launches_of

STRATEGIES = (
    *("1D", "2D", "2D transposed", "attention", "product", "held scan", "looped scan", "split scan"),
    *(f"{head}{kind} reduction" for head in ("", "product with a ") for kind in ("held", "looped", "split")),
    *("held reduction with column sums", "recurrence"),
)
IN_SOURCE = {
    "descriptor loads": r"_tiles\w*\.load\(",
    "descriptor stores": r"_tiles\w*\.store\(",
    "flattened loop": "flatten=True",
    "grouped product": "fg.find_segment",
    "split inner axis": "chunk_k",
    "fp8 product": r"(?s)fp8e4nv.*tl\.dot",
    "int8 product": "out_dtype=tl.int32",
    "cast to fp8": "fg.to_float8",
    "packed weights": "fg.biased_field|fg.unzip",
    "weights in pairs": "fg.scaled_field",
    "loads of words": r"pointer_type\(tl\.int16\)",
    "repeated scales": "fg.repeat",
    "table of weights": "fg.look_up",
    "skipped blocks": "fg.block_ranges",
    "runs of blocks": r"for run\w* in",
    "finite mask": "is_void",
    "pages": "position_ptr",
    "second walk": "from beneath the mask",
    "sum of scores": r"sweep\w* =",
    "sorting network": "fg.sort",
    "prefetch": "fg.prefetch",
    "triangular solve": "linalg_solve_triangular",
    "convolution": r"(?s)aten.convolution.default.*tl\.dot",
    "convolution's gradient": r"(?s)aten.convolution_backward.*tl\.dot",
    "overlapping window": "cache_modifier",
    "split precision": "truncate_to_bfloat16",
    "atomics": "atomic_",
    "copies of hot rows": "hot_rows",
    "random bits": "fg.random_bits",
}
OF_LAUNCHES = {
    "steps in one launch": lambda launch: launch.steps,
    "table": lambda launch: launch.table,
    "side by side": lambda launch: launch.parts[1:],
    "two steps": lambda launch: any(b.label == "partial" and "repeated" in b.name for b in launch.writes),
    "in place": lambda launch: launch.in_place,
    "peeled rows": lambda launch: any(part.peel for part in launch.parts),
    "split keys": lambda launch: any(nest.walks and nest.writes[0].label == "partial" for nest in launch.nests),
    "statistics alone": lambda launch: {"total"} <= {w.op for w in launch.nests[0].walks} <= {"peak", "total"},
    "staged operands": lambda launch: any(buffer.label == "fields" for buffer in launch.writes),
    "unpacked cache": lambda launch: any(nest.walks and nest.has("scaled_field") for nest in launch.nests),
    "chain": lambda launch: launch.nests[0].is_chain,
    "chain with stores": lambda launch: any(s.axes & nest.dot_axes for nest in launch.nests for s in nest.stores),
    "shared window": lambda launch: any(n.dots[2:] and len(n.reads) < len(n.dots) for n in launch.nests if not n.walks),
    "several dots": lambda launch: any(part.tiling.inner_block and part.nest.dots[1:] for part in launch.parts),
}
# These only check or order, or they serve collectives and CUDA graphs, which have tests of their own.
_NOT_REWRITES = """
    verify_program order_and_pack plan_memory arrange_nests decompose_steps launch_steps expect_missing_gradients
    overlap_collectives bucket_collectives reduce_in_memory_order drop_second_waits
""".split()


def everything():
    passes = [each.run for each in capture.GRAPH_PASSES] + list(scheduler.PASSES)
    names = [run.__name__ for run in passes if run.__name__ not in _NOT_REWRITES]
    return [*names, *STRATEGIES, *IN_SOURCE, *OF_LAUNCHES, "choice by size"]


def _calls_in(graph):
    return [(node.target, str(node.args), str(node.kwargs)) for node in nodes_in(graph.owning_module)]


def _work_of(schedule):
    return {getattr(operation, "stores", None) or operation.name for operation in schedule.program.operations}


@contextlib.contextmanager
def noting():
    """Gives a set, which fills with names from `everything` while graphs are compiled."""
    reached = set()

    def on_graph(run):
        @functools.wraps(run)
        def noted(graph, *rest):
            before = _calls_in(graph)
            notes = run(graph, *rest)
            reached.update([run.__name__] * (_calls_in(graph) != before))
            return notes

        return noted

    def on_schedule(run):
        @functools.wraps(run)
        def noted(schedule, context):
            result = run(schedule, context)
            reached.update([run.__name__] * (_work_of(result) != _work_of(schedule)))
            return result

        return noted

    def on_kernels(stages):
        launches = [launch for step in stages.schedule.steps for launch in launches_of(step)]
        sources = [text for path, text in stages.generated.files.items() if path != "wrapper.py"]
        reached.update(part.strategy for launch in launches for part in launch.parts)
        reached.update(name for name, holds in OF_LAUNCHES.items() if any(map(holds, launches)))
        reached.update(name for name, mark in IN_SOURCE.items() if any(re.search(mark, text) for text in sources))
        reached.update("choice by size" for step in stages.schedule.steps if getattr(step, "if_short", None))

    with (
        mock.patch.object(
            capture, "GRAPH_PASSES", [each._replace(run=on_graph(each.run)) for each in capture.GRAPH_PASSES]
        ),
        mock.patch.object(scheduler, "PASSES", [*map(on_schedule, scheduler.PASSES)]),
        observe.watching(observe.Watcher(on_kernels)),
    ):
        yield reached
