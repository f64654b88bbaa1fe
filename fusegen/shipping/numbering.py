"""Value numbering of exported programs, to tell whether two traces of a module compute the same."""

import hashlib
import operator
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from fusegen.shipping.exported import user_inputs
from fusegen.shipping.state import SYMBOLIC, memory_of
from fusegen.torch_internals.aot_export import may_alias_input, nodes_inside, written_by
from fusegen.torch_internals.operators import user_kernel_of
from fusegen.torch_internals.trees import tree_leaves

Identical = Mapping[int, int]  # inputs, as leaves of the arguments, that are the same tensor as another
Sizes = Mapping[tuple[int, int], int]  # static sizes, by input and dimension


def _number(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _weight(program: ExportedProgram, spec: Any) -> str:
    """Tensors with no name in the module are named by their order in the trace, so their contents stand for them."""
    tensor = program.constants.get(spec.target)
    if spec.kind != InputKind.CONSTANT_TENSOR or "lifted_tensor" not in spec.target or type(tensor) is not Tensor:
        return spec.target
    return _contents(tensor)


def _contents(tensor: Tensor) -> str:
    data = tensor.detach().resolve_conj().resolve_neg().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    return _number(tensor.shape, tensor.dtype, tensor.device, hashlib.sha256(data.data).digest())


def _keywords(node: fx.Node) -> Any:
    """A launch of the user's kernel has positions in tables, which are new in each trace."""
    if "kernel_idx" not in node.kwargs:
        return node.kwargs
    kernel, constants = user_kernel_of(node.kwargs)
    tuning = [*map(str, getattr(kernel, "configs", ()))]
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    constants = {name: (id(value.fn) if hasattr(value, "fn") else repr(value)) for name, value in constants.items()}
    return {**node.kwargs, "kernel_idx": (id(kernel), tuning), "constant_args_idx": constants}


def _attribute(thing: Any) -> Any:
    """The repr of a body, or of a large tensor, leaves out what it holds."""
    if isinstance(thing, fx.GraphModule):
        nodes = [*thing.graph.nodes]
        held = [operator.attrgetter(node.target)(thing) for node in nodes if node.op == "get_attr"]
        steps = [(node.op, str(node.target) * (node.op == "call_function")) for node in nodes]
        arguments = fx.node.map_arg([(node.args, _keywords(node)) for node in nodes], lambda n: f"%{nodes.index(n)}")
        return _number(steps, arguments, [*map(_attribute, held)])
    return _contents(thing) if type(thing) is Tensor else thing


class _Numbering:
    def __init__(self, program: ExportedProgram, identical: Identical, sizes: Sizes, start: fx.Node | None) -> None:
        self.start, self.is_started, self.draws = start, start is None, 0
        self.versions: dict[int, str] = {}  # for each storage, the last write to it
        self.symbols: dict[sympy.Expr, sympy.Expr] = {}
        placeholders, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
        self.numbers: dict[fx.Node, Any] = {
            node: spec.target and _weight(program, spec) for node, spec in zip(placeholders, specs, strict=True)
        }
        for leaf, node in enumerate(user_inputs(program)):
            self.numbers[node], value = f"input_{identical.get(leaf, leaf)}", node.meta.get("val")
            for dim, size in enumerate(value.shape if isinstance(value, Tensor) else [value]):
                for symbol in size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ():
                    named = sympy.Symbol(f"{self.numbers[node]}_{dim}", integer=True, positive=True)
                    self.symbols.setdefault(symbol, sympy.S.One if (leaf, dim) in sizes else named)
        # Export makes a new fake tensor for each use of a constant, so views of those are followed by hand.
        constants = [node for node, spec in zip(placeholders, specs) if spec.kind == InputKind.CONSTANT_TENSOR]
        self.constant_of = {node: id(node) for node in constants}
        self.outside = {self.memory(node): self.numbers[node] for node in placeholders}

    def memory(self, node: fx.Node) -> int:
        value = node.meta.get("val")
        return self.constant_of.get(node) or (memory_of(value) if isinstance(value, Tensor) else id(node))

    def _layout(self, node: fx.Node) -> Any:
        """The stride of a dimension of 1 means nothing."""
        if not isinstance(value := node.meta.get("val"), Tensor) or value.layout is not torch.strided:
            return node
        offset, *steps = (self._size(size) for size in (value.storage_offset(), *value.stride()))
        shape = [*map(self._size, value.shape)]
        return value.dtype, value.device, offset, shape, [step for size, step in zip(shape, steps) if size != 1]

    def _size(self, size: Any) -> Any:
        return sympy.sympify(size.node.expr.xreplace(self.symbols)) if isinstance(size, SYMBOLIC) else size

    def read(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return _attribute(self.numbers[node])
        version = self.versions.get(self.memory(node))
        return self.numbers[node] if version is None else (self.numbers[node], version)

    def run(self, graph: fx.Graph, context: Any = None) -> Any:
        for node in graph.nodes:
            if node is self.start:
                self.is_started, self.draws = True, 0
                self.versions = {memory: last for memory, last in self.versions.items() if memory not in self.outside}
            if may_alias_input(node) and node.args and node.args[0] in self.constant_of:
                self.constant_of[node] = self.constant_of[node.all_input_nodes[0]]
            if node.op not in ("placeholder", "output"):
                self.numbers[node] = self._evaluate(node, context)
        return graph.output_node().args[0]

    def _evaluate(self, node: fx.Node, context: Any) -> Any:
        value = node.meta.get("val")
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(node.graph.owning_module)
        # Export reads a size from any tensor that has it, so its formula stands for it.
        if isinstance(value, SYMBOLIC) and (size := self._size(value)).free_symbols <= {*self.symbols.values()}:
            return int(size) if size.is_Integer else str(size)
        if node.target is operator.getitem and isinstance(results := self.numbers[node.all_input_nodes[0]], list):
            return results[node.args[1]]  # type: ignore[index]
        if (position := _body_position(node)) is not None:  # a region under autocast or no_grad
            body, operands = self.numbers[node.args[position]].graph, node.args[position + 1 :]  # type: ignore
            for inner, outer in zip(body.find_nodes(op="placeholder"), operands):
                self.numbers[inner] = fx.node.map_arg(outer, self.numbers.get)
                if isinstance(outer, fx.Node) and outer in self.constant_of:
                    self.constant_of[inner] = self.constant_of[outer]
            return tree_leaves(fx.node.map_arg(self.run(body, (context, node.args[:position])), self.numbers.get))
        tags = (getattr(each.target, "tags", ()) for each in (node, *nodes_inside(node)))
        is_random = any(torch.Tag.nondeterministic_seeded in some for some in tags)
        self.draws += is_random
        arguments = fx.node.map_arg((node.args, _keywords(node)), self.read)
        number = _number(str(node.target), arguments, context, is_random and (self.is_started, self.draws))
        self.versions.update(dict.fromkeys(map(self.memory, written_by(node)), number))
        # After an op that returns its argument, such as `to`, the graph reads the op in place of the argument.
        for source in node.all_input_nodes:
            if self.memory(source) == self.memory(node) and self._layout(source) == self._layout(node):
                return self.numbers[source]
        return number


def _body_position(node: fx.Node) -> int | None:
    if not str(node.target).startswith("wrap_with_"):
        return None
    return next((n for n, arg in enumerate(node.args) if isinstance(arg, fx.Node) and arg.op == "get_attr"), None)


def written_inputs(program: ExportedProgram) -> list[fx.Node]:
    """The placeholders whose memory it writes."""
    (numbering := _Numbering(program, {}, {}, None)).run(program.graph)
    return [node for node in program.graph.find_nodes(op="placeholder") if numbering.memory(node) in numbering.versions]


def fingerprint(program: ExportedProgram, identical: Identical, sizes: Sizes, start: fx.Node | None = None) -> Any:
    """Equal for programs that return and write the same, for these identical inputs and with these symbols at 1.

    What comes before `start` is an earlier call, whose random numbers and writable weights were other ones.
    """
    numbering = _Numbering(program, identical, sizes, start)
    if start is not None:
        numbering.versions = dict.fromkeys(map(numbering.memory, written_inputs(program)), "earlier")
    results = fx.node.map_arg(numbering.run(program.graph), numbering.read)
    writes = {(name, numbering.versions[key]) for key, name in numbering.outside.items() if key in numbering.versions}
    return repr(results), writes, repr(program.call_spec.out_spec)
