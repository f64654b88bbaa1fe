"""Generation with a pretrained model gives eager's tokens, and training follows eager's loss curve."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusegen.backend import compile_graph
from fusegen.debug.summary import summarize
from tests.models import zoo

PRETRAINED = "distilbert/distilgpt2"


def download(transformers, name=PRETRAINED):
    """From the local cache if possible. One quick request settles whether to try the hub, whose client retries."""
    import huggingface_hub

    try:
        return transformers.AutoModelForCausalLM.from_pretrained(name, local_files_only=True)
    except OSError:
        pass
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"), timeout=5)
        return transformers.AutoModelForCausalLM.from_pretrained(name)
    except Exception as error:
        pytest.skip(f"cannot get {name}: {error}")


def assert_generates_alike(model, prompt, cache, count, **options):
    graphs = []
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    settings |= {"attention_mask": torch.ones_like(prompt), "cache_implementation": cache, "disable_compile": True}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    want = model.generate(prompt, **settings)
    backend = functools.partial(compile_graph, options=options, observer=graphs.append)
    model.forward = torch.compile(model.forward, backend=lambda *args: backend(*args))
    got = model.generate(prompt, **settings)
    assert got.sequences.tolist() == want.sequences.tolist()
    ours, eagers = torch.stack(got.logits), torch.stack(want.logits)
    assert (ours - eagers).norm() <= 1e-5 * eagers.norm()
    report = summarize(graphs, None)
    assert report.kernels and not report.fallbacks


def test_pretrained_generation(device):
    model = download(pytest.importorskip("transformers")).to(device)
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]], device=device)  # "The capital of France is"
    if device == "cuda":
        assert_generates_alike(model, prompt, None, 20)
    else:  # the interpreter would take a minute a token over its products
        assert_generates_alike(model, prompt, None, 8, products="library")


@pytest.mark.slow
def test_the_example_with_a_static_cache(device, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from examples.generate import CHECKPOINT, generate

    monkeypatch.delenv("FUSEGEN_CPU_TARGET")  # as a user runs it
    model, graphs = download(transformers, CHECKPOINT).to(device, torch.float32), []

    def backend(*args, **settings):
        return compile_graph(*args, **settings, observer=graphs.append)

    for tokens in ([504, 3575, 282, 4649, 314], [6403, 1980, 253]):
        prompt = torch.tensor([tokens], device=device)
        assert generate(model, prompt, backend, 8).tolist() == generate(model, prompt, "eager", 8).tolist()
    assert len(graphs) == 1  # for every step of both prompts
    report = summarize(graphs, None)
    assert report.kernels and not report.fallbacks


@pytest.mark.parametrize("cache", [pytest.param(None, marks=pytest.mark.slow), "static"])
def test_generation_with_grouped_heads(cache, device):
    model = zoo.llama(full=False).model.to(device).eval()
    model.config.use_cache = model.generation_config.use_cache = True
    assert_generates_alike(model, torch.randint(3, 99, (2, 5), device=device), cache, 6)


class LanguageModel(nn.Module):
    def __init__(self, vocabulary=16, width=16):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.RMSNorm(width)
        self.attention = nn.Linear(width, 3 * width, bias=False)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids):
        x = self.embedding(ids[:, :-1])
        q, k, v = self.attention(self.first_norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.mlp(self.second_norm(x))
        return F.cross_entropy(self.head(x).flatten(0, 1), ids[:, 1:].flatten())


def losses(model, batches, wrap):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=True)
    # Under the interpreter, the optimizer would take most of the time.
    forward, step = wrap(model), wrap(optimizer.step) if batches.is_cuda else optimizer.step
    curve = []
    for batch in batches:
        curve.append(forward(batch))
        curve[-1].backward()
        step()
        optimizer.zero_grad()
    return torch.stack(curve).detach()


@pytest.mark.slow
def test_training_follows_eager(device):
    model = LanguageModel().to(device)
    starts, strides = torch.randint(16, (100, 4, 1)), torch.randint(1, 3, (100, 4, 1))
    batches = ((starts + strides * torch.arange(9)) % 16).to(device)
    want = losses(copy.deepcopy(model), batches, lambda fn: fn)
    got = losses(model, batches, lambda fn: torch.compile(fn, backend="fusegen"))
    assert want[-10:].mean() < want[:10].mean() / 2
    torch.testing.assert_close(got, want, rtol=1e-4, atol=0)  # roundings add up over the steps
