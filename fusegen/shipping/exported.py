"""Reads an ExportedProgram: its weights, the signature of a call, and a flat graph that mutates in place."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from fusegen.capture.attention.simplify import name_of
from fusegen.shipping import structures
from fusegen.shipping.inputs import dense_strides
from fusegen.shipping.plain import from_json, to_json
from fusegen.torch_internals.aot_export import METADATA_CHECK, Tracing, assume_guards, bounds_of
from fusegen.torch_internals.operators import FakeTensor
from fusegen.torch_internals.trees import parts_of, tree_unflatten

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
DEFAULT_HINT = 64  # for a program that has lost its example's sizes


class Flat(NamedTuple):
    graph: fx.GraphModule  # takes the weights, then the inputs that are not constants
    examples: list[Any]  # fake
    weights: dict[str, Tensor]
    signature: dict[str, Any]


def _check_plain(tensor: Any, name: str) -> None:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter, FakeTensor) and tensor.layout is torch.strided
    if not is_dense or tensor.is_quantized or tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"fusegen can save only plain, dense tensors on the CPU or a GPU, which {name} is not")


def _weights(program: ExportedProgram) -> dict[str, tuple[str, Tensor]]:
    """By placeholder."""
    state, found = {**program.state_dict, **program.constants}, {}
    for spec in program.graph_signature.input_specs:
        if spec.kind in _WEIGHTS:
            _check_plain(state[spec.target], spec.target)
            found[spec.arg.name] = spec.target, state[spec.target].detach().resolve_conj().resolve_neg()
        elif spec.kind != InputKind.USER_INPUT:
            raise ValueError(f"fusegen cannot save a program with an input of the kind {spec.kind.name}")
    return found


class _Sizes:
    """Gives each of the program's symbols a new one, so that compiling leaves the program as it was."""

    def __init__(self, program: ExportedProgram, tracing: Tracing) -> None:
        self.constraints, self.tracing = program.range_constraints, tracing
        self.names: dict[sympy.Symbol, str] = {}
        self.ranges: dict[str, tuple[int, int | None]] = {}

    def describe(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt) or not (formula := size.node.expr).free_symbols:
            return int(size)
        offset, term = formula.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        if not (symbol.is_Symbol and factor.is_Integer and factor > 0):
            raise ValueError(f"fusegen cannot save an input whose size, {formula}, is not linear in one dimension")
        if symbol not in self.names:
            name = self.names[symbol] = f"n{len(self.names)}"
            values = self.constraints.get(symbol) or size.node.shape_env.var_to_range[symbol]
            low, high = self.ranges[name] = bounds_of(values)
            hint = DEFAULT_HINT if size.node.hint is None else (size.node.hint - offset) // factor
            # At a hint of 1, the size would be taken to broadcast.
            self.tracing.add_symbol(name, int(min(max(hint, low, 2), high or sympy.oo)), low, high)
        return [self.names[symbol], int(factor), int(offset)]

    def input(self, example: Any, name: str) -> dict[str, Any]:
        if not isinstance(example, Tensor):
            return {"size": self.describe(example)}
        _check_plain(example, name)
        strides = [n if type(n) is int else n.node.hint for n in example.stride()]
        order = list(range(example.dim()))
        if all(strides):  # such as channels last. A broadcast example says nothing of the order
            order.sort(key=lambda dim: -strides[dim])
        shape = [*map(self.describe, example.shape)]
        return {"dtype": to_json(example.dtype), "device": str(example.device), "shape": shape, "order": order}

    def _symbolic(self, size: Any) -> Any:
        return size if type(size) is int else self.tracing.symbols[size[0]] * size[1] + size[2]

    def fake(self, spec: Mapping[str, Any]) -> Any:
        if "size" in spec:
            return self._symbolic(spec["size"])
        shape = [*map(self._symbolic, spec["shape"])]
        strides = dense_strides(shape, spec["order"])
        with self.tracing.faking():
            return torch.empty_strided(shape, strides, dtype=from_json(spec["dtype"]), device=spec["device"])


def _leaves(values: Sequence[Any]) -> Iterator[structures.Tree]:
    slots = itertools.count()
    return ({"slot": next(slots)} if isinstance(value, fx.Node) else {"value": to_json(value)} for value in values)


def _flat_graph(program: ExportedProgram, weights: Mapping[str, Any]) -> tuple[fx.GraphModule, list[Any], list[Any]]:
    """The graph, and the user's inputs and outputs, each as a node of the program or as a constant."""
    graph, specs = fx.Graph(), program.graph_signature.output_specs
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    values = {node: node.meta.get("val") for name, node in placeholders.items() if name not in weights}
    inputs = [node if isinstance(value, Tensor | torch.SymInt) else value for node, value in values.items()]
    kept = [*(placeholders[name] for name in weights), *(node for node in inputs if isinstance(node, fx.Node))]
    copies: dict[Any, Any] = values | {node: graph.placeholder(node.name) for node in kept}
    for node in program.graph.nodes:
        # Checks of dtypes are made on entry. In the graph they would force their tensors into memory.
        if node.op not in ("placeholder", "output") and node.target is not METADATA_CHECK:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {"stack_trace": node.meta.get("stack_trace")}
    outputs = []
    holders = placeholders | {target: placeholders[name] for name, (target, _) in weights.items()}
    for spec, result in zip(specs, program.graph.output_node().args[0], strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            is_constant = isinstance(result, fx.Node) and not isinstance(copies[result], fx.Node)
            outputs.append(copies[result] if is_constant else result)
        elif spec.kind.name.endswith("MUTATION"):  # a decomposed program returns the new contents
            graph.call_function(torch.ops.aten.copy_.default, (copies[holders[spec.target]], copies[result]))
        else:
            raise ValueError(f"fusegen cannot save a program with an output of the kind {spec.kind.name}")
    graph.output(tuple(copies[node] for node in outputs if isinstance(node, fx.Node)))
    return fx.GraphModule(program.graph_module, graph), inputs, outputs


class _Examples(fx.Interpreter):
    """Notes each result as Dynamo does, for the passes that simplify attention."""

    def run_node(self, node: fx.Node) -> Any:
        node.meta["example_value"] = super().run_node(node)
        return node.meta["example_value"]


def flatten(program: ExportedProgram, tracing: Tracing) -> Flat:
    weights, sizes = _weights(program), _Sizes(program, tracing)
    graph, inputs, outputs = _flat_graph(program, weights)
    specs = [sizes.input(node.meta["val"], node.name) for node in inputs if isinstance(node, fx.Node)]
    fake_weights = [tracing.mode.from_tensor(tensor, static_shapes=True) for _, tensor in weights.values()]
    if any("attention" in name_of(node) for node in graph.graph.nodes):
        with tracing.faking(), torch.no_grad():
            _Examples(graph).run(*fake_weights, *map(sizes.fake, specs))

    call = program.module_call_graph[0].signature
    by_position, by_name = (parts_of(spec) for spec in parts_of(call.in_spec)[2])
    count = len(by_position[2])
    positional = (call.forward_arg_names or [f"args_{n}" for n in range(count)])[:count]
    names, leaves = [*positional, *by_name[1]], _leaves(inputs)
    trees = [structures.describe(spec, leaves) for spec in (*by_position[2], *by_name[2])]

    fakes = [*map(sizes.fake, specs)]
    remaining = iter(fakes)
    flat = [next(remaining) if isinstance(value, fx.Node) else value for value in inputs]
    args, kwargs = tree_unflatten(flat, call.in_spec)
    assume_guards(program, dict(zip(positional, args, strict=True)) | kwargs, flat)
    signature = {
        "arguments": dict(zip(names, trees, strict=True)),
        "positional": positional,
        "inputs": specs,
        "symbols": sizes.ranges,
        "outputs": structures.describe(call.out_spec, _leaves(outputs)),
    }
    return Flat(graph, [*fake_weights, *fakes], dict(weights.values()), signature)
