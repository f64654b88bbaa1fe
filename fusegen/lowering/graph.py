"""Walks an ATen graph and lowers each node."""

import contextlib
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from fusegen.capture.decompositions.refusals import is_refused
from fusegen.capture.effects import effects_of
from fusegen.capture.nodes import readers_of
from fusegen.errors import blame
from fusegen.ir import dtypes
from fusegen.ir.buffers import Buffer, View
from fusegen.ir.effects import NO_EFFECTS
from fusegen.ir.expr import divisions_in, load, walk
from fusegen.ir.index import MAX_DIVISIONS, dot
from fusegen.ir.program import Constant, Input, Path, Program
from fusegen.ir.sizes import Size, canon
from fusegen.lowering.builder import Builder, Support, Window, label_of
from fusegen.lowering.calls.control_flow import host_call, module_of
from fusegen.lowering.calls.emit import Callee, emit_call, new_symbols
from fusegen.lowering.calls.mutating import can_call_in_place, in_place_callee
from fusegen.lowering.calls.user_kernels import as_source
from fusegen.lowering.lifetimes import Lifetimes, overwritten_arguments
from fusegen.lowering.nodes import (
    example_of,
    guard_broadcasts,
    hints_of,
    is_mutating_region,
    is_number,
    mistyped_nodes,
    op_name,
    origin_of,
    results_of,
    spec_of,
    to_sympy,
    variables_of,
)
from fusegen.lowering.recurrence import in_one_launch
from fusegen.lowering.registry import LOWERINGS, Unsupported, aten
from fusegen.lowering.values import Spec, Value
from fusegen.runtime.artifact import Unsavable
from fusegen.runtime.control_flow import Body, recur, region
from fusegen.torch_internals.operators import HigherOrderOperator, OpOverload

_UNINITIALISED = {aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default, aten.empty_strided.default}
_LITERALS = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format, sympy.Basic)


BodyCompiler = Callable[[fx.GraphModule, str, bool, int], Body]


def lower(
    module: fx.GraphModule, support: Support, compile_body: BodyCompiler | None = None, is_saved: bool = False
) -> Program:
    """`compile_body` is given each body, its name, whether it is a region, and how often it runs if that is known.
    Without it they stay with ATen.

    A program that `is_saved` carries the user's Triton kernels as source.
    """
    guard_broadcasts(module.graph)
    return _GraphLowering(module, Builder(hints_of(module.graph), support), compile_body, is_saved).run()


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from _tensors(item)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.dtype in dtypes.SUPPORTED and not tensor.is_neg()


def bindings_of(inputs: Sequence[Input]) -> tuple[tuple[sympy.Symbol, str, Path, Size], ...]:
    """For each symbol, an input, or a size or stride of one, from which it follows."""
    facts: list[tuple[str, Path, Any]] = [(i.name, (), i.value) for i in inputs if isinstance(i.value, sympy.Basic)]
    for given in inputs:
        if isinstance(given.value, Buffer):
            for method, sizes in (("size", given.value.shape), ("stride", given.value.strides)):
                facts += [(given.name, ((method, d),), n) for d, n in enumerate(sizes) if type(n) is not int]
    bound: dict[sympy.Symbol, tuple[sympy.Symbol, str, Path, Size]] = {}
    for name, path, size in sorted(facts, key=lambda fact: not fact[2].is_Symbol):
        unknown = [symbol for symbol in size.free_symbols if symbol not in bound]
        if len(unknown) == 1 and (
            size.is_Symbol or (size.is_polynomial(*unknown) and sympy.degree(size, *unknown) == 1)
        ):
            bound[unknown[0]] = (unknown[0], name, path, size)
    return tuple(bound.values())


class _GraphLowering:
    def __init__(
        self, module: fx.GraphModule, builder: Builder, compile_body: BodyCompiler | None, is_saved: bool
    ) -> None:
        self.module, self.builder, self.compile_body, self.is_saved = module, builder, compile_body, is_saved
        self.lifetimes = Lifetimes(module.graph)
        self.mistyped = mistyped_nodes(module.graph)
        # A node's result: a Buffer if it owns memory, a Value if it is a view, or a number, an object or a list.
        self.results: dict[fx.Node, Any] = {}
        self.owners: dict[fx.Node, fx.Node] = {}  # for each lowered view, the node whose result is its Buffer
        self.inputs: list[Input] = []
        self.placeholders: dict[Buffer, fx.Node] = {}
        self.constants: dict[str, Any] = {}
        self.constant_buffers: list[Buffer] = []
        self.bodies: dict[fx.GraphModule, Constant] = {}  # each is compiled once, however many nodes call it

    def run(self) -> Program:
        handlers = {"placeholder": self._input, "get_attr": self._attribute, "call_function": self._call}
        outputs: tuple[Any, ...] = ()
        origins = {node: origin_of(node) for node in self.module.graph.nodes}
        variables = variables_of(origins)
        for node in self.module.graph.nodes:
            self.builder.origin, self.builder.variable = origins[node], variables.get(node, "")
            with blame("the lowering", [self.builder.origin]):
                if node.op == "output":
                    outputs = tuple(self._for_call(results_of(node)))
                elif node not in self.results:
                    self.results[node] = handlers[node.op](node)
        return Program(
            tuple(self.inputs),
            tuple(self.builder.operations),
            outputs,
            self.builder.hints,
            bindings_of(self.inputs),
            self.constants,
            tuple(self.constant_buffers),
            frozenset(buffer for buffer, node in self.placeholders.items() if node.meta.get("is_donated")),
            results={node.name: result.name for node, result in self.results.items() if isinstance(result, Buffer)},
            lowered=tuple(self.builder.operations),
            orders=self.builder.orders,
        )

    def _input(self, node: fx.Node) -> Any:
        example = example_of(node)
        wish = node.meta.get("user_name") or node.name
        if isinstance(example, torch.Tensor):
            label = re.sub(r"\W", "_", label_of(wish.rpartition(".")[2]), flags=re.ASCII)
            bits = {"is_conj": example.is_conj(), "is_neg": example.is_neg()}
            spec, if_missing = spec_of(example), node.meta.get("if_missing", "")
            buffer = self.builder.new_buffer(
                self._repeating(spec) if if_missing == "row" else spec, wish, label, **bits
            )
            self.inputs.append(Input(buffer.name, buffer, node.meta.get("description", buffer.name), if_missing))
            self.placeholders[buffer] = node
            return buffer
        name = self.builder.unique_name(node.name)
        self.inputs.append(Input(name, to_sympy(example) if is_number(example) else None))
        return to_sympy(example) if is_number(example) else Constant(name)

    def _repeating(self, spec: Spec) -> Spec:
        """With the strides between its rows multiplied by a symbol that is 0 or 1."""
        is_given = sympy.Symbol(self.builder.unique_name("is_given"), integer=True, nonnegative=True)
        self.builder.hints.values[is_given] = 1
        pairs = zip(spec.shape, spec.strides, strict=True)
        return spec._replace(strides=tuple(step if 1 in (size, step) else step * is_given for size, step in pairs))

    def _keep(self, thing: Any) -> Constant:
        name = self.builder.unique_name("constant")
        self.constants[name] = thing
        return Constant(name)

    def _attribute(self, node: fx.Node) -> Any:
        thing = operator.attrgetter(node.target)(self.module)
        if isinstance(thing, fx.GraphModule):
            return thing  # kept only if a call takes it uncompiled
        if not isinstance(thing, torch.Tensor):
            return self._keep(thing)
        buffer = self.builder.new_buffer(spec_of(thing), "constant")
        self.constants[buffer.name] = thing
        self.constant_buffers.append(buffer)
        return buffer

    def _call(self, node: fx.Node) -> Any:
        example = example_of(node)
        if node.target is operator.getitem and isinstance(self.results[node.args[0]], list | dict):
            if node.args[0] in self.owners:
                self.owners[node] = self.owners[node.args[0]]
            return self.results[node.args[0]][node.args[1]]
        if is_number(example) and not any(new_symbols(node)):
            return to_sympy(example)
        if node.target is aten._assert_tensor_metadata.default:  # Dynamo's guards hold these already
            return None
        if node.target in LOWERINGS and self._can_generate(node) and not is_refused(node):
            self.builder.step = lower(node.meta["step"], self.builder.support) if "step" in node.meta else None
            try:
                return self._generate(node)
            except Unsupported:
                pass  # any loops that the rule emitted are dead code
            with contextlib.suppress(Unsupported):
                if "step" in node.meta:
                    return self._in_one_launch(node)
        if (
            can_call_in_place(node)
            and node not in self.mistyped
            and (self.compile_body or not is_mutating_region(node))
        ):
            if is_mutating_region(node):
                self._compile(node.kwargs["subgraph"], is_region=True)
            return self._call_in_place(node)
        if node.target is aten.addmm.default and (total := self._running_sum(node)):
            args, effects = (
                (View.whole(total), *self._for_call(node.args[1:])),
                effects_of(node)._replace(writes=("self",)),
            )
            callee = Callee(aten.addmm_.default, args, self._for_call(node.kwargs), None, effects=effects)
            emit_call(self.builder, node, callee, self._keep)
            return self.builder.latest(total)
        target, args = node.target, node.args
        if self.compile_body and "step" in node.meta:
            count = self.builder.hints(self._for_call(args[1]))
            body = self._keep(self.compile_body(node.meta["body"], node.name, False, count))
            stacks = [(spec.shape, spec.dtype) for spec in map(spec_of, example[len(args[3]) :])]
            callee = Callee(recur, (body, stacks, *self._for_call(args[1:])), {}, example, effects=effects_of(node))
            return emit_call(self.builder, node, callee, self._keep)
        if self.compile_body and node not in self.mistyped and (on_host := host_call(node)):
            target, args, bodies = on_host
            for body in bodies:
                self._compile(body, is_region=target is region)
        if "val" not in node.meta and node.users:  # the partitioner adds calls without saying what they return
            example = object()
        callee = Callee(target, self._for_call(args), self._for_call(node.kwargs), example)
        if self.is_saved and isinstance(target, HigherOrderOperator):
            ops = " of ".join(map(op_name, [target, *(arg for arg in args if isinstance(arg, OpOverload))]))
            callee = callee._replace(function=Unsavable(target, f"it has no compiled form of this {ops}"))
        return emit_call(self.builder, node, callee, self._keep)

    def _in_one_launch(self, node: fx.Node) -> Any:
        step, (count, reverse, _, slices, others, _) = node.meta["body"], self._for_call(node.args[1:])
        starts, program = [*map(self._for_rule, node.args[3])], lower(step, self.builder.support)
        return self._settle(
            in_one_launch(self.builder, program, count, reverse, starts, slices, others), self.builder.out
        )

    def _compile(self, body: fx.Node, is_region: bool) -> None:
        assert self.compile_body
        if (module := module_of(body)) not in self.bodies:
            names = body.graph.find_nodes(op="get_attr")
            runs = sum(len(name.users) for name in names if operator.attrgetter(name.target)(self.module) is module)
            self.bodies[module] = self._keep(self.compile_body(module, body.name, is_region, runs))
        self.results[body] = self.bodies[module]

    def _running_sum(self, node: fx.Node) -> Buffer | None:
        """The buffer of addmm's addend, if the product can be added to it in place. ATen would copy it first."""
        is_alike = spec_of(example_of(node.args[0]))[:4] == spec_of(example_of(node))[:4]
        return self._spare(node.args[0], node) if is_alike and node not in self.mistyped else None

    def _call_in_place(self, node: fx.Node) -> Any:
        targets = {key: self._writable(source, node) for key, source in overwritten_arguments(node).items()}
        callee = in_place_callee(node, targets, self._for_call)
        if self.is_saved and op_name(callee.target) == "triton_kernel_wrapper_mutation":
            callee = as_source(callee)
        returned = emit_call(self.builder, node, callee, self._keep)
        own = returned if isinstance(callee.example, tuple) else [returned]
        return dict(enumerate(own)) | {key: self.builder.latest(buffer) for key, buffer in targets.items()}

    def _writable(self, source: fx.Node, node: fx.Node) -> Buffer:
        """Memory that holds the source, in eager's layout, and that the node may overwrite."""
        builder, spec = self.builder, spec_of(example_of(source))
        if spare := self._spare(source, node):
            return spare
        if source.target in _UNINITIALISED and not source.kwargs.get("pin_memory"):
            options = {"dtype": spec.dtype, "device": spec.device}
            layout = spec.shape, spec.strides
            callee = Callee(aten.empty_strided.default, layout, options, example_of(source), effects=NO_EFFECTS)
            return emit_call(builder, source, callee, self._keep)
        if builder.generates_for(spec.device, spec.dtype) and _is_plain(example_of(source)):
            builder.fill(copy := builder.result_buffer(spec), self._for_rule(source))
            return copy
        callee = Callee(aten.clone.default, (self._view(source),), {}, example_of(source), effects=NO_EFFECTS)
        return emit_call(builder, node, callee, self._keep)

    def _can_generate(self, node: fx.Node) -> bool:
        if node in self.mistyped or any(isinstance(self.results[source], Constant) for source in node.all_input_nodes):
            return False
        results = list(_tensors(example_of(node)))
        arguments = list(_tensors([example_of(source) for source in node.all_input_nodes]))
        if not results or not all(map(_is_plain, results + arguments)) or node.meta.get("unbacked_bindings"):
            return False
        if any(isinstance(arg, complex) for arg in (*node.args, *node.kwargs.values())):
            return False
        devices = {tensor.device for tensor in results}
        if LOWERINGS[node.target].is_view:
            return True
        reachable = all(t.device in devices or (t.device.type == "cpu" and t.dim() == 0) for t in arguments)
        kinds = {(device, tensor.dtype) for device in devices for tensor in results + arguments}
        return reachable and all(self.builder.generates_for(*kind) for kind in kinds)

    def _generate(self, node: fx.Node) -> Any:
        builder, (rule, is_view) = self.builder, LOWERINGS[node.target]
        builder.out, builder.devices, builder.spare, builder.base = spec_of(example_of(node)), {}, {}, None
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._for_rule)
        first = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        if first is not None and isinstance(self.results[self._owner(first)], Buffer):
            buffer = builder.latest(self.results[self._owner(first)])
            builder.base = buffer, spec_of(example_of(self._owner(first)))
            if not is_view and (spare := self._spare(first, node) or self._window(node, args[0])):
                builder.spare[args[0]] = spare
        result = rule(builder, *args, **kwargs)
        if isinstance(result, Window):  # written into the base, so the scatters back into it are not needed
            self.results |= dict.fromkeys(self.lifetimes.nested[node].links, result.whole)
            return result.whole
        if not is_view:
            if isinstance(result := self._settle(result, builder.out), Buffer):
                builder.returned.update([result] * any(reader.op == "output" for reader in readers_of(node)))
            return result
        assert first is not None
        self.owners[node] = self._owner(first)
        is_too_deep = isinstance(result, Value) and divisions_in(walk([result.expr])) > MAX_DIVISIONS
        return (is_too_deep and self._by_strides(node)) or result

    def _by_strides(self, view: fx.Node) -> Value | None:
        """The view as a strided load from its base. The base must then be stored, but the index has no division."""
        assert self.builder.base is not None
        (buffer, base), spec = self.builder.base, spec_of(example_of(view))
        if buffer.strides != base.strides or buffer.dtype is not spec.dtype:
            return None
        return Value.build(spec.shape, lambda c: load(buffer, dot(c, spec.strides, canon(spec.offset - base.offset))))

    def _owner(self, node: fx.Node) -> fx.Node:
        return self.owners.get(node, node)

    def _spare(self, owner: fx.Node, node: fx.Node) -> Buffer | None:
        """The owner's buffer, if the node may overwrite it."""
        if not isinstance(self.results[owner], Buffer) or not self.lifetimes.is_last_use(owner, node):
            return None
        buffer = self.builder.latest(self.results[owner])
        if buffer in self.builder.computed or buffer.aliases or buffer.storage in self.constant_buffers:
            return None
        if buffer.strides != spec_of(example_of(owner)).strides:
            return None
        given = self.placeholders.get(buffer.storage)
        return buffer if given is None or self.lifetimes.ends_up_in(owner, given) else None

    def _window(self, node: fx.Node, view: Value) -> Window | None:
        """Where an update of a view can write straight into the whole tensor."""
        nested = self.lifetimes.nested.get(node)
        whole = self._spare(nested.old, node) if nested and nested.update is node else None
        if whole is None or view.expr.op != "read" or view.expr.buffer is not whole:
            return None
        out = self.builder.out
        return Window(whole.name, out.dtype, out.device, out.shape, out.strides, whole=whole, view=view)

    def _settle(self, result: Any, spec: Any) -> Any:
        """Gives each result of a rule a buffer, unless the rule made one itself."""
        if isinstance(spec, list):
            return [self._settle(item, item_spec) for item, item_spec in zip(result, spec, strict=True)]
        return (
            result
            if spec is None or result is None or isinstance(result, Buffer)
            else self.builder.define(result, spec)
        )

    def _for_rule(self, node: fx.Node) -> Any:
        result = self.results[node]
        if not isinstance(result, Buffer | Value):
            return result
        value = Value.of(self.builder.latest(result)) if isinstance(result, Buffer) else self.builder.current(result)
        self.builder.devices[value] = example_of(node).device
        return value

    def _for_call(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [self._for_call(item) for item in arg] if isinstance(arg, list) else tuple(map(self._for_call, arg))
        if isinstance(arg, dict):
            return {key: self._for_call(item) for key, item in arg.items()}
        if isinstance(arg, Buffer):
            return View.whole(self.builder.latest(arg))
        if isinstance(arg, fx.Node):
            result = self.results[arg]
            return self._view(arg) if isinstance(result, Buffer | Value) else self._for_call(result)
        arg = to_sympy(arg)
        return arg if arg is None or isinstance(arg, (*_LITERALS, Constant)) else self._keep(arg)

    def _view(self, node: fx.Node) -> View:
        """The node's tensor with eager's strides, on the memory that eager would share."""
        owner = self._owner(node)
        buffer = self.builder.latest(self.results[owner])
        if owner is node:
            return View.whole(buffer)
        spec: Spec = spec_of(example_of(node))
        base: Spec = spec_of(example_of(owner))
        if buffer.strides != base.strides:
            return View.whole(self.builder.define(self._for_rule(node), spec))
        dtype = None if spec.dtype is buffer.dtype else spec.dtype
        return View(buffer, spec.shape, spec.strides, canon(spec.offset - base.offset), dtype)
