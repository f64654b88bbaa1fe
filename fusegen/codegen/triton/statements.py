"""Prints the statements of the kernel IR. It decides nothing."""

from collections import Counter
from collections.abc import Sequence

from fusegen.codegen.expressions import SUM, Code, infix
from fusegen.codegen.triton.layouts import dims_along, oriented
from fusegen.codegen.triton.tiles import ValuePrinter
from fusegen.codegen.triton.values import Emitter
from fusegen.ir.expr import Expr
from fusegen.ir.kernel.statements import (
    PROGRAM,
    PROGRAM_Y,
    PROGRAMS,
    Barrier,
    Body,
    Carry,
    Descriptor,
    Fetch,
    For,
    If,
    Kernel,
    Let,
    Tile,
    Unpack,
    statements_in,
    values_of,
)


def program_id(axis: int, index_type: str) -> Code:
    return Code(f"tl.program_id({axis})" + ("" if index_type == "tl.int32" else f".to({index_type})"))


class KernelPrinter(ValuePrinter):
    def __init__(self, kernel: Kernel, emit: Emitter) -> None:
        super().__init__(kernel, emit)
        statements = list(statements_in(kernel.body))
        self.reads = Counter(value for statement in statements for value in values_of(statement))
        emit.labels = {let.value: let.name for let in statements if isinstance(let, Let) and let.name}
        emit.looked_up, emit.zipped, emit.fast_dim = kernel.looked_up, kernel.zipped, int(not kernel.is_column_major)

    def write(self, program: Code) -> None:
        grid = {PROGRAM: program, PROGRAM_Y: program_id(1, self.emit.index_type), PROGRAMS: Code("tl.num_programs(0)")}
        self.frame.scalars |= {axis.id: code for axis, code in grid.items()}
        self._body(self.kernel.body)
        self.lines.drop_unused(self.coordinates)

    def _body(self, body: Body) -> None:
        for statement in body:
            match statement:
                case Tile(name, axis, first, None):
                    self.frame.scalars[axis.id] = self._fixed(name, self.position(first))
                case Tile():
                    self.frame.hold(statement, self.position(statement.first))
                case Fetch(values, axes, _):
                    self.emit.values(values, self.prepared(values, self.layout(axes)))
                case Let(value):
                    layout = self.layout(value.axes)
                    self.frame.place(value, self.emit.assign(self.emit.label(value), self.value(value, layout)), layout)
                case Unpack(results, callee, args):
                    texts, names = [self.position(arg).text for arg in args], [self._declare(var) for var in results]
                    self.lines.add_call(f"{', '.join(names)} = fg.{callee}(", texts, ")")
                case Descriptor():
                    self._describe(statement)
                case Barrier():
                    self.lines.add("tl.debug_barrier()")
                case For():
                    self._loop(statement)
                case If():
                    self._branch(statement)
                case Expr(op="copy_out"):
                    self._copy_out(statement)
                case _:
                    self.emit.store(statement, self.prepared(statement.inputs, self.layout(statement.axes)))

    def _fixed(self, name: str, code: Code) -> Code:
        return code if code.text.isdigit() else self.emit.assign(name, code)

    def _fresh(self, var: Expr) -> str:
        return self.emit.names.fresh(var.data.partition(".")[0])  # what follows a dot only tells variables apart

    def _declare(self, var: Expr, name: str = "") -> str:
        layout = self.layout(var.axes)
        self.frame.place(var, Code(name := name or self._fresh(var), dims_along(layout, var.axes)), layout)
        return name

    # The copy engine

    def _describe(self, descriptor: Descriptor) -> None:
        emit, (buffer, start, *lists) = self.emit, descriptor
        pointer = Code(emit.parameter(buffer))
        pointer = pointer if start == 0 else infix(pointer, "+", emit.size(start), SUM)
        texts = (f"[{', '.join(emit.size(n).text for n in sizes)}]" for sizes in lists)
        self.descriptors[descriptor] = name = emit.names.fresh(f"{buffer.label}_tiles")
        self.lines.add_call(f"{name} = tl.make_tensor_descriptor(", [pointer.text, *texts], ")")

    def _copy_out(self, store: Expr) -> None:
        (target, corner), source, box = self.copied(store), self.layout(store.axes), store.data.box
        text = oriented(self.whole(store.args[0], source), source, target).text
        text = f"tl.reshape({text}, {list(box)})" if len(box) > 2 else text
        self.lines.add_call(f"{self.descriptors[store.data]}.store(", [corner, text], ")")

    # Control

    def _start(self, carry: Carry) -> str:
        """The name that a carry has in the body and after it. It takes over that of a result which only it reads."""
        var, start = carry.var, carry.start
        if start in self.frame.results and start.axes == var.axes and self.emit.uses[start] + self.reads[start] == 1:
            return self.frame.placed[start][0].text
        name, code = self._fresh(var), self.whole(start, self.layout(var.axes))
        self.lines.add(f"{name} = {code.text}")
        return name

    def _nested(
        self, head: str, body: Body, carries: Sequence[Carry] = (), fixed: dict[int, Code] | None = None
    ) -> None:
        outer, names = self.frame, [self._start(carry) for carry in carries]
        with self.lines.block(head):
            self.frame, start = outer.child(), len(self.lines.lines)
            self.frame.scalars |= fixed or {}
            for carry, name in zip(carries, names):
                self._declare(carry.var, name)
            self._body(body)
            nexts = [self.whole(carry.next, self.layout(carry.var.axes)).text for carry in carries]
            if names or len(self.lines.lines) == start:
                self.lines.add(f"{', '.join(names)} = {', '.join(nexts)}" if names else "pass")
        self.frame = outer
        for carry, name in zip(carries, names):
            self._declare(carry.result, name)
            outer.results.add(carry.result)

    def _loop(self, loop: For) -> None:
        emit, counter = self.emit, Code(self.emit.names.fresh(loop.name))
        args = [self.position(limit).text for limit in (loop.start, loop.stop, loop.step)]
        args = args if args[2] != "1" else args[args[0] == "0" : 2]
        options = [f"num_stages={emit.size(loop.stages).text}"] if loop.stages else []
        options += [f"loop_unroll_factor={loop.unroll}"] * (loop.unroll != 1) + ["flatten=True"] * loop.is_flat
        head = f"for {counter.text} in {'tl.' * bool(options)}range({', '.join(args + options)}):"
        counter = counter if emit.index_type == "tl.int32" else emit.as_tensor(counter, emit.index_type)
        self._nested(head, loop.body, loop.carries, {loop.axis.id: counter})

    def _branch(self, branch: If) -> None:
        head = f"if {self.position(branch.condition).text}:" + f"  # {branch.note}" * bool(branch.note)
        self._nested(head, branch.body, branch.carries)
        if branch.otherwise:
            self._nested("else:", branch.otherwise)
