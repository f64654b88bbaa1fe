"""Random programs of views, broadcasts, reductions, products, mutation, aliasing, indexing and foreach ops.

Values are small whole numbers, so sums are exact in any order and ties are common.
"""

import random
import warnings

import torch

from tests.fuzz.program import Line, Program, Size

SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 17, 33, 70, 131, 300)
DTYPES = (torch.float32,) * 5 + (torch.bfloat16, torch.float64, torch.int64, torch.int32)
MAX_ELEMENTS, MAX_VALUE = 6000, 2000


def _expression(rng, values, product_weight, on_cpu):
    names = list(values)
    a, b, c = (names[-min(len(names), 1 + int(rng.expovariate(0.35)))] for _ in range(3))
    x = values[a]
    d, e = (rng.randrange(max(x.dim(), 1)) for _ in range(2))
    n, k = x.shape[d] if x.dim() else 1, rng.randint(1, 3)
    dims = sorted({d, e})
    part = rng.choice([p for p in range(1, n + 1) if n % p == 0] or [1])
    lead = ":, " * d
    positions = f"({b}.flatten()[:{rng.choice((1, 5, 40))}].long() % {a}.shape[{d}])"
    places = f"({a}.long().abs() % {a}.shape[{d}])"
    keep = rng.random() < 0.5
    ones = f"{a}.new_ones({a}.shape[-1], {rng.choice(SIZES)}, dtype=torch.int64)"
    matrix = f"{ones}.tril({k}).cumsum(0).remainder(3).sub(1).to({a}.dtype)"
    kinds = {
        "pointwise": [
            *(f"{a} {op} {b}" for op in "++-*"),
            f"torch.maximum({a}, {b})",
            f"torch.where({a} > {b}, {a}, {c})",
            *(f"{a} * {k}", f"{a} + {k}", f"-{a}", f"{a}.abs()", f"{a}.relu()", f"{a} % {k + 2}", f"{a}.clone()"),
            f"{a}.to({rng.choice(DTYPES)})",
            f"{a} + torch.arange({a}.shape[-1], device={a}.device)",
        ],
        "view": [
            *(f"{a}.transpose({d}, {e})", f"{a}.flatten({dims[0]}, {dims[-1]})", f"{a}.unsqueeze({d})"),
            *(f"{a}.unflatten({d}, ({part}, -1))", f"{a}.reshape(-1, {part})", f"{a}.contiguous()"),
            *(f"{a}[{lead}{k}:]", f"{a}[{lead}:-{k}]", f"{a}[{lead}{k - 1}::{k}]", f"{a}.select({d}, {-k})"),
            *(f"{a}.chunk(2, {d})[-1]", f"{a}.unfold({d}, {k + 1}, {k})", f"{a}.diagonal({k - 2}, {d}, {e})"),
            f"{a}.unsqueeze(0).expand({k + 1}, *{a}.shape)",
        ],
        "move": [
            *(f"{a}.flip({d})", f"{a}.roll({k}, {d})", f"{a}.repeat(*[{k}] * {a}.dim())", f"{a}.tril({k - 2})"),
            *(f"torch.cat([{a}, {b}], {d})", f"torch.cat([{a} * 2, {a}[{lead}{k}:], {a}], {d})"),
            *(f"torch.stack([{a}, {a} + {k}], {d})", f"torch.cat([{a} + n for n in range(10)], {d})"),
            *(f"F.pad({a}, ({k}, {k - 2}), value={k})", f"torch.cat({a}.chunk(2, {d})[::-1], {d})"),
        ],
        "reduction": [
            *(f"{a}.{op}({dims}, keepdim={keep})" for op in ("sum", "sum", "amax", "amin")),
            *(f"{a}.sum()", f"{a}.argmax({d}, keepdim={keep})", f"{a}.min({d}).indices", f"({a} > 0).any({d})"),
            *(f"{a} - {a}.{op}({dims}, keepdim=True)" for op in ("sum", "amax")),
            f"({a} * {b}).sum({d}, keepdim=True) + {a}",
            f"{a}.sum(0) + ({a} - {a}.amax(-1, keepdim=True)).sum(0)",
            *(f"{a}.cumsum({d})", f"{a}.cummax({d})[{k % 2}]"),
            # The offsets keep these away from the steps of the rounding.
            f"({a}.double().softmax({d}) * 50 + 0.1234).floor()",
            f"({a}.double().var({dims}, correction=0, keepdim={keep}) + 0.1234).floor()",
        ],
        "indexing": [
            *(f"{a}[{lead}{positions}]", f"{a}[{lead}-1 - {positions}]", f"{a}.gather({d}, {places})"),
            *(f"{a}.scatter_add({d}, {places}, {a})", f"{a}.scatter({d}, {places}, {k})"),
            f"{a}.index_add({d}, {positions}, {a}.index_select({d}, {positions}))",
        ],
        "foreach": [
            f"torch._foreach_add([{a}, {b}, {c}], [{k}, 2, 3])[{k - 1}]",
            f"torch.stack([t.sum() for t in torch._foreach_mul([{a}, {b}, {c}] * 3, list(range(9)))])",
        ],
        "mutation": [
            *(f"{a}.add_({b})", f"{a}.mul_({k})", f"{a}.copy_({b})", f"{a}.clamp_(min={-k})"),
            *(f"{a}.copy_({a}.flip({d}))", f"{a}.sub_({a}.amax({d}, keepdim=True))"),
            *(f"{a}[{lead}{k}:].copy_({a}[{lead}:-{k}].clone())", f"{a}.select({d}, 0).fill_({k})"),
            f"{a}.index_fill_({d}, {positions}, {k})",
            f"(torch._foreach_add_([{a}, {b if on_cpu or a != b else ''}], {k}), {a})[1]",  # on a GPU, twice is a race
        ],
        "product": [
            *(f"{a} @ {b}", f"{a} @ {b}.mT", f"{a}.mT @ {b}", f"{a}.sign() @ {a}.sign().mT", f"{a} @ {matrix}"),
            *(f"{a}.sign() @ {matrix}", f"{a} @ {matrix} + {b} @ {matrix}", f"({a} @ {matrix}) * ({a} @ -{matrix})"),
            *(f"F.linear({a}, {matrix}.mT, {matrix}[0])", f"torch.addmm({c}, {a}, {b}, beta={k - 1}, alpha={k})"),
            f"torch.einsum('i...k,j...k->...ij', {a}, {b})",
        ],
    }
    product_weight *= on_cpu or values[a].is_floating_point()
    (kind,) = rng.choices(list(kinds), (6, 5, 2, 5, 2, 1, 2, product_weight))
    return rng.choice(kinds[kind]), (a, b)


def _is_tame(tensor):
    limit = 100 if tensor.dtype is torch.bfloat16 else MAX_VALUE  # whole numbers that the type holds exactly
    return 0 < tensor.numel() <= MAX_ELEMENTS and bool(tensor.double().abs().max() <= limit)


def _overlaps(tensor):
    return len(torch.arange(10**5).as_strided(tensor.shape, tensor.stride()).unique()) < tensor.numel()


def generate(seed, on_cpu=True):
    rng = random.Random(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.choice((1, 2, 2, 2, 3, 3, 4)))]
    while torch.Size(shape).numel() > MAX_ELEMENTS // 2:
        shape[shape.index(max(shape))] //= 3
    shapes = [shape, shape, shape[-1:], shape[::-1], [rng.choice((size, 1)) for size in shape], []]
    layouts = (None, None, "reversed", "gapped", "offset")
    largest = Size("N", max(shape), least=2, growth=4 * (max(shape) > 1))

    def tensor(own):
        sizes = ", ".join(largest.name if size == largest.value else str(size) for size in own)
        return f"whole([{sizes}], {rng.choice(DTYPES)}, {rng.choice(layouts)!r})"

    inputs = tuple(Line(f"x{n}", tensor(rng.choice(shapes) if n else shape)) for n in range(rng.randint(1, 4)))
    options = (("target", rng.choice(("tiny", "tiny", "auto"))), ("foreach_tables", rng.random() < 0.7))
    dynamic, product_weight = rng.random() < 0.25, rng.choice((0, 0, 20))
    options += (("products", "generated"),) * bool(product_weight)

    def run(lines):
        names = tuple(line.name for line in (*inputs, *lines))
        program = Program((largest,), inputs, tuple(lines), names)
        with warnings.catch_warnings(action="ignore"):
            return dict(zip(names, program.function()(*program.arguments("cpu"))))

    lines, values, length = [], run([]), rng.randint(2, 12)
    for _ in range(8 * length):
        expression, (a, b) = _expression(rng, values, product_weight, on_cpu)
        # Eager itself has no one answer where a write reaches an element twice, or overlaps what it reads.
        is_shared = a != b and values[a].untyped_storage().data_ptr() == values[b].untyped_storage().data_ptr()
        if "_(" in expression and (is_shared or _overlaps(values[a]) or _overlaps(values[b])):
            continue
        try:
            longer = run([*lines, line := Line(f"v{len(lines)}", expression)])
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            continue
        if all(map(_is_tame, longer.values())):
            lines, values = [*lines, line], longer
        if len(lines) == length:
            break
    results = list(values)[len(inputs) :]
    outputs = tuple(name for name in results if name == results[-1] or rng.random() < 0.3)
    return Program((largest,), inputs, tuple(lines), outputs, dynamic, options)
