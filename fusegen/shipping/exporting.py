"""Exports one call of a module, and accounts for the Python state that `torch.export` would pass over.

A tensor that the call replaces is written back in the graph. Any other change must leave later calls as they were.
"""

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fusegen.shipping.exported import Exported, dynamic_sizes, user_inputs
from fusegen.shipping.inputs import dense_strides, order_of
from fusegen.shipping.numbering import Identical, Sizes, fingerprint, written_inputs
from fusegen.shipping.state import SYMBOLIC, Snapshot, is_tensor, memory_of, random_states
from fusegen.torch_internals.aot_export import declared_minimums, noting_size_tests, tracing_triton_kernels
from fusegen.torch_internals.trees import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

aten = torch.ops.aten
ROOT, STATE = "traced", "state_"  # the holder's names for the user's module, and for its writable tensors
Reorder = Callable[[list[Any]], Sequence[Any]]


class Example(NamedTuple):
    model: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    writable: Mapping[str, Tensor] = MappingProxyType({})  # by path, the plain tensors that a call changes

    def unshared(self) -> "Example":
        """Export gives one placeholder the uses of all the inputs and weights that are the same tensor."""
        shapes = self.dynamic_shapes
        if isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):  # while ids still hold
            shapes = shapes.dynamic_shapes(self.model, self.args, self.kwargs)
        args, kwargs = tree_map_only(Tensor, _copy, (self.args, self.kwargs))
        return Example(self.model, args, kwargs, shapes)

    def minimums(self) -> dict[tuple[int, int], int | None]:
        return declared_minimums(self.model, self.args, self.kwargs, self.dynamic_shapes)


class Call(NamedTuple):
    """How the traced call differs from the example."""

    sizes: Sizes = MappingProxyType({})
    identical: Identical = MappingProxyType({})
    reorder: Reorder | None = None  # permutes the keys of each dict
    earlier: "Sequence[Call] | None" = None  # calls to trace first. If set, the module's tensors are returned too


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _stand_in(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    return tensor.new_empty_strided(shape, dense_strides(shape, order_of(tensor)))


def _arranged(leaves: Sequence[Any], call: Call) -> list[Any]:
    sized = [*leaves]
    for leaf in sorted({leaf for leaf, _ in call.sizes}):
        shape = [call.sizes.get((leaf, dim), size) for dim, size in enumerate(leaves[leaf].shape)]
        sized[leaf] = _stand_in(leaves[leaf], shape)
    return [sized[call.identical.get(leaf, leaf)] for leaf in range(len(leaves))]


def _reordered(tree: Any, reorder: Reorder) -> Any:
    def is_dict(item: Any) -> bool:
        return type(item) in (dict, OrderedDict)

    def permuted(item: Any) -> Any:
        return type(item)((k, _reordered(item[k], reorder)) for k in reorder([*item])) if is_dict(item) else item

    return tree_map(permuted, tree, is_leaf=is_dict)


def _layout(tensor: Tensor) -> Any:
    return str(tensor.shape), tensor.dtype, tensor.device


def _listed(paths: Sequence[str]) -> str:
    """Without what lies inside another of them."""
    outer = [path for path in paths if not any(path.startswith((f"{p}.", f"{p}[")) for p in paths[:20])]
    return ", ".join(outer[:5]) + f" and {len(outer) - 5} more" * (len(outer) > 5)


def _kept_state(paths: Sequence[str]) -> ValueError:
    return ValueError(
        f"fusegen cannot save this model, because a call changes {_listed(paths)}, which later calls may depend on. "
        "Keep state in tensors that exist before the first call, keep their shape and dtype, and share no memory"
    )


def _replaced(before: Snapshot, after: Snapshot, changed: Sequence[str]) -> list[str]:
    """The tensors for which a copy into the old one does as well as the assignment."""
    found = []
    for path in changed:
        old, new = before.objects.get(path), after.objects.get(path)
        if is_tensor(old) and is_tensor(new):
            is_alone = before.holders[memory_of(old)] == after.holders[memory_of(new)] == 1
            is_alone &= not any(type(step) is int and step == 0 for step in old.stride())
            if old is new:
                raise ValueError(f"fusegen cannot save a model that assigns to {path}.data. Use {path}.copy_()")
            if _layout(old) == _layout(new) and is_alone:
                found.append(path)
            elif _layout(old) == _layout(new) and path in before.registered:
                raise _kept_state([path])
    return found


class _DataAsDetach(torch.overrides.TorchFunctionMode):
    """Export loses track of `tensor.data`, through which models write to their buffers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach() if func == Tensor.data.__get__ else func(*args, **kwargs or {})  # type: ignore


class _Trace:
    """What export runs in place of the module's `forward`, and what is learnt meanwhile."""

    def __init__(self, model: torch.nn.Module, call: Call) -> None:
        self.model, self.call = model, call
        self.tests: list[Any] = []
        self.unsaved: list[str] = []  # the changes that the graph does not make
        self.written: list[str] = []  # the replaced tensors, in the order of their copies
        self.registered: set[str] = set()
        self.kept: dict[str, Any] = {}  # what the last call left at the paths that have changed

    def _snapshot(self) -> Snapshot:
        return Snapshot({"self": self.model, **random_states()})

    def _swap_in(self, fakes: Mapping[int, Tensor], snapshot: Snapshot) -> Snapshot:
        """Export swaps weights for fake tensors only where they are registered. This does it wherever they are held."""
        held = {path: fakes[id(thing)] for path, thing in snapshot.objects.items() if id(thing) in fakes}
        for path, fake in held.items():
            with contextlib.suppress(AttributeError):  # such as the arguments of a partial
                snapshot.put(path, fake)
        return self._snapshot() if held else snapshot

    def run(self, args: Any, kwargs: Any, fakes: Mapping[int, Tensor]) -> Any:
        """`fakes` has what stands for each weight, by the weight's id."""
        (leaves, spec), call = tree_flatten((args, kwargs)), self.call
        original = self._snapshot()
        try:
            before = first = self._swap_in(fakes, original)
            for earlier in call.earlier or ():
                others = [_stand_in(leaf, leaf.shape) if is_tensor(leaf) else leaf for leaf in leaves]
                _, before = self._call(before, *tree_unflatten(_arranged(others, earlier), spec))
            start = None if call.earlier is None else torch.empty(0, device="cpu")
            results, after = self._call(before, *tree_unflatten(_arranged(leaves, call), spec))
        finally:
            original.restore()
        if start is None:
            return results
        self.kept = {path: after.objects.get(path) for path in first.differences(after)}
        if call.earlier == [call._replace(earlier=None)]:
            self._check_settled(before, after)
        return start, results, {path: thing for path, thing in self.kept.items() if is_tensor(thing)}

    def _call(self, before: Snapshot, args: Any, kwargs: Any) -> tuple[Any, Snapshot]:
        if self.call.reorder:
            args, kwargs = _reordered((args, kwargs), self.call.reorder)
        named = inspect.signature(self.model.forward).bind_partial(*args, **kwargs).arguments
        given = Snapshot(named)
        ranks = {path: thing.dim() for path, thing in given.objects.items() if is_tensor(thing)}
        with noting_size_tests(self.tests), _DataAsDetach():
            results = self.model(*args, **kwargs)
        if reshaped := [
            path for path, rank in ranks.items() if given.objects[path].dim() != rank
        ]:  # export would crash
            raise ValueError(f"fusegen cannot save a model that changes the shape of {_listed(reshaped)}")
        if changed := [path for path in given.differences(Snapshot(named)) if _is_data(path, named)]:
            raise ValueError(
                f"fusegen cannot save a model that changes its argument {_listed(changed)}. "
                "Change a copy of the container and return it, or write to its tensors in place"
            )
        after = self._snapshot()
        changed = before.differences(after)
        self.written = _replaced(before, after, [path for path in changed if path not in self.unsaved])
        self.registered = before.registered
        self.unsaved = [path for path in changed if path not in self.written]
        if not self.written:
            return results, after
        return self._write_back(before, after, results, given), self._snapshot()

    def _write_back(self, before: Snapshot, after: Snapshot, results: Any, given: Snapshot) -> Any:
        """Whatever may be a view of an old tensor is copied first. The compiler drops the copies that it can."""
        values = [after.objects[path] for path in self.written]
        results, values = tree_map_only(
            Tensor, lambda tensor: tensor if memory_of(tensor) in given.holders else tensor.clone(), (results, values)
        )
        for path, value in zip(self.written, values, strict=True):
            before.objects[path].copy_(value)
            after.put(path, before.objects[path])
        return results

    def _check_settled(self, before: Snapshot, after: Snapshot) -> None:
        """A second call must leave what the first did, apart from the contents of tensors, which the graph shows."""
        pairs = {path: (before.objects.get(path), after.objects.get(path)) for path in before.differences(after)}
        moving = [path for path, pair in pairs.items() if not all(map(is_tensor, pair))]
        # A size that is kept from the first call is harmless only as the length of a cached table.
        stale = {path: thing for path, thing in self.kept.items() if before.objects.get(path) is thing}
        if not any(is_tensor(thing) and isinstance(thing.numel(), torch.SymInt) for thing in stale.values()):
            moving += [path for path, thing in stale.items() if isinstance(thing, SYMBOLIC)]
        if moving:
            raise _kept_state(moving)


def _is_data(path: str, named: Mapping[str, Any]) -> bool:
    """Whether the path lies in an argument, and not in its class or in the globals of its methods."""
    return "__class__" not in path and path.replace("[", ".").partition(".")[0] in named


def _weights_of(module: torch.nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def _holder(trace: _Trace, writable: Sequence[Tensor]) -> torch.nn.Module:
    """As a child, the module is out of reach of export's own handling of assignments to buffers."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return trace.run(args, kwargs, {id(real[name]): fake for name, fake in _weights_of(holder).items()})

    forward.__signature__ = inspect.signature(trace.model.forward)  # type: ignore[attr-defined]
    holder = type("Holder", (torch.nn.Module,), {"forward": staticmethod(forward)})()
    holder.add_module(ROOT, trace.model)
    for number, tensor in enumerate(writable):
        holder.register_buffer(f"{STATE}{number}", tensor)
    real = _weights_of(holder)
    return holder


def _make_sizes_static(program: ExportedProgram, call: Call) -> None:
    """Each stand-in becomes the input that it was made from."""
    stand_ins = program.graph.find_nodes(op="call_function", target=aten.new_empty_strided.default)
    for leaf, node in zip(sorted({leaf for leaf, _ in call.sizes}), stand_ins):
        placeholder = user_inputs(program)[leaf]
        placeholder.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(placeholder)
        program.graph.erase_node(node)


def _drop_unread(program: ExportedProgram, trace: _Trace) -> list[str]:
    """Drops the copies into plain attributes that nothing reads, such as the `weight` under `weight_norm`."""
    copies, dropped = program.graph.find_nodes(op="call_function", target=aten.copy_.default), []
    for path, copy in zip(reversed(trace.written), reversed(copies)):
        old = copy.all_input_nodes[0]
        if path not in trace.registered and old.op == "placeholder" and len(old.users) == 1 and not copy.users:
            program.graph.erase_node(copy)
            dropped.append(path)
    return dropped


def _names(program: ExportedProgram, example: Example) -> dict[str, str]:
    names, paths = {}, [*example.writable]
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if spec.target and not spec.target.startswith(STATE):
            names[spec.target] = spec.target.removeprefix(f"{ROOT}.")
        elif spec.target and node.users:
            names[spec.target] = paths[int(spec.target.removeprefix(STATE))].removeprefix("self.")
    return names


def _changed_constants(program: ExportedProgram, trace: _Trace, original: Snapshot) -> dict[str, Tensor]:
    """By path, the tensors that the call replaces or writes, and that export has taken for constants."""
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    written = (program.constants.get(targets[node.name]) for node in written_inputs(program))
    memories = {memory_of(tensor) for tensor in written if is_tensor(tensor)}
    known = {id(original.objects[path]) for path in original.registered}
    found = {}
    for path, thing in original.objects.items():
        if is_tensor(thing) and id(thing) not in known and (path in trace.written or memory_of(thing) in memories):
            found[path] = thing
            known.add(id(thing))
    return found


def _widened(program: ExportedProgram, example: Example) -> list[Any]:
    """The symbols for which 1 is within all that the user has declared."""
    minimums, allowed = example.minimums(), dict[Any, bool]()
    for place, size in dynamic_sizes(program).items():
        (symbol,), least = size.node.expr.free_symbols, minimums.get(place)
        is_within = least is not None and bool(size.node.expr.subs(symbol, 1) >= max(least, 1))
        allowed[symbol] = allowed.get(symbol, True) and is_within
    return [symbol for symbol in allowed if allowed[symbol]]


def export(example: Example, call: Call) -> Exported:
    trace = _Trace(example.model, call)
    holder = _holder(trace, [*example.writable.values()])
    original = Snapshot({"self": example.model})  # export leaves copies in place of the module's lists and dicts
    try:
        with torch.no_grad(), tracing_triton_kernels():
            program = torch.export.export(
                holder, example.args, example.kwargs, dynamic_shapes=example.dynamic_shapes, strict=False
            )
    finally:
        original.restore()
    # Python code may have read a constant's value. As a buffer, it has none while it is traced.
    changed = _changed_constants(program, trace, original)
    if changed.keys() - example.writable.keys():
        try:
            return export(example._replace(writable={**example.writable, **changed}), call)
        except GuardOnDataDependentSymNode as error:
            raise ValueError(
                f"fusegen cannot save this model, because a call changes {_listed([*changed])}, and Python code reads "
                "a value that depends on that"
            ) from error
    unread = []
    if call.earlier is None:
        _make_sizes_static(program, call)
        unread = _drop_unread(program, trace)
    return Exported(program, _names(program, example), trace.tests, trace.unsaved, unread, _widened(program, example))


def check_later_call(example: Example, call: Call, earlier: Sequence[Call], unsaved: Sequence[str]) -> None:
    """Raises unless this call computes the same after each of `earlier`, which makes these changes, as on its own."""

    def computed(*before: Call) -> Any:
        program = export(example, call._replace(earlier=[*before])).program
        return fingerprint(program, {}, {}, tree_leaves(program.graph.output_node().args)[0])

    try:
        alone = computed()
        is_same = all(computed(other) == alone for other in earlier)
    except Exception as error:
        raise _kept_state(unsaved) from error
    if not is_same:
        raise _kept_state(unsaved)
