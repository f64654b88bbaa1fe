"""Facts about FX nodes: their results' layouts, and where they came from."""

import functools
import itertools
import math
import operator
import re
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_bool

from fusegen.capture.effects import shares_memory
from fusegen.capture.nodes import extents, may_be_one
from fusegen.ir.program import Origin
from fusegen.ir.sizes import Hints, Size, canon, exact_quotient, is_nonnegative
from fusegen.lowering.registry import aten
from fusegen.lowering.values import Spec
from fusegen.torch_internals.naming import saved_positions
from fusegen.torch_internals.operators import FloorDiv, OpOverload

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNIQUE = {op.default for op in (aten._unique, aten._unique2, aten.unique_dim, aten.unique_consecutive)}
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(?: {4}(.*))?')
_TORCH_FOLDER = torch.__file__.removesuffix("__init__.py")


def _multiples(shape_env: Any) -> dict[sympy.Symbol, sympy.Expr]:
    """Each size that is guarded to be a multiple of a number, as that product. Reshapes then need no division."""
    factors: dict[sympy.Symbol, int] = {}
    for size, divisor in (remainder.args for remainder in getattr(shape_env, "divisible", ())):
        if size.is_Symbol and size.is_positive and divisor.is_Integer and re.fullmatch(r"s\d+", size.name):
            factors[size] = math.lcm(factors.get(size, 1), int(divisor))
    return {s: k * sympy.Symbol(f"{s}_over_{k}", integer=True, positive=True) for s, k in factors.items()}


@functools.lru_cache(maxsize=4096)
def _without_exact_divisions(expr: sympy.Basic) -> sympy.Basic:
    def divided(size: Size, divisor: Size) -> sympy.Expr:
        exact = exact_quotient(canon(size), canon(divisor))
        if exact is None and is_nonnegative(divisor - 1):  # a division that rounds up, such as `arange`'s length
            exact = exact_quotient(canon(size - divisor + 1), canon(divisor))
        return FloorDiv(size, divisor) if exact is None else sympy.sympify(exact)

    return expr.replace(FloorDiv, divided)


def is_symbolic(value: Any) -> bool:
    """The ragged size of a jagged tensor is a SymInt too, but it names a tensor's structure and is no number."""
    return isinstance(value, SYMBOLIC) and not value.node.is_nested_int()


def is_number(value: Any) -> bool:
    return is_symbolic(value) or isinstance(value, bool | int | float)


def to_sympy(value: Any) -> Any:
    """A symbolic number as a sympy expression, or as a Python number if it is fixed. Anything else stays."""
    if not is_symbolic(value):
        return value
    expr = _without_exact_divisions(value.node.expr.xreplace(_multiples(value.node.shape_env)))
    if expr.is_Number or isinstance(expr, sympy.logic.boolalg.BooleanAtom):
        return value.node.pytype(expr)
    return canon(expr) if isinstance(value, torch.SymInt) else expr


def spec_of(example: Any) -> Any:
    if isinstance(example, list | tuple):
        return [spec_of(item) for item in example]
    if not isinstance(example, torch.Tensor):
        return None
    shape = tuple(map(to_sympy, extents(example)))
    if example.layout is not torch.strided:
        return Spec(shape, (), example.dtype, example.device)
    strides = tuple(map(to_sympy, example.stride()))
    return Spec(shape, strides, example.dtype, example.device, to_sympy(example.storage_offset()))


def example_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def results_of(output: fx.Node) -> list[Any]:
    """The condition of a loop returns its one result bare."""
    return list(output.args[0]) if isinstance(output.args[0], list | tuple) else [output.args[0]]


def mistyped_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those whose dtype may not be the traced one: some releases trace `unique`'s counts in the type of its input."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_count = node.target is operator.getitem and node.args[1] != 0 and node.args[0].target in _UNIQUE
        if (is_count and example_of(node).dtype is not torch.int64) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def guard_broadcasts(graph: fx.Graph) -> None:
    """Tracing has guarded each size that broadcasts, but perhaps in symbols that it has since replaced.

    A guard can itself replace symbols, so this must come before any size is read.
    """
    for node in graph.nodes:
        may_broadcast = node.target is aten.expand.default or not (node.op == "output" or shares_memory(node))
        for example in map(example_of, node.all_input_nodes if may_broadcast else ()):
            for size in filter(may_be_one, example.shape if isinstance(example, torch.Tensor) else ()):
                guard_bool(size == 1)


def hints_of(graph: fx.Graph) -> Hints:
    values = {}
    for node in graph.find_nodes(op="placeholder"):
        example = example_of(node)
        is_strided = isinstance(example, torch.Tensor) and example.layout is torch.strided
        for size in (*example.shape, *example.stride()) if is_strided else (example,):
            is_symbol = isinstance(size, torch.SymInt) and is_symbolic(size) and size.node.expr.is_Symbol
            if is_symbol and size.node.hint is not None:
                factor, symbol = to_sympy(size).as_coeff_Mul()
                values[symbol] = int(size.node.hint) // int(factor)
    return Hints(values)


def op_name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target)
    return getattr(target, "__name__", str(target))


def is_mutating_region(node: fx.Node) -> bool:
    """The functional form of a nested compile region that writes to its operands."""
    return op_name(node.target) == "auto_functionalized_v2" and op_name(node.args[0]) == "invoke_subgraph"


def is_users(file: str) -> bool:
    return bool(file) and not file.startswith(_TORCH_FOLDER)


def line_in(stack_trace: str) -> tuple[str, int, str]:
    """The innermost that is the user's and not PyTorch's: its file, its number and its code."""
    frames = _FRAME.findall(stack_trace)
    own = [frame for frame in frames if is_users(frame[0])] or frames
    file, line, code = own[-1] if own else ("", 0, "")
    return file, int(line), code.strip()


def origin_of(node: fx.Node) -> Origin:
    return Origin(op_name(node.target), node.name, *line_in(node.meta.get("stack_trace") or ""))


def variables_of(origins: dict[fx.Node, Origin]) -> dict[fx.Node, str]:
    """For each line that assigns to a plain variable, the last tensor that it computes, with the variable's name.

    What only the backward pass needs, such as a norm's statistics, is not what the line assigns.
    """
    variables, output = {}, next(node for node in reversed(origins) if node.op == "output")
    saved = set(saved_positions(output))
    returned = {node for position, node in enumerate(results_of(output)) if position not in saved}
    for (_, _, code), run in itertools.groupby(origins, lambda node: origins[node][2:]):
        used = (node for node in run if [*node.users] != [output] or node in returned)
        tensors = (node for node in used if isinstance(example_of(node), torch.Tensor))
        computed = [node for node in tensors if not getattr(node.target, "is_view", False)]
        assigned = re.match(r"([A-Za-z]\w*) *[-+*/]?= ", code, re.ASCII)
        if assigned and computed and computed[-1].meta.get("partitioner_tag") != "is_backward":
            variables[computed[-1]] = assigned[1]
    return variables
