"""Attention in its three spellings, and programs that come close to the written-out one."""

import torch

ALIGNED_LAYOUTS = (None, None, "heads_inside", "heads_inside", "padded")
ZERO = "torch.zeros((), dtype=WORK, device=DEVICE)"


class _Heads:
    def __init__(self, d, is_square=False, is_wild=True):
        self.layouts = ALIGNED_LAYOUTS + ("transposed", "offset") * is_wild
        self.d, self.batch, self.groups, kv_heads = d, d.pick(1, 2), d.pick(1, 1, 2, 4 * d.is_large or 1), d.pick(1, 2)
        self.heads, self.cols = kv_heads * self.groups, d.size((16, 70), (16, 1500), least=16)
        self.is_decoding = not is_square and d.chance(0.25)
        if not self.is_decoding and d.chance(0.15):  # long enough for a table of a mask's holes, if it is dynamic
            self.groups, self.heads, d.dynamic = 1, kv_heads, d.dynamic or not d.is_large
            self.rows = self.cols = d.size((130, 300), (2048, 2600), least=16)
        elif self.is_decoding:
            d.trains, self.rows, self.cols = False, d.pick(1, 1, 3), d.size((40, 500), (300, 9000), least=16)
        else:
            self.rows = self.cols if is_square or d.chance(0.6) else d.size((16, 70), (16, 1500), least=16)
        widths = (16, 24, 32, 64, 64, 80, 128, 128, 256, 320) if d.is_large else (16, 16, 24)
        self.width = d.pick(*widths)
        self.value_width = self.width if d.chance(0.8) else d.pick(*widths)
        self.q = d.tensor(self.batch, self.heads, self.rows, self.width, layouts=self.layouts)
        self.k, self.v = (self._keys(kv_heads, width) for width in (self.width, self.value_width))
        self.shape = self.batch, self.heads, self.rows, self.value_width

    def _keys(self, heads, width):
        shape = [self.batch, heads, self.cols, width]
        if self.is_decoding and self.d.chance(0.5):
            return self._cache(heads, width)
        if self.d.chance(0.9):
            return self.d.tensor(*shape, layouts=self.layouts)
        broadcast = self.d.pick(0, 1, 1 if self.d.trains else 2)  # with equal keys, a gradient is only rounding error
        own = self.d.tensor(*(1 if n == broadcast else size for n, size in enumerate(shape)), layouts=self.layouts)
        return self.d.let(f"{own}.expand({self.d.shape(*shape)})")

    def _cache(self, heads, width):
        d, way, page = self.d, self.d.pick("pages", "int8", "joined"), self.d.pick(4, 16, 64)
        if way == "joined":
            old, new = (d.tensor(self.batch, heads, rows, width) for rows in (f"{self.cols} - 2", 2))
            return d.let(f"torch.cat([{old}, {new}], 2)")
        pool, table = d.tensor(9, page, heads, width), d.indices(9, self.batch, f"{self.cols} // {page} + 1")
        pages = f"{pool}[{table}]"
        if way == "int8":
            whole = d.given(f"torch.randint(-99, 99, {d.shape(9, page, heads, width)}, dtype=torch.int8)")
            pages = f"({whole}[{table}].to(WORK) * {d.tensor(9, page, heads, 1, scale=0.02)}[{table}])"
        return d.let(f"{pages}.flatten(1, 2).transpose(1, 2)[:, :, : {self.cols}]")

    def repeated(self):
        """The keys and values, with a head for each of the queries'."""
        forms = "{0}.repeat_interleave({1}, 1)", "{0}[:, :, None].expand(-1, -1, {1}, -1, -1).flatten(1, 2)"
        return [
            self.d.let(self.d.pick(*forms).format(x, self.groups)) if self.groups > 1 else x for x in (self.k, self.v)
        ]

    def condition(self):
        """Of b, h, i and j."""
        d, longest = self.d, f"max({self.rows}, {self.cols})"
        window, lengths = d.pick(3, 40, 200), d.given(f"torch.randint(1, {self.cols} + 1, [{self.batch}])")
        documents, spans = d.given(f"torch.randint(4, [{longest}]).sort().values"), d.indices(self.cols, self.rows, 2)
        conditions = (
            *("(j <= i)", f"(j <= i + {self.cols} - {self.rows})", f"((i - j).abs() < {window} + h)"),
            *(f"(j < {lengths}[b])", f"(j >= {lengths}[b] // 2)", f"({documents}[i] == {documents}[j])"),
            *(f"((j <= i) & (i - j < {window}) | (j < 4))", "((i + j) % 3 != 0)", "(i // 16 >= j // 16)"),
            "((i // 128 + j // 64) % 3 != 1)",
            *(f"(j >= {spans}[i, 0])", f"{d.given(f'torch.rand({self.rows}, {self.cols}) < 0.8')}[i, j]"),
        )
        return " & ".join(d.rng.sample(conditions, d.pick(1, 1, 2)))

    def mask(self):
        """As a tensor."""
        return self.d.let(
            f"(lambda b, h, i, j: ({self.condition()}) & (b + h + i + j >= 0))(*grid({self.q}, {self.k}))"
        )

    def bias(self):
        shape = (self.batch, self.heads, self.rows, self.cols)
        return self.d.tensor(
            *(size if self.d.chance(0.6) else 1 for size in shape[:-1]), self.cols, layouts=self.layouts
        )

    def with_unwritten_keys(self):
        """The values, and often the keys, with NaN wherever the mask, which comes last, is false."""
        d = self.d
        is_real = d.given(f"torch.arange({self.cols}) % {d.pick(7, 100, 10000)} < {d.pick(5, 15, 60)}")
        k, v = (f"{x}.masked_fill(~{is_real}[:, None], math.nan)" for x in (self.k, self.v))
        return d.let(k) if d.chance(0.6) else self.k, d.let(v), is_real


def scaled_dot_product(d):
    """The library's kernels fault or give NaN on unaligned tensors, negative scales and unwritten keys. So those go
    only to attention that is generated, and then a plain form of it is the reference."""
    way = d.pick("mask", "mask", "mask", "added", "bias", "both", "provable", "none")
    is_wild = way not in ("provable", "none") and d.dtype is not torch.float32 and d.chance(0.6)
    a, scale = _Heads(d, is_wild=is_wild), d.pick(None, None, 0.2, -0.1 if is_wild else 0.1)
    allowed, bias = (
        a.mask() if way in ("mask", "added", "both") else None,
        a.bias() if way in ("bias", "both") else None,
    )
    if is_wild and allowed and d.chance(0.4):
        a.k, a.v, is_real = a.with_unwritten_keys()
        allowed = d.let(f"{is_real} & {allowed}")
    causal = f"torch.ones({a.rows}, {a.cols}, dtype=torch.bool, device=DEVICE).tril({d.pick(0, 0, 1)})"
    added = f"torch.where({allowed}, {bias or 0}, -math.inf).to(WORK)"
    mask = {"mask": allowed, "added": added, "bias": bias, "both": added, "provable": causal, "none": None}[way]
    k, v = (a.k, a.v) if d.chance(0.3) else a.repeated()
    code = f"F.scaled_dot_product_attention({a.q}, {k}, {v}, {mask}, scale={scale}, enable_gqa={k == a.k})"
    plain = f"dense_attention({a.q}, {k}, {v}, {allowed}, lambda s, *_: s + {bias or 0}, {scale})[0]"
    return [(d.let(code, plain if is_wild else None), a.shape)]


def _near_miss(d, scores, mask, v):
    """The weights, the product that takes them, and anything else that is returned."""
    weights, product = f"{scores}.softmax(-1)", f"{{}} @ {v}"
    misses = (
        (f"torch.masked.softmax({scores}, -1, mask={mask}.expand({scores}.shape))", product),
        (f"namesakes.softmax({scores}, -1, 4.0)", product),
        (f"namesakes.dropout({weights}, 0.5, False)", product),
        (weights, f"namesakes.matmul({{}}, {v})"),
        (weights, f"({{0}} @ {{0}}) @ {v}"),
        (f"{scores}.softmax(-2)", product),
        (f"{scores}.log_softmax(-1).exp()", product),
        (f"{weights}.detach()", product),
        (f"without_gradient({scores}.to(WIDE).softmax(-1), WORK)", product),
        (f"{weights}.mT", product),
        (f"{weights} * 2", product),
    )
    return d.pick(*misses)


def written_out(d):
    is_near_miss = d.chance(0.5)
    a = _Heads(d, is_square=is_near_miss)
    (k, v), mask = a.repeated(), d.let(f"{a.mask()} | (grid({a.q}, {a.k})[3] == 0)")  # an empty row would be NaN
    raw = d.pick(*[f"{a.q} @ {k}.mT"] * 3, f"torch.einsum('bhid,bhjd->bhij', {a.q}, {k})")
    scores = first = d.let(f"{raw} * {a.width**-0.5:.3f}")
    changes = (
        "{}.masked_fill(~{mask}, -math.inf)",
        "torch.where({mask}, {}, torch.finfo(WORK).min / 2)",
        "({} / 4).tanh() * 4",
    )
    for change in d.rng.sample([*changes[is_near_miss * 2 :], f"{{}} + {a.bias()}"], d.pick(0, 1, 2))[::-1]:
        scores = d.let(change.format(scores, mask=mask))
    forms = f"{scores}.softmax(-1)", f"F.dropout(F.softmax({scores}, -1, dtype=WIDE).to(WORK), 0.1, training=False)"
    joined = f"torch.cat([{scores}, {d.tensor(a.heads, 1, 1)}.expand(*{scores}.shape[:-1], 1)], -1)"
    stabilised = f"(lambda z: z - z.max(-1, keepdim=True).values)({joined}).softmax(-1)"
    forms = (*forms, f"{joined}.softmax(-1)[..., :-1]", f"{stabilised}[..., {d.pick(':-1', ':-1', '1:')}]")
    weights, product = _near_miss(d, scores, mask, v) if is_near_miss else (d.pick(*forms), f"{{}} @ {v}")
    result = d.let(product.format(weights := d.let(weights)))
    return [(result, a.shape), *[d.pick(first, weights)] * d.chance(0.15)]


def flex(d):
    a, score_mod, blocks = _Heads(d), None, None
    k, v, condition = a.k, a.v, a.condition()
    if d.chance(0.25):
        k, v, is_real = a.with_unwritten_keys()
        condition = f"{condition} & {is_real}[j]"
        blocks = f"create_block_mask(lambda b, h, i, j: {condition}, {a.batch}, {a.heads}, {a.rows}, {a.cols}, DEVICE)"
    elif d.chance(0.8):
        block, sizes = d.pick(16, 32, 64, 128), f"{a.batch}, {a.heads}, {a.rows}, {a.cols}"
        blocks = d.pick(
            f"create_block_mask(lambda b, h, i, j: {condition}, {sizes}, DEVICE, {block})",
            f"random_lists({sizes}, {block}, lambda b, h, i, j: {condition})",
        )
    if d.chance(0.6):
        slopes, bias = d.tensor(a.heads, scale=0.1, layouts=[None]), d.tensor(a.rows, a.cols, layouts=[None])
        forms = (
            "(s / 2).tanh() * 2",
            f"s + {slopes}[h] * (j - i) / 16",
            f"s + {bias}[i, j]",
            f"s + {bias}[1, (i - j).abs() % {a.cols}]",
            f"s * {slopes}[h] + {bias}[0, j]",
        )
        score_mod = f"lambda s, b, h, i, j: {d.pick(*forms)}"
    blocks = blocks and d.given(blocks)
    found = d.let(
        f"flex({a.q}, {k}, {v}, {score_mod}, {blocks})",
        f"dense_attention({a.q}, {k}, {v}, allowed_by({blocks}, {a.q}, {k}), {score_mod})",
    )
    statistics = [d.let(f"{found}[{n}].clamp(min=-100)") for n in ((1,) if d.device == "cpu" else (1, 2))]
    return [(d.let(f"{found}[0]"), a.shape), *statistics]


def _with_bias(d, a, q, k, v, bias):
    """The library's gradients are wrong in a row that has only the lowest number, so a plain form is the reference."""
    plain = f"({q}.to(WIDE) @ {k}.to(WIDE).mT * 0.2 + {bias}).softmax(-1) @ {v}.to(WIDE)"
    if d.dtype is not torch.float32 and d.chance(0.5):
        return d.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {bias}, scale=0.2)", f"({plain}).to(WORK)")
    return d.let(f"({q} @ {k}.mT * 0.2 + {bias}).softmax(-1) @ {v}")


def finite_mask(d):
    """Some rows keep no key, and some masks are too weak or are undone."""
    a, lows = _Heads(d, is_wild=False), ["torch.finfo(WORK).min"] * 3 + ["-1e4", "-20.0"]
    (k, v), keep, low = a.repeated(), a.mask(), d.pick(*lows, *["-1e9"] * (d.dtype is not torch.float16))
    if d.chance(0.3):
        keep = d.given(f"(torch.rand({a.batch}, 1, {d.pick(1, a.rows)}, {a.cols}) < {d.pick(0.02, 0.7)}).long()")
    mask = d.let(d.pick(f"torch.where({keep}.bool(), {ZERO}, {low})", f"(1 - {keep}.to(WORK)) * {low}"))
    if d.chance(0.5):
        return [(_with_bias(d, a, a.q, k, v, d.let(f"{mask} + {a.bias()}") if d.chance(0.3) else mask), a.shape)]
    scores = d.let(f"{a.q} @ {k}.mT * 0.2")
    forms = (
        *[f"{scores}.masked_fill(~{keep}.bool(), {low})"] * 2,
        f"({scores} + {a.bias()}).masked_fill(~{keep}.bool(), {low})",
        f"({scores} / 4).tanh() * 4 + {mask}",
        f"({scores} + {mask} / 2) / 2",
        f"({scores} + {mask}).clamp(min=-3)",
        f"{scores} + ({mask} - {mask})",
    )
    return [(d.let(f"({d.pick(*forms)}).softmax(-1) @ {v}"), a.shape)]


def relative_bias(d):
    """Layers share a bias that is looked up by the distance, or by something else."""
    a = _Heads(d, is_wild=False)
    (k, v), table = a.repeated(), d.tensor(16, a.heads, dtype=d.pick("WORK", "WIDE"))
    i, j = (f"torch.arange({x}.shape[2], device=DEVICE)" for x in (a.q, k))
    forms = "{j} - {i}", "{j} - {i}", "{i} + 5 - {j}", "2 * {j} - 2 * {i}", "{j} + {i} - 30", "{j} // 2 - {i} // 2"
    distance = d.let(d.pick(*forms).format(i=f"{i}[:, None]", j=f"{j}[None]"))
    buckets = f"({distance} > 0) * 8 + ({distance}.abs() + 1.5).log2().long().clamp(max=7)"
    ids = d.let(d.pick(buckets, buckets, f"{distance}.clamp(-8, 7) + 8", f"({distance} % 16 + {j}) % 16"))
    bias = d.let(d.pick(f"F.embedding({ids}, {table}).permute(2, 0, 1)[None]", f"{table}.T[:, {ids}]") + ".to(WORK)")
    keep, low = d.let(f"{a.mask()} | (grid({a.q}, {a.k})[3] == 0)"), d.pick("-math.inf", "torch.finfo(WORK).min")
    bias = d.let(d.pick(bias, f"torch.where({keep}, {bias}, {low})", f"{bias} + torch.where({keep}, {ZERO}, {low})"))
    queries = a.q, d.let(f"{a.q}.sin()"), d.let(f"{a.q}.cos()")
    return [(d.let(" + ".join(_with_bias(d, a, q, k, v, bias) for q in queries[: d.pick(1, 2, 3)])), a.shape)]


def int8_cache(d):
    """Its keys, its values or both are quantised, with a scale for each key, each feature or each half of a key."""
    d.trains, d.dynamic = False, d.dynamic and d.chance(0.5)
    groups, width, length = d.pick(1, 4), d.pick(16, 18, 20, 40, 64), d.size((40, 500), (300, 9000), least=16)
    shape = 2, 2, length, width

    def quantised():
        start, count = d.pick(0, 0, 1), d.pick(1, 1, 2)
        memory = f"torch.randint(-128, 128, [{start} + 4 * {length} * {width}], dtype=torch.int8)"
        whole = d.given(f"{memory}[{start}:].view({d.shape(*shape)})")
        scale = d.tensor(2, 2, *d.pick(*[(length, count, 1)] * 3, (1, 1, width)), scale=0.01)
        return d.let(f"({whole}.to(WORK).unflatten(3, ({scale}.shape[3], -1)) * {scale}).flatten(3)")

    k, v = (
        quantised() if is_quantised else d.tensor(*shape) for is_quantised in d.pick((1, 1), (1, 1), (1, 0), (0, 1))
    )
    q, lengths = d.tensor(2, 2 * groups, d.pick(1, 1, 3), width), d.given(f"torch.randint(1, {length}, [2, 1, 1, 1])")
    mask = d.let(f"torch.arange({k}.shape[2], device=DEVICE) < {lengths}")
    code = f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask}, enable_gqa=True)"
    return [d.let(code, f"dense_attention({q}, {k}, {v}, {mask})[0]")]


MOTIFS = {scaled_dot_product: 1, written_out: 1, flex: 1, finite_mask: 1, relative_bias: 1, int8_cache: 0.5}
