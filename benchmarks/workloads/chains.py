"""Programs whose largest tensors only pass from one product to the next, or to a loss."""

import itertools

import torch
import torch.nn.functional as F

from benchmarks.workload import Workload, workload
from benchmarks.workloads.finetuning import SMALL_DECODER
from benchmarks.workloads.models import modeling
from benchmarks.workloads.products import weight


@workload("chain")
def tiny_mlp(on):
    layers = [(weight(on, made, given), weight(on, made)) for given, made in itertools.pairwise((32, 64, 64, 64, 16))]

    def fn(x):
        for layer in layers:
            x = F.linear(x, *layer).relu()
        return x

    x = on.randn(on.size(2**21, small=64), 32)
    return Workload(fn, (x,), x.nbytes * 3 // 2)


@workload("chain")
def contrastive(on):
    def fn(images, texts):
        logits = (F.normalize(images) @ F.normalize(texts).t()).float() * 14
        pairs = torch.arange(len(images), device=images.device)
        return F.cross_entropy(logits, pairs) + F.cross_entropy(logits.t(), pairs)

    shape = on.size((16384, 512), small=(32, 16))
    return Workload(fn, (on.randn(*shape, grad=True), on.randn(*shape, grad=True)), train=True)


@workload("chain")
def preference_loss(on):
    """GRPO's clipped objective."""

    def fn(hidden, head, tokens, old, advantage):
        log_probs = (F.linear(hidden, head).float() / 0.9).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        ratio = (log_probs - old).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

    length, width, classes = on.size((1024, 896, 151936), small=(8, 16, 100))
    tokens = torch.randint(classes, (4, length), device=on.device)
    old = torch.full(tokens.shape, on.choose(-12.5, small=-5.0), device=on.device)
    trained = on.randn(4, length, width, grad=True), weight(on, classes, width, grad=True)
    return Workload(fn, (*trained, tokens, old, on.randn(4, 1, dtype=torch.float32)), train=True, tolerance=0.3)


@workload("chain")
def triangle_attention(on):
    """As in AlphaFold, with a learned bias for each pair and a finite mask."""

    def fn(q, k, v, bias, mask):
        scores = torch.einsum("rhid,rhjd->rhij", q, k) * 32**-0.5
        return (scores + bias + (mask - 1) * 1e4).softmax(-1) @ v

    rows, length = on.size((384, 384), small=(2, 16))
    heads = [on.randn(rows, 4, length, 32, grad=True) for _ in range(3)]
    mask = (torch.rand(rows, 1, 1, length, device=on.device) > 0.1).bfloat16()
    return Workload(fn, (*heads, on.randn(1, 4, length, length, grad=True), mask), train=True)


@workload("chain")
def muon(on):
    def orthogonalised(x):
        x = x / (x.norm() + 1e-7)
        for _ in range(5):
            gram = x @ x.mT
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        return x

    gradients = [on.randn(*on.size((768, 3072), small=(16, 32))) for _ in range(on.choose(12, small=4))]
    return Workload(lambda each: [orthogonalised(x) for x in each], (gradients,), tolerance=0.3)


@workload("chain", imports=modeling("llama"))
def llama8b_train(on):
    """Two layers of an 8B model. The logits outlive the call, as they do under a trainer."""
    import transformers

    full = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2, "num_attention_heads": 32}
    config = on.choose(full | {"num_key_value_heads": 8, "vocab_size": 128256}, small=SMALL_DECODER)
    with torch.device(on.device):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **config)).bfloat16().train()
    held = []

    def fn(ids):
        result = model(input_ids=ids, labels=ids)
        held[:] = [result.logits]
        return result.loss

    ids = torch.randint(1000, (2, on.size(4096, small=16)), device=on.device)
    return Workload(fn, (ids,), train=True, wrt=tuple(model.parameters()))
