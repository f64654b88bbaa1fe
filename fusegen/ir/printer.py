"""The IR as text."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from fusegen.ir.buffers import Buffer
from fusegen.ir.dtypes import short_name
from fusegen.ir.expr import Expr, walk
from fusegen.ir.index import Axis, format_index, index_of
from fusegen.ir.program import Call, Loop, Operation, Program, views_in


def format_buffer(buffer: Buffer) -> str:
    text = f"{buffer.name}: {short_name(buffer.dtype)}{list(buffer.shape)} strides {list(buffer.strides)}"
    return f"{text} on {buffer.device}" + (f", overwrites {buffer.previous}" if buffer.previous else "")


def _format_axes(axes: Iterable[Axis]) -> str:
    return ", ".join(f"{index_of(axis)} < {axis.extent}" for axis in axes)


class ValueNames:
    """Numbers values as their lines are printed."""

    def __init__(self, known: Mapping[Expr, str] | None = None, numbers: Iterator[int] | None = None) -> None:
        self.known, self.numbers = dict(known or {}), numbers or itertools.count()

    def __getitem__(self, value: Expr) -> str:
        return self.known[value]

    def child(self) -> "ValueNames":
        return ValueNames(self.known, self.numbers)

    def lines(self, roots: Iterable[Expr]) -> Iterator[str]:
        for node in walk(roots, self.known):
            args = [self[arg] for arg in node.args]
            indices = [format_index(index, self.__getitem__) for index in node.indices]
            if node.op in ("const", "var"):
                self.known[node] = str(node.data)
            elif node.op == "store":
                yield f"{node.buffer}[{indices[0]}] {node.data[1] or ''}= {' if '.join(args)}"
            else:
                self.known[node] = f"v{next(self.numbers)}"
                head = node.op if node.data is None else f"{node.op} {node.data}"
                text = head + (f"[{', '.join(indices)}]" if indices else "") + (f"({', '.join(args)})" if args else "")
                yield f"{self[node]}: {short_name(node.dtype)} = {text}"


def format_operation(operation: Operation) -> list[str]:
    ops = ", ".join(dict.fromkeys(origin.op for origin in operation.origins))
    declarations = [f"  buffer {format_buffer(buffer)}" for buffer in operation.writes]
    if isinstance(operation, Call):
        return [f"{operation.kind} {operation.name}({', '.join(map(str, operation.reads))})", *declarations]
    assert isinstance(operation, Loop)
    inner = f" combining {_format_axes(operation.inner)}" if operation.inner else ""
    body = [f"  {line}" for line in ValueNames().lines(operation.stores)]
    return [f"loop {_format_axes(operation.outer)}{inner}:  # {ops}", *declarations, *body]


def format_program(program: Program) -> str:
    lines = [
        f"input {format_buffer(given.value) if isinstance(given.value, Buffer) else f'{given.name} = {given.value}'}"
        for given in program.inputs
    ]
    for operation in program.operations:
        lines += format_operation(operation)
    lines.append(f"return {', '.join(view.buffer.name for view in views_in(program.outputs))}")
    return "\n".join(lines) + "\n"
