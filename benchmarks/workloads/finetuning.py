"""Training steps as people run them: unchanged transformers code, under autocast, on padded batches."""

from dataclasses import replace

import torch

from benchmarks.workload import Workload, workload
from benchmarks.workloads.attention import real_tokens
from benchmarks.workloads.models import SMALL_TRANSFORMER, image_model, modeling

DECODER = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 16}
DECODER |= {"num_key_value_heads": 4}
SMALL_DECODER = SMALL_TRANSFORMER | {"intermediate_size": 176, "num_key_value_heads": 2}


def padded_step(on, kind, family, batch, length, config, adapt=lambda model: model):
    import transformers

    config = transformers.AutoConfig.for_model(family, use_cache=False, **config)
    with torch.device(on.device):
        model = adapt(getattr(transformers, f"AutoModelFor{kind}").from_config(config)).train()
    ids = torch.randint(1000, (on.size(batch, small=2), on.size(length, small=16)), device=on.device)
    real = real_tokens(on, *ids.shape)

    def fn(ids, real, labels):
        with torch.autocast(on.device, torch.bfloat16):
            return model(input_ids=ids, attention_mask=real, labels=labels).loss

    learnt = tuple(parameter for parameter in model.parameters() if parameter.requires_grad)
    return Workload(fn, (ids, real.long(), ids.masked_fill(~real, -100)), train=True, wrt=learnt)


@workload("finetune", imports=modeling("llama"))
def llama_padded_train(on):
    return padded_step(on, "CausalLM", "llama", 8, 2048, on.choose(DECODER, small=SMALL_DECODER))


@workload("finetune", imports=(*modeling("llama"), "peft"))
def llama_lora_train(on):
    import peft

    def with_adapters(model):
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model.bfloat16(), config)

    config = on.choose(DECODER | {"vocab_size": 128256}, small=SMALL_DECODER)
    return padded_step(on, "CausalLM", "llama", 8, 1024, config, with_adapters)


@workload("finetune", imports=modeling("bert"))
def bert_padded_train(on):
    config = on.choose({"num_hidden_layers": 6}, small=SMALL_TRANSFORMER | {"intermediate_size": 256})
    return replace(padded_step(on, "MaskedLM", "bert", 32, 512, config), random=True)


@workload("finetune", imports=modeling("t5"))
def t5_train(on):
    config = {"num_layers": 3, "num_decoder_layers": 3, "decoder_start_token_id": 0}
    config |= on.choose({}, small={"vocab_size": 1001, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_heads": 4})
    return replace(padded_step(on, "Seq2SeqLM", "t5", 32, 512, config), random=True, tolerance=0.5)


@workload("finetune", imports=modeling("mixtral"))
def mixtral_train(on):
    config = on.choose(DECODER | {"intermediate_size": 1024, "num_hidden_layers": 2}, small=SMALL_DECODER)
    return replace(padded_step(on, "CausalLM", "mixtral", 8, 1024, config, torch.nn.Module.bfloat16), tolerance=0.25)


@workload("finetune", imports=("timm",))
def swin_train(on):
    small = {"img_size": 64, "embed_dim": 16, "depths": (1, 1), "num_heads": (1, 2), "window_size": 4}
    return image_model(on, "swin_tiny_patch4_window7_224", 128, small, drop_path_rate=0.0)
