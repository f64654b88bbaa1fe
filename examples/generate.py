"""Generates text with transformers' own `generate` and a static cache, and prints each backend's tokens per second."""

import argparse
import copy
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, LlamaConfig

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three laws of motion are"
SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def generate(model, prompt, backend, count):
    """`generate` compiles the forward pass of its decoding steps itself, with Inductor unless it is given a backend."""
    config = CompileConfig(backend=backend, mode="reduce-overhead" if prompt.is_cuda else "default")
    config._compile_all_devices = True  # or it would not compile on a CPU
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        cache_implementation="static",
        do_sample=False,
        min_new_tokens=count,
        max_new_tokens=count,
        **({"disable_compile": True} if backend == "eager" else {"compile_config": config}),
    )


def timed(*args):
    start = time.perf_counter()
    tokens = generate(*args)[0].tolist()  # which waits for the GPU
    return time.perf_counter() - start, tokens


def main(argv=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", default=CHECKPOINT)
    parser.add_argument("--random-weights", action="store_true", help="a Llama of SmolLM2-135M's sizes; no download")
    parser.add_argument("--backends", nargs="+", default=["eager", "inductor", "fusegen"])
    parser.add_argument("--tokens", type=int, default=128, help="how many to generate")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--runs", type=int, default=5, help="how many to time, after two that compile and record")
    parser.add_argument("--dtype", default="bfloat16" if device == "cuda" else "float32")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    if args.random_weights:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**SMOLLM2_135M), dtype=getattr(torch, args.dtype))
        tokenizer, prompt = None, torch.randint(model.config.vocab_size, (1, 8))
    else:
        model = AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype=getattr(torch, args.dtype))
        tokenizer = AutoTokenizer.from_pretrained(args.checkpoint)
        prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    model, prompt = model.to(device).eval(), prompt.to(device)

    # A model keeps one compiled call. Runs take turns, because the host's pace drifts.
    models, prompt = {backend: copy.deepcopy(model) for backend in args.backends}, prompt.repeat(args.batch, 1)
    runs = [{name: timed(own, prompt, name, args.tokens) for name, own in models.items()} for _ in range(2 + args.runs)]
    for backend, (first, tokens) in runs[0].items():
        rates = " ".join(f"{args.batch * args.tokens / run[backend][0]:7.1f}" for run in runs[2:])
        print(f"{backend:10}{rates} tokens/s, after a first call of {first:.1f} s")
        if tokenizer:
            print(f"{'':10}{tokenizer.decode(tokens)!r}")


if __name__ == "__main__":
    main()
