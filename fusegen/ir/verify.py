"""Checks that each stage's result must pass."""

from fusegen.ir.program import Loop, Program


class InvalidProgram(AssertionError):
    pass


def verify(program: Program) -> None:
    """Reads follow their writes and precede any overwrite, types agree, and loops use only their own axes."""
    written = set(program.given)
    overwritten, named = set(), {buffer.name: buffer for buffer in written}
    filled = {buffer for operation in program.lowered for buffer in operation.writes}
    for operation in program.operations:
        ops = ", ".join(origin.op for origin in operation.origins)
        # Loops that share the work of one overwrite each touch only their own elements.
        shared = {buffer.previous for buffer in operation.writes}
        for buffer in operation.reads:
            if buffer not in written or (buffer in overwritten and buffer not in shared):
                raise InvalidProgram(f"{ops} reads {buffer}, which does not hold its value then")
        for buffer in operation.writes:
            if buffer.previous in filled and buffer.previous not in written:
                raise InvalidProgram(f"{ops} updates {buffer.previous}, which does not hold its value then")
            if named.setdefault(buffer.name, buffer) is not buffer:
                raise InvalidProgram(f"{ops} writes a second buffer named {buffer}")
        written.update(operation.writes)
        overwritten |= shared
        if isinstance(operation, Loop):
            for store in operation.stores:
                if store.args[0].dtype is not store.buffer.dtype:
                    raise InvalidProgram(f"{ops} stores {store.args[0].dtype} in {store.buffer}")
                if stray := store.axes.difference(operation.axes, operation.dot_axes):
                    raise InvalidProgram(f"{ops} uses axes that it does not loop over: {stray}")
    if missing := program.returned - written:
        raise InvalidProgram(f"nothing writes the outputs {set(missing)}")
