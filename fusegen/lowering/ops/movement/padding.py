"""Reflection and replication padding. Their gradients gather the few outputs that copy each input."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusegen.capture.own_ops import own
from fusegen.ir.buffers import coords_of
from fusegen.ir.expr import Expr, apply, in_range, is_negative, value_of, where
from fusegen.ir.index import ZERO, Index, Loaded, index_of
from fusegen.ir.sizes import Size, canon, larger
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.reducing.windows import Sliding, Tap, locate, sum_taps
from fusegen.lowering.registry import aten, lowers
from fusegen.lowering.values import Value, replaced


class _Padded(NamedTuple):
    """One dimension. Either margin may be negative, and then crops."""

    extent: Size
    before: Size
    after: Size

    def output(self, unpadded: Index, valid: Expr) -> Tap:
        coord = unpadded + self.before
        return Tap(coord, valid & in_range(coord, 0, canon(self.before + self.extent + self.after)))


def _dimensions(shape: Sequence[Size], pad: Sequence[Size]) -> list[_Padded]:
    return [_Padded(shape[-back], *pad[2 * back - 2 : 2 * back]) for back in range(len(pad) // 2, 0, -1)]


def _padding(fold_inside: Callable[[Expr, Expr], Expr]) -> Callable[..., Value]:
    def source(dim: _Padded, output: Index) -> Index:
        coord = output - dim.before
        if coord.is_within(dim.extent):
            return coord
        return index_of(Loaded(fold_inside(value_of(coord), value_of(dim.extent - 1)), dim.extent))

    def rule(builder: Builder, x: Value, pad: Sequence[Size]) -> Value:
        dims = _dimensions(x.shape, pad)
        return x.reindex(builder.out.shape, lambda c: [*c[: -len(dims)], *map(source, dims, c[-len(dims) :])])

    return rule


def _reflections(dim: _Padded, source: Index, image: int) -> Tap:
    """The element itself, and its images in the first and in the last element."""
    last = dim.extent - 1
    if image == 0:
        return dim.output(source, in_range(source, 0, dim.extent))
    return (
        dim.output(-source, ~is_negative(source - 1))
        if image == 1
        else dim.output(-source + 2 * last, is_negative(source - last))
    )


def _replicas(dim: _Padded, source: Index, number: Index) -> Tap:
    """The first element also fills the margin before it, and the last the margin after it."""
    before = larger(dim.before, 0)
    is_first, is_last = is_negative(source - 1), ~is_negative(source - dim.extent + 1)
    step = number - before
    return dim.output(source + step, (is_first | ~is_negative(step)) & (is_last | is_negative(step - 1)))


@lowers(aten.reflection_pad1d_backward, aten.reflection_pad2d_backward, aten.reflection_pad3d_backward)
def reflection_backward(builder: Builder, grad: Value, x: Value, pad: Sequence[Size]) -> Value:
    dims = _dimensions(x.shape, pad)

    def term(coords: Sequence[Index], images: Sequence[Index]) -> Expr:
        output, valid = locate(coords, map(_reflections, dims, coords[-len(dims) :], (i.const for i in images)))
        return where(valid, grad.at(output, valid).widen(), 0)

    return sum_taps(builder, [3] * len(dims), term)


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_backward(builder: Builder, grad: Value, x: Value, pad: Sequence[Size]) -> Value:
    dims = _dimensions(x.shape, pad)

    def term(coords: Sequence[Index], numbers: Sequence[Index]) -> Expr:
        output, valid = locate(coords, map(_replicas, dims, coords[-len(dims) :], numbers))
        return where(valid, grad.at(output, valid).widen(), 0)

    return sum_taps(builder, [canon(larger(dim.before, 0) + 1 + larger(dim.after, 0)) for dim in dims], term)


lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(
    _padding(lambda coord, last: last - abs(last - abs(coord)))
)
lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(
    _padding(lambda coord, last: apply("minimum", apply("maximum", coord, 0), last))
)


@lowers(own.regrouped)
def regrouped(builder: Builder, x: Value, dim: int, groups: int, width: int) -> Value:
    coords, old = coords_of(builder.out.shape), builder.hints(x.shape[dim]) // groups
    is_real = is_negative(coords[dim] % width - old)
    place = coords[dim] // width * old + coords[dim] % width
    return Value(builder.out.shape, where(is_real, x.at(replaced(coords, dim, place), is_real), 0))


@lowers(own.spread)
def spread(builder: Builder, x: Value, sides: Sequence[Size], stride: Sequence[int], padding: Sequence[int]) -> Value:
    coords, windows = coords_of(builder.out.shape), map(Sliding, sides, x.shape[2:], [1] * len(sides), stride, padding)
    place, is_real = locate(coords, (window.reader(at, ZERO) for window, at in zip(windows, coords[2:], strict=True)))
    return Value(builder.out.shape, where(is_real, x.at(place, is_real), 0))
