"""Loops over time, as plain PyTorch and unchanged transformers code write them."""

import torch
from torch._higher_order_ops import associative_scan, scan

from benchmarks.workload import Workload, workload
from benchmarks.workloads.finetuning import padded_step
from benchmarks.workloads.models import modeling


@workload("recurrence")
def advantages(on):
    def fn(rewards, values, alive):
        running, outs = torch.zeros_like(rewards[0]), []
        for t in reversed(range(len(rewards) - 1)):
            running = rewards[t] + 0.99 * values[t + 1] * alive[t] - values[t] + 0.94 * alive[t] * running
            outs.append(running)
        return torch.stack(outs[::-1])

    rewards, values = (on.randn(*on.size((256, 4096), small=(12, 16)), dtype=torch.float32) for _ in range(2))
    return Workload(fn, (rewards, values, (torch.rand_like(values) > 0.02).float()), 4 * rewards.nbytes)


def gated(on, fn):
    """h = a * h + b along time, as in minGRU and Griffin."""
    a, b = (on.randn(*on.size((1024, 8, 2048), small=(8, 2, 16)), dtype=torch.float32, grad=True) for _ in range(2))
    return Workload(fn, (a, b, torch.zeros_like(b[0]).requires_grad_()), 8 * a.nbytes, train=True)


@workload("recurrence")
def scan_train(on):
    def step(h, own):
        h = own[0] * h + own[1]
        return h, h.clone()

    return gated(on, lambda a, b, start: scan(step, start, (a.sigmoid(), b))[1])


@workload("recurrence")
def associative_scan_train(on):
    def combine(x, y):
        return x[0] * y[0], y[0] * x[1] + y[1]

    return gated(on, lambda a, b, h: associative_scan(combine, (a.sigmoid(), b), 0, combine_mode="generic")[1] + h)


@workload("recurrence")
def lstm_loop(on):
    width = on.choose(256, small=16)
    cell = torch.nn.LSTMCell(width, width).to(on.device, torch.bfloat16)

    def fn(xs):
        state, outs = None, []
        for x in xs:
            state = cell(x, state)
            outs.append(state[0])
        return torch.stack(outs)

    return Workload(fn, (on.randn(*on.size((64, 64), small=(9, 2)), width),), train=True, wrt=tuple(cell.parameters()))


def delta_rule(on, train):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule as rule

    shape, chunk = on.choose((4, 2048, 16, 128), small=(1, 16, 2, 16)), on.choose(64, small=8)
    q, k, v = (on.randn(*shape, grad=train) for _ in range(3))
    decay = (-torch.rand(shape[:3], device=on.device) / 8).requires_grad_(train)
    beta = torch.rand(shape[:3], device=on.device, dtype=torch.bfloat16, requires_grad=train)
    plain = getattr(rule, "__wrapped__", rule)  # which never turns to a hand-written kernel
    return Workload(
        lambda *args: plain(*args, chunk, use_qk_l2norm_in_kernel=True)[0], (q, k, v, decay, beta), train=train
    )


@workload("recurrence", imports=modeling("qwen3_next"))
def delta_rule_infer(on):
    return delta_rule(on, train=False)


@workload("recurrence", imports=modeling("qwen3_next"))
def delta_rule_train(on):
    return delta_rule(on, train=True)


@workload("recurrence", imports=modeling("mamba"))
def mamba_train(on):
    config = on.choose({"hidden_size": 768, "vocab_size": 32000}, small={"hidden_size": 16, "vocab_size": 1001})
    return padded_step(on, "CausalLM", "mamba", 4, 512, config | {"num_hidden_layers": 1}, torch.nn.Module.bfloat16)


@workload("recurrence", imports=modeling("mamba2"))
def mamba2_train(on):
    small = {"hidden_size": 16, "vocab_size": 1001, "num_heads": 2, "head_dim": 16, "state_size": 16, "chunk_size": 8}
    config = on.choose({"hidden_size": 768, "vocab_size": 32000, "num_heads": 24}, small=small)
    config |= {"num_hidden_layers": 2, "n_groups": 1}
    return padded_step(on, "CausalLM", "mamba2", 2, 512, config, torch.nn.Module.bfloat16)
