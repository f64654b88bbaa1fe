"""Prints expressions and indices, given the coordinates, the masks and the values that are already bound."""

from __future__ import annotations

import functools
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusegen.codegen.expressions import (
    AND,
    ATOM,
    COMPARE,
    INFIX,
    MAX_INLINE,
    PRODUCT,
    SCALAR,
    SUM,
    UNARY,
    BaseEmitter,
    Code,
    Dims,
    call,
    dims_of,
    infix,
    label_of,
    prefix,
)
from fusegen.codegen.kernels import Draw, Parameters
from fusegen.codegen.text import Lines
from fusegen.codegen.triton import spelling
from fusegen.codegen.triton.spelling import type_name
from fusegen.ir.buffers import Buffer, View
from fusegen.ir.dtypes import FP8, NARROW_FLOATS, short_name
from fusegen.ir.expr import Expr, padded_load, walk
from fusegen.ir.expr import node as new_node
from fusegen.ir.index import Atom, Axis, Div, Index, Loaded, index_of
from fusegen.ir.sizes import Size, canon, divides

_TAKE_FLOAT32_LITERALS = ("maximum", "minimum", "div", "fma")  # which is the type of a bare literal


def all_of(conditions: Sequence[Code]) -> Code | None:
    return functools.reduce(lambda a, b: infix(a, "&", b, AND), conditions) if conditions else None


def _is_rounded_alone(node: Expr) -> bool:
    """Whether it is a cast to bfloat16 that LLVM will not merge with its operand into one packed instruction."""
    if node.op != "cast" or node.dtype is not torch.bfloat16:
        return False
    value = node.args[0]
    widened = (arg.op == "cast" and arg.args[0].dtype is torch.bfloat16 for arg in value.args)
    return not (value.op in ("add", "sub", "mul") and all(widened))


def _shows_the_sign_of_nan(node: Expr) -> bool:
    """On a GPU, arithmetic and a rounding to a half type give one NaN for all."""
    return node.op in ("store", "bitcast", "copysign", "where") or (node.op == "cast" and node.dtype is torch.float64)


@dataclass(frozen=True)
class Scope:
    """A lexical scope of the kernel, with the coordinates, masks and values that are bound in it."""

    known: ChainMap[Any, Code] = field(default_factory=ChainMap)  # by expression, by atom, and by axis id
    masks: dict[str, Code] = field(default_factory=dict)  # by dim: the lanes that lie inside the tensor
    shape: dict[str, str] = field(default_factory=dict)  # by dim: the size of the block
    # By axis: its dim, the block's first position, and its size if that divides the position.
    blocks: dict[Axis, tuple[str, Code, Size | None]] = field(default_factory=dict)
    eviction: str = ""
    is_strided: bool = False  # the columns do not follow each other
    fills_zero: bool = False  # a load gives 0 where it is masked

    def child(self, **changes: Any) -> Scope:
        return replace(self, known=self.known.new_child(), masks=dict(self.masks), shape=dict(self.shape), **changes)

    def mask(self, dims: Dims) -> list[Code]:
        return [mask for dim, mask in self.masks.items() if dim in dims]

    def block(self, dims: Iterable[str]) -> str:
        return f"[{', '.join(size if dim in dims else '1' for dim, size in self.shape.items())}]"

    def spread(self, code: Code, dims: Dims) -> Code:
        if dims <= code.dims:
            return code
        return Code(f"tl.broadcast_to({code.text}, {self.block(dims | code.dims)})", dims | code.dims)


class Emitter(BaseEmitter):
    def __init__(
        self, lines: Lines, parameters: Parameters, nodes: Sequence[Expr], device: torch.device, index_type: str
    ) -> None:
        super().__init__(lines, parameters, nodes)
        self.device, self.index_type = device, index_type
        # The selects that their loads can do themselves, by giving 0 where they are masked.
        self.paddings = {node: found[0] for node in nodes if (found := padded_load(node)) and found[0].mask is found[1]}
        self.zero_filled = set(self.paddings.values())
        self.sign_matters = {arg for node in nodes if _shows_the_sign_of_nan(node) for arg in node.args}
        self.checks_bounds = False
        self.zipped: Mapping[Expr, Sequence[Expr]] = {}  # loads that are made as one, and then taken apart
        self.looked_up = frozenset[Expr]()
        self.constants: dict[Size, str] = {}  # the sizes that the kernel is built for each value of
        self.labels: dict[Expr, str] = {}  # the names that the kernel wishes for values
        self.fast_dim = 1  # of a tile: the one along which a warp's lanes should lie
        self._printers: dict[str, Callable[[Expr, Scope], Code]] = {
            "const": lambda node, _: Code(spelling.constant(node.data, node.dtype)),
            "scalar": lambda node, _: Code(self.parameter(node.data)).to(type_name(node.dtype)),
            "index": lambda node, scope: self.as_tensor(self.index(node.indices[0], scope), "tl.int64"),
            "negative": self._negative,
            "load": self._load,
            "checked": self._checked,
            "random": self._random,
            "cast": self._cast,
            "bitcast": lambda node, scope: scope.known[node.args[0]].to(type_name(node.dtype), ", bitcast=True"),
            "field": lambda node, scope: call("fg.biased_field", scope.known[node.args[0]], *map(str, node.data)),
            "rarely": lambda node, scope: scope.known[node.args[0]],
            "neg": self._negate,
            "not": lambda node, scope: prefix("~", scope.known[node.args[0]]),
        }

    def assign(self, wish: str, code: Code) -> Code:
        if code.text.isidentifier():
            return code
        name = self.names.fresh(wish)
        self.lines.add(f"{name} = {code.text}")
        return Code(name, code.dims)

    def values(self, roots: Sequence[Expr], scope: Scope) -> list[Code]:
        nodes = walk(roots, scope.known)
        local = Counter(source for node in nodes for source in node.inputs)
        for node in (node for node in nodes if node not in scope.known):  # one load may bind several
            code = self._printers.get(node.op, self._apply)(node, scope)
            is_shared = max(local[node], self.uses[node]) > 1 and node.op != "const"
            is_long = len(code.text) > MAX_INLINE and node.op != "const" and not _is_rounded_alone(node)
            scope.known[node] = self.assign(self.label(node), code) if is_shared or is_long else code
        return [scope.known[root] for root in roots]

    def value(self, root: Expr, scope: Scope) -> Code:
        return self.values([root], scope)[0]

    def label(self, node: Expr) -> str:
        if node in self.labels:
            return self.labels[node]
        source = node
        while source.op == "cast":
            source = source.args[0]
        is_converted = source is not node and source.op == "load"
        return label_of(node) + f"_{short_name(node.dtype).replace('float', 'f')}" * is_converted

    # Sizes and indices

    def size(self, size: Size) -> Code:
        return Code(self.constants[size]) if size in self.constants else super().size(size)

    @staticmethod
    def as_tensor(code: Code, type_: str) -> Code:
        """Loop counters and literals are plain ints in places, and those have no `.to`."""
        return code.to(type_) if code.dims else Code(f"tl.cast({code.text}, {type_})")

    def _atom(self, atom: Atom, scope: Scope) -> Code:
        if isinstance(atom, Axis):
            return scope.known[atom.id]
        if atom not in scope.known:
            if isinstance(atom, Loaded):
                code = self.value(atom.value, scope)
                scope.known[atom] = code if self.index_type == "tl.int64" else code.to(self.index_type)
                return scope.known[atom]
            dividend = self.index(atom.index, scope)
            for axis, (_, first, size) in scope.blocks.items():
                if isinstance(atom, Div) and size and atom.index == index_of(axis) and divides(size, atom.by):
                    dividend = first
            scope.known[atom] = self.assign("coord", self.divided(atom, dividend))
        return scope.known[atom]

    def index(self, index: Index, scope: Scope) -> Code:
        return self.sum(index.terms, index.const, lambda atom: self._atom(atom, scope))

    def _negative(self, node: Expr, scope: Scope) -> Code:
        index = node.indices[0]
        left, right = self.index(Index(index.terms), scope), self.size(-index.const)
        return infix(left if left.dims else self.as_tensor(left, self.index_type), "<", right, COMPARE)

    # Memory

    def address(self, buffer: Buffer, offset: Index, dims: Dims, scope: Scope) -> Code:
        """A pointer that is a block along at least `dims`."""
        pointer = Code(self.parameter(buffer.storage))
        code = self.index(offset, scope)
        if code.dims and (scope.is_strided or not any(offset.is_contiguous_along(axis) for axis in offset.axes)):
            # The constant comes last, so that a window's loads share one address and differ in their immediates.
            code = self.index(Index(offset.terms), scope)
            is_2d, fast_dim = len(code.dims) == 2, Code(str(self.fast_dim))
            pointer = call("fg.strided", pointer, code, fast_dim) if is_2d else infix(pointer, "+", code, SUM)
            code = self.size(offset.const)
        return scope.spread(pointer if code.text == "0" else infix(pointer, "+", code, SUM), dims)

    def guard(self, node: Expr, dims: Dims, scope: Scope) -> Code | None:
        """The node's own mask, and those of the tile's edges along `dims`."""
        own = [self.value(node.mask, scope)] if node.mask else []
        return all_of(scope.mask(dims | dims_of(own)) + own)

    def can_fill(self, node: Expr, dims: Dims, scope: Scope) -> bool:
        """True for a load that is yet to be made, and that can give zeros beyond the tile's edges along `dims`."""
        is_plain = node.op == "load" and not node.mask and node not in self.looked_up and node not in self.zipped
        return is_plain and node not in scope.known and dims <= self.index(node.indices[0], scope).dims

    def _load(self, node: Expr, scope: Scope) -> Code:
        offset = node.indices[0]
        if node.buffer.device != self.device:
            name = self.parameter(View(node.buffer, (), (), offset.const))
            return Code(f"({name} != 0)") if node.dtype is torch.bool else Code(name).to(type_name(node.dtype))
        if node in self.zipped:
            return self._load_zipped(self.zipped[node], scope)[node]
        mask = self.guard(node, (place := self.index(offset, scope)).dims, scope)
        if node in self.looked_up and node not in self.zero_filled:
            place = call("tl.where", mask, place, "0") if mask else place
            return self.assign(node.buffer.label, call("fg.look_up", self.parameter(node.buffer.storage), place))
        address = self.address(node.buffer, offset, mask.dims if mask else SCALAR, scope)
        options = [f"mask={mask.text}", *["other=0.0"] * (scope.fills_zero or node in self.zero_filled)] if mask else []
        if scope.eviction and address.dims == set(scope.shape) and len(node.axes) >= len(scope.shape):
            options.append(f'eviction_policy="{scope.eviction}"')
        code = Code(f"tl.load({', '.join([address.text, *options])})", address.dims)
        return self.assign(node.buffer.label, code)

    def _load_zipped(self, loads: Sequence[Expr], scope: Scope) -> dict[Expr, Code]:
        count, wide = len(loads), scope.child(blocks={})
        axis = next(axis for axis in reversed(scope.blocks) if loads[0].indices[0].coefficient(axis) == count)
        dim, first, _ = scope.blocks[axis]
        wide.shape[dim] = f"{count} * {scope.shape[dim]}"
        turn = "" if len(scope.shape) == 1 else "[:, None]" if dim == "row" else "[None, :]"
        at = Code(f"tl.arange(0, {wide.shape[dim]}){turn}", frozenset({dim}))
        at = at if first.text == "0" else infix(infix(first, "*", Code(str(count)), PRODUCT), "+", at, SUM)
        wide.known[axis.id] = at = self.assign("field", at)
        if dim in scope.masks:
            wide.masks[dim] = self.assign("field_ok", infix(at, "<", self.size(canon(axis.extent * count)), COMPARE))
        offset = loads[0].indices[0] - index_of(axis) * (count - 1)
        blocks = [self._load(new_node("load", loads[0].dtype, (), (offset,), loads[0].buffer), wide)]
        while len(blocks) < count:
            evens, odds = ([Code(self.names.fresh(wish), block.dims) for block in blocks] for wish in ("even", "odd"))
            for even, odd, block in zip(evens, odds, blocks, strict=True):
                self.lines.add(f"{even.text}, {odd.text} = fg.unzip({block.text}, {list(scope.shape).index(dim)})")
            blocks = evens + odds
        scope.known.update(found := dict(zip(loads, blocks, strict=True)))
        return found

    def store(self, node: Expr, scope: Scope) -> None:
        source, mode = node.args[0], node.data[1]
        # The store does the last rounding itself.
        rounds = source.op == "cast" and source.dtype in NARROW_FLOATS and source.dtype not in FP8
        value = self.value(source.args[0] if rounds and source not in scope.known else source, scope)
        dims = value.dims | dims_of(self.index(index, scope) for index in node.indices)
        mask = self.guard(node, dims, scope)
        address = self.address(node.buffer, node.indices[0], dims | (mask.dims if mask else SCALAR), scope)
        arguments = [address.text, value.text] + ([f"mask={mask.text}"] if mask else [])
        if mode is None:
            self.lines.add_call("tl.store(", arguments, ")")
        else:
            self.lines.add_call(f"{spelling.ATOMICS[mode]}(", arguments + ['sem="relaxed"'] * (mode == "sum"), ")")

    def _checked(self, node: Expr, scope: Scope) -> Code:
        self.checks_bounds = True
        value = self.assign("wanted", scope.known[node.args[0]])
        extent = self.size(node.indices[0].const)
        valid = self.assign("in_range", Code(f"({value.text} >= 0) & ({value.text} < {extent.text})", value.dims))
        matters = self.guard(node, value.dims, scope)
        condition = f"{valid.text} | ~{matters.within(ATOM)}" if matters else valid.text
        self.lines.add(f'tl.device_assert({condition}, "{node.data or "index out of range"}")')
        return self.assign("index", Code(f"tl.where({valid.text}, {value.text}, 0)", value.dims))

    # Arithmetic

    def _random(self, node: Expr, scope: Scope) -> Code:
        counter = self.index(node.indices[0], scope)
        counter = counter if counter.dims else self.as_tensor(counter, self.index_type)
        seed, draw = scope.known[node.args[0]], self.parameter(Draw(node.args[1].data))
        return self.assign("bits", call("fg.random_bits", seed, draw, counter))

    def _cast(self, node: Expr, scope: Scope) -> Code:
        source = node.args[0]
        if node.dtype in FP8:
            return call(f"fg.to_{short_name(node.dtype)}", scope.known[source])
        if source.dtype in FP8 and node in self.sign_matters:
            return call("fg.from_float8", scope.known[source])
        if _is_rounded_alone(source):
            return call("fg.round_to_bfloat16", scope.known[source.args[0]])
        if source.op == "index":
            return self.as_tensor(self.index(source.indices[0], scope), type_name(node.dtype))
        return scope.known[source].to(type_name(node.dtype))

    def _negate(self, node: Expr, scope: Scope) -> Code:
        value = scope.known[node.args[0]]
        if node.dtype.is_floating_point:  # Triton's minus subtracts from +0.0, which loses the sign of a zero
            return infix(value, "*", Code("-1.0"), PRODUCT)
        return prefix("-", value)

    @staticmethod
    def _with_literals(node: Expr, codes: Sequence[Code]) -> list[Code]:
        literals = (spelling.literal(arg.data, arg.dtype) if arg.op == "const" else None for arg in node.args)
        return [Code(bare, binds=UNARY) if bare else code for bare, code in zip(literals, codes, strict=True)]

    def _apply(self, node: Expr, scope: Scope) -> Code:
        if node in self.paddings:
            return scope.known[self.paddings[node]]
        op, dtype = node.op, node.args[-1].dtype
        op = "quick_div" if op == "div" and dtype is torch.float64 else op
        codes = [scope.known[arg] for arg in node.args]
        if op in ("eq", "ne") and all(arg.op == "index" for arg in node.args):  # no need to widen them first
            positions = [self.index(arg.indices[0], scope) for arg in node.args]
            codes = positions if dims_of(positions) else codes
        operands = node.args[op == "where" :]
        if (op in INFIX or op == "where") and any(arg.op != "const" for arg in operands):
            codes = self._with_literals(node, codes)
        if op in INFIX:
            symbol, binds = INFIX[op]
            return infix(codes[0], symbol, codes[1], binds)
        if dtype is torch.float32 and op in _TAKE_FLOAT32_LITERALS:
            codes = self._with_literals(node, codes)
        name = spelling.DOUBLE_FUNCTIONS.get(op) if dtype is torch.float64 else None
        if op == "div" and codes[1].dims < codes[0].dims and node.args[1].op != "const":
            name = "fg.divide_by_broadcast"
        return call(name or spelling.FUNCTIONS[op], *codes)
