"""Masks are dropped only with a proof, and grouped heads are shared only where that is the same."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from fusegen.capture.attention import simplify


def simplified(fn, dynamic=None):
    """`fn` with only this pass applied, and a list that receives the keywords of its attention calls."""
    calls = []

    def backend(graph, inputs):
        simplify.simplify_attention(graph.graph)
        nodes = (node for module in graph.modules() for node in module.graph.nodes)
        calls.extend(node.kwargs for node in nodes if node.target is F.scaled_dot_product_attention)
        return graph

    return torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic), calls


def kind(call):
    return "kept" if call.get("attn_mask") is not None else "causal" if call.get("is_causal") else "open"


def rows(n):
    return torch.arange(n)[:, None]


def lower(n):
    return torch.ones(n, n, dtype=torch.bool).tril()


def filled_in_place(n, x):
    mask = torch.full((n, n), torch.finfo(torch.float32).min)
    mask.masked_fill_(torch.arange(n) < (torch.arange(n) + 1).view(n, 1), 0)
    return mask[None, None]


def packed(positions):
    n = positions.shape[0]
    ids = (torch.diff(positions, prepend=positions[:1] - 1) != 1).cumsum(-1)
    return lower(n) & (ids[rows(n)] == ids[torch.arange(n)])


def written(write):
    def mask(n, x):
        result = lower(n)
        write(result, x)
        return result

    return mask


def view_of_overwritten(n, x):
    mask = torch.ones(n, n, dtype=torch.bool)
    view = mask[None]
    mask.triu_()
    return view


MASKS = {
    "comparison": ("causal", lambda n, x: torch.arange(n) <= rows(n)),
    "tril": ("causal", lambda n, x: lower(n)),
    "not_triu": ("causal", lambda n, x: ~x.new_ones(n, n, dtype=torch.bool).triu(1)),
    "transposed": ("causal", lambda n, x: torch.ones(n, n).triu().bool().t()),
    "additive": ("causal", lambda n, x: torch.full((n, n), float("-inf")).triu(1)),
    "where": ("causal", lambda n, x: torch.where(lower(n), torch.tensor(0.0), torch.finfo(torch.float32).min)),
    "scaled": ("causal", lambda n, x: (1.0 - lower(n).float()) * torch.finfo(torch.float32).min),
    "filled_in_place": ("causal", filled_in_place),
    "one_sequence": ("causal", lambda n, x: packed(torch.arange(n) + 3)),
    "corner": ("causal", lambda n, x: lower(64)[:n, :n]),
    "ones": ("open", lambda n, x: (rows(n) >= 0).expand(2, 1, n, n)),
    "zeros": ("open", lambda n, x: torch.zeros(1, n)),
    "in_range": ("open", lambda n, x: torch.arange(n)[None] < n),
    "window": ("kept", lambda n, x: lower(n) & (rows(n) - torch.arange(n) < 3)),
    "shifted": ("kept", lambda n, x: torch.arange(n) <= rows(n) + 1),
    "upper": ("kept", lambda n, x: lower(n).t()),
    "per_batch": ("kept", lambda n, x: torch.arange(n) <= rows(n) + torch.arange(2).view(2, 1, 1, 1)),
    "padding": ("kept", lambda n, x: lower(n) & (x[:, :1, None, :, 0] > -1)),
    "mild_penalty": ("kept", lambda n, x: torch.full((n, n), -3.0).triu(1)),
    "float_ones": ("kept", lambda n, x: lower(n).float()),
    "many_sequences": ("kept", lambda n, x: packed(torch.arange(n) * 2)),
    "overflow": ("kept", lambda n, x: torch.arange(n) * 2**62 <= rows(n) * 2**62),
    "overflow_by_a_size": ("kept", lambda n, x: torch.arange(n)[None] * n * 2**30 * 2**30 >= 0),
    "narrow_integers": ("kept", lambda n, x: (torch.arange(n) * 99).to(torch.int8) <= (rows(n) * 99).to(torch.int8)),
    "assigned": ("kept", written(lambda mask, x: mask.__setitem__((0, 1), True))),
    "view_written": ("kept", written(lambda mask, x: mask[0].fill_(True))),
    "input_written": ("kept", written(lambda mask, x: mask.logical_or_(x[0, 0, :, 0] > 0))),
    "out_argument": ("kept", written(lambda mask, x: torch.gt(x[0, 0, :, 0], -9, out=mask[0]))),
    "view_of_overwritten": ("kept", view_of_overwritten),
}


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("name", MASKS)
def test_mask(name, dynamic):
    expected, mask = MASKS[name]

    def fn(x):
        return F.scaled_dot_product_attention(x, x, x, mask(x.shape[2], x))

    compiled, calls = simplified(fn, dynamic)
    for length in (6, 11) if dynamic else (6,):
        x = torch.randn(2, 3, length, 8)
        torch.testing.assert_close(compiled(x), fn(x))
    assert [kind(call) for call in calls] == [expected]


def test_a_window_that_covers_only_the_example_stays():
    def fn(x):
        n = x.shape[2]
        return F.scaled_dot_product_attention(x, x, x, lower(n) & (rows(n) - torch.arange(n) < 8))

    compiled, calls = simplified(fn, dynamic=True)
    for length in (5, 20):
        x = torch.randn(2, 3, length, 4)
        torch.testing.assert_close(compiled(x), fn(x))
    assert [kind(call) for call in calls] == ["kept"]


@pytest.mark.parametrize("queries, expected", [(1, "open"), (3, "kept")])
def test_queries_that_follow_a_cache(queries, expected):
    def fn(q, k):
        n, m = q.shape[2], k.shape[2]
        return F.scaled_dot_product_attention(q, k, k, torch.arange(m) <= rows(n) + (m - n))

    compiled, calls = simplified(fn, dynamic=True)
    q, k = torch.randn(2, 4, queries, 8), torch.randn(2, 4, 9, 8)
    torch.testing.assert_close(compiled(q, k), fn(q, k))
    assert [kind(call) for call in calls] == [expected]


def test_a_mask_is_judged_as_it_stands_at_each_call():
    def fn(x):
        mask = torch.ones(6, 6, dtype=torch.bool)
        x = F.scaled_dot_product_attention(x, x, x, mask)
        mask.tril_()
        x = checkpoint(lambda x: F.scaled_dot_product_attention(x, x, x, mask.clone()), x, use_reentrant=False)
        mask[0] = True
        return F.scaled_dot_product_attention(x, x, x, mask)

    compiled, calls = simplified(fn)
    x = torch.randn(2, 3, 6, 8)
    torch.testing.assert_close(compiled(x), fn(x))
    assert [kind(call) for call in calls] == ["open", "kept", "causal"]  # the region's call comes last


def test_inference_mode():
    compiled, calls = simplified(lambda x: F.scaled_dot_product_attention(x, x, x, packed(torch.arange(6))))
    with torch.inference_mode():
        compiled(torch.randn(2, 3, 6, 8))
    assert [kind(call) for call in calls] == ["causal"]


def expanded(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 3, length, width).reshape(batch, heads * 3, length, width)


REPEATS = {
    "expanded": (True, expanded),
    "interleaved": (True, lambda x: x.repeat_interleave(3, dim=1)),
    "tiled": (False, lambda x: x.repeat(1, 3, 1, 1)),
    "expanded_in_front": (False, lambda x: x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2)),
    "changed_afterwards": (False, lambda x: expanded(x).add_(torch.arange(6).view(6, 1, 1))),
}


@pytest.mark.parametrize("name", REPEATS)
def test_grouped_heads(name, monkeypatch):
    is_shared, repeat = REPEATS[name]
    monkeypatch.setattr(simplify, "_has_grouped_kernel", lambda *_: True)

    def fn(q, k, v):
        mask = lower(5)
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask).square().sum()

    compiled, calls = simplified(fn)
    args = [torch.randn(2, heads, 5, 8, dtype=torch.float64, requires_grad=True) for heads in (6, 2, 2)]
    torch.testing.assert_close(torch.autograd.grad(compiled(*args), args), torch.autograd.grad(fn(*args), args))
    assert [call.get("enable_gqa", False) for call in calls] == [is_shared]


@pytest.mark.parametrize(
    "device, dtype, width, expected",
    [
        ("cuda", torch.bfloat16, 64, True),
        ("cuda", torch.float32, 64, False),
        ("cuda", torch.float16, 512, False),
        ("cpu", torch.bfloat16, 64, False),
    ],
)
def test_heads_are_shared_only_for_a_fused_kernel(device, dtype, width, expected):
    with FakeTensorMode():
        q, k = (torch.empty(2, heads, 16, width, device=device, dtype=dtype) for heads in (6, 2))
    assert simplify._has_grouped_kernel(q, k, k, True) is expected


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family, expected", [("GPT2", "causal"), ("Llama", "causal"), ("Bert", "open")])
def test_transformers(family, expected, dynamic, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(simplify, "_has_grouped_kernel", lambda *_: True)
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = getattr(transformers, f"{family}Config")(num_key_value_heads=2, use_cache=False, **sizes)
    model = getattr(transformers, f"{family}Model")(config).eval()
    compiled, calls = simplified(lambda ids: model(ids).last_hidden_state, dynamic)
    ids = torch.randint(99, (3, 7))
    # The whole backend makes Dynamo trace again with the attention's scale as a constant. This pass alone does not.
    with torch.no_grad(), torch._dynamo.config.patch(specialize_float=True):
        torch.testing.assert_close(compiled(ids), model(ids).last_hidden_state)
    assert {(kind(call), call.get("enable_gqa", False)) for call in calls} == {(expected, family == "Llama")}
