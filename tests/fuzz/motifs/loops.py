"""Loops over time, with near misses, and the products and solves that their chunked forms spell out."""

FLAWS = (None,) * 6 + ("another step", "another slice", "read", "in place", "once in place", "random", "detached")


def _operands(d, steps, dim=0):
    shape = [d.size((2, 4), (2, 40)), width := d.size((2, 20), (8, 700))]
    a, b = (d.tensor(*shape[:dim], steps, *shape[dim:]) for _ in range(2))
    return a, b, d.tensor(*shape), width


def _step(d, width):
    decay, weight = d.tensor(width), d.weight(width, width, inner=width)
    return d.pick(
        *("a.sigmoid() * h + b", "(h * 0.5 + a).tanh() * b.cos()", f"{decay}.sigmoid() * h + a * b"),
        *("torch.logaddexp(h - 1, a) + b / 4", "h + (a - h) * b.sigmoid()", f"(h @ {weight} / 2 + a).tanh() + b / 4"),
        *(f"h / 2 + a @ {weight} + b", "(h - h.mean(-1, keepdim=True)) * a.sigmoid() + b", "h.flip(-1) / 2 + a * b"),
    )


def python_loops(d):
    steps, dim = d.pick(8, 9, 12, 17, 33), d.pick(0, 0, 1, 2)
    a, b, start, width = _operands(d, steps, dim)
    result = d.pick("h", "h", "before * a", "(h * b).sum(-1)", "h - before", "h.sigmoid()")
    settings = d.pick(*FLAWS), d.rng.randrange(1, steps), d.chance(0.3), d.pick("stack", "stack", "cat", "slices")
    functions = f"lambda h, a, b: {_step(d, width)}", f"lambda before, h, a, b: {result}"
    made = d.let(f"looped({functions[0]}, {start}, ({a}, {b}), {dim}, {functions[1]}, *{settings})")
    return [d.let(f"{made}[0]"), d.let(f"{made}[1]"), d.let(f"{made}[0].sum({dim % 2})")]


def scans(d):
    a, b, start, width = _operands(d, d.size((2, 40), (2, 600)))
    step = f"lambda h, own: (lambda h: (h, h * 2))((lambda a, b: {_step(d, width)})(*own).contiguous())"
    arguments = f"({step}, {start}.contiguous() * 1, ({a} * 1, {b} * 1), reverse={d.chance(0.3)})"
    made = d.let(f"scan{arguments}", f"plain_scan{arguments}")
    return [d.let(f"{made}[0]"), d.activated(d.let(f"{made}[1]"))]


def associative_scans(d):
    d.dynamic, dim = False, d.pick(0, 0, 1, 2)
    a, b, *_ = _operands(d, d.size((2, 40), (2, 300)), dim)
    combine = d.pick("x[0] * y[0], y[0] * x[1] + y[1]", "x[0] + y[0], torch.logaddexp(x[1], y[1])")
    slices = f"({a}.to(WIDE).sigmoid(), {b}.to(WIDE) * 1)"
    arguments = f"(lambda x, y: ({combine}), {slices}, {dim}, {d.chance(0.3)}, 'generic')"
    made = d.let(f"associative_scan{arguments}", f"plain_associative_scan{arguments}")
    return [d.let(f"{made}[0] * 1"), d.let(f"{made}[1] * 1")]


def solves(d):
    d.dynamic, size, batch = False, d.pick(2, 5, 8, 16, 23, 64 if d.is_large else 9), d.size((2, 4), (2, 500))
    matrix = d.let(f"{d.tensor(batch, size, size, dtype='WIDE')} / {2 * size}")
    if d.chance(0.4):
        lower = d.pick(f"-{matrix}.tril(-1)", f"{matrix} * 1", f"{matrix}.tril()")
        return [d.let(f"substituted({lower}, {d.pick(0, 0, 0, 3)})")]
    how, cols = {name: d.chance(0.5) for name in ("upper", "left", "unitriangular")}, d.size((1, 20), (1, 200), least=1)
    given = d.tensor(
        *d.pick([batch], [batch], [1], [2, batch]), *[size, cols][:: 1 if how["left"] else -1], dtype="WIDE"
    )
    return [d.let(f"torch.linalg.solve_triangular({matrix} + torch.eye({size}, device=DEVICE), {given}, **{how})")]


def summed_products(d):
    if d.options.get("target") == "tiny":  # it has too many terms for such small tiles
        d.options["target"] = "sm_90"
    batch, (m, n, k) = d.pick(4, 6), (d.size((90, 130), (60, 200)) for _ in range(3))
    forms = (
        lambda: f"({d.tensor(batch, m, 1, k)} * {d.weight(batch, 1, n, k, inner=k)}).sum(-1)",
        lambda: f"({d.tensor(m, k, batch)}[..., None] * {d.weight(k, batch, n, inner=k)}).sum(1, keepdim=True)",
        lambda: f"({d.tensor(k, m, 1, batch)} * {d.weight(k, 1, n, 1, inner=k)}).sum(0)",
        lambda: f"({d.tensor(batch, m, 1, k)} * {d.weight(batch, 1, n, k, inner=k)}).sum(({d.pick(0, 1)}, 3))",
    )
    return [d.activated(d.let(d.pick(*forms)()))]


MOTIFS = {python_loops: 8, scans: 3, associative_scans: 2, solves: 2, summed_products: 1}
