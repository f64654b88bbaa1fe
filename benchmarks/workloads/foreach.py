"""Optimizer steps and other updates of long lists of tensors."""

from dataclasses import replace

import torch

from benchmarks.workload import Workload, workload


def gpt2_shapes(on):
    vocabulary, positions, width, layers = on.size((50257, 1024, 768, 12), small=(211, 32, 16, 1))
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(vocabulary, width), (positions, width), *(norm + attention + norm + mlp) * layers, *norm]


def parameters(on, shapes):
    params = [on.randn(*shape, dtype=torch.float32, grad=True) for shape in shapes]
    for p in params:
        p.grad = torch.randn_like(p)
    return params


def total_bytes(tensors):
    return sum(t.nbytes for t in tensors)


def adamw(on, shapes):
    params = parameters(on, shapes)
    optimizer = torch.optim.AdamW(params, foreach=True, capturable=on.device == "cuda")
    native = torch.optim.AdamW(parameters(on, shapes), fused=True)
    return Workload(lambda: optimizer.step(), (), 7 * total_bytes(params), state=tuple(params), native=native.step)


@workload("foreach", has_native=True)
def adamw_gpt2(on):
    return adamw(on, gpt2_shapes(on))


@workload("foreach", has_native=True)
def adamw_500_small(on):
    return adamw(on, [(16 + i % 7 * 8, 256 + i % 5 * 64) for i in range(on.size(500, small=5))])


@workload("foreach")
def moving_grads_adamw_gpt2(on):
    work = adamw(on, gpt2_shapes(on))
    spare = [torch.randn_like(p) for p in work.state]

    def swap_gradients():
        for i, p in enumerate(work.state):
            p.grad, spare[i] = spare[i], p.grad

    return replace(work, before=swap_gradients, native=None)


@workload("foreach")
def clip_grad_norm_gpt2(on):
    def fn(grads):
        total = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
        torch._foreach_mul_(grads, (1.0 / (total + 1e-6)).clamp(max=1.0))
        return total

    grads = [p.grad for p in parameters(on, gpt2_shapes(on))]
    return Workload(fn, (grads,), 3 * total_bytes(grads), state=tuple(grads))


@workload("foreach")
def ema_gpt2(on):
    params = parameters(on, gpt2_shapes(on))
    mean, new = [p.detach() for p in params], [p.grad for p in params]
    return Workload(
        lambda a, b: torch._foreach_lerp_(a, b, 0.01), (mean, new), 3 * total_bytes(mean), state=tuple(mean)
    )


@workload("foreach")
def foreach_transposed(on):
    count, rows, width = on.size((48, 1024, 512), small=(4, 64, 32))
    xs = [on.randn(rows, width * (1 + i % 4), dtype=torch.float32) for i in range(count)]
    ys = [on.randn(*x.shape[::-1], dtype=torch.float32).t() for x in xs]
    return Workload(lambda a, b: torch._foreach_add(a, b), (xs, ys), 3 * total_bytes(xs))
