"""A kernel as text."""

from collections.abc import Iterator

from fusegen.ir.index import index_of
from fusegen.ir.kernel.statements import Body, For, If, Kernel, Let, Tile, Unpack, values_of
from fusegen.ir.printer import ValueNames


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _loop(loop: For, names: ValueNames) -> Iterator[str]:
    yield from names.lines([loop.start, loop.stop, *(carry.start for carry in loop.carries)])
    limits = f"{names[loop.start]}, {names[loop.stop]}, {loop.step}"
    carried = ", ".join(f"{carry.var.data} = {names[carry.start]}" for carry in loop.carries)
    yield f"for {index_of(loop.axis)} in range({limits}){f' carrying {carried}' * bool(carried)}:  # {loop.name}"
    inside = names.child()
    yield from _indented(_body(loop.body, inside))
    if loop.carries:
        yield from _indented(inside.lines([carry.next for carry in loop.carries]))
        yield f"  yield {', '.join(f'{inside[carry.next]} to {carry.result.data}' for carry in loop.carries)}"


def _body(body: Body, names: ValueNames) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, For):
            yield from _loop(statement, names)
            continue
        yield from names.lines(values_of(statement))
        match statement:
            case Tile(name, axis, first, size, stop):
                block = f" + range({size})" * bool(size) + (f" below {names[stop]}" if stop else "")
                yield f"{index_of(axis)} = {names[first]}{block}  # {name}"
                names.known = {value: text for value, text in names.known.items() if axis not in value.axes}
            case Let(value, name) if name:
                yield f"{name} = {names[value]}"
                names.known[value] = name
            case Unpack(results, function, args):
                yield f"{', '.join(v.data for v in results)} = {function}({', '.join(names[arg] for arg in args)})"
            case If(condition, then, otherwise):
                for head, branch in ((f"if {names[condition]}:", then), ("else:", otherwise)):
                    yield from (head, *_indented(_body(branch, names.child()))) if branch else ()


def format_kernel(kernel: Kernel) -> list[str]:
    return list(_body(kernel.body, ValueNames()))
