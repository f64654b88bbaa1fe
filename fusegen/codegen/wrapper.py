"""Prints a schedule's steps as the Python function that allocates buffers and launches kernels."""

import contextlib
import keyword
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sympy
import torch

from fusegen.codegen.cpp.kernel import print_kernel as print_cpp
from fusegen.codegen.kernels import NAME, InMemory, Printed, example_arguments, header, name_stem
from fusegen.codegen.numbers import FreeNumbers, binding_lines, follow
from fusegen.codegen.repeats import Repeats
from fusegen.codegen.text import Lines, Names, comment, python_of
from fusegen.codegen.triton.kernel import print_kernel as print_triton
from fusegen.errors import blame
from fusegen.ir.buffers import Buffer, View
from fusegen.ir.effects import Effects
from fusegen.ir.program import Call, Constant
from fusegen.ir.sizes import Formula
from fusegen.scheduler.cost.counts import traffic
from fusegen.scheduler.launches.cuda_graphs import pinned_inputs
from fusegen.scheduler.plans import Allocate, Free, Launch, Schedule

PRINTERS = {"triton": print_triton, "cpp": print_cpp}
MANY_CALLS = 2
HEAD = """import torch

from fusegen import runtime
from fusegen.runtime import empty_cpu, empty_cuda, view

kernels = runtime.Kernels(__file__)"""


class Generated(NamedTuple):
    files: dict[str, str]  # by path: wrapper.py and kernels/NAME.py
    kernel_of: dict[Launch, str]
    path_of: dict[str, str]  # each kernel's file
    # The likeliest launches, so that their kernels can be built ahead: name, device, and a number for each argument.
    expected: list[tuple[str, torch.device, tuple[int, ...]]]


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _through_segments(effects: Effects, function: str, arguments: list[str]) -> tuple[str, list[str]]:
    """A call that a CUDA graph may not hold goes through the runtime, which can divide a recording there."""
    if effects.waits == "no":
        return function, arguments
    if effects.is_opaque and effects.waits == "yes":
        role = "start" if effects.holds_inputs else "finish" if effects.is_wait else "custom"
        return f"runtime.{role}", [function, *arguments]
    return "runtime.may_wait", [function, str(effects.waits == "yes"), *arguments]


class _Wrapper:
    def __init__(self, schedule: Schedule, is_replayed: bool) -> None:
        self.schedule, self.program, self.is_replayed = schedule, schedule.program, is_replayed
        self.top, self.lines = Lines(), Lines(1)
        buffers = (b for operation in self.program.operations for b in (*operation.reads, *operation.writes))
        self.names = Names(
            {b.storage.name for b in buffers} | {i.name for i in self.program.inputs} | {*self.program.constants}
        )
        self.numbers = FreeNumbers(schedule, self.names)
        self.used = {b.storage for op in self.program.operations for b in op.reads} | self.program.returned
        self.loaded = {b.storage for op in self.program.operations if not isinstance(op, Call) for b in op.reads}
        calls = [op for op in self.program.operations if isinstance(op, Call)]
        # Custom ops may use autograd inside, so only wrappers without them run below it.
        self.is_untracked = len(calls) >= MANY_CALLS and not any(call.effects.is_opaque for call in calls)
        self.kernels: dict[str, str] = {}  # names, by code
        self.repeats = Repeats(lambda launch: PRINTERS[launch.language](launch))
        self.generated = Generated({}, {}, {}, [])
        self.globals: dict[Any, str] = {}
        self.sizes: dict[Any, str] = {}  # those that have been worked out
        self.gpus = list(
            dict.fromkeys(b.device for op in self.program.operations for b in op.writes if b.device.type == "cuda")
        )

    def write(self) -> Generated:
        self.top.add(*(f"{name} = kernels.constant({name!r})" for name in self.program.constants))
        handlers: dict[type, Callable[[Any], None]] = {
            Allocate: self._allocate,
            Free: self._free,
            Call: self._call,
            Launch: self._choose,
        }
        for step in self.schedule.steps:
            with blame("code generation", getattr(step, "origins", ())):
                handlers[type(step)](step)
        self.lines.add_call("return [", self._outputs(), "]")
        numbers = self.numbers.function()
        body = [*self._receive_inputs(), *self.lines.lines]
        imports = ["import math"] * any("math." in line for line in (*numbers, *body))
        head = [*imports, HEAD, str(self.top), "", *numbers, *["@runtime.below_autograd"] * self.is_untracked]
        signature = f"def call(args{', loaded=None' * bool(self.numbers.loaded)}):"
        if self.is_replayed:
            (facts := Lines()).add("", "", "# A CUDA graph follows replaced inputs. Pin any that a call touches.")
            facts.add_call("call.pinned = [", list(map(str, pinned_inputs(self.schedule))), "]")
            tables = {name: len(each.table.buffers) for each, name in self.generated.kernel_of.items() if each.table}
            facts.add_call("call.address_columns = {", [f"{name}: {count}" for name, count in tables.items()], "}")
            body += facts.lines
        self.generated.files["wrapper.py"] = "\n".join([*head, signature, *body, ""])
        return self.generated

    # Values

    def _global(self, key: Any, wish: str, source: str) -> str:
        if key not in self.globals:
            self.globals[key] = self.names.fresh(wish)
            self.top.add(f"{self.globals[key]} = {source}")
        return self.globals[key]

    def _size(self, size: Any) -> str:
        self.numbers.note_recorded(size)
        return self._spelled(size)

    def _spelled(self, size: Any) -> str:
        """A size as source. A compound expression is assigned to a variable on first use."""
        if not isinstance(size, sympy.Basic) or size.is_Atom:
            return python_of(size)
        if size not in self.sizes:
            for part in sympy.postorder_traversal(size):
                if isinstance(part, Formula) and part != size:
                    self._spelled(part)
            text = python_of(size, self.sizes)
            self.sizes[size] = self.names.fresh("size")
            self.lines.add(f"{self.sizes[size]} = {text}")
        return self.sizes[size]

    def _sizes(self, sizes: tuple[Any, ...]) -> str:
        return _tuple([self._size(size) for size in sizes])

    def _view(self, view: View) -> str:
        text = view.buffer.storage.name
        if (view.shape, view.strides, view.offset) != (view.buffer.shape, view.buffer.strides, 0):
            layout = f"{self._sizes(view.shape)}, {self._sizes(view.strides)}"
            offset = self._size(view.offset)
            text = f"{text}.as_strided({layout})" if view.offset == 0 else f"view({text}, {layout}, {offset})"
        return f"{text}.view({view.dtype})" if view.dtype else text

    def _argument(self, arg: Any) -> str:
        if isinstance(arg, View):
            return self._view(arg)
        if isinstance(arg, Buffer | Constant):
            return arg.storage.name if isinstance(arg, Buffer) else arg.name
        if isinstance(arg, list | tuple):
            items = [self._argument(item) for item in arg]
            return f"[{', '.join(items)}]" if isinstance(arg, list) else _tuple(items)
        if isinstance(arg, dict):
            return "{" + ", ".join(f"{key!r}: {self._argument(item)}" for key, item in arg.items()) + "}"
        if isinstance(arg, torch.device):
            return self._global(arg, str(arg), f"torch.device({str(arg)!r})")
        if isinstance(arg, complex):
            return f"complex({python_of(arg.real)}, {python_of(arg.imag)})"
        return self._size(arg)

    def _outputs(self) -> list[str]:
        outputs = self.program.outputs
        return [self._spelled(each) if isinstance(each, sympy.Basic) else self._argument(each) for each in outputs]

    # Steps

    def _receive_inputs(self) -> list[str]:
        program, lines = self.program, Lines(1)
        if len(self.gpus) == 1:
            with lines.block(f"if runtime.current_device() != {self.gpus[0].index}:"):
                lines.add(f"return runtime.on_device({self.gpus[0].index}, call, args)")
            lines.add(f"stream = runtime.current_stream({self.gpus[0].index})")
        if self.numbers.loaded:
            lines.add_call("[", [*self.numbers.loaded.values()], "] = loaded or numbers_of(args).in_memory()")
        if program.inputs:
            lines.add_call("[", [given.name for given in program.inputs], "] = args")
            lines.add("args.clear()")
        lines.add(*binding_lines(program))
        return lines.lines

    def _allocate(self, step: Allocate) -> None:
        buffer, old = step.buffer, step.reuses
        layout = f"{self._sizes(buffer.shape)}, {self._sizes(buffer.strides)}"
        if old in self.program.given:
            source = f"runtime.recycle_saved({old}, {layout})"
        elif old and (old.shape, old.strides) == (buffer.shape, buffer.strides):
            source = old.name
        elif old:
            source = f"{old}.as_strided({layout})" if self.is_untracked else f"runtime.recycle({old}, {layout})"
        elif buffer.device.type == "cpu" or self.gpus == [buffer.device]:
            source = f"empty_{buffer.device.type}({layout}, {buffer.dtype})"
        else:
            source = f"torch.empty_strided({layout}, dtype={buffer.dtype}, device={self._argument(buffer.device)})"
        self.lines.add(f"{buffer.name} = {source}")

    def _free(self, step: Free) -> None:
        names = [buffer.name for buffer in step.buffers]
        self.lines.add_call(*(("del ", names, "") if len(", ".join(names)) < 100 else ("del (", names, ")")))

    def _call(self, call: Call) -> None:
        function, arguments = self._function(call), self._arguments(call)
        if self.is_replayed:
            function, arguments = _through_segments(call.effects, function, arguments)
        if call.kind == "fallback":
            self.lines.add(*comment(f"Fallback: {call.name} runs in ATen."))
        for state in call.random_state:
            self.lines.add(f"{state.storage} = runtime.random_state({state.storage})")
        self._assign_results(call, function, arguments)
        for _, result in call.results:
            if isinstance(result, Buffer):
                self._hold_to_prediction(call, result)

    def _function(self, call: Call) -> str:
        if isinstance(path := call.function, Constant):
            return path.name
        if not path.startswith("torch.ops."):
            return path
        return self._global(path, path.removeprefix("torch.ops.").removesuffix(".default"), path)

    def _arguments(self, call: Call) -> list[str]:
        arguments = [self._argument(arg) for arg in call.args]
        for name, arg in call.kwargs.items():
            is_plain = name.isidentifier() and not keyword.iskeyword(name)
            arguments.append(f"{name}={self._argument(arg)}" if is_plain else f"**{{{name!r}: {self._argument(arg)}}}")
        return arguments

    def _assign_results(self, call: Call, function: str, arguments: list[str]) -> None:
        """Makes the call. Results that lie inside what it returns are then picked out by their paths."""
        if not call.results:
            self.lines.add_call(f"{function}(", arguments, ")")
            return
        whole = next((each for path, each in call.results if not path and not isinstance(each, sympy.Symbol)), None)
        holder = whole.name if whole else self.names.fresh("results")
        self.lines.add_call(f"{holder} = {function}(", arguments, ")")
        self.lines.add(*(f"{each.name} = {follow(holder, path)}" for path, each in call.results if each is not whole))
        if not whole:
            self.lines.add(f"del {holder}")

    def _hold_to_prediction(self, call: Call, result: Buffer) -> None:
        """Later steps rely on the shape, dtype and strides that tracing predicted."""
        if result in self.loaded and call.kind == "fallback":
            self.lines.add(f"runtime.checked({result}, {self._sizes(result.shape)}, {result.dtype}, {call.name!r})")
        # A result in flight cannot be copied yet. Its wait returns it again, and that result is converted.
        if result in self.used and result.strides and not (call.trusted_layout or call.effects.holds_inputs):
            self.lines.add(f"{result} = runtime.with_strides({result}, {self._sizes(result.strides)})")

    def _kernel(self, launch: Launch, printed: Printed) -> str:
        key = printed.canonical or printed.code
        if key not in self.kernels:
            name = self.kernels[key] = self.names.fresh(f"{name_stem(launch)}_{len(self.kernels)}")
            moved = sum(traffic(nest, self.program.hints) for nest in launch.nests)
            self.generated.path_of[name] = path = f"kernels/{name}{printed.suffix}"
            self.generated.files[path] = "\n".join(
                [*header(launch, moved, printed.comment_marker), printed.code.replace(NAME, name)]
            )
            self.top.add(f"{name} = kernels.load({name!r})")
        self.generated.kernel_of[launch] = self.kernels[key]
        return self.kernels[key]

    @contextlib.contextmanager
    def _stream(self, device: torch.device) -> Iterator[str]:
        if device.type != "cuda" or len(self.gpus) == 1:
            yield "stream" if device.type == "cuda" else "None"
        else:
            with self._branch(f"with torch.cuda.device({device.index}):"):
                yield f"runtime.current_stream({device.index})"

    @contextlib.contextmanager
    def _branch(self, head: str) -> Iterator[None]:
        known = dict(self.sizes)
        with self.lines.block(head):
            yield
        self.sizes = known

    def _passed(self, arg: Any) -> str:
        """To a kernel."""
        if isinstance(arg, InMemory):
            return self.numbers.name_of(arg)
        return f"{self._view(arg)}.item()" if isinstance(arg, View) else self._argument(arg)

    def _launch(self, launch: Launch, is_likely: bool = True) -> None:
        printed = self.repeats.printed(launch)
        name = self._kernel(launch, printed)
        if is_likely:
            examples = example_arguments(launch, printed, self.program.hints)
            self.generated.expected.append((name, launch.parts[0].nest.device, examples))
        arguments = list(map(self._passed, printed.arguments))
        with self._stream(launch.parts[0].nest.device) as stream:
            if launch.table is None:
                self.lines.add_call(f"{name}.launch(", [stream, self._sizes((launch.programs,)), *arguments], ")")
                return
            members = launch.table.members
            rows = [self._sizes((member.programs, *launch.table.row_of(member, printed.columns))) for member in members]
            reals = tuple(n for n, number in enumerate(printed.columns) if not number.is_integer)
            table = self._global(
                launch, f"{name}_table", f"runtime.Table({name}{f', floats={reals}' if reals else ''})"
            )
            tensors, numbers = self.names.fresh("tensors"), self.names.fresh("numbers")
            self.lines.add_call(f"{tensors} = (", [b.name for member in members for b in member.buffers], ")")
            self.lines.add("# For each member: how many programs it takes, then its own numbers.")
            self.lines.add_call(f"{numbers} = (", rows, ")")
            self.lines.add_call(f"{table}.launch(", [stream, tensors, numbers, *arguments], ")")
            self.lines.add(f"del {tensors}")

    def _choose(self, launch: Launch) -> None:
        if not launch.if_short:
            return self._launch(launch)
        size, limit, short = launch.if_short
        for head, each in ((f"if {self._size(size)} <= {limit}:", short), ("else:", launch)):
            with self._branch(head):
                self._launch(each, is_likely=each is launch.at(self.program.hints))


def generate(schedule: Schedule, is_replayed: bool = False) -> Generated:
    return _Wrapper(schedule, is_replayed).write()
