"""Whole models from transformers and timm, with random weights."""

from dataclasses import replace

import torch

from benchmarks.workload import Workload, workload

SMALL_TRANSFORMER = {"vocab_size": 1001, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def modeling(family):
    return (f"transformers.models.{family}.modeling_{family}",)


def prepared(on, model, train, **layout):
    return model.to(on.device, torch.bfloat16, **layout).train(train).requires_grad_(train)


def language_model(on, model, batch, length, train):
    model = prepared(on, model, train)
    ids = torch.randint(1000, (on.size(batch, small=min(batch, 2)), on.size(length, small=16)), device=on.device)
    if train:
        return Workload(lambda ids: model(ids, labels=ids).loss, (ids,), train=True, wrt=tuple(model.parameters()))
    return Workload(lambda ids: model(ids).logits, (ids,))


def image_model(on, name, batch, small_config, train=True, **config):
    import timm

    model = timm.create_model(name, **on.choose({}, small=small_config), **config)
    model = prepared(on, model, train, memory_format=torch.channels_last)
    x = on.randn(*on.size((batch, 3, 224, 224), small=(4, 3, 64, 64))).contiguous(memory_format=torch.channels_last)
    return Workload(lambda x: model(x), (x,), train=train, wrt=tuple(model.parameters()) if train else ())


@workload("model", imports=modeling("gpt2"))
def gpt2_train(on):
    from transformers import GPT2Config, GPT2LMHeadModel

    small = {"vocab_size": 1001, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(use_cache=False, **on.choose({}, small=small))
    return replace(language_model(on, GPT2LMHeadModel(config), 8, 1024, train=True), random=True)


@workload("model", imports=modeling("llama"))
def llama_train(on):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = on.choose(
        {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16},
        small=SMALL_TRANSFORMER | {"intermediate_size": 176},
    )
    config = LlamaConfig(num_key_value_heads=on.choose(4, small=2), use_cache=False, **sizes)
    return language_model(on, LlamaForCausalLM(config), 8, 2048, train=True)


@workload("model", imports=modeling("bert"))
def bert_infer_batch1(on):
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(**on.choose({}, small=SMALL_TRANSFORMER | {"intermediate_size": 256}))
    return language_model(on, BertForMaskedLM(config), 1, 128, train=False)


@workload("model", imports=("timm",))
def resnet50_train(on):
    return image_model(on, "resnet50", 128, {"layers": (1, 1, 1, 1), "channels": (8, 16, 16, 32), "num_classes": 10})


@workload("model", imports=("timm",))
def vit_train(on):
    small = {"img_size": 64, "embed_dim": 64, "depth": 2, "num_heads": 4, "num_classes": 10}
    return image_model(on, "vit_base_patch16_224", 64, small)
