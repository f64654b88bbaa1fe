"""Prints a launch as a C++ file: one body, several side by side, or one that finds its arguments in a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch

from fusegen.codegen.cpp.spelling import LowerCaseNames, add_call, braces, type_name
from fusegen.codegen.cpp.statements import KernelPrinter
from fusegen.codegen.cpp.tiles import TilePrinter
from fusegen.codegen.cpp.values import spelled_out
from fusegen.codegen.expressions import PRODUCT
from fusegen.codegen.kernels import NAME, Parameters, Printed
from fusegen.codegen.text import Lines
from fusegen.ir.buffers import Buffer
from fusegen.ir.index import volume
from fusegen.ir.kernel.verify import verify_kernel
from fusegen.ir.sizes import Size, canon, is_nonnegative, is_size
from fusegen.scheduler.kernels import kernel_of
from fusegen.scheduler.plans import Launch, Part

NARROW_REACH = 2**31 - 2**26  # leaves room for the lanes beyond a row's end
LARGE_BYTES = 4 * 2**20


def _type_of(thing: Any, parameters: Parameters) -> str:
    if isinstance(thing, Buffer):
        return f"{'const ' * (thing not in parameters.written)}{type_name(thing.dtype)}*"
    return "double" if isinstance(thing, sympy.Expr) and not is_size(thing) else "Index"


def _declared(parameters: Parameters) -> list[str]:
    return [f"{_type_of(thing, parameters)} {parameters(thing)}" for thing in parameters.ordered()]


class _Function(NamedTuple):
    name: str
    parameters: Parameters


def _define(launch: Launch, out: Lines) -> list[_Function]:
    """A function for each part. Equal ones are printed once."""
    index_type = torch.int32 if type(launch.reach) is int and launch.reach < NARROW_REACH else torch.int64
    names: dict[tuple[str, ...], str] = {}
    functions = []
    for part in launch.parts:
        lines, parameters = Lines(1), Parameters(LowerCaseNames(), part.nest.writes)
        kernel = verify_kernel(kernel_of(part, launch), any_block=True)
        (KernelPrinter if kernel.rank == 1 else TilePrinter)(kernel, lines, parameters, index_type).write()
        if (key := (*_declared(parameters), *lines.lines)) not in names:
            names[key] = "compute" if len(launch.parts) == 1 else f"part_{len(names)}"
            declared = ["Index program", *_declared(parameters)]
            add_call(out, f"FG_PROGRAM void {names[key]}(", declared, ") {")
            out.add(*lines.lines, "}", "")
        functions.append(_Function(names[key], parameters))
    return functions


def _elements(part: Part) -> Size:
    nest = part.nest
    return volume((nest.batch, nest.rows, nest.cols, *(nest.walks[0].combined_axes if nest.walks else ())))


class _Entry:
    """The function that the runtime calls, which hands each program to its part."""

    def __init__(self, launch: Launch, functions: Sequence[_Function]) -> None:
        self.launch, self.functions, self.lines = launch, functions, Lines(1)
        self.parameters = Parameters(LowerCaseNames(), (b for part in launch.parts for b in part.nest.writes))
        self.starts = () if launch.table else launch.starts
        self.columns = launch.table.columns_among(functions[0].parameters.ordered()) if launch.table else ()

    def _argument(self, thing: Any) -> str:
        return f"args.{self.parameters(thing)}"

    def write(self) -> None:
        launch = self.launch
        if launch.table:
            elements = f"args.launch.programs * {launch.parts[0].tiling.col_block}"
        else:
            elements = spelled_out(canon(sum(map(_elements, launch.parts))), self._argument).text
            for buffer in launch.writes:
                if not buffer.previous and not is_nonnegative(LARGE_BYTES - 1 - buffer.span * buffer.dtype.itemsize):
                    span = spelled_out(buffer.span, self._argument).text
                    self.lines.add(f"fg::prefer_huge_pages({self._argument(buffer)}, {span});")
        head = f"return fg::run(args.launch, {'fg::ONE_THREAD' if launch.needs_one_thread else elements}, "
        with braces(self.lines, f"{head}[&](Index program)", "});"):
            self._call_member() if launch.table else self._call_part()

    def _call_part(self) -> None:
        for function, start, stop in zip(self.functions, self.starts, self.starts[1:]):
            number = f"program - {spelled_out(start, self._argument).within(PRODUCT)}" if start else "program"
            head = f"{function.name}("
            if function is not self.functions[-1]:
                head = f"if (program < {spelled_out(stop, self._argument).text}) return {head}"
            arguments = [number, *map(self._argument, function.parameters.ordered())]
            add_call(self.lines, head, arguments, ");")

    def _call_member(self) -> None:
        """A member's row holds its addresses, then its first program, then its numbers."""
        table, (name, parameters) = self.launch.table, self.functions[0]
        assert table
        first = len(table.buffers)
        columns = {b: f"({_type_of(b, parameters)})member[{n}]" for n, b in enumerate(table.buffers)}
        for n, symbol in enumerate(self.columns, first + 1):
            columns[symbol] = f"member[{n}]" if symbol.is_integer else f"fg::as_double(member[{n}])"
        self.lines.add(f"const Index* member = args.table + args.owners[program] * {len(columns) + 1};")
        arguments = [columns.get(thing) or self._argument(thing) for thing in parameters.ordered()]
        add_call(self.lines, f"{name}(", [f"program - member[{first}]", *arguments], ");")


def print_kernel(launch: Launch) -> Printed:
    out = Lines()
    out.add('#include "fusegen.h"', "", f"namespace {NAME} {{", "using namespace fg;", "")
    entry = _Entry(launch, _define(launch, out))
    entry.write()
    fields = _declared(entry.parameters)
    if launch.table:
        fields = ["const Index* table", "const int32_t* owners", *fields, "Index aligned"]
    with braces(out, "struct Arguments", "};"):
        out.add(*(f"{field};" for field in ("Launch launch", *fields)))
    out.add(
        "", f"FG_ENTRY Fault launch_{NAME}(const Arguments& args) {{", *entry.lines.lines, "}", "", "}  // namespace"
    )
    return Printed(str(out), tuple(entry.parameters.ordered()), ".cpp", "//", columns=entry.columns)
