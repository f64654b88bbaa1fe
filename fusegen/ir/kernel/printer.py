"""A kernel as text."""

from collections.abc import Iterable, Iterator

from fusegen.ir.index import index_of
from fusegen.ir.kernel.statements import (
    Barrier,
    Body,
    Descriptor,
    For,
    If,
    Kernel,
    Let,
    Prefetch,
    Tile,
    Unpack,
    values_of,
)
from fusegen.ir.printer import ValueNames


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _nested(owner: For | If, names: ValueNames) -> Iterator[str]:
    control = values_of(owner._replace(carries=()))
    yield from names.lines([*control, *(carry.start for carry in owner.carries)])
    head, inside = ", ".join(names[value] for value in control), names.child()
    head = f"for {index_of(owner.axis)} in range({head})" if isinstance(owner, For) else f"if {head}"
    carried = ", ".join(f"{carry.var.data} = {names[carry.start]}" for carry in owner.carries)
    yield f"{head}{f' carrying {carried}' * bool(carried)}:" + (f"  # {owner.name}" if isinstance(owner, For) else "")
    yield from _indented(_body(owner.body, inside))
    if owner.carries:
        yield from _indented(inside.lines([carry.next for carry in owner.carries]))
        yield f"  yield {', '.join(f'{inside[carry.next]} to {carry.result.data}' for carry in owner.carries)}"
    if isinstance(owner, If) and owner.otherwise:
        yield from ("else:", *_indented(_body(owner.otherwise, names.child())))


def _body(body: Body, names: ValueNames) -> Iterator[str]:
    for statement in body:
        yield from _nested(statement, names) if isinstance(statement, For | If) else names.lines(values_of(statement))
        match statement:
            case Tile(name, axis, first, size, stop, gap):
                block = f" + range({size})" * bool(size) + (f" below {names[stop]}" if stop else "")
                block += f", {names[gap[1]]} later from lane {names[gap[0]]}" if gap else ""
                yield f"{index_of(axis)} = {names[first]}{block}  # {name}"
                names.known = {value: text for value, text in names.known.items() if axis not in value.axes}
            case Let(value, name) if name:
                yield f"# {names[value]} is {name}"
            case Unpack(results, function, args):
                yield f"{', '.join(v.data for v in results)} = {function}({', '.join(names[arg] for arg in args)})"
            case Descriptor() | Prefetch():
                yield str(statement)
            case Barrier():
                yield "barrier"


def format_kernel(kernel: Kernel) -> list[str]:
    return list(_body(kernel.body, ValueNames()))
