"""Describes what a wrapper assumes of its inputs, for the checks that run before it."""

import sympy

from fusegen.codegen.numbers import binding_lines
from fusegen.codegen.text import Lines, python_of
from fusegen.ir.buffers import Buffer
from fusegen.ir.program import Call, Program, views_in
from fusegen.ir.sizes import symbols_in
from fusegen.runtime.entry import Entry, Expected


def _addressed(program: Program) -> set[Buffer]:
    """The buffers that are reached by address or by strides of our own, and not only handed to a call as they are."""
    calls = [operation for operation in program.operations if isinstance(operation, Call)]
    loops = (operation for operation in program.operations if not isinstance(operation, Call))
    views = views_in([program.outputs, *((call.args, call.kwargs) for call in calls)])
    found = {buffer.storage for loop in loops for buffer in (*loop.reads, *loop.writes)}
    return found | {view.buffer.storage for view in views if not view.is_whole}


def _switches(program: Program) -> list[sympy.Symbol]:
    """The factors of the strides of those gradients for which a repeated row may stand."""
    rows = {each.name for each in program.inputs if each.if_missing == "row"}
    return [symbol for symbol, name, path, _ in program.bindings if name in rows and path[0][0] == "stride"]


def _needs_no_gradient(program: Program, switches: list[sympy.Symbol]) -> bool:
    """To know every size, and so the shape of a gradient that is missing."""
    optional = {each.name: each.value for each in program.inputs if each.if_missing}
    shapes = (size for buffer in optional.values() if isinstance(buffer, Buffer) for size in buffer.shape)
    sources = {symbol: name for symbol, name, *_ in program.bindings if symbol not in switches}
    return optional.keys().isdisjoint(sources.values()) and symbols_in(shapes) <= sources.keys()


def entry_of(program: Program, checks_inputs: bool) -> Entry:
    calls = [operation for operation in program.operations if isinstance(operation, Call)]
    if not checks_inputs:
        return Entry(bool(calls))
    addressed, bound = _addressed(program), {binding[0] for binding in program.bindings}
    written = {buffer.storage for operation in program.operations for buffer in operation.writes}
    used = {buffer.storage for operation in program.operations for buffer in operation.reads} | written
    used |= program.returned
    used -= {buffer for call in calls for buffer in call.random_state}
    tensors, layouts, switches = [], [], _switches(program)
    may_lack = _needs_no_gradient(program, switches)
    for position, given in enumerate(program.inputs):
        if isinstance(buffer := given.value, Buffer) and buffer in used and buffer.is_strided:
            facts = buffer.dtype, buffer.device, buffer.is_conj, buffer.is_neg
            uses = buffer in addressed, buffer in written, given.if_missing * may_lack
            tensors.append(Expected(position, given.description, *facts, *uses))
            sizes = sympy.Tuple(*buffer.shape, *buffer.strides)
            texts = (f"({''.join(f'{python_of(n)}, ' for n in some)})" for some in (buffer.shape, buffer.strides))
            own = f"{given.name}.shape, {given.name}.stride()"
            layouts.append(f"({', '.join(texts) if sizes.free_symbols <= bound else own})")
    lines = Lines()
    with lines.block(f"def layouts({', '.join(given.name for given in program.inputs)}):"):
        bindings = (line for line in binding_lines(program) if line.split()[0] not in map(str, switches))
        lines.add(*(f"{switch} = 1" for switch in switches), *bindings, f"return [{', '.join(layouts)}]")
    sizes_at = tuple(n for n, given in enumerate(program.inputs) if isinstance(given.value, sympy.Basic))
    return Entry(bool(calls), tuple(tensors), sizes_at, str(lines))
