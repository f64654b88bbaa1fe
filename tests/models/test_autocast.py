"""Unchanged transformers models with attention dropout, under autocast."""

import copy

import pytest
import torch

from tests.models.zoo import TINY, _padding, _transformer

SIZES = TINY | {"hidden_size": 128, "num_hidden_layers": 2, "intermediate_size": 256, "initializer_range": 0.1}
TOLERANCE = 0.05  # of a tensor's norm; another dropout mask is several times as far


def llama(ids):
    model = _transformer("LlamaConfig", "LlamaForCausalLM", use_cache=False, attention_dropout=0.3, **SIZES)
    return model, {"input_ids": ids, "labels": ids}


def bert(ids):
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.3}
    model = _transformer("BertConfig", "BertForMaskedLM", **dropout, **SIZES)
    return model, {"input_ids": ids, "attention_mask": _padding(ids), "labels": ids}


def step(model, call, inputs, seed):
    """The logits, and in training all the gradients. The seed decides the masks, which the library draws."""
    torch.manual_seed(seed)
    model.zero_grad()
    with torch.autocast(inputs["labels"].device.type, torch.bfloat16), torch.set_grad_enabled(model.training):
        output = call(**inputs)
    if not model.training:
        return [output.logits.clone()]
    output.loss.backward()
    return [output.logits.detach().clone(), torch.cat([p.grad.flatten() for p in model.parameters()])]


def distance(got, want):
    assert [t.dtype for t in got] == [t.dtype for t in want]
    return max(((g.float() - w.float()).norm() / w.float().norm()).item() for g, w in zip(got, want))


@pytest.mark.parametrize("build", [llama, bert])
def test_inference(build, device):
    model, inputs = build(torch.randint(3, 99, (2, 16), device=device))
    model.to(device).eval()
    assert (
        distance(*(step(model, call, inputs, 0) for call in (torch.compile(model, backend="fusegen"), model)))
        < TOLERANCE
    )


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:fusegen runs")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("build", [llama, bert])
def test_training_and_then_inference(build, mode, replays, monkeypatch):
    monkeypatch.setenv("FUSEGEN_EAGER_RANDOM", "1")  # generated attention would draw masks of its own
    model, inputs = build(torch.randint(3, 99, (4, 64), device="cuda"))
    reference = copy.deepcopy(model.cuda())
    fast = torch.compile(model, backend="fusegen", mode=mode)
    for seed, trains in enumerate([True] * 5 + [False] * 4):
        got, want = (
            step(model.train(trains), fast, inputs, seed),
            step(reference.train(trains), reference, inputs, seed),
        )
        assert distance(got, want) < TOLERANCE
        if trains:
            assert distance(got, step(reference, reference, inputs, seed + 100)) > 2 * TOLERANCE
            torch.optim.SGD(model.parameters(), lr=0.05).step()
            reference.load_state_dict(model.state_dict())
    assert replays.called == (mode == "reduce-overhead")
