"""The index algebra against brute force."""

import itertools
import random

import pytest
import sympy

from fusegen.ir.index import Axis, Div, dot, index_of, magnitude, unflatten
from fusegen.ir.sizes import contiguous_strides, exact_quotient, is_nonnegative

pytestmark = pytest.mark.quick
N, M = sympy.symbols("n m", integer=True, positive=True)


def number(size, symbols):
    return size if type(size) is int else int(size.xreplace(symbols))


def evaluate(index, point, symbols):
    total = number(index.const, symbols)
    for atom, step in index.terms:
        if isinstance(atom, Axis):
            value = point[atom.id]
        else:
            value = divmod(evaluate(atom.index, point, symbols), number(atom.by, symbols))[not isinstance(atom, Div)]
        total += number(step, symbols) * value
    return total


def random_index(rng, axes, sizes, depth):
    """An index, and the same arithmetic on plain ints."""
    if depth == 0:
        axis = rng.choice(axes)
        return index_of(axis), lambda point, _: point[axis.id]
    (a, f), k, c = random_index(rng, axes, sizes, depth - 1), rng.choice(sizes), rng.randint(-7, 7)
    b, g = random_index(rng, axes, sizes, rng.randrange(depth))
    return rng.choice(
        [
            (a // k, lambda p, s: f(p, s) // number(k, s)),
            (a % k, lambda p, s: f(p, s) % number(k, s)),
            (a + c, lambda p, s: f(p, s) + c),
            (a - b, lambda p, s: f(p, s) - g(p, s)),
            (dot([a, b], [k, 1]), lambda p, s: f(p, s) * number(k, s) + g(p, s)),
            (dot([a // k % 3, a % k], [k, 1]), lambda p, s: f(p, s) % (3 * number(k, s))),
        ]
    )


@pytest.mark.parametrize(("sizes", "count"), [((2, 3, 4, 6, 8, 12), 1500), ((2, 4, N, M, 2 * N, N * M), 120)])
def test_simplified_indices_keep_their_values_and_bounds(sizes, count):
    rng = random.Random(0)
    for _ in range(count):
        axes = [Axis(n, rng.choice(sizes)) for n in range(2)]
        index, plain = random_index(rng, axes, sizes, rng.randint(1, 5))
        symbols = {N: sympy.Integer(rng.randint(1, 3)), M: sympy.Integer(rng.randint(1, 3))}
        values = []
        for point in itertools.product(*(range(number(axis.extent, symbols)) for axis in axes)):
            values.append(evaluate(index, point, symbols))
            assert values[-1] == plain(point, symbols), index
        low, high = index.bounds
        assert low is None or number(low, symbols) <= min(values), index
        assert high is None or number(high, symbols) >= max(values), index
        assert number(magnitude(index), symbols) >= max(map(abs, values)), index


@pytest.mark.parametrize("shape", [(4, 6), (3, 1, 5, 2), (2, 3, 4, 5), (N, M), (N, 4, M)])
def test_a_reshape_of_contiguous_memory_needs_no_division(shape):
    flat = index_of(Axis(0, sympy.prod(shape) if N in shape else int(sympy.prod(shape))))
    assert dot(unflatten(flat, shape), contiguous_strides(shape)) == flat


def test_proofs_hold_for_every_value():
    assert is_nonnegative(N * M - M)
    assert not is_nonnegative(N - M)
    assert not is_nonnegative(N - 2)
    assert exact_quotient(N * M + M, N + 1) == M
    assert exact_quotient(N, 2) is None
    assert exact_quotient(N, M) is None
