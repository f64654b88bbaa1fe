"""Decides whether a schedule can be replayed from a CUDA graph."""

from fusegen.ir.buffers import Buffer
from fusegen.ir.program import Call, Program


def obstacle_to_replay(program: Program) -> str:
    """What stands in the way, as a clause that follows "because". Empty if nothing does."""
    written = [buffer for operation in program.operations for buffer in operation.writes]
    calls = [operation for operation in program.operations if isinstance(operation, Call)]
    inputs = [given.value for given in program.inputs if isinstance(given.value, Buffer)]
    on_gpus = {buffer.device for buffer in (*written, *inputs) if buffer.device.type == "cuda"}
    # Attention returns its random state on the CPU, and does not read it back while it is captured.
    states = {buffer for call in calls if call.kind == "library" and len(call.writes) > 1 for buffer in call.writes}
    on_host = [b for b in written if b.device.type != "cuda" and b not in states]
    on_host += [b for b in inputs if b.device.type != "cuda" and b.shape]
    foreign = [call.name for call in calls if not call.name.startswith(("aten.", "fusegen.", "prims."))]
    transfers = [
        call for call in calls if call.kind != "library" and len({b.device for b in call.reads + call.writes}) > 1
    ]
    obstacles = {
        "it does not run on exactly one GPU": len(on_gpus) != 1,
        "it works on CPU tensors too": on_host or transfers,
        "its sizes depend on its data": any(call.is_fence and call.results for call in calls),
        "it takes an object that is not a tensor or a number": any(given.value is None for given in program.inputs),
        f"nothing is known of what {foreign[0] if foreign else ''} does on the host": foreign,
    }
    return next((reason for reason, holds in obstacles.items() if holds), "")
