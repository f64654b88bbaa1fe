"""The time to a model's first answer in a fresh process: from a saved file, and from warm compiler caches.

    python -m benchmarks.startup [--device cuda] [--layers 2] [--width 256] [--runs 3]

The model is a random transformers Llama. The clock starts once torch is imported and the device is ready. It covers
every other import, reading the weights, and the first call. A compiler first runs untimed, to fill its caches.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

HEAD_WIDTH, VOCABULARY, TOKENS = 64, 4096, 128
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSEGEN_CACHE_DIR")


def from_file(folder, device, plain_outputs=False):
    import fusegen

    return fusegen.load(folder / "model.fusegen", plain_outputs=plain_outputs)


def eager(folder, device):
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM.from_pretrained(folder / "checkpoint").to(device).eval()


CONTESTANTS = {
    "fusegen.load, plain outputs": lambda folder, device: from_file(folder, device, plain_outputs=True),
    "fusegen.load": from_file,
    "warm fusegen": lambda folder, device: torch.compile(eager(folder, device), backend="fusegen"),
    "warm inductor": lambda folder, device: torch.compile(eager(folder, device)),
    "eager": eager,
}


def prepare(folder, device, layers, width):
    from transformers import LlamaConfig, LlamaForCausalLM

    import fusegen

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // HEAD_WIDTH}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)).eval()
    model.save_pretrained(folder / "checkpoint")
    ids = torch.randint(VOCABULARY, (1, TOKENS), device=device)
    with torch.no_grad():
        torch.save((ids, model.to(device)(ids, use_cache=False).logits), folder / "answer.pt")
    fusegen.save(model, folder / "model.fusegen", (ids,), {"use_cache": False})


def first_answer(name, folder, device):
    """In the fresh process: the seconds until there is a callable, and until it has answered."""
    ids, wanted = torch.load(folder / "answer.pt")
    start = time.perf_counter()
    model = CONTESTANTS[name](folder, device)
    ready = time.perf_counter()
    with torch.no_grad():
        logits = model(ids, use_cache=False)["logits"].cpu()
    answered = time.perf_counter()
    torch.testing.assert_close(logits, wanted.cpu(), atol=1e-4, rtol=1e-4)
    return ready - start, answered - start


def in_fresh_process(name, folder, device):
    caches = {variable: str(folder / name.replace(" ", "_").replace(",", "") / variable) for variable in CACHES}
    command = [sys.executable, "-m", "benchmarks.startup", "--device", device, "--child", name, str(folder)]
    root = Path(__file__).parent.parent
    done = subprocess.run(command, cwd=root, env=os.environ | caches, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])


def row(name, folder, arguments):
    try:
        if name.startswith("warm"):
            in_fresh_process(name, folder, arguments.device)
        runs = [in_fresh_process(name, folder, arguments.device) for _ in range(arguments.runs)]
    except RuntimeError as error:
        print(f"{name} failed:\n{error}", file=sys.stderr)
        return f"| {name} | failed | failed |"
    ready, answered = map(statistics.median, zip(*runs))
    return f"| {name} | {ready:.2f} | {answered:.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=256, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--runs", type=int, default=3, help="fresh processes for each contestant; the median is shown")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(first_answer(arguments.child[0], Path(arguments.child[1]), arguments.device)))
        return
    with tempfile.TemporaryDirectory(prefix="fusegen-startup-") as temporary:
        prepare(folder := Path(temporary), arguments.device, arguments.layers, arguments.width)
        device = "the CPU" if arguments.device == "cpu" else torch.cuda.get_device_name(arguments.device)
        megabytes = (folder / "model.fusegen").stat().st_size / 2**20
        print(
            f"{arguments.layers} layers of {arguments.width}, {megabytes:.0f} MB, {device}, torch {torch.__version__}"
        )
        print("| start | ready, s | first answer, s |\n|---|---|---|")
        for name in CONTESTANTS:
            print(row(name, folder, arguments), flush=True)
        print(f"Load average: {os.getloadavg()[1]:.1f} over five minutes, on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
