"""Programs that resemble attention, or use it in a way that its kernels must not overlook."""

import math

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import fusegen
from tests.attention.namesakes import namesakes
from tests.products.checks import BF16, assert_accurate, randn, strategies

FORCED = {"attention": "generated", "target": "tiny"}
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def heads(device, length=32, dtype=torch.float32, grad=True):
    return [randn(device, 1, 2, length, 16, dtype=dtype, grad=grad) for _ in range(3)]


def weights_of(q, k):
    return (q @ k.mT / 4).softmax(-1)


def cast_without_gradient(q, k, v):
    weights = weights_of(q, k).double().float()
    with torch.no_grad():
        weights = weights.to(v.dtype, copy=True)
    return weights @ v + q + k


def softmax_without_gradient(q, k, v):
    scores = q @ k.mT
    with torch.no_grad():
        weights = scores.softmax(-1)
    return weights @ v + q + k


def two_hops(q, k, v):
    weights = weights_of(q, k)
    return (weights @ weights)[..., :16] + v


def masked(q, k, v):
    mask = torch.ones(32, 32, dtype=torch.bool, device=q.device).tril().expand(1, 2, 32, 32)
    return torch.masked.softmax(q @ k.mT / 4, -1, mask=mask) @ v


LOOKALIKES = {
    "masked_softmax": masked,
    "custom_softmax": lambda q, k, v: namesakes.softmax(q @ k.mT, -1, 4.0) @ v,
    "custom_first_product": lambda q, k, v: namesakes.matmul(q, k.mT).tanh().softmax(-1) @ v,
    "custom_second_product": lambda q, k, v: namesakes.matmul(weights_of(q, k), v),
    "custom_dropout": lambda q, k, v: namesakes.dropout(weights_of(q, k), 0.5, False) @ v,
    "weights_times_themselves": two_hops,
    "cast_without_gradient": cast_without_gradient,
    "softmax_without_gradient": softmax_without_gradient,
    "dropout_that_is_off": lambda q, k, v: torch.dropout(weights_of(q, k), 0.5, train=False) @ v,
}


def results_and_gradients(fn, args):
    result = fn(*args)
    return result, torch.autograd.grad(result.sin().sum(), args)


@pytest.mark.parametrize("fn", LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_lookalike_keeps_its_meaning(fn, device):
    args, compiled = heads(device), torch.compile(fn, backend="fusegen", options=FORCED)
    torch.testing.assert_close(results_and_gradients(compiled, args), results_and_gradients(fn, args), **TOLERANCE)


def value_overwritten(q, k, v):
    value = v * 2
    return weights_of(q.detach(), k.detach()) @ value + value.add_(q * k)


def query_overwritten(q, k, v):
    query = q * 2
    return weights_of(query, k.detach()) @ v + query.mul_(3) + k


OVERWRITES = {
    "result": lambda q, k, v: (weights_of(q, k) @ v).add_(q),
    "narrower_result": lambda q, k, v: F.scaled_dot_product_attention(q[0], k[0], v[0, ..., :8]).relu_(),
    "value": value_overwritten,
    "query": query_overwritten,
}


@pytest.mark.parametrize("fn", OVERWRITES.values(), ids=OVERWRITES)
def test_what_eagers_gradient_does_not_need_may_be_overwritten(fn):
    args = heads("cpu")
    report = fusegen.explain(fn, options=FORCED)(*args)
    assert "attention" in strategies(report)
    got = report.result, torch.autograd.grad(report.result.sin().sum(), args)
    torch.testing.assert_close(got, results_and_gradients(fn, args), **TOLERANCE)


@pytest.mark.parametrize(("factor", "size", "grad_size"), [(1e-3, 1.0, 3e4), (1e3, 0.03, 3e-7)])
def test_a_constant_in_the_score_function_stays_inside_float16s_rounding(factor, size, grad_size, device):
    def fn(q, k, v):
        return flex_attention(q, k, v, lambda score, *_: score * factor)

    q, k, v = heads(device, dtype=torch.float16, grad=False)
    args, grad = [(q * size).requires_grad_(), k * size, v * 30 * size], (v.clamp(-1, 1).float() * grad_size).half()
    (got,) = torch.autograd.grad(torch.compile(fn, backend="fusegen", options=FORCED)(*args), args[0], grad)
    q, k, v = (arg.detach().double().requires_grad_() for arg in args)
    (want,) = torch.autograd.grad(weights_of(q * factor, k) @ v, q, grad.double())
    assert (got - want).norm() < 0.03 * want.norm()


def test_weights_that_are_rounded_on_the_way_are_not_merged(device):
    report = fusegen.explain(lambda q, k, v: weights_of(q, k).bfloat16().float() @ v, options=FORCED)
    assert "attention" not in strategies(report(*heads(device, grad=False)))


def test_unlike_dtypes_are_refused_as_in_eager(device):
    q, k, v = heads(device, dtype=BF16, grad=False)
    with pytest.raises(RuntimeError):
        torch.compile(lambda: weights_of(q, k).float() @ v, backend="fusegen", options=FORCED)()


def tangent_of(fn, q, *others):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(q, q.cos()), *others)).tangent


def attention_and_cumprod(q, k, v):
    return weights_of(q, k) @ v + (q * k).tanh().cumprod(-1)


def test_a_call_with_tangents_runs_the_graph_as_it_was_written(device):
    (q, _, _), (_, k, v) = heads(device, grad=False), heads(device)
    compiled = torch.compile(attention_and_cumprod, backend="fusegen", options=FORCED)
    compiled(q, k, v)
    with pytest.warns(UserWarning, match="in eager"):
        torch.testing.assert_close(tangent_of(compiled, q, k, v), tangent_of(attention_and_cumprod, q, k, v))


def test_tangents_that_are_made_inside_the_function(device):
    args = attention_and_cumprod, *heads(device, grad=False)
    got = torch.compile(tangent_of, backend="fusegen", options=FORCED)(*args)
    torch.testing.assert_close(got, tangent_of(*args), **TOLERANCE)


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("backend", ["AUTO", "FLASH"])
def test_the_log_sum_alone(backend, rows, device):
    def fn(q, k, v):
        return flex_attention(q, k, v, return_aux=AuxRequest(lse=True), kernel_options={"BACKEND": backend})[1].lse

    q, k, v = heads(device, 300)
    q = q[:, :, :rows]
    got, want = torch.compile(fn, backend="fusegen", options=FORCED)(q, k, v), (q @ k.mT / 4).logsumexp(-1)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), (q, k))) for y in (got, want)), **TOLERANCE)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(fn, backend="fusegen", options={"target": "sm_90"})(q, k, v), want)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 300])
def test_the_largest_score_alone(rows):
    def fn(q, k, v):
        return flex_attention(q, k, v, return_aux=AuxRequest(max_scores=True))[1].max_scores

    q, k, v = heads("cuda", 300, grad=False)
    q = q[:, :, :rows]
    torch.testing.assert_close(torch.compile(fn, backend="fusegen")(q, k, v), (q @ k.mT / 4).amax(-1))


LOOKUPS = {
    "column": lambda table, one, h, i, j: table[i, 0] - table[j, -1],
    "row": lambda table, one, h, i, j: table.T[1, j] + table.T[h, i],
    "head_last": lambda table, one, h, i, j: table[j, h],
    "captured_index": lambda table, one, h, i, j: table[j, one] - table[one, one],
    "chained": lambda table, one, h, i, j: table[j][0] + table[i][h],
}


@pytest.mark.parametrize("options", [FORCED, {"cpu_target": "cpp"}], ids=["tiny", "cpp"])
@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_ways_to_read_a_table(lookup, options, device):
    (q, k, v), table, one = heads(device), torch.randn(32, 2, device=device), torch.tensor(1, device=device)
    points = ((h, i, j) for h in range(2) for i in range(32) for j in range(32))
    bias = torch.stack([lookup(table, one, *point) for point in points]).view(2, 32, 32)
    compiled = torch.compile(flex_attention, backend="fusegen", options=options)
    got = compiled(q, k, v, lambda s, b, h, i, j: s + lookup(table, one, h, i, j))
    torch.testing.assert_close(got, (q @ k.mT / 4 + bias).softmax(-1) @ v, **TOLERANCE)


def test_a_mask_function_reads_a_column_of_a_table(device):
    args, spans = heads(device, grad=False), torch.randint(1, 32, (32, 2), device=device)
    blocks = create_block_mask(lambda b, h, i, j: (j >= spans[i, 0]) | (j < spans[i, 1]), None, None, 32, 32, device)
    j = torch.arange(32, device=device)
    want = F.scaled_dot_product_attention(*args, (j >= spans[:, :1]) | (j < spans[:, 1:]))
    got = torch.compile(flex_attention, backend="fusegen", options=FORCED)(*args, block_mask=blocks)
    torch.testing.assert_close(got, want, **TOLERANCE)


@pytest.mark.parametrize("rows", [2, 32])
@pytest.mark.parametrize("shapes", [((1, 64, 16), (4, 1, 16)), ((4, 1, 16), (1, 64, 16)), ((1, 64, 1), (1, 1, 1))])
def test_keys_and_values_that_are_broadcast(shapes, rows, device):
    def fn(q, k, v):
        k, v = (tensor.expand(1, 4, 64, 16) for tensor in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask)

    mask = torch.rand(rows, 64, device=device) > 0.3
    args = [randn(device, *shape, dtype=torch.float32) for shape in ((1, 4, rows, 16), *shapes)]
    report = fusegen.explain(fn, options=FORCED)(*args)
    assert "attention" in strategies(report)
    torch.testing.assert_close(report.result, fn(*args), **TOLERANCE)


@pytest.mark.parametrize("scale", [0.3, -0.3, 0.0])
def test_huge_scores_pick_one_key(scale, device):
    def fn(q, k, v):
        if torch.compiler.is_compiling():
            return F.scaled_dot_product_attention(q * 2**17, k * 2**17, v, mask, scale=scale)
        return ((q * 2**17).float() @ (k * 2**17).float().mT * scale).softmax(-1).to(v.dtype) @ v

    (q, k, _), (_, _, v) = heads(device, 64, BF16, grad=False), heads(device, 64, BF16)
    q, k = (q * 8).round(), (k * 8).round()  # so that a score is the same in any order of its sum
    mask = torch.ones(1, 64, dtype=torch.bool, device=device)
    assert "attention" in strategies(assert_accurate(fn, q, k, v, times=4, attention="generated"))


def test_a_score_function_that_gives_minus_infinity_everywhere(device):
    compiled = torch.compile(flex_attention, backend="fusegen", options=FORCED)
    got = compiled(*heads(device, grad=False), lambda s, b, h, i, j: torch.full_like(s, -math.inf))
    assert not got.any()


def test_an_einsum_over_one_key_takes_mixed_dtypes(device):
    def fn(q, k, v):
        return torch.einsum("bij,bjd->bid", torch.einsum("bid,bjd->bij", q, k).softmax(-1), v)

    args = *(torch.randn(2, n, 8, device=device) for n in (4, 1)), randn(device, 2, 1, 8)
    torch.testing.assert_close(torch.compile(fn, backend="fusegen")(*args), fn(*args))


EINSUMS = {
    "first": ("bhid,bhjd->bhij", None, True),
    "both": ("...id,...jd->...ij", "bhij,bhjd->bhid", True),
    "heads inside the result": ("bhid,bhjd->bhij", "b h i j, b h j d -> b i h d", True),
    "keys first": ("bhjd,bhid->bhij", "bhij,bhjd->bhid", True),
    "summed over the heads": ("bhid,bhjd->bij", "bij,bhjd->bhid", False),
    "over the queries": ("bhid,bhjd->bhij", "bhij,bhid->bhjd", False),
    "a diagonal": ("bhid,bhjd->bhij", "bhii,bhid->bhid", False),
}


@pytest.mark.parametrize(("first", "second", "is_attention"), EINSUMS.values(), ids=EINSUMS)
def test_attention_written_with_einsum(first, second, is_attention, device):
    def fn(q, k, v, bias):
        weights = (torch.einsum(first, q, k) / 4 + bias).softmax(-1)
        return torch.einsum(second, weights, v) if second else weights @ v

    report = assert_accurate(fn, *heads(device, dtype=BF16), randn(device, 32, 32, grad=True), **FORCED)
    assert ("attention" in strategies(report)) == is_attention
