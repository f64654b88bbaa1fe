"""Convolutions of every geometry, with what may fuse before and after them."""

WEIGHTS = (None, None, "channels_last", "channels_last", "reversed", "gapped")


def _image(d, batch, channels, sides):
    """Channels-first or channels-last, and now and then a slice."""
    way = d.pick("first", "first", "last", "last", "sliced")
    if way == "last":
        return d.let(f"{d.tensor(batch, *sides, channels, layouts=[None])}.movedim(-1, 1)")
    x = d.tensor(batch, channels + (way == "sliced"), *sides, layouts=[None])
    return d.let(f"{x}[:, 1:]") if way == "sliced" else x


def _before(d, x, channels, rank):
    scale = d.tensor(channels, *[1] * rank)
    forms = *[x] * 4, f"F.silu({x} * {scale})", f"F.interpolate({x}, scale_factor=2.0)", f"F.pad({x}, (1, 2), value=1)"
    return d.let(f"{d.pick(*forms, f'torch.cat([{x}[:, :1] * 2, {x}[:, 1:]], 1)')} * 1")


def _after(d, y, rank):
    forms = f"{y} * 1", f"F.gelu({y})", f"{y}.softmax(1)", f"{y}.tanh().flatten(2).mean(2)", f"F.group_norm({y}, 1)"
    return d.let(d.pick(*forms, f"{y}.logsumexp(1)", f"{y} + {y}.flip(-1)", f"{y}[:, 1:, ..., ::2].sigmoid()"))


def any_convolution(d):
    rank, groups, is_transposed = d.pick(1, 2, 2, 2, 3), d.pick(1, 1, 1, 2, 3, 8), d.chance(0.35)
    widths = (1, 2, 3, 4, 8, 10, *(16, 24, 32, 64) * d.is_large)
    given, made = (1, 1) if groups > 1 and d.chance(0.2) else (d.pick(*widths), d.pick(*widths))
    largest = {1: 33, 2: 7, 3: 3}[rank] if given == 1 else 5 - rank // 3
    taps, stride, dilation = (
        [d.pick(*each) for _ in range(rank)] for each in ((1, 2, 3, 3, largest), (1, 1, 2, 2, 3), (1, 1, 1, 2))
    )
    taps = [1] * rank if d.chance(0.15) else taps
    padding = [d.pick(0, n // 2, 1) if not is_transposed else d.pick(0, n // 2) for n in taps]
    least = [(n - 1) * step + 2 for n, step in zip(taps, dilation)]
    sides = [d.size((n, n + 4), (n, n + {1: 3000, 2: 90, 3: 20}[rank]), least=n) for n in least]
    x = _before(d, _image(d, d.size((1, 3), (1, 12), least=1), groups * given, sides), groups * given, rank)
    channels = (groups * given, made) if is_transposed else (groups * made, given)
    weights = d.weight(*channels, *taps, inner=" * ".join(map(str, [given, *taps])), layouts=WEIGHTS)
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    settings |= (
        {"output_padding": [d.rng.randrange(max(pair)) for pair in zip(stride, dilation)]} if is_transposed else {}
    )
    function = f"F.conv{'_transpose' * is_transposed}{rank}d"
    y = d.let(f"{function}({x}, {weights}, {d.pick(None, d.tensor(groups * made))}, **{settings})")
    return [_after(d, y, rank), _after(d, y, rank)]


def thin_convolution(d):
    """Its neighbouring results may share the tiles of their windows."""
    rank, groups, is_transposed = d.pick(1, 2, 2, 2, 3), d.pick(1, 1, 2), d.chance(0.5)
    given, made = d.pick(16, 16, 24, *(32, 64) * d.is_large), d.pick(8, 16, *(24, 32, 64) * d.is_large)
    taps = [d.pick(2, 3, 3, 3, *(4, 5) * (rank < 3)) for _ in range(rank)]
    stride = [d.pick(2, 2, 2, 3, 1) if is_transposed else d.pick(1, 1, 1, 2) for _ in range(rank)]
    lengths = [(14, 21), *[(6, 7)] * (rank - 1)]
    sides = [d.size(small, (small[0], 14 + {1: 3000, 2: 90, 3: 20}[rank]), least=small[0]) for small in lengths]
    x = _image(d, d.size((1, 2), (1, 12), least=1), groups * given, sides)
    channels = (groups * given, made) if is_transposed else (groups * made, given)
    weights = d.weight(*channels, *taps, inner=" * ".join(map(str, [given, *taps])), layouts=WEIGHTS)
    settings = {"stride": stride, "padding": [d.pick(0, n // 2, 1) for n in taps], "groups": groups}
    settings |= {"output_padding": [d.rng.randrange(n) for n in stride]} if is_transposed else {}
    y = d.let(f"F.conv{'_transpose' * is_transposed}{rank}d({x}, {weights}, {d.tensor(groups * made)}, **{settings})")
    return [d.let(f"F.avg_pool{rank}d({y}, 2)") if d.chance(0.3) else _after(d, y, rank)]


MOTIFS = {any_convolution: 10, thin_convolution: 3}
