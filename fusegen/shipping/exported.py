"""Reads an ExportedProgram: its weights, the signature of a call, and a flat graph that mutates in place."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from fusegen.capture.attention.simplify import name_of
from fusegen.shipping import structures
from fusegen.shipping.inputs import dense_strides, order_of, pattern_of
from fusegen.shipping.plain import from_json, to_json
from fusegen.shipping.state import memory_of
from fusegen.torch_internals.aot_export import GIVEN_NAME, METADATA_CHECK, Tracing, assume_guards, bounds_of, is_unnamed
from fusegen.torch_internals.operators import FakeTensor
from fusegen.torch_internals.trees import parts_of, tree_leaves, tree_unflatten

aten = torch.ops.aten
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
DEFAULT_HINT = 64  # for a program that has lost its example's sizes


class Exported(NamedTuple):
    """A program, and what its trace assumed of a call but export does not record."""

    program: ExportedProgram
    names: Mapping[str, str] | None = None  # the weights to keep, by target, with the user's names for them
    tests: Sequence[tuple[torch.SymBool, bool]] = ()  # of sizes in Python, with their outcomes
    unsaved: Sequence[str] = ()  # the Python state that a call changes, and the program does not
    unread: Sequence[str] = ()  # the tensor attributes that a call replaces without reading them
    widened: Sequence[Any] = ()  # symbols that the user lets be 1, though export's range for them starts later
    excluded: Sequence[Sequence[Any]] = ()  # groups of symbols that must not all be 1
    pinned: Sequence[Any] = ()  # symbols that are to be compiled as a static 1
    identities: tuple[Sequence[int], list[list[int]]] | None = None  # inputs, and the `pattern_of` each call it serves
    ordered_keywords: Sequence[str] | None = None  # set if dicts, and these keyword arguments, must keep their order

    def assumptions(self) -> list[Any]:
        """What must hold of the program's symbols."""
        found = [test.node.expr if outcome else sympy.Not(test.node.expr) for test, outcome in self.tests]
        found += [sympy.Ne(size.node.expr, 1) for size in _squeezed_sizes(self.program)]
        found += [sympy.Ne(sum(group), len(group)) for group in self.excluded]
        lows = {symbol: bounds_of(self.program.range_constraints[symbol])[0] for symbol in self.widened}
        found += [symbol >= low for symbol, low in lows.items() if low > 2]  # a guard has raised it
        return [test for test in dict.fromkeys(found) if getattr(test, "free_symbols", None)]


def dynamic_sizes(program: ExportedProgram) -> dict[tuple[int, int], torch.SymInt]:
    """By input and dimension, those that are a formula of one symbol with a range."""
    return {
        (leaf, dim): size
        for leaf, node in enumerate(user_inputs(program))
        if isinstance(value := node.meta.get("val"), Tensor)
        for dim, size in enumerate(value.shape)
        if isinstance(size, torch.SymInt) and len(symbols := size.node.expr.free_symbols) == 1
        if symbols <= program.range_constraints.keys()
    }


def _squeezed_sizes(program: ExportedProgram) -> Iterator[torch.SymInt]:
    """`squeeze` keeps a dynamic dimension, and records no guard."""
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if str(node.target).startswith("aten.squeeze") and isinstance(source := node.args[0].meta.get("val"), Tensor):
            dims = tree_leaves([node.args[1:], node.kwargs.get("dim", [])]) or range(source.dim())
            yield from (source.shape[d] for d in dims if source.dim() and isinstance(source.shape[d], torch.SymInt))


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    """One for each leaf of the arguments, be it a constant."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def _layout(example: Tensor) -> Any:
    """Equal for tensors of one storage that are the same view of it."""
    if example.layout is not torch.strided:
        return object()
    return str((example.storage_offset(), example.shape, example.stride(), example.dtype, example.device))


def as_exported(program: ExportedProgram) -> Exported:
    """A program of the user's. Where its example had one tensor twice, its graph reads only one of them."""
    nodes, inputs = program.graph.find_nodes(op="placeholder"), user_inputs(program)
    examples = tree_leaves(program.example_inputs or ())
    if len(examples) == len(inputs):
        state = {**program.state_dict, **program.constants}
        values = [state.get(spec.target) for spec in program.graph_signature.input_specs]
        given = dict(zip(nodes, values, strict=True)) | dict(zip(inputs, examples, strict=True))
    else:
        given = {node: node.meta.get("val") for node in nodes}
    twins: dict[Any, list[fx.Node]] = {}
    for node in nodes:
        if isinstance(example := given[node], Tensor):
            twins.setdefault((memory_of(example), _layout(example)), []).append(node)
    firsts: dict[int, fx.Node] = {}
    for group in twins.values():
        if len(group) > 1 and group[-1] in inputs and not all(node.users for node in group):
            if group[0] not in inputs:
                raise ValueError(
                    f"fusegen cannot save a program whose example for {group[-1].name} was its own weight "
                    f"{group[0].name}. Export it with a copy"
                )
            firsts |= {inputs.index(node): group[0] for node in group}
    # The program's own `module()` takes a size of 1 where its range starts at 2.
    sizes = [size for size in dynamic_sizes(program).values() if size.node.expr.is_Symbol and is_unnamed(size)]
    widened = [size.node.expr for size in sizes if bounds_of(program.range_constraints[size.node.expr])[0] == 2]
    identities = ([*firsts], [pattern_of([*firsts.values()])]) if firsts else None
    return Exported(program, widened=widened, identities=identities)


class Flat(NamedTuple):
    graph: fx.GraphModule  # takes the weights, then the inputs that are not constants
    examples: list[Any]  # fake
    weights: dict[str, Tensor]
    signature: dict[str, Any]
    symbols: dict[sympy.Symbol, str]  # the signature's name for each of the program's


def _check_plain(tensor: Any, name: str) -> None:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter, FakeTensor) and tensor.layout is torch.strided
    if not is_dense or tensor.is_quantized or tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"fusegen can save only plain, dense tensors on the CPU or a GPU, which {name} is not")


def _twins(program: ExportedProgram, weights: Mapping[str, tuple[str, Tensor]]) -> dict[str, str]:
    """By placeholder, an earlier one that is the same view of the same memory, such as a buffer that a cache holds."""
    firsts: dict[Any, str] = {}
    found = {key: firsts.setdefault((memory_of(tensor), _layout(tensor)), key) for key, (_, tensor) in weights.items()}
    assigned = {found.get(node.args[0].name) for node in _assignments(program)}  # which parts a buffer from its twins
    return {key: first for key, first in found.items() if key != first and first not in assigned}


def _weights(exported: Exported) -> dict[str, tuple[str, Tensor]]:
    """By placeholder."""
    program = exported.program
    state, found = {**program.state_dict, **program.constants}, {}
    for spec in program.graph_signature.input_specs:
        if spec.kind in _WEIGHTS:
            if name := spec.target if exported.names is None else exported.names.get(spec.target):
                _check_plain(state[spec.target], name)
                found[spec.arg.name] = name, state[spec.target].detach().resolve_conj().resolve_neg()
        elif spec.kind == InputKind.TOKEN:
            calls = (node for node in program.graph.nodes if name_of(node) == "with_effects")
            ops = ", ".join(dict.fromkeys(str(node.args[1]) for node in calls))
            raise ValueError(f"fusegen cannot save a program that calls {ops}, an op with ordered effects")
        elif spec.kind != InputKind.USER_INPUT:
            raise ValueError(
                f"fusegen cannot save a program whose input {spec.target or spec.arg.name} is a {spec.kind.name}"
            )
    return found


class _Sizes:
    """Gives each of the program's symbols a new one, so that compiling leaves the program as it was."""

    def __init__(self, exported: Exported, tracing: Tracing) -> None:
        self.constraints, self.widened, self.tracing = exported.program.range_constraints, exported.widened, tracing
        self.ones = dict.fromkeys(exported.pinned, sympy.S.One)
        self.names: dict[sympy.Symbol, str] = {}
        self.ranges: dict[str, tuple[int, int | None]] = {}

    def describe(self, size: Any, owner: str) -> Any:
        if not isinstance(size, torch.SymInt):
            return int(size)
        if not (formula := size.node.expr.xreplace(self.ones)).free_symbols:
            return int(formula)
        offset, term = formula.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        if not (symbol.is_Symbol and factor.is_Integer and factor > 0):
            raise ValueError(f"fusegen cannot save {owner}, whose size, {formula}, is not linear in one dimension")
        if symbol not in self.names:
            name = self.names[symbol] = f"n{len(self.names)}"
            values = self.constraints.get(symbol) or size.node.shape_env.var_to_range[symbol]
            low, high = bounds_of(values)
            self.ranges[name] = 1 if symbol in self.widened else low, high
            hint = DEFAULT_HINT if size.node.hint is None else (size.node.hint - offset) // factor
            # At a hint of 1, the size would be taken to broadcast.
            self.tracing.add_symbol(name, int(min(max(hint, low, 2), high or sympy.oo)), *self.ranges[name])
        return [self.names[symbol], int(factor), int(offset)]

    def input(self, example: Any, name: str) -> dict[str, Any]:
        if not isinstance(example, Tensor):
            return {"size": self.describe(example, name)}
        _check_plain(example, name)
        shape, order = [self.describe(size, name) for size in example.shape], order_of(example)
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


def _assignments(program: ExportedProgram) -> list[fx.Node]:
    """The copies that export appends for `self.buffer = value`. They bear the value's metadata, not their own."""
    found = []
    for node in reversed([*program.graph.nodes][:-1]):
        if node.target is not aten.copy_.default or node.users or node.args[0].op != "placeholder":
            break
        if node.meta.get("torch_fn") != node.args[1].meta.get("torch_fn") or "copy_" in str(node.meta.get("torch_fn")):
            break
        old, new = (argument.meta["val"] for argument in node.args)
        if (str(old.shape), old.dtype, old.device) != (str(new.shape), new.dtype, new.device):
            raise ValueError(f"fusegen cannot save a program that gives {node.args[0].name} another shape or dtype")
        found.append(node)
    return found


def _with_literals(module: fx.GraphModule) -> fx.GraphModule:
    """A copy in which `torch.tensor(...)` is a call again. AOTAutograd fails on what export makes of it in a body."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        if (source := node.all_input_nodes[0]).op == "get_attr" and len(source.users) == 1:
            tensor = getattr(module, str(source.target))
            node.target, node.args = torch.tensor, (tensor.tolist(),)
            node.kwargs = {"dtype": tensor.dtype, "device": tensor.device}
            graph.erase_node(source)
    return _with_new_bodies(fx.GraphModule(module, graph))


def _with_new_bodies(module: fx.GraphModule) -> fx.GraphModule:
    for name, body in [*module.named_children()]:
        if isinstance(body, fx.GraphModule):
            setattr(module, name, _with_literals(body))
    return module


def _flat_graph(program: ExportedProgram, weights: Mapping[str, Any]) -> tuple[fx.GraphModule, list[Any], list[Any]]:
    """The graph, and the user's inputs and outputs, each as a node of the program or as a constant."""
    graph, specs = fx.Graph(), program.graph_signature.output_specs
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    values = {node: node.meta.get("val") for node in user_inputs(program)}
    inputs = [node if isinstance(value, Tensor | torch.SymInt) else value for node, value in values.items()]
    kept = [*(placeholders[name] for name in weights), *(node for node in inputs if isinstance(node, fx.Node))]
    names = {key: re.sub(r"\W+", "_", f"{key[0]}_{name}").strip("_") for key, (name, _) in weights.items()}
    copies: dict[Any, Any] = values | {node: graph.placeholder(names.get(node.name, node.name)) for node in kept}
    for node in graph.nodes:
        node.target = node.name  # which is unique, unlike the names of `a.b` and `a_b`
    for key, (name, _) in weights.items():
        copies[placeholders[key]].meta[GIVEN_NAME] = name
    copies |= {placeholders[key]: copies[placeholders[first]] for key, first in _twins(program, weights).items()}
    assignments, buffers = _assignments(program), dict(copies)
    for node in (node for node in program.graph.nodes if node not in assignments):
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
            graph.call_function(aten.copy_.default, (copies[holders[spec.target]], copies[result]))
        else:
            raise ValueError(
                f"fusegen cannot save a program whose output {spec.target or spec.arg.name} is a {spec.kind.name}"
            )
    if assignments:  # whatever may be a view of an old buffer is copied first
        for node in dict.fromkeys([*outputs, *(node.args[1] for node in assignments)]):
            if isinstance(node, fx.Node) and isinstance(node.meta["val"], Tensor) and node not in values:
                copies[node] = graph.call_function(aten.clone.default, (copies[node],))
    for node in assignments:
        graph.call_function(aten.copy_.default, (buffers[node.args[0]], copies[node.args[1]]))
    graph.output(tuple(copies[node] for node in outputs if isinstance(node, fx.Node)))
    return _with_new_bodies(fx.GraphModule(program.graph_module, graph)), inputs, outputs


class _Examples(fx.Interpreter):
    """Notes each result as Dynamo does, for the passes that simplify attention."""

    def run_node(self, node: fx.Node) -> Any:
        node.meta["example_value"] = super().run_node(node)
        return node.meta["example_value"]


def _demands(exported: Exported, inputs: Sequence[Any]) -> dict[str, Any]:
    """The optional keys of the signature."""
    found: dict[str, Any] = {"ordered_keywords": exported.ordered_keywords} if exported.ordered_keywords else {}
    if exported.identities:
        leaves, patterns = exported.identities
        slots = [sum(isinstance(node, fx.Node) for node in inputs[:leaf]) for leaf in leaves]
        found["identities"] = {"slots": slots, "patterns": patterns}
    return found


def flatten(exported: Exported, tracing: Tracing) -> Flat:
    program = exported.program
    weights, sizes = _weights(exported), _Sizes(exported, tracing)
    graph, inputs, outputs = _flat_graph(program, weights)
    specs = [sizes.input(node.meta["val"], node.name) for node in inputs if isinstance(node, fx.Node)]
    for test in (test.xreplace(sizes.ones) for test in exported.assumptions()):
        if test.free_symbols <= sizes.names.keys():  # the others are of sizes that depend on data
            tracing.assume(test, sizes.names)
    fakes_by_key = {key: tracing.mode.from_tensor(tensor, static_shapes=True) for key, (_, tensor) in weights.items()}
    with tracing.faking():  # the graph reads no twin, and tracing must not see that it shares memory
        fakes_by_key |= {key: torch.empty_like(fakes_by_key[key]) for key in _twins(program, weights)}
    fake_weights = [*fakes_by_key.values()]
    if any("attention" in name_of(node) for node in graph.graph.nodes):
        with tracing.faking(), torch.no_grad():
            _Examples(graph).run(*fake_weights, *map(sizes.fake, specs))

    call = program.module_call_graph[0].signature
    by_position, by_name = (parts_of(spec) for spec in parts_of(call.in_spec)[2])
    count = len(by_position[2])
    positional = (call.forward_arg_names or [f"args_{n}" for n in range(count)])[:count]
    names, leaves = [*positional, *by_name[1]], _leaves(inputs)
    is_ordered = exported.ordered_keywords is not None
    trees = [structures.describe(spec, leaves, is_ordered) for spec in (*by_position[2], *by_name[2])]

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
        **_demands(exported, inputs),
    }
    return Flat(graph, [*fake_weights, *fakes], dict(weights.values()), signature, sizes.names)
