"""What surrounds a loop can make it wrong to roll: hooks, modes, aliases and changes in place. All on the CPU."""

import torch
from torch._higher_order_ops import associative_scan, scan
from torch.utils._pytree import tree_leaves

import fusegen


def operands(trained=""):
    torch.manual_seed(0)
    shapes = {"a": (10, 3, 4), "b": (10, 3, 4), "w": (4, 4)}
    return [torch.randn(s, dtype=torch.float64).requires_grad_(name in trained) for name, s in shapes.items()]


def observed(fn, trained):
    args = operands(trained)
    outs = tree_leaves(fn(*args))
    memory = [x.untyped_storage().data_ptr() for x in (*outs, *args)]
    facts = [x.requires_grad for x in outs], [x.stride() for x in outs], [*map(memory.index, memory)]
    if any(facts[0]):
        sum(x.sum() for x in outs).backward()
    return facts, [outs, args, [torch.zeros_like(x) if x.grad is None else x.grad for x in args]]


def same(fn, trained=""):
    torch._dynamo.reset()
    want, got = observed(fn, trained), observed(torch.compile(fn, backend="fusegen"), trained)
    torch.testing.assert_close(got[1], want[1], equal_nan=True)
    assert got[0] == want[0]


def states(a, h):
    outs = []
    for t in range(10):
        h = h * 0.5 + a[t]
        outs.append(h)
    return outs


def test_sum_of_a_product_of_no_dimensions():
    same(lambda a, b, w: (a[0, 0, 0] * b[0, 0, 0]).sum(-1))


def test_saving_a_scan(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, a, b, w):
            return scan(lambda c, x: (c * 0.5 + x, c.clone()), b[0].clone(), a)

    args = tuple(operands())
    fusegen.save(Model(), tmp_path / "m.fusegen", args)
    torch.testing.assert_close(fusegen.load(tmp_path / "m.fusegen")(*args), Model()(*args))


def test_only_the_start_is_trained_beside_another_loss():
    def fn(a, b, w):
        h, outs = b[0], []
        for t in range(10):
            outs.append(h * a[t])
            h = outs[-1].detach()
        return torch.stack(outs) + w[0]

    same(fn, "bw")


def test_hooks_on_states_after_the_loop():
    def fn(a, b, w):
        outs = states(a, b[0])
        for h in outs:
            h.register_hook(lambda g: g.clamp(-0.1, 0.1))
        return torch.stack(outs)

    same(fn, "ab")


def test_hook_on_a_slice_after_the_loop():
    def fn(a, b, w):
        xs = a.unbind()
        h = states(xs, b[0])[-1]
        xs[3].register_hook(lambda g: g * 0)
        return h

    same(fn, "ab")


def test_slices_taken_without_gradients():
    def fn(a, b, w):
        with torch.no_grad():
            xs = a.unbind()
        return states(xs, b[0])[-1]

    same(fn, "ab")


def test_stack_of_slices_taken_without_gradients():
    def fn(a, b, w):
        with torch.no_grad():
            xs = [a[t] for t in range(10)]
        return torch.stack(xs) * b

    same(fn, "ab")


def test_some_writes_without_gradients():
    def fn(a, b, w):
        out, xs = b * 2, [a[t] * 2 for t in range(10)]
        with torch.no_grad():
            for t in range(5):
                out[t] = xs[t]
        for t in range(5, 10):
            out[t] = xs[t]
        return out

    same(fn, "ab")


def test_base_transposed_in_place_later():
    def fn(a, b, w):
        x, h = torch.cat([a, b, a], 1), b[0, 0]
        for t in range(1, 9):
            h = h * 0.5 + x[-t, 0]
        return h, x.transpose_(0, 1)

    same(fn)


def test_base_unsqueezed_in_place_later():
    def fn(a, b, w):
        x, h = a.clone(), b[0]
        for t in range(10):
            h = h * 0.5 + x[..., t, :, :]
        return h, x.unsqueeze_(0)

    same(fn)


def test_stack_transposed_in_place():
    same(lambda a, b, w: torch.stack(states(a, b[0])).transpose_(0, 1))


def test_stack_viewed_and_then_transposed_in_place():
    def fn(a, b, w):
        whole = torch.stack(states(a, b[0]))
        return whole.view(-1), whole.transpose_(0, 1)

    same(fn)


def test_a_carry_that_needs_no_gradient():
    def fn(a, b, w):
        h, c = b[0], torch.zeros_like(a[0])
        for t in range(10):
            c = c * 0.5 + a[t]
            h = h * c + a[t]
        return h, c

    same(fn, "b")


def test_slices_of_no_dimensions_in_a_comparison():
    def fn(a, b, w):
        x, limits = torch.full((10, 4), 0.1, dtype=torch.float32), torch.full((10,), 0.1, dtype=torch.float64)
        return torch.stack([x[t] > limits[t] for t in range(10)])

    same(fn)


def test_loop_over_unbatched_tensors_inside_vmap():
    same(lambda a, b, w: torch.vmap(lambda s: states(a, b[0])[-1] * s)(w))


def test_a_returned_start_keeps_its_memory():
    def fn(a, b, w):
        start = b[0] * 2
        return start, start.t(), states(a, start)

    same(fn)


def test_a_returned_start_that_is_a_view_of_an_input():
    def fn(a, b, w):
        start = b[0]
        return [start, *states(a, start)]

    same(fn)


def test_first_combination_of_an_associative_scan_gives_no_gradient():
    def fn(a, b, w):
        mass = (torch.arange(10) > 0)[:, None, None] * b.abs()

        def combine(x, y):
            return x[0] + y[0], (x[0] * x[1] + y[0] * y[1]) / (x[0] + y[0]) * (w[0] / w[0])

        return associative_scan(combine, (mass, a), 0, combine_mode="generic")[1]

    same(fn, "w")


def test_in_place_op_with_its_input_by_keyword():
    def fn(a, b, w):
        h = w + 0
        for t in range(10):
            h = h * w + a[t, 0]
            torch.sigmoid_(input=w)
        return h

    same(fn)


def test_slices_that_end_before_they_start():
    same(lambda a, b, w: torch.cat([a[t + 2 : t] for t in range(1, 9)] + [b]))


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, copies):
        return x.clone() if copies else x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.1, 0.1), None


def test_gradient_clipping_function_that_returns_a_view():
    def fn(a, b, w):
        h, outs = b[0], []
        for t in range(10):
            h = ClipGradient.apply(h * 0.5 + a[t], False)
            outs.append(h)
        return torch.stack(outs)

    same(fn, "ab")


def test_gradient_clipping_function_whose_result_is_also_read_elsewhere():
    def fn(a, b, w):
        outs = [ClipGradient.apply(a[t], True) for t in range(10)]
        return torch.stack(outs) + outs[3]

    same(fn, "ab")


def test_hook_inside_the_loop():
    def fn(a, b, w):
        h, outs = b[0], []
        for t in range(10):
            h = h * 0.5 + a[t]
            h.register_hook(lambda g: g.clamp(-0.1, 0.1))
            outs.append(h)
        return torch.stack(outs)

    same(fn, "ab")


def test_one_lane_in_cpp():
    def fn(a, b, w):
        s = w[0, 0]
        for t in range(10):
            s = s * 0.9 + a[t, 0, 0]
        return s

    torch._dynamo.reset()
    args = operands()
    torch.testing.assert_close(torch.compile(fn, backend="fusegen", options={"cpu_target": "cpp"})(*args), fn(*args))
