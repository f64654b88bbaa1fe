"""Matrix products, with the work before and after them that a kernel may take in."""

import itertools

import torch

from tests.fuzz.motifs.draft import ACTIVATIONS

ROWS = (2, 150), (16, 12000)
COLS = (2, 90), (24, 3000)
INNER = (2, 100), (16, 2500)


def _sizes(d, multiple=None):
    if d.chance(0.2):  # few tiles and a long inner axis, which is split
        return [
            d.size((2, 20), (2, 128)),
            d.size((2, 40), (32, 2000), multiple),
            d.size((300, 1200), (2000, 20000), multiple),
        ]
    return [d.size(*ROWS), d.size(*COLS, multiple), d.size(*INNER, multiple)]


def _epilogue(d, y, *shape):
    """Some of: the product itself, the last of a few pointwise ops, and a reduction of its rows."""
    results, (*rows, cols) = [(y, shape)] * d.chance(0.2), shape
    for _ in range(d.pick(0, 1, 1, 2)):
        other = d.pick([cols], [cols], shape, [*rows, 1])
        y = d.activated(y) if d.chance(0.6) else d.let(f"{y} {d.pick('+', '*')} {d.tensor(*other)}")
    if d.chance(0.6):
        return [*results, (y, shape)]
    forms = (
        *(f"{y}.{op}(-1)" for op in ("sum", "logsumexp", "softmax", "cumsum")),
        *(f"{y}.detach().amax(-1)", f"{y}.sum(-2)", f"F.rms_norm({y}, [{cols}])", f"F.layer_norm({y}, [{cols}])"),
        f"{y}.to(WIDE).log_softmax(-1).gather(-1, {d.indices(cols, *rows, 1)})",
        f"torch.zeros_like({y}, dtype=WIDE).index_add(0, {d.indices(rows[0], rows[0])}, {y}.to(WIDE))",
        f"{y}[..., 1:] * {y}[..., :-1]",
    )
    return [*results, *[(y, shape)] * d.chance(0.2), d.let(d.pick(*forms))]


def linear(d):
    m, n, k = _sizes(d)
    x, w, bias = d.operand(m, k), d.weight(n, k, inner=k), d.tensor(n)
    factors = f"beta={d.pick(0, 1, 0.5)}, alpha={d.pick(1, 2, -0.25)}"
    forms = f"{x} @ {w}.T", f"F.linear({x}, {w}, {bias})", f"torch.addmm({d.tensor(m, n)}, {x}, {w}.T, {factors})"
    return _epilogue(d, d.let(d.pick(*forms)), m, n)


def many_tiles(d):
    """So many, with so little else to do, that the copy engine loads and stores them."""
    d.dtype, d.trains, d.dynamic = torch.bfloat16, False, d.dynamic and d.chance(0.5)
    d.placements = ("plain", "cat", "cat", "cat", "padded", "input")
    m, k = d.size((16, 150), (10000, 30000), multiple=8), d.size((16, 96), (700, 1500), multiple=8)
    n, tidy = d.size((16, 90), (500, 2100), multiple=d.pick(1, 2, 2, 8)), (None, None, None, "transposed", "padded")
    if d.chance(0.3):
        n = d.size((16, 90), (500, 2100), multiple=8)
        x = d.let(d.pick(d.tensor(m, k, layouts=[None]), f"{d.tensor(k, m, layouts=[None])}.T.contiguous()"))
        w, ends = d.weight(4, n, k, inner=k, layouts=[None]), d.given(f"group_ends(4, {m})")
        y = d.let(f"torch._grouped_mm({x}, {w}.mT, {ends})", f"by_row_groups({x}, {w}.mT, {ends})")
    else:
        x = d.tensor(m, k, layouts=(*tidy, "offset"))
        if d.chance(0.7):
            x = d.earlier = d.let(f"{x}.sin()")
        y = d.let(f"{x} @ {d.weight(n, k, inner=k, layouts=tidy)}.T")
    return [(d.let(d.pick(f"{y}.relu()", f"{y} * 0.5", f"({y} + {d.tensor(n)}).relu()")), (m, n))]


def batched(d):
    b, m, n, k = (
        d.size((2, 3), (2, 40)),
        d.size((2, 50), (8, 600)),
        d.size((2, 50), (8, 600)),
        d.size((2, 50), (8, 600)),
    )
    x, w = d.operand(b, m, k), d.weight(b, k, n, inner=k)
    forms = f"{x} @ {w}", f"{x} @ {w}[0]", f"{x}[0] @ {w}", f"torch.baddbmm({d.tensor(m, n)}, {x}, {w})"
    return _epilogue(d, d.let(d.pick(*forms, f"torch.einsum('bmk,bkn->bnm', {x}, {w}).mT")), b, m, n)


def siblings(d):
    """Products that share an operand, or a result."""
    (m, n, k), rank = _sizes(d), d.pick(4, 8, 16, 24)
    x, up, gate = d.operand(m, k), d.weight(n, k, inner=k), d.weight(n, k, inner=k)
    forms = (
        f"F.silu({x} @ {gate}.T) * ({x} @ {up}.T)",
        f"{x} @ {up}.T + {x} @ {d.weight(k, rank, inner=k)} @ {d.weight(rank, n, inner=rank)}",
        f"{x} @ {up}.T - {d.operand(m, k)} @ {gate}.T",
        f"torch.mul(*({x} @ torch.cat([{up}, {gate}]).T).chunk(2, -1))",
        f"torch.slice_scatter(({x} @ {up}.T).relu(), ({x} @ {gate}.T)[::2], step=2)",
        f"(y := {x} @ {up}.T).relu().index_add(0, torch.arange(len(y), device=y.device).flip(0), {x} @ {gate}.T)",
    )
    return [*_epilogue(d, d.let(d.pick(*forms)), m, n), *[(d.let(f"{x} @ {gate}.T"), (m, n))] * d.chance(0.3)]


def two_layers(d):
    """Odd widths are padded for the library."""
    m, hidden, k = d.size((2, 60), (256, 6000)), d.size((2, 70), (200, 3000)), d.size((2, 60), (200, 1500))
    x = d.tensor(m, k)
    y = d.activated(d.let(f"F.linear({x}, {d.weight(hidden, k, inner=k)}, {d.tensor(hidden)})"))
    return [(y, (m, hidden)), *_epilogue(d, d.let(f"{y} @ {d.weight(hidden, k, inner=hidden)} + {x}"), m, k)]


def one_token(d):
    """A norm, projections of one row or a few, and a rotation into a cache."""
    m, half, k = d.pick(1, 1, 1, 2, 16), d.size((2, 40), (64, 2048)), d.size((8, 300), (256, 6000))
    x = d.let(f"F.rms_norm({d.tensor(m, k)}, [{k}], {d.tensor(k)})") if d.chance(0.6) else d.operand(m, k)
    q, other = (d.let(f"F.linear({x}, {d.weight(f'2 * {half}', k, inner=k)})") for _ in range(2))
    cos, sin = d.tensor(f"2 * {half}"), d.tensor(f"2 * {half}")
    rotated = d.let(f"{q} * {cos} + torch.cat([-{q}[:, {half} :], {q}[:, : {half}]], -1) * {sin}")
    cache, slots = d.tensor(40, f"2 * {half}", grad=False), d.given(f"torch.randperm(40)[:{m}]")
    stored = d.let(f"{cache}.index_copy_(0, {slots}, {rotated}.detach()).sum(0)") if d.chance(0.4) else rotated
    return [stored, *_epilogue(d, other, m, f"2 * {half}")]


def packed_weights(d):
    m, n = d.pick(1, 1, 4, 16, 16, 70), d.size(d.pick((2, 60), (60, 700)), (64, 4000))
    group, start, gap = d.pick(16, 32, 32, 64, 96), d.pick(0, 0, 0, 1, 2), d.pick(0, 0, 0, 1, 2)
    k = d.size((64, 400), (256, 4096), multiple=group)
    scales = d.tensor(n, f"{k} // {group}", scale=f"0.2 * {k} ** -0.5", grad=False)
    way = d.pick("int8", "int8", "nibbles", "nibbles", "halves", "words", "table")
    count, dtype = {"int8": (1, "int8"), "words": (8, "int32")}.get(way, (2, "uint8"))
    bounds = {"int8": "-8, 8", "uint8": "256", "int32": "-(2**31), 2**31 - 1"}[dtype]
    memory = f"torch.randint({bounds}, [{start} + {n} * ({k} // {count} + {gap})], dtype=torch.{dtype})"
    packed = d.given(f"{memory}[{start}:].view({n}, -1)[:, : {k} // {count}]")
    nibbles = f"torch.stack([{packed} & 15, {packed} >> 4], -1).flatten(1)"
    w = {
        "int8": f"{packed}.to(WORK)",
        "nibbles": f"{nibbles}.to(WORK) - 8",
        "halves": f"torch.cat([{packed} & 15, {packed} >> 4], -1).to(WORK) - 8",
        "words": f"({packed}[..., None] >> torch.arange(0, 32, 4, device=DEVICE) & 15).flatten(1).to(WORK) - 8",
        "table": f"{d.tensor(16, scale=4, grad=False, layouts=[None])}[{nibbles}.long()]",
    }[way]
    w = d.let(f"({d.let(w)}.unflatten(1, (-1, {group})) * {scales}[..., None]).flatten(1)")
    return _epilogue(d, d.let(f"F.linear({d.tensor(m, k)}, {w})"), m, n)


def fp8(d):
    """Quantising takes only exact ops, so its bytes are eager's."""
    d.dtype, d.trains = torch.bfloat16, False
    (m, n, k), by_rows = _sizes(d, multiple=16), d.chance(0.6) and d.device != "cpu"
    x, w = d.tensor(m, k, layouts=[None]), d.given(f"randn([{n}, {k}], FP8)")
    scale = d.let(f"{x}.abs().amax({1 if by_rows else (0, 1)}, keepdim=True).float() / 256")
    small = d.let(f"({x}.bfloat16() / {scale}).clamp(-448, 448).to(FP8)")
    other = d.given(f"(torch.rand(1, {n if by_rows else 1}) + 0.5) * {k} ** -0.5")
    bias = d.tensor(n, layouts=[None]) if d.chance(0.5) else None
    code = f"torch._scaled_mm({small}, {w}.T, {scale}, {other}, {bias}, out_dtype=WORK)"
    y = d.let(code, f"({small}.to(WIDE) @ {w}.to(WIDE).T * {scale} * {other} + {bias or 0}).to(WORK)")
    return [*_epilogue(d, y, m, n), *[d.let(f"{small}.view(torch.uint8)")] * d.chance(0.3)]


def int8(d):
    m, n, k = d.size((17, 100), (17, 8000), least=17), d.size(*COLS, multiple=8), d.size(*INNER, multiple=8)
    a, b = (d.given(f"torch.randint(-128, 128, {shape}, dtype=torch.int8)") for shape in (d.shape(m, k), d.shape(n, k)))
    y = d.let(f"torch._int_mm({a}, {b}.T)", f"({a}.double() @ {b}.double().T).int()")
    return _epilogue(d, d.let(f"({y} * {d.tensor(m, 1, dtype='WIDE', scale=f'2e-4 * {k} ** -0.5')}).to(WORK)"), m, n)


def experts(d):
    d.dtype, d.trains = torch.bfloat16, False
    count, n, k = d.pick(2, 4, 7), *(d.size((8, 64), (256, 1500), multiple=8) for _ in range(2))
    m, way = (
        d.size((16, 120), d.pick((256, 4000), (8000, 20000)), multiple=8),
        d.pick("rows", "rows", "inner", "chosen"),
    )
    w = d.weight(count, n, k, inner=k, layouts=[None, "transposed"])
    if way == "chosen":
        return _epilogue(d, d.let(f"torch.einsum('tk,tnk->tn', {d.tensor(3, k)}, {w}[{d.indices(count, 3)}])"), 3, n)
    if way == "inner":
        a, b, ends = (
            d.tensor(m, k, layouts=[None]),
            d.weight(m, n, inner=m, layouts=[None]),
            d.given(f"group_ends({count}, {m}, 8)"),
        )
        return _epilogue(
            d, d.let(f"torch._grouped_mm({a}.T, {b}, {ends})", f"by_inner_groups({a}.T, {b}, {ends})"), count, k, n
        )
    x, turned = d.tensor(m, k, layouts=[None]), d.tensor(k, m, layouts=[None])
    x, ends = (
        d.let(d.pick(x, f"{turned}.T.contiguous()", f"{x}[{d.indices(m, m)}]")),
        d.given(f"group_ends({count}, {m})"),
    )
    return _epilogue(d, d.let(f"torch._grouped_mm({x}, {w}.mT, {ends})", f"by_row_groups({x}, {w}.mT, {ends})"), m, n)


def narrow_layers(d):
    """A chain, with row statistics between its layers, results that must be stored, and shapes that break it."""
    m, widths = (
        d.size((2, 150), (4000, 300000)),
        [d.size((2, 70), d.pick((8, 128), (8, 300))) for _ in range(d.pick(3, 3, 4, 5))],
    )
    y, results = d.operand(m, widths[0]), []
    for given, made in itertools.pairwise(widths):
        y = d.let(f"F.linear({y}, {d.weight(made, given, inner=given)}, {d.pick(None, d.tensor(made))})")
        between = (
            f"F.layer_norm({y}, [{made}])",
            f"{y}.softmax(-1)",
            f"{y} * {d.tensor(m, made)}",
            f"{y} * {d.tensor(m, 1)}",
        )
        misses = f"{y}.flip(1)", f"{y}.roll(1, 0)", f"{y} - {y}.mean(0)", f"{y}.cumsum(1) / {made}"
        y = d.activated(y) if d.chance(0.6) else d.let(d.pick(*between, *between, *misses))
        results += [d.pick((y, (m, made)), d.let(f"{y}.sum(-1)"))] * d.chance(0.25)
    return [*results, *_epilogue(d, y, m, widths[-1])]


def ensemble(d):
    """Products of one shape, which may run as a batch."""
    m, n, k = d.size((8, 40), (16, 700)), d.size((8, 40), (16, 700)), d.size((8, 40), (16, 700))
    shared, members, is_uniform = d.chance(0.5) and d.tensor(m, k), [], d.chance(0.7)
    form = d.pick(*ACTIVATIONS, "F.normalize({})", "{}.T.contiguous().T")
    for _ in range(d.pick(3, 4, 6, 10)):
        y = d.let(f"F.linear({shared or d.tensor(m, k)}, {d.weight(n, k, inner=k)}, {d.tensor(n)})")
        y = d.let(form.format(y)) if is_uniform else d.activated(y)
        members.append(d.let(f"{y} @ {d.weight(n, n, inner=n)} + {y}"))
    return [(members[0], (m, n)), (members[-1], (m, n)), d.let(" + ".join(members))]


def head_and_loss(d):
    """Its logits are made a chunk at a time, unless something else needs them."""
    d.trains, d.dynamic = d.chance(0.85), d.dynamic and not d.is_large
    b, t, classes = d.pick(1, 2, 4), d.size((9, 30), (4096, 4600), least=9), d.size((64, 120), (32768, 36000))
    t = f"({t} // {b} + 2)" if d.is_large else t
    k, is_shifted = d.size((8, 24), (32, 128), multiple=8, may_grow=False), d.chance(0.25)
    x, w = d.tensor(b, t, k), d.weight(classes, k, inner=k)
    logits = d.let(f"F.linear({x}, {w}, {d.pick(None, d.tensor(classes))})")
    wide = d.let(d.pick(logits, f"{logits}.to(WIDE)", f"{logits}.to(WIDE)", f"(({logits} / 3).tanh() * 3).to(WIDE)"))
    wide, t = (d.let(f"{wide}[:, :-1]"), f"{t} - 1") if is_shifted else (wide, t)
    labels = f"torch.randint({classes}, [{b}, {t}])"
    target = d.given(f"{labels}.masked_fill(torch.rand({b}, {t}) < {d.pick(0, 0.3, 0.3, 2)}, -100)")
    setting = d.pick("", "", "reduction='sum'", "reduction='none'", "label_smoothing=0.1")
    picked = f"{wide}.log_softmax(-1).gather(-1, {target}.clamp(min=0)[..., None])[..., 0]"
    teacher = f"F.linear({x}.detach().flip(2), {w}.detach()){'[:, :-1]' * is_shifted}.to({wide}.dtype)"
    forms = (
        *[f"F.cross_entropy({wide}.flatten(0, 1), {target}.flatten(), {setting})"] * 3,
        f"F.cross_entropy({wide}.mT, {target}, {setting}) + {wide}.logsumexp(-1).square().mean()",
        f"({picked} * {d.tensor(b, t)}).mean()",
        f"F.logsigmoid({picked}.mean(-1) / 4).mean()",
        f"F.kl_div({wide}.log_softmax(-1), {teacher}.softmax(-1), reduction='batchmean')",
        f"{wide}.logsumexp(-1).mean() + {wide}.flatten(0, 1).log_softmax(0)[:, 0].mean()",
        f"{wide}.logsumexp(-1).mean() + {wide}.logsumexp((0, 1)).mean()",
    )
    loss, factor = d.let(d.pick(*forms)), d.pick(1, 1 / 1024, f"(1 / ({target} >= 0).sum())")
    others = [d.pick(logits, d.let(f"{logits}[..., :8]"))] * d.chance(0.2)
    return [d.let(f"({loss}.to(WIDE) * {factor}).reshape(-1)"), *others]


# With their weights.
MOTIFS = {linear: 10, many_tiles: 6, batched: 4, siblings: 4, two_layers: 3, one_token: 3, packed_weights: 3}
MOTIFS |= {fp8: 3, int8: 1, experts: 3, head_and_loss: 3, narrow_layers: 5, ensemble: 2}
