"""Prints the values of the kernel IR. Each is a block along the held axes that it depends on, in the kernel's order."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fusegen.codegen.expressions import (
    INFIX,
    MAX_INLINE,
    UNARY,
    Code,
    Dims,
    Printer,
    call,
    dims_of,
    label_of,
    prefix,
    size_code,
)
from fusegen.codegen.kernels import Draw, Parameters
from fusegen.codegen.text import Lines
from fusegen.codegen.triton import spelling
from fusegen.codegen.triton.spelling import type_name
from fusegen.ir.dtypes import FP8, short_name
from fusegen.ir.expr import Expr, pick
from fusegen.ir.index import Axis, Div, Index, Loaded, index_of
from fusegen.ir.kernel.statements import Kernel, Let, Tile, statements_in
from fusegen.ir.sizes import Size, divides

_TAKE_FLOAT32_LITERALS = ("maximum", "minimum", "div", "fma")  # which is the type of a bare literal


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


class ValuePrinter(Printer):
    namespace, on_positions, operators = "fg.", spelling.ON_POSITIONS, INFIX

    def __init__(self, kernel: Kernel, lines: Lines, parameters: Parameters, index_type: str) -> None:
        super().__init__(kernel, lines, parameters)
        self.index_type, self.tiles = index_type, dict[int, Tile]()  # by dim. `known` has each one's "first" and "mask"
        self.labels = {let.value: let.name for let in statements_in(kernel.body) if isinstance(let, Let) and let.name}
        self.sign_matters = {arg for node in kernel.nodes if _shows_the_sign_of_nan(node) for arg in node.args}
        merged = (
            n.args[0] for n in kernel.nodes if n.op == "cast" and n.dtype is torch.bfloat16 and not _is_rounded_alone(n)
        )
        self.packed = {arg for value in merged for arg in value.args}  # operands that stay in pairs of bfloat16
        self.constants: dict[Size, str] = {}  # the sizes that the kernel is built for each value of
        self.assigned: set[str] = set()

    def assign(self, wish: str, code: Code) -> Code:
        if code.text.isidentifier():
            return code
        self.assigned.add(name := self.fresh(wish))
        self.lines.add(f"{name} = {code.text}")
        return Code(name, code.dims)

    def kept(self, node: Expr, code: Code, is_shared: bool) -> Code:
        is_long = len(code.text) > MAX_INLINE and not _is_rounded_alone(node)
        if not (is_shared or is_long or node.op in ("load", "copy", "random", "matmul")):
            return code
        is_converted = node.op == "cast" and node.args[0].op == "load"
        label = label_of(node) + f"_{short_name(node.dtype).replace('float', 'f')}" * is_converted
        return self.assign(self.labels.get(node, label), code)

    # Blocks

    def dims(self, axes: Iterable[Axis]) -> Dims:
        return frozenset(dim for dim, tile in self.tiles.items() if tile.axis in axes)

    def dim(self, axes: Iterable[Axis]) -> int:
        (dim,) = self.dims(axes)
        return dim

    def shape(self, dims: Dims) -> str:
        return f"[{', '.join(self.size(self.tiles[dim].size).text for dim in sorted(dims))}]"

    def spread(self, code: Code, dims: Dims) -> Code:
        both = dims | code.dims
        return Code(f"tl.broadcast_to({code.along(both).text}, {self.shape(both)})", both) if dims - code.dims else code

    def whole(self, value: Expr, dims: Dims) -> Code:
        if value.op == "const":
            return Code(spelling.constant(value.data, value.dtype, self.shape(dims)), dims)
        return self.spread(self.value(value), dims)

    @staticmethod
    def turned(code: Code, order: Sequence[int]) -> Code:
        """Between the kernel's order of two dims and this one, either way."""
        return code if len(code.dims) < 2 or [*order] == sorted(order) else call("tl.trans", code)

    def mask(self, dims: Dims, *own: Code) -> Code | None:
        """The lanes that lie before their stops, and where its own conditions hold."""
        masks = [*(self.known[dim, "mask"] for dim in sorted(dims | dims_of(own)) if self.tiles[dim].stop), *own]
        return functools.reduce(functools.partial(self.op, "and"), masks) if masks else None

    def arange(self, dim: int) -> Code:
        text, vector = f"tl.arange(0, {self.size(self.tiles[dim].size).text})", self.tiles[dim].vector
        # Triton's vectors are as wide as the known alignment.
        text = f"tl.max_contiguous(tl.multiple_of({text}, {vector}), {max(vector, 2)})" if vector else text
        return Code(text, frozenset({dim}))

    def print_spread(self, node: Expr) -> Code:
        return self.whole(node.args[0], self.dims(node.axes))

    def print_inside(self, node: Expr) -> Code:
        dims = self.dims(node.axes)
        return self.mask(dims) or Code(spelling.constant(True, torch.bool, self.shape(dims)), dims)

    def print_lane(self, node: Expr) -> Code:
        return self.arange(self.dim(node.axes))

    def print_fold(self, node: Expr) -> Code:
        block, dim = self.whole(node.args[0], self.dims(node.args[0].axes)), self.dim(node.combined_axes)
        folded = call(spelling.REDUCTIONS[node.data], block, str(sorted(block.dims).index(dim)))
        return folded._replace(dims=block.dims - {dim})

    def print_scan(self, node: Expr) -> Code:
        """Binds its parts."""
        dims = self.dims(node.axes) | dims_of(self.values(node.args))
        if node.data == "sort":
            keys = call("fg.sort", self.whole(node.args[0], dims), str(node.args[1].data))
            return self.known.setdefault(pick(node, 0), self.assign("keys", keys))
        elements, names = [self.whole(arg, dims).text for arg in node.args], [self.fresh("scanned") for _ in node.args]
        operand = f"({', '.join(elements)})" if elements[1:] else elements[0]
        args = operand, str(sorted(dims).index(self.dim(node.combined_axes))), spelling.SCANS[node.data]
        self.lines.add_call(f"{', '.join(names)} = tl.associative_scan(", args, ")")
        self.known |= {pick(node, number): Code(name, dims) for number, name in enumerate(names)}
        return Code(names[0], dims)

    def print_matmul(self, node: Expr) -> Code:
        inner, sides = self.dim(node.combined_axes), node.args[:2]
        rows, cols = (self.dim(side.axes - node.combined_axes) for side in sides)
        blocks = (self.whole(arg, self.dims(arg.axes if arg in sides else node.axes)) for arg in node.args)
        args = [self.turned(*pair).text for pair in zip(blocks, [(rows, inner), (inner, cols), (rows, cols)])]
        settings = spelling.dot_settings(sides[0].dtype, node.data, self.tiles[inner].size)
        text = f"tl.dot({', '.join(args + settings)})"
        if node.data == "infinite":
            text = " + ".join([*args[2:], f"fg.infinite_product({args[0]}, {args[1]})"])
        return self.turned(
            self.assign(self.labels.get(node, "product"), Code(text, self.dims(node.axes))), (rows, cols)
        )

    def print_relabel(self, node: Expr) -> Code:
        code, old, new = self.value(node.args[0]), self.dim(node.combined_axes), self.dim(node.args[1].axes)
        order = [new if dim == old else dim for dim in sorted(code.dims)]
        if (size := self.tiles[new].size) != self.tiles[old].size:
            code = call("fg.repeat", code, self.size(size), str(order.index(new)))
        return self.turned(code._replace(dims=frozenset(order)), order)

    # Sizes and indices

    def size(self, size: Size) -> Code:
        if size in self.constants:
            return Code(self.constants[size])
        return size_code(size, lambda core: Code(self.constants.get(core) or self.parameter(core)))

    def as_tensor(self, code: Code, type_: str = "") -> Code:
        """Loop counters and literals are plain ints in places, and those have no `.to`."""
        if code.dims:
            return code.to(type_) if type_ else code
        return Code(f"tl.cast({code.text}, {type_ or self.index_type})")

    def coordinate(self, atom: Any) -> Code:
        if isinstance(atom, Loaded):
            code = self.value(atom.value)
            return code if self.index_type == "tl.int64" else code.to(self.index_type)
        dividend = self.index(atom.index)
        for dim, tile in self.tiles.items() if isinstance(atom, Div) else ():
            if tile.is_aligned and atom.index == index_of(tile.axis) and divides(tile.size, atom.by):
                dividend = self.known[dim, "first"]  # the quotient is the same all over the block
        return self.assign("coord", self.divided(atom, dividend))

    def print_index(self, node: Expr) -> Code:
        return self.as_tensor(self.index(node.indices[0]), "tl.int64")

    def print_negative(self, node: Expr) -> Code:
        """In a block of two dims, `row < col` saves a subtraction for each element."""
        (index,), is_wide = node.indices, len(self.dims(node.axes)) > 1
        added = tuple(term for term in index.terms if type(term[1]) is not int or term[1] > 0)
        left = Index(added if added and is_wide else index.terms)
        return self.op("lt", self.as_tensor(self.index(left)), self.index(left - index))

    # Arithmetic

    def print_const(self, node: Expr) -> Code:
        return Code(spelling.constant(node.data, node.dtype))

    def print_scalar(self, node: Expr) -> Code:
        return Code(self.parameter(node.data)).to(type_name(node.dtype))

    def print_random(self, node: Expr) -> Code:
        counter = self.as_tensor(self.index(node.indices[0]))
        return call("fg.random_bits", self.known[node.args[0]], self.parameter(Draw(node.args[1].data)), counter)

    def print_bitcast(self, node: Expr) -> Code:
        return self.known[node.args[0]].to(type_name(node.dtype), ", bitcast=True")

    def print_cast(self, node: Expr) -> Code:
        source = node.args[0]
        if node.dtype in FP8:
            return call(f"fg.to_{short_name(node.dtype)}", self.known[source])
        if source.dtype in FP8 and node in self.sign_matters:
            return call("fg.from_float8", self.known[source])
        if _is_rounded_alone(source) and node not in self.packed:
            return call("fg.round_to_bfloat16", self.known[source.args[0]])
        if source.op == "scaled_field" and self.uses[source] == 1:
            return call("fg.scaled_field", *self.values(source.args), *map(str, source.data), "widens=True")
        if source.op == "index":
            return self.as_tensor(self.index(source.indices[0]), type_name(node.dtype))
        return self.known[source].to(type_name(node.dtype))

    def bare(self, value: Expr) -> Code:
        """A constant as a Python literal, where Triton reads that rightly beside a tensor."""
        literal = spelling.literal(value.data, value.dtype) if value.op == "const" else None
        return Code(literal, binds=UNARY) if literal else self.known[value]

    def print_scalar_op(self, node: Expr) -> Code:
        op, dtype, codes = node.op, node.args[-1].dtype, self.values(node.args)
        op = "quick_div" if op == "div" and dtype is torch.float64 else op
        if op == "neg" and dtype.is_floating_point:  # Triton's minus subtracts from +0.0, which loses a zero's sign
            return self.op("mul", codes[0], Code("-1.0"))
        if op in spelling.PREFIX:
            return prefix(spelling.PREFIX[op], codes[0])
        if op in ("eq", "ne") and all(arg.op == "index" for arg in node.args) and dims_of(codes):
            return self.position(node)  # no need to widen them first
        has_tensor = (op in INFIX or op == "where") and any(arg.op != "const" for arg in node.args[op == "where" :])
        if has_tensor or (dtype is torch.float32 and op in _TAKE_FLOAT32_LITERALS):
            codes = [*map(self.bare, node.args)]
        if op in INFIX:
            return self.op(op, *codes)
        if op == "div" and codes[1].dims < codes[0].dims and node.args[1].op != "const":
            return call("fg.divide_by_broadcast", *codes)
        name = spelling.DOUBLE_FUNCTIONS.get(op) if dtype is torch.float64 else None
        return call(name or spelling.FUNCTIONS[op], *codes, *map(str, node.data or ()))
