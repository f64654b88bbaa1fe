"""Chooses what the forward pass saves for the backward pass: the cut that moves the fewest bytes.

Whatever lies between the saved tensors and the backward pass is recomputed inside its kernels.
"""

import math
import operator

import networkx
import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusegen.capture.attention import ops as attention
from fusegen.capture.decompositions.table import OpSupport
from fusegen.capture.effects import effects_of
from fusegen.capture.nodes import base_of, example, hint, is_pure, is_view, readers_of, with_sources
from fusegen.capture.own_ops import DRAWS, own
from fusegen.ir.sizes import UNKNOWN_SIZE_HINT
from fusegen.torch_internals.aot_autograd import trained_inputs
from fusegen.torch_internals.operators import OpOverload

aten, prims = torch.ops.aten, torch.ops.prims

_CHEAP_NAMES = """
    _to_copy clone copy arange full full_like zeros zeros_like ones ones_like scalar_tensor new_zeros new_ones new_full
    empty empty_like lift_fresh_copy masked_fill fill tril triu flip repeat constant_pad_nd native_dropout_backward gelu
    silu leaky_relu hardtanh rsub
""".split()
_CHEAP = {*(getattr(aten, name) for name in _CHEAP_NAMES), prims.convert_element_type, prims.iota}
_CHEAP |= {own.normalize, own.regrouped, own.spread}
_GATHERS = (aten.index.Tensor, aten.index_select.default, aten.gather.default)
_LAST_RESORT = 2**60
LARGE_STATES, LEAST_STATES = 4, 2**26  # times a loop's inputs, and bytes


def _bytes(node: fx.Node) -> int:
    example = node.meta.get("val")
    if not isinstance(example, torch.Tensor):
        return 0
    count = example.numel()
    return (count if isinstance(count, int) else count.node.hint or UNKNOWN_SIZE_HINT**2) * example.element_size()


def _is_checkpointed(node: fx.Node) -> bool:
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def _is_cheap(node: fx.Node) -> bool:
    op = node.target
    return isinstance(op, OpOverload) and (torch.Tag.pointwise in op.tags or op.overloadpacket in _CHEAP or op in DRAWS)


def _scores(graph: fx.Graph) -> set[fx.Node]:
    """What attention's kernels work out for themselves: all that is as large as a matrix of scores on the way to its
    softmax, and the copies of grouped heads."""
    found: set[fx.Node] = set()
    for call in graph.find_nodes(op="call_function", target=own.attend.default):
        least = math.prod(map(hint, example(call.args[0]).shape[-2:]))
        pending, operands = [arg for arg in call.args[:2] if arg], [call.args[2]]
        while pending:
            node = pending.pop()
            if node.target is own.scores.default:
                found.add(node)
                operands += node.args
                continue
            is_large = isinstance(example(node), torch.Tensor) and hint(example(node).numel()) >= least
            is_inlined = is_view(node) or _is_cheap(node) or node.target is aten.index.Tensor
            if is_large and is_inlined and node not in found:
                found.add(node)
                pending += node.all_input_nodes
        found.update(node for node in map(base_of, operands) if node.target is aten.clone.default)
    return found


def _has_large_states(loop: fx.Node) -> bool:
    """True if its states dwarf all that they come from, as in a state-space model. To store them a second time, in the
    backward pass, then costs little beside the memory that each layer would hold on to."""
    reached = with_sources(loop.all_input_nodes, lambda node: is_view(node) or _is_cheap(node))
    sources = {source for node in (loop, *reached) for source in node.all_input_nodes}.difference(reached)
    states = sum(map(_bytes, loop.users))
    return states > max(LARGE_STATES * sum(map(_bytes, sources)), LEAST_STATES)


class _Costs:
    def __init__(self, graph: fx.Graph, forward: set[fx.Node], ops: OpSupport) -> None:
        self.forward, self.ops, self.scores = forward, ops, _scores(graph)
        self.logits: set[fx.Node] = set()  # saved, they would no longer show which of their NaNs are masked out
        for node in graph.nodes:
            if node in self.scores and (node.target is own.scores.default or self.logits & {*node.all_input_nodes}):
                self.logits.add(node)
        writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
        self.overwritten = {
            node.args[0] for node in writes if node.meta.get("partitioner_tag") != "must_be_in_backward"
        }
        # How many unfusible ops lie on the longest path to each node. A kernel cannot span two depths.
        self.depth: dict[fx.Node, int] = {}
        self.trained = trained_inputs(graph)  # and all that follows from those
        for node in graph.nodes:
            if not self.trained.isdisjoint(node.all_input_nodes):
                self.trained.add(node)
            deepest = max((self.depth[source] for source in node.all_input_nodes), default=0)
            self.depth[node] = deepest + (node.op == "call_function" and not self.fuses(node))

    def fuses(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return self.fuses(node.args[0])
        if node.target in attention.KERNELS:
            return False
        return node.target in self.ops.lowered or isinstance(
            node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool
        )

    def is_stored_anyway(self, node: fx.Node) -> bool:
        is_state = node.target is operator.getitem and node.args[0].target is own.recur.default
        if node.op != "call_function" or is_state or not self.fuses(node):
            return True
        users = [user for user in readers_of(node) if user in self.forward or user.op == "output"]
        spans_kernels = len({self.depth[user] for user in users}) > 1 and self.joins_tensors(node)
        return spans_kernels or any(not self.fuses(user) for user in users)

    @staticmethod
    def joins_tensors(node: fx.Node) -> bool:
        return sum(4 * _bytes(source) >= _bytes(node) for source in node.all_input_nodes) > 1

    def must_recompute(self, node: fx.Node) -> bool:
        """A checkpoint's nodes, but not from an input that the forward pass goes on to overwrite."""
        if not _is_checkpointed(node) or node.op == "placeholder":
            return False
        return not is_pure(node) or self.overwritten.isdisjoint(map(base_of, node.all_input_nodes))

    def may_recompute(self, node: fx.Node) -> bool:
        if node.op == "placeholder" or node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE:
            return False
        if node in self.scores or (node.target is own.recur.default and _has_large_states(node)):
            return True
        if node.meta.get("unbacked_bindings") and node in self.forward and not is_view(node):
            return isinstance(node.meta["val"], torch.SymFloat)
        if node not in self.forward or node.op == "get_attr" or node.target is operator.getitem or is_view(node):
            return True
        if not isinstance(node.target, OpOverload) or not isinstance(node.meta.get("val"), torch.Tensor):
            return self.fuses(node) and node.target not in self.ops.lowered  # arithmetic on sizes
        # A table that gets no gradient, such as a memory bank, is often updated before the backward pass.
        is_gather = node.target in _GATHERS and node.args[0] in self.trained
        if not ((_is_cheap(node) or is_gather) and self.fuses(node)):
            return False
        # A value that a library call reads would be stored a second time. A sum that runs through many layers
        # would be replayed from its start.
        is_read_by_call = any(
            user not in self.forward and not self.fuses(user) for user in readers_of(node) if user.op != "output"
        )
        return not is_read_by_call and not (self.joins_tensors(node) and self.is_stored_anyway(node))

    def of_saving(self, node: fx.Node) -> int | None:
        """None if it cannot be saved."""
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt | torch.SymBool):
            return 1
        if not isinstance(example, torch.Tensor):
            return 0 if node.op == "placeholder" else _LAST_RESORT if isinstance(example, torch.SymFloat) else None
        if node in self.overwritten or node in self.logits or (is_view(node) and self.may_recompute(node)):
            return _LAST_RESORT * (1 + is_view(node))
        return 8 + _bytes(node) * (1 if self.is_stored_anyway(node) else 2)


def choose_saved(
    graph: fx.Graph, forward: set[fx.Node], backward: set[fx.Node], results: set[fx.Node], ops: OpSupport
) -> list[fx.Node]:
    """`backward` holds the nodes that depend on a gradient, and `results` also what the backward pass returns."""
    costs = _Costs(graph, forward, ops)
    nodes = list(graph.nodes)
    number = {node: 2 * position for position, node in enumerate(nodes)}  # its input vertex; the next is its output
    source, sink = -1, -2
    network = networkx.DiGraph()
    network.add_nodes_from([source, sink])
    wanted: set[fx.Node] = set()
    for node in reversed(nodes):  # an edge without a capacity cannot be cut
        if node.op == "output" or not (node in wanted or node in results or node in backward):
            continue
        computed = sink if node in backward or costs.must_recompute(node) else number[node]
        if computed != sink:
            cost = costs.of_saving(node)
            network.add_edge(computed, computed + 1, **({} if cost is None else {"capacity": cost}))
            if node in results:
                network.add_edge(computed + 1, sink)
            if not costs.may_recompute(node):
                network.add_edge(source, computed)
                continue
        for argument in node.all_input_nodes:
            wanted.add(argument)
            network.add_edge(number[argument] + 1, computed)
    _, (before, _) = networkx.minimum_cut(network, source, sink, flow_func=networkx.algorithms.flow.boykov_kolmogorov)
    return [node for node in nodes if number[node] in before and number[node] + 1 not in before]


def with_unrepeatable_saved(saved: list[fx.Node], forward: set[fx.Node], backward: set[fx.Node]) -> list[fx.Node]:
    """Adds what the backward pass must not compute again: random draws, and results such as a collective's.

    A checkpointed draw is exempt, because the partitioner restores the generator's state for it.
    """
    kept, seen, pending = set(saved), set(backward), list(backward)
    while pending:
        node = pending.pop()
        source = node.args[0] if node.target is operator.getitem else node
        is_drawn = source in forward and source.op == "call_function" and effects_of(source).draws
        is_pinned = node in forward and node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE
        if is_pinned or (is_drawn and not _is_checkpointed(source)):
            kept.update([node] if isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt) else ())
        elif node not in kept:
            pending += [argument for argument in node.all_input_nodes if argument not in seen]
            seen.update(node.all_input_nodes)
    return [*saved, *sorted(kept.difference(saved), key=lambda node: node.name)]
