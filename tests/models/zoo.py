"""The models. Each function gives a model, its inputs and a way to call it: tiny, or at full size for a GPU."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Case(NamedTuple):
    model: nn.Module
    inputs: dict
    call: Callable = lambda model, inputs: model(**inputs)


def _transformer(config, model, **settings):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, model)(getattr(transformers, config)(**settings))


def _logits_and_loss(model, inputs):
    output = model(**inputs)
    return output.logits, output.loss


def _ids(full, length=None):
    return torch.randint(3, 99, (2, length or (128 if full else 9)))


def _padding(ids):
    mask = torch.ones_like(ids)
    mask[1, -3:] = 0
    return mask


def _images(model, full, side=32):
    side = 224 if full else side
    return Case(model, {"x": torch.randn(4, 3, side, side)})


TINY = {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
TOKENS = {"bos_token_id": 0, "eos_token_id": 1}


def gpt2(full):
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = _transformer(
        "GPT2Config", "GPT2LMHeadModel", use_cache=False, **no_dropout, **TOKENS, **{} if full else TINY
    )
    ids = _ids(full)
    return Case(model, {"input_ids": ids, "labels": ids}, _logits_and_loss)


def llama(full):
    """The full size is that of SmolLM-360M's layers, twelve deep."""
    large = {"hidden_size": 960, "num_hidden_layers": 12, "num_attention_heads": 15, "num_key_value_heads": 5}
    sizes = large | {"intermediate_size": 2560} if full else TINY | {"num_key_value_heads": 2, "intermediate_size": 48}
    ids = _ids(full)
    model = _transformer("LlamaConfig", "LlamaForCausalLM", use_cache=False, **sizes)
    return Case(model, {"input_ids": ids, "labels": ids}, _logits_and_loss)


def bert(full):
    sizes = {} if full else TINY | {"intermediate_size": 48}
    model = _transformer(
        "BertConfig", "BertForMaskedLM", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes
    )
    ids = _ids(full)
    return Case(model, {"input_ids": ids, "attention_mask": _padding(ids), "labels": ids}, _logits_and_loss)


def t5(full):
    """The full size is t5-small."""
    sizes = {} if full else {"vocab_size": 101, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    settings = {"dropout_rate": 0.0, "use_cache": False, "decoder_start_token_id": 0}
    model = _transformer("T5Config", "T5ForConditionalGeneration", **settings, **sizes)
    ids = _ids(full)
    return Case(model, {"input_ids": ids, "attention_mask": _padding(ids), "labels": _ids(full, 7)}, _logits_and_loss)


def whisper(full):
    """The full size is whisper-tiny."""
    halves = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    tiny = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    tiny |= {"vocab_size": 101, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 10}
    tokens = TOKENS | {"pad_token_id": 2, "decoder_start_token_id": 0}
    model = _transformer(
        "WhisperConfig", "WhisperForConditionalGeneration", use_cache=False, **tokens, **{} if full else tiny
    )
    sound = torch.randn(2, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    # Its encoder and decoder draw a number in training to decide on dropping layers, which breaks the graph.
    return Case(model.eval(), {"input_features": sound, "labels": _ids(full, 16)}, _logits_and_loss)


def mixture_of_experts(full, experts="batched_mm"):
    """Mixtral's architecture, scaled down. No backend can trace the backward of its grouped product in float32."""
    large = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 896}
    sizes = large | {"num_local_experts": 8} if full else TINY | {"intermediate_size": 48, "num_local_experts": 4}
    model = _transformer("MixtralConfig", "MixtralForCausalLM", use_cache=False, num_key_value_heads=2, **sizes)
    model.set_experts_implementation(experts)
    ids = _ids(full, 16)
    return Case(model, {"input_ids": ids, "labels": ids}, _logits_and_loss)


def _timm(name, full, **tiny):
    return pytest.importorskip("timm").create_model(name, **{} if full else tiny | {"num_classes": 10})


def vit(full):
    return _images(_timm("vit_base_patch16_224", full, img_size=32, embed_dim=32, depth=1, num_heads=4), full)


def swin(full):
    tiny = {"img_size": 32, "window_size": 4, "embed_dim": 8, "depths": (2, 1), "num_heads": (2, 2)}
    model = _timm("swin_tiny_patch4_window7_224", full, **tiny)
    for module in model.modules():
        if hasattr(module, "drop_prob"):
            module.drop_prob = 0.0
    return _images(model, full)


def resnet(full):
    return _images(_timm("resnet50", full, layers=(1, 1, 1, 1), channels=(4, 4, 8, 8), zero_init_last=False), full, 48)


def convnext(full):
    model = _timm("convnext_tiny", full, depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), ls_init_value=0.5)
    return _images(model.to(memory_format=torch.channels_last), full)


def mobilenet(full):
    models = pytest.importorskip("torchvision").models
    if full:
        return _images(models.mobilenet_v3_small(dropout=0.0), full)
    block = models.mobilenetv3.InvertedResidualConfig
    blocks = [block(8, 3, 16, 8, False, "RE", 1, 1, 1), block(8, 5, 24, 16, True, "HS", 2, 1, 1)]
    return _images(models.MobileNetV3(blocks, 32, num_classes=10, dropout=0.0), full, 16)


class UNet(nn.Module):
    """Pooling on the way down; bilinear upsampling and transposed convolutions in turn on the way up."""

    def __init__(self, widths, pool):
        super().__init__()
        self.pool = pool
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList(self.block(a, b) for a, b in [(3, widths[0]), *pairs])
        self.grow = nn.ModuleList(
            nn.ConvTranspose2d(b, b, 2, 2) if level % 2 else nn.Upsample(scale_factor=2, mode="bilinear")
            for level, (_, b) in enumerate(reversed(pairs))
        )
        self.up = nn.ModuleList(self.block(a + b, a) for a, b in reversed(pairs))
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def block(before, after):
        return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(2, after), nn.SiLU())

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(self.pool(skips[-1], 2) if skips else x))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def unet(full, pool=None):
    """Among millions of windows, one float32 rounding is bound to choose another maximum, so the full one averages."""
    pool = pool or (F.avg_pool2d if full else F.max_pool2d)
    return _images(UNet((64, 128, 256, 512, 1024) if full else (4, 8, 8), pool), full, 8)


ZOO = [gpt2, llama, bert, t5, whisper, mixture_of_experts, vit, swin, resnet, convnext, mobilenet, unet]
