"""Loops as people write them. Each takes two tensors of steps x 3 x 4, and one of 4 x 4."""

import torch
import torch.nn.functional as F


def returns(a, b, w):
    running, outs = torch.zeros_like(a[0]), []
    for t in reversed(range(len(a) - 1)):
        running = a[t] + 0.9 * b[t + 1] - b[t] + 0.8 * b[t].sigmoid() * running
        outs.append(running)
    return torch.stack(outs[::-1])


def from_a_number(a, b, w):
    level, outs = 0, []
    for x, y in zip(a, b):
        level = x.sigmoid() * level + y
        outs.append(level)
    return torch.stack(outs, 1)


def only_the_last(a, b, w):
    h = b[0]
    for x in torch.cat([a, b]).unbind():
        h = (h * w[0] + x).tanh()
    return h


def along_the_last_axis(a, b, w):
    a, h, outs = a.movedim(0, -1).contiguous(), b[0], []
    for t in range(a.shape[-1]):
        h = torch.maximum(h * 0.9, a[..., t])
        outs.append(h.unsqueeze(-1))
    return torch.cat(outs, -1)


def written_into_slices(a, b, w):
    out, h = torch.zeros_like(a), b[0]
    for t in range(len(a)):
        h = h * 0.5 + a[t]
        out[t] = h.sin()
    return out


def two_carries(a, b, w):
    place, speed, outs = b[0], b[1], []
    for force in a:
        speed = 0.9 * speed + 0.1 * (force - place.sin())
        place = place + 0.1 * speed
        outs.append(place)
    return torch.stack(outs) + speed


def two_steps_back(a, b, w):
    older, old, outs = b[0], b[1], []
    for x in a:
        older, old = old, x + 0.5 * old - 0.25 * older
        outs.append(old)
    return torch.stack(outs)


def state_before_each_step(a, b, w):
    h, outs = b[0] * 2, []
    for x in a:
        outs.append(h * x)
        h = (h + x).tanh()
    return torch.stack(outs)


def first_step_differs(a, b, w):
    outs = []
    for t, x in enumerate(a):
        outs.append(x if t == 0 else 0.3 * x + 0.7 * outs[-1])
    return torch.stack(outs)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, level):
        ctx.save_for_backward(level)
        return (level > 0).to(level.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs()) ** 2


def spiking(a, b, w):
    level, outs = torch.zeros_like(a[0]), []
    for x in a:
        level = 0.9 * level + x @ w
        spike = Spike.apply(level - 0.5)
        level = level * (1 - spike.detach())
        outs.append(spike)
    return torch.stack(outs)


def state_space(a, b, w):
    decay, push = (-a.abs()[..., None] * w.exp()).exp(), b[..., None] * a[:, :, None]
    state, outs = torch.zeros_like(decay[0]), []
    for t in range(len(a)):
        state = decay[t] * state + push[t]
        outs.append(torch.matmul(state, b[t].unsqueeze(-1))[:, :, 0])
    return torch.stack(outs, -1)


def counts(a, b, w):
    run, outs = torch.zeros_like(a[0], dtype=torch.int64), []
    for x in a:
        run = torch.where(x > 0, run + 1, 0)
        outs.append(run * x)
    return torch.stack(outs)


def one_lane(a, b, w):
    h, outs = w[0, 0], []
    for x in a.sum((1, 2)):
        outs.append(h * 2)
        h = (h + x).cos()
    return torch.stack(outs)


def reads_what_it_wrote(a, b, w):
    out = torch.zeros_like(a)
    for t in reversed(range(len(a) - 1)):
        out[t] = a[t] + 0.9 * out[t + 1]
    return out


POINTWISE = [
    returns, from_a_number, only_the_last, along_the_last_axis, written_into_slices, two_carries, two_steps_back,
    state_before_each_step, first_step_differs, spiking, state_space, counts, one_lane, reads_what_it_wrote,
]  # fmt: skip


def elman(a, b, w):
    h, outs = b[0], []
    for x in a:
        h = (F.linear(x, w, w[0]) + h @ w.t() / 4).tanh()
        outs.append(h)
    return torch.stack(outs)


def lstm(a, b, w):
    weight, state, outs = torch.cat([w, w.t(), -w, w / 2]), (b[0], b[1]), []
    for x in a:
        state = torch.lstm_cell(x, state, weight, weight / 3, weight[:, 0], weight[:, 1])
        outs.append(state[0])
    return torch.stack(outs)


def gru(a, b, w):
    weight, h = torch.cat([w, w.t(), -w]), b[0]
    for x in a:
        h = torch.gru_cell(x, h, weight, weight / 3, weight[:, 0], weight[:, 1])
    return h


def chain_of_tags(a, b, w):
    score = a[0]
    for t in range(1, len(a)):
        later = torch.logsumexp(score[:, :, None] + w + a[t][:, None], 1)
        score = torch.where(b[t, :, :1] > -1, later, score)
    return score.logsumexp(1)


def matrix_memory(a, b, w):
    memory, outs = w.expand(3, 4, 4), []
    for key, value in zip(F.normalize(a, dim=-1), b):
        recalled = (memory * key[..., None]).sum(-2)
        memory = memory + key[..., None] * (value - recalled)[:, None]
        outs.append((memory * value[..., None]).sum(-2))
    return torch.stack(outs)


def in_chunks(a, b, w):
    a, b = a.flatten(0, 1), b.flatten(0, 1)
    out, state = torch.zeros_like(a), w
    for first in range(0, len(a), 3):
        key, value = a[first : first + 3], b[first : first + 3]
        out[first : first + 3] = (key @ key.t()).tril() @ value + key @ state
        state = state / 2 + key.t() @ value
    return out


MIXING = [elman, lstm, gru, chain_of_tags, matrix_memory, in_chunks]


def differs_in_the_middle(a, b, w):
    h, outs = b[0], []
    for t, x in enumerate(a):
        h = h * (0.25 if t == 9 else 0.5) + x
        outs.append(h)
    return torch.stack(outs)


def read_from_outside(a, b, w):
    h, outs = b[0], []
    for x in a:
        h = (h + x).tanh()
        outs.append(h)
    return torch.stack(outs) * outs[4] + outs[11].sum()


def skips_a_slice(a, b, w):
    h = b[0]
    for t in range(len(a)):
        h = h / 2 + a[t - (t == 10)]
    return h


def shuffled_results(a, b, w):
    h, outs = b[0], []
    for x in a:
        h = h / 2 + x
        outs.append(h)
    return torch.stack(outs[::2] + outs[1::2])


def carry_in_place(a, b, w):
    h, outs = b[0].clone(), []
    for x in a:
        h.mul_(0.5).add_(x)
        outs.append(h.clone())
    return torch.stack(outs)


def slices_change_meanwhile(a, b, w):
    a, h, outs = a.clone(), b[0], []
    for t in range(len(a) - 1):
        h = h / 2 + a[t]
        a[t + 1] = a[t + 1] + h
        outs.append(h)
    return torch.stack(outs) + a[1:]


def overwrites_what_it_will_read(a, b, w):
    out = torch.zeros_like(a)
    for t in range(1, len(a)):
        out[t] = a[t] + 0.9 * out[t - 1]
        out[:, 0] *= 0.5
    return out


def changes_what_it_read(a, b, w):
    out = torch.zeros_like(a)
    for t in range(1, len(a)):
        out[t] = a[t] + out[t - 1].mul_(0.5)
    return out


def result_changed_later(a, b, w):
    h, outs = b[0], []
    for x in a:
        h = h / 2 + x
        outs.append(h)
    outs[5] += 1
    return torch.stack(outs) + outs[5]


def operand_changed_later(a, b, w):
    a, h = a + 1, b[0]
    for x in a:
        h = (h + x).sin()
    a.mul_(2)
    return h + a


def cut_off_from_gradients(a, b, w):
    h, outs = b[0], []
    for t, x in enumerate(a):
        h = (h.detach() if t % 9 == 8 else h) / 2 + x
        outs.append(h)
    return torch.stack(outs)


def starts_with_no_gradient(a, b, w):
    h, outs = torch.ones_like(b[0]), []
    for x in a:
        outs.append(h * x)
        h = (h + x).tanh()
    return torch.stack(outs[::-1])


def both_ways(a, b, w):
    ahead, back, outs = b[0], b[1], []
    for t in range(len(a)):
        ahead, back = ahead / 2 + a[t], back / 2 + a[-1 - t]
        outs.append(ahead * back)
    return torch.stack(outs)


NEAR_MISSES = [
    differs_in_the_middle, read_from_outside, skips_a_slice, shuffled_results, carry_in_place, slices_change_meanwhile,
    overwrites_what_it_will_read, changes_what_it_read, result_changed_later,
    operand_changed_later, cut_off_from_gradients,
    both_ways, starts_with_no_gradient,
]  # fmt: skip
