"""Type promotion, integer and floating-point arithmetic."""

import torch

from tests.conformance.inputs import NAN, all_pairs, ints, randn, tensor_of, whole
from tests.conformance.registry import case


@case
def scalar_and_zero_dim_promotion(device):
    """Python scalars and 0-dim tensors promote only when they are of a higher category."""

    def fn(half, small, f64, i64):
        kept = half * f64, small + i64, small * 3, half + i64
        raised = small * 0.5, small + f64, small / i64, half * f64.reshape(1), (small > 0) + 2
        return kept, raised, small.clamp(min=0.5), torch.where(small > 0, small, 2.5)

    return fn, lambda: (
        whole(device, 40).half(),
        ints(device, -100, 100, 40, dtype=torch.int8),
        tensor_of(device, 0.25, torch.float64),
        tensor_of(device, 64, torch.int64),
    )


@case
def int_division_signs(device):
    """Floor division and remainder are given C's round-toward-zero meaning."""

    def fn(a, b):
        ramp = torch.arange(-64, 64, device=a.device)
        by_tensor = a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc")
        return by_tensor, a // -4, a % 8, ramp // 16, ramp % 16, (ramp - 3) // -5

    left, right = [-(2**31) + 1, -13, -12, -1, 0, 1, 12, 13, 2**31 - 1], [-6, -1, 1, 4, 7]
    return fn, lambda: all_pairs(device, left, right, torch.int32)


@case
def float_division_rounding(device):
    """floor(a / b) or an approximate divide lands on the wrong side of a whole number."""

    def fn(a, b, product, factor):
        exact = torch.div(product, factor, rounding_mode="trunc"), (product / factor).floor()
        return a // b, a % b, torch.fmod(a, b), exact

    def make_args():
        a, b = all_pairs(device, [2.0, 3.0, -7.0, 9.0, 4e9], [0.1, 0.3, -0.2, 0.6])
        factor = ints(device, 3, 200, 500, dtype=torch.float32)
        return a, b, factor * ints(device, 1, 90, 500, seed=1), factor

    return fn, make_args


@case
def narrow_int_wraparound(device):
    """Intermediates kept in a wider register never wrap as uint8, int8 and int32 do."""

    def fn(u, s, i):
        nine = torch.full((), 9, dtype=torch.uint8, device=u.device)
        unsigned = (u * 3).float(), (u - 200) > 100, (-u).sum(), (u + 130) // 2, u.float() + (-nine)
        return unsigned, s.abs().int(), (s * s).long(), (i * 70001).long()

    def make_args():
        ramp = torch.arange(256, device=device)
        return ramp.to(torch.uint8), (ramp - 128).to(torch.int8), (ramp * 1000).int()

    return fn, make_args


@case
def bool_arithmetic_and_reductions(device):
    """Bools are treated as wrapping or signed 1-bit integers."""

    def fn(p, q, x):
        pointwise = p + q, (p + q).int(), p > q, ~p, x.bool()
        reduced = p.sum(1), p.any(1), p.all(1), p.amax(0), p.sum(1, dtype=torch.bool)
        return pointwise, reduced, tuple(p.max(1)), tuple(p.min(1))

    def make_args():
        p = ints(device, 0, 2, 6, 37, dtype=torch.bool)
        p[0], p[1] = True, False
        q = ints(device, 0, 2, 6, 37, seed=1, dtype=torch.bool)
        return p, q, tensor_of(device, [0.0, -0.0, 0.25, 256.0, NAN])

    return fn, make_args


@case
def cast_round_trips(device):
    """An explicit narrowing cast followed by a widening one is optimised away."""

    def fn(x, huge):
        residues = x - x.bfloat16().float(), x - x.half().float()
        return residues, huge.half().float(), x.int().float(), x.bool().float()

    return fn, lambda: (randn(device, 333) * 50, tensor_of(device, [7e4, -1e6, 65504.0, 2049.0]))


@case
def half_precision_accumulators(device):
    """Reductions over fp16 or bf16 data accumulate in that type and stall or overflow."""

    def fn(b, h):
        return b.sum(), b.mean(), h.mean(), torch.linalg.vector_norm(h)

    return fn, lambda: (
        torch.ones(3000, dtype=torch.bfloat16, device=device),
        torch.full((1000,), 300.0, dtype=torch.float16, device=device),
    )


@case
def float64_constants(device):
    """Literals in a float64 kernel pass through float32."""

    def fn(x):
        nudged = (x * (1 + 2.0**-32) - x) * 2.0**32
        filled = (torch.full_like(x, 16777217.0) - 16777216.0) * x
        return nudged, filled, x * 3e120, (x * 1e-90) * 1e90, x.clamp(max=1 + 2.0**-30) > 1

    return fn, lambda: (whole(device, 50).double(),)
