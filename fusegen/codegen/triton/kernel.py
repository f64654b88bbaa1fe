"""Prints a launch as a kernel file: one body, several side by side or in turn, or one with its arguments in a table."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch

from fusegen.codegen.expressions import PRODUCT, Code, size_code
from fusegen.codegen.kernels import NAME, Constexpr, Draw, InMemory, Parameters, Printed
from fusegen.codegen.text import Lines, Names
from fusegen.codegen.triton.spelling import signature_name, type_name
from fusegen.codegen.triton.statements import KernelPrinter
from fusegen.ir.buffers import Buffer, View
from fusegen.ir.expr import STEP
from fusegen.ir.kernel.verify import verify_kernel
from fusegen.ir.sizes import Size, if_at_most, is_size, symbols_in
from fusegen.scheduler.kernels import kernel_of
from fusegen.scheduler.plans import Launch, Part

_RESERVED = """
    tl fg libdevice triton kernel range float abs max min sum pow program step member table owners
    ROWS COLS STAGES WIDE INDEX WARPS ALIGNED
""".split()
_IMPORTS = {
    "triton": "import triton",
    "tl": "import triton.language as tl",
    "libdevice": "from triton.language.extra import libdevice",
    "fg": "from fusegen.runtime import device as fg",
    "kernel": "from fusegen.runtime import kernel",
}
INT32_MAX = 2**31 - 1


def _declared(parameters: Parameters) -> list[str]:
    return [parameters(thing) + ": tl.constexpr" * isinstance(thing, Constexpr) for thing in parameters.ordered()]


def _signature(thing: Any) -> str:
    if isinstance(thing, Buffer | InMemory):
        return f"*{signature_name(thing.dtype)}"
    if isinstance(thing, View):
        dtype = thing.buffer.dtype
        return "i64" if not dtype.is_floating_point else "fp64" if dtype is torch.float64 else "fp32"
    if isinstance(thing, Constexpr | Draw):
        return "i32" if isinstance(thing, Draw) else "constexpr"
    return "size" if is_size(thing) else "fp64" if isinstance(thing, sympy.Expr) else "i64"


def _load_free_numbers(launch: Launch, parameters: Parameters) -> list[str]:
    """Turns the parameters that follow from free inputs into pointers. The lines give each its old name and type."""
    lines, passed = [], parameters.passed
    types = {
        "size": "tl.int64 if WIDE else tl.int32" if "WIDE" in passed.values() else "tl.int32",
        "fp32": "tl.float32",
    }
    for thing in list(passed):
        if not launch.free.isdisjoint([thing.buffer.storage] if isinstance(thing, View) else symbols_in([thing])):
            name, kind = passed.pop(thing), _signature(thing)
            pointer = parameters.names.fresh(f"{name}_ptr")
            passed[InMemory(thing, torch.float64 if kind.startswith("fp") else torch.int64)] = pointer
            lines.append(f"    {name} = tl.load({pointer})" + (f".to({types[kind]})" if kind in types else ""))
    return lines


class _Function(NamedTuple):
    lines: list[str]
    parameters: Parameters
    columns: tuple[Size, ...] = ()  # the numbers that it loads from a table


def _program_id(index_type: str) -> str:
    return "tl.program_id(0)" + f".to({index_type})" * (index_type != "tl.int32")


def _index_type(launch: Launch, parameters: Parameters, lines: Lines) -> str:
    if type(launch.reach) is int:
        return "tl.int64" if launch.reach > INT32_MAX else "tl.int32"
    wide = parameters(Constexpr("WIDE", if_at_most(launch.reach, INT32_MAX, 0, 1)))
    lines.add(f"INDEX: tl.constexpr = tl.int64 if {wide} else tl.int32")
    return "INDEX"


def _body(part: Part, launch: Launch, is_kernel: bool) -> _Function:
    kernel, lines = verify_kernel(kernel_of(part, launch)), Lines(1)
    parameters = Parameters(Names(_RESERVED), [buffer for buffer in part.nest.writes if not buffer.previous])
    printer = KernelPrinter(kernel, lines, parameters, _index_type(launch, parameters, lines))
    settings = {"ROWS": part.tiling.row_block, "COLS": part.tiling.col_block, "STAGES": part.tiling.stages}
    printer.constants = {n: parameters(Constexpr(name, n)) for name, n in settings.items() if type(n) is not int}
    printer.known[STEP] = Code("step")
    printer.write(Code(_program_id(printer.index_type) if is_kernel else "program"), part.nest.device)
    parameters.aligned |= {n.buffer.storage for n in kernel.nodes if n.op == "load" and n.dtype is not n.buffer.dtype}
    parameters.aligned |= {node.data.buffer for node in kernel.nodes if node.op == "copy"}
    return _Function(lines.lines, parameters)


def _define(out: Lines, name: str, parameters: Sequence[str], body: Sequence[str]) -> None:
    out.add("@triton.jit")
    out.add_call(f"def {name}(", parameters, "):")
    out.add(*body)


def _define_parts(launch: Launch, out: Lines, parameters: Parameters, *leading: str) -> list[tuple[str, list[str]]]:
    """For each part: its function, and the arguments that follow the leading ones."""
    names, calls = dict[tuple[str, ...], str](), []
    for body in (_body(part, launch, is_kernel=False) for part in launch.parts):
        if (key := (*_declared(body.parameters), *body.lines)) not in names:
            names[key] = parameters.names.fresh(f"part_{len(names)}")
            _define(out, names[key], [*leading, *_declared(body.parameters)], [*body.lines, "", ""])
        parameters.aligned |= body.parameters.aligned
        calls.append((names[key], [parameters(thing) for thing in body.parameters.ordered()]))
    return calls


def _in_turn(launch: Launch, out: Lines) -> _Function:
    assert launch.steps
    lines, parameters = Lines(1), Parameters(Names(_RESERVED))
    arrivals, index_type = parameters(launch.steps.arrivals), _index_type(launch, parameters, lines)
    calls, sizes = _define_parts(launch, out, parameters, "program", "step"), [part.programs for part in launch.parts]
    count, *tiles = (size_code(n, lambda core: Code(parameters(core))).text for n in (launch.steps.axis.extent, *sizes))
    lines.add(f"{(met := parameters.names.fresh('met'))} = 0")
    with lines.block(f"for step in range({count}):"):
        for number, (name, arguments) in enumerate(calls):
            with lines.block(f"for program in range(tl.program_id(0), {tiles[number]}, tl.num_programs(0)):"):
                lines.add_call(
                    f"{name}(", [*(f"tl.cast({n}, {index_type})" for n in ("program", "step")), *arguments], ")"
                )
            lines.add(*[f"{met} = fg.wait_for_all({arrivals}, {met})"] * (number in launch.waits_after))
    return _Function(lines.lines, parameters)


def _side_by_side(launch: Launch, out: Lines) -> _Function:
    lines, parameters = Lines(1), Parameters(Names(_RESERVED))
    lines.add(f"program = {_program_id(_index_type(launch, parameters, lines))}")
    calls = _define_parts(launch, out, parameters, "program")
    starts = [size_code(start, lambda core: Code(parameters(core))) for start in launch.starts[:-1]]

    def choose(low: int, high: int) -> None:
        if high - low == 1:
            number = f"program - {starts[low].within(PRODUCT)}" if low else "program"
            lines.add_call(f"{calls[low][0]}(", [number, *calls[low][1]], ")")
            return
        with lines.block(f"if program < {starts[middle := (low + high) // 2].text}:"):
            choose(low, middle)
        with lines.block("else:"):
            choose(middle, high)

    choose(0, len(calls))
    return _Function(lines.lines, parameters)


def _from_table(launch: Launch, out: Lines) -> _Function:
    """A member's row holds its addresses, then its first program, then its numbers."""
    table, body = launch.table, _body(launch.parts[0], launch, is_kernel=False)
    assert table
    _define(out, "update_member", ["program", *_declared(body.parameters)], [*body.lines, "", ""])
    lines, parameters = Lines(1), Parameters(Names(_RESERVED))
    parameters.names.fresh("update_member")
    index_type = _index_type(launch, parameters, lines)
    numbers = table.columns_among(body.parameters.ordered())
    width = len(table.buffers) + 1 + len(numbers)
    lines.add(f"member = table + tl.load(owners + tl.program_id(0)) * {width}")
    columns: dict[Any, str] = {}
    for number, buffer in enumerate(table.buffers):
        columns[buffer] = name = parameters.names.fresh(body.parameters.passed.get(buffer, "unused"))
        lines.add(f"{name} = fg.load_pointer(member + {number}, {type_name(buffer.dtype)}, ALIGNED & {1 << number})")
    lines.add(f"program = {_program_id(index_type)} - tl.load(member + {len(table.buffers)}).to({index_type})")
    for number, symbol in enumerate(numbers, len(table.buffers) + 1):
        columns[symbol] = name = parameters.names.fresh(body.parameters.passed[symbol])
        conversion = index_type if symbol.is_integer else "tl.float64, bitcast=True"
        lines.add(f"{name} = tl.load(member + {number}).to({conversion})")
    arguments = (columns.get(thing) or parameters(thing) for thing in body.parameters.ordered())
    lines.add_call("update_member(", ["program", *arguments], ")")
    return _Function(lines.lines, parameters, columns=numbers)


def _canonical(code: str) -> str:
    own = {*re.findall(r"^ +(\w+) = ", code, re.MULTILINE), *re.findall(r"\b\w+_ptr\w*", code)}
    numbers: dict[str, int] = {}
    return re.sub(
        r'(?<![.\w"*])\w+\b(?![=(])',
        lambda m: f"${numbers.setdefault(m[0], len(numbers))}" if m[0] in own else m[0],
        code,
    )


def print_kernel(launch: Launch) -> Printed:
    out, first = Lines(), launch.parts[0]
    several = _from_table if launch.table else _in_turn if launch.steps else _side_by_side
    main = _body(first, launch, True) if launch.is_alone else several(launch, out)
    warps, stages = first.tiling.warps, [part.tiling.stages for part in launch.parts if part.tiling.inner_block]
    warps = warps if type(warps) is int else repr(main.parameters(Constexpr("WARPS", warps)))
    first_lines = ["    fg.wait_for_earlier_kernels()"] * launch.starts_early
    first_lines += _load_free_numbers(launch, main.parameters)
    things = main.parameters.ordered()
    declared, signature = _declared(main.parameters), list(map(_signature, things))
    if launch.table:
        declared = ["table", "owners", *declared, "ALIGNED: tl.constexpr"]
        signature = ["*i64", "*i32", *signature, "constexpr"]
    settings = [f'"{" ".join(signature)}"', f"warps={warps}"]
    settings += ["checks_bounds=True"] * any(part.nest.has("checked") for part in launch.parts)
    settings += [f"stages={min(stages)}"] if stages else []
    settings += ["is_persistent=True"] * bool(stages and launch.is_alone) + ["is_cooperative=True"] * bool(launch.steps)
    settings += ["starts_early=True"] * launch.starts_early
    settings += [f"resident={first.resident}"] * (launch.is_alone and first.resident > 0)
    if described := [position for position, thing in enumerate(things) if thing in main.parameters.aligned]:
        settings.append(f"described={described}")
    out.add_call("@kernel(", settings, ")")
    _define(out, NAME, declared, first_lines + main.lines)
    code = str(out)
    imports = [line for name, line in _IMPORTS.items() if re.search(rf"(?<!\w){name}[.(]", code)]
    arguments = tuple(thing.value if isinstance(thing, Constexpr) else thing for thing in things)
    source = "\n".join([*imports, "", "", code])
    return Printed(source, arguments, canonical=_canonical(code), columns=main.columns)
