"""Describes what a wrapper assumes of its inputs, for the checks that run before it."""

import sympy

from fusegen.codegen.numbers import binding_lines
from fusegen.codegen.text import Lines, python_of
from fusegen.ir.buffers import Buffer
from fusegen.ir.program import Call, Program, views_in
from fusegen.runtime.entry import Entry, Expected


def _addressed(program: Program) -> set[Buffer]:
    """The buffers that are reached by address or by strides of our own, and not only handed to a call as they are."""
    calls = [operation for operation in program.operations if isinstance(operation, Call)]
    loops = (operation for operation in program.operations if not isinstance(operation, Call))
    views = views_in([program.outputs, *((call.args, call.kwargs) for call in calls)])
    found = {buffer.storage for loop in loops for buffer in (*loop.reads, *loop.writes)}
    return found | {view.buffer.storage for view in views if not view.is_whole}


def entry_of(program: Program, checks_inputs: bool) -> Entry:
    calls = [operation for operation in program.operations if isinstance(operation, Call)]
    if not checks_inputs:
        return Entry(bool(calls))
    addressed, bound = _addressed(program), {binding[0] for binding in program.bindings}
    written = {buffer.storage for operation in program.operations for buffer in operation.writes}
    used = {buffer.storage for operation in program.operations for buffer in operation.reads} | written
    used |= program.returned
    used -= {buffer for call in calls for buffer in call.random_state}
    tensors, layouts = [], []
    for position, given in enumerate(program.inputs):
        if isinstance(buffer := given.value, Buffer) and buffer in used and buffer.is_strided:
            facts = buffer.dtype, buffer.device, buffer.is_conj, buffer.is_neg
            tensors.append(Expected(position, given.description, *facts, buffer in addressed, buffer in written))
            sizes = sympy.Tuple(*buffer.shape, *buffer.strides)
            texts = (f"({''.join(f'{python_of(n)}, ' for n in some)})" for some in (buffer.shape, buffer.strides))
            own = f"{given.name}.shape, {given.name}.stride()"
            layouts.append(f"({', '.join(texts) if sizes.free_symbols <= bound else own})")
    lines = Lines()
    with lines.block(f"def layouts({', '.join(given.name for given in program.inputs)}):"):
        lines.add(*binding_lines(program), f"return [{', '.join(layouts)}]")
    sizes_at = tuple(n for n, given in enumerate(program.inputs) if isinstance(given.value, sympy.Basic))
    return Entry(bool(calls), tuple(tensors), sizes_at, str(lines))
