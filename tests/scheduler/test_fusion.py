"""What shares a kernel, and that every way of running a reduction gives eager's answer."""

import pytest
import torch
import torch.nn.functional as F

import fusegen
from tests.compare import assert_matches_eager
from tests.gpu_code import plan
from tests.lowering.checks import assert_generated


def launches(report):
    return sum(kernel.launches for kernel in report.kernels)


ONE_KERNEL = {
    "pointwise chain": lambda x, w: (F.gelu(x + w) * 2).sigmoid(),
    "producer into a reduction": lambda x, w: (x * w).square().sum(-1),
    "softmax": lambda x, w: x.softmax(-1),
    "log-softmax": lambda x, w: x.log_softmax(0),
    "layer norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "rms norm": lambda x, w: F.rms_norm(x, w.shape, w),
    "group norm": lambda x, w: F.silu(F.group_norm(x.view(2, 8, 24), 2, w[:8], w[8:16])),
    "co-readers": lambda x, w: (x.sin(), x.cos(), x.amax(1)),
    "transposed operand": lambda x, w: x[:, :16] + x[:, 8:].t(),
    "rotate half": lambda x, w: torch.cat([-x[:, 12:], x[:, :12]], 1) * w + x,
    "gather into a norm": lambda x, w: F.layer_norm(x[torch.arange(16, device=x.device) % 5], w.shape),
    "update in place": lambda x, w: x.mul_(w).sub_(x.mean(1, keepdim=True)),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_fuses_into_one_kernel(name, device):
    x, w = torch.randn(16, 24, device=device), torch.randn(24, device=device)
    report = fusegen.explain(ONE_KERNEL[name])(x.clone(), w)
    torch.testing.assert_close(report.result, ONE_KERNEL[name](x.clone(), w))
    assert (launches(report), report.fallbacks, report.library_calls) == (1, [], [])


def statistics(x, dim):
    extremes = x.amax(dim), x.argmax(dim), x.argmin(dim), (x * 0.5).logsumexp(dim)
    return x.sum(dim), x.var(dim), *extremes, x.softmax(dim), x.cumsum(dim)


@pytest.mark.parametrize("shape", [(5, 19), (3, 403), (2, 1601), (403, 3), (130, 37)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_held_looped_and_split_reductions(shape, dynamic, device, monkeypatch):
    monkeypatch.setenv("FUSEGEN_TEST_REVERSE_PROGRAMS", "1")
    x = torch.randint(-9, 9, shape, device=device).float()
    dim = shape.index(max(shape))
    assert_matches_eager(lambda x: statistics(x, dim), lambda: (x,), dynamic=dynamic, options={"target": "tiny"})


@pytest.mark.parametrize("shape", [(6, 403), (6, 1601), (1601, 6), (130, 37)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_the_first_of_elements_that_equal_the_identity_wins(shape, dtype, device):
    least, dim = -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min, shape.index(max(shape))
    x = torch.full(shape, least, dtype=dtype, device=device)
    for row, col in enumerate((1, 64, max(shape) - 1), 1):
        x.movedim(dim, 1)[row, col:] = 5
    args = x, -x if dtype.is_floating_point else ~x
    assert_matches_eager(lambda x, y: (x.argmax(dim), y.min(dim)), lambda: args, options={"target": "tiny"})


def test_one_compile_serves_rows_of_any_length(device):
    def arguments(step):
        torch.manual_seed(step)
        rows, width = [(21, 16), (9, 31), (40, 5), (11, 150)][step]
        sizes = (rows, width), (width,), (width,)
        return [torch.randn(size, device=device, dtype=torch.float64, requires_grad=True) for size in sizes]

    def fn(x, w, b):
        centred = x - x.mean(-1, keepdim=True)
        return (centred * centred.square().mean(-1, keepdim=True).rsqrt() * w + b).sin().sum()

    arguments.steps = 4
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_matches_eager(fn, arguments, dynamic=True, options={"target": "tiny"})


@pytest.mark.parametrize(
    ("fn", "shape", "strategies"),
    [
        (lambda x: x.softmax(-1), (4096, 4096), ["held reduction"]),
        (lambda x: x.softmax(-1), (512, 100_000), ["looped reduction"]),
        (lambda x: x.softmax(-1), (4, 4_000_000), ["split reduction", "merge", "2D"]),
        (lambda x: x.sum(0), (100_000, 512), ["split reduction", "merge"]),
        (lambda x: x + x.t(), (4096, 4096), ["2D transposed"]),
        (lambda x: x.cumsum(0), (20_000_000,), ["split reduction", "held scan", "split scan"]),
    ],
)
def test_the_strategy_follows_the_shape(fn, shape, strategies):
    planned = plan(fn, torch.empty(shape, dtype=torch.bfloat16))
    merges = [launch for launch in planned.launches if all(buffer.label == "partial" for buffer in launch.reads)]
    assert ["merge" if launch in merges else launch.parts[0].strategy for launch in planned.launches] == strategies


def test_refusals_have_reasons():
    planned = plan(lambda x: (y := x.exp(), y[1:] + y[:-1]), torch.empty(1000))
    assert [refusal.reason for refusal in planned.graphs[0].schedule.refusals] == [
        "they visit different elements, or in orders that cannot be matched"
    ]


def test_long_chains_and_wide_joins_compile(device):
    def fn(x, parts):
        for step in range(400):
            x = x.flip(0) if step % 7 == 0 else x + 1
        return x, torch.cat([part * 2 for part in parts])

    x, parts = torch.zeros(50, device=device), [torch.randn(2 + n % 5, device=device) for n in range(100)]
    report = fusegen.explain(fn)(x, parts)
    torch.testing.assert_close(report.result, fn(x, parts))
    assert launches(report) <= 6


def test_quantised_weights_are_unpacked_inside_the_product(device):
    def fn(x, packed, scales):
        return F.linear(x, (torch.stack((packed & 15, packed >> 4), -1).flatten(1).float() - 8) * scales)

    args = torch.randn(1, 64), torch.randint(256, (24, 32), dtype=torch.uint8), torch.rand(24, 1) / 8
    args = [arg.to(device) for arg in args]
    report = fusegen.explain(fn)(*args)
    torch.testing.assert_close(report.result, fn(*args))
    assert (launches(report), report.library_calls) == (1, [])


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_reader_of_a_reversed_scan_joins_it(dim, dynamic, device):
    x, y = torch.randn(2, 37, 21, device=device)
    report = assert_generated(lambda x, y: x.flip(dim).cumsum(dim).flip(dim) * y, x, y, dynamic=dynamic)
    assert all({"cumsum", "mul"} <= set(kernel.ops) for kernel in report.kernels)


def test_each_quantisation_joins_the_reduction_that_gives_its_scale():
    def quantize(t):
        blocks = t.reshape(len(t), -1, 32).float()
        scale = blocks.abs().amax(-1, keepdim=True) / 100
        return (blocks / scale).to(torch.int8), scale

    planned = plan(lambda x: (quantize(x), quantize(x.t().contiguous())), torch.empty(2048, 2048))
    written = [
        sorted(str(buffer.dtype) for buffer in nest.writes) for launch in planned.launches for nest in launch.nests
    ]
    assert written == [["torch.float32", "torch.int8"]] * 2


EMPTY_AT_FIRST = {
    "pointwise": lambda x: x + 1,
    "transposed": lambda x: x.t().contiguous() * 2,
    "row sums": lambda x: x.sum(1),
    "column sums": lambda x: x.sum(0),
    "total": lambda x: x.sum(),
    "softmax": lambda x: x.t().softmax(-1),
    "scan": lambda x: x.cumsum(0),
    "product": lambda x: (x.t() @ x).relu(),
    "lookup": lambda x: x.new_zeros(4, 10).index_add(0, x[:, 0].long() * 0, x),
}


@pytest.mark.parametrize("target", ["auto", "sm_90"])
@pytest.mark.parametrize("name", EMPTY_AT_FIRST)
def test_a_dynamic_size_that_is_zero_in_the_example(name, target, device):
    def fn(x, times):
        return EMPTY_AT_FIRST[name](x.repeat(times, 2))

    compiled = torch.compile(fn, backend="fusegen", dynamic=True, fullgraph=True, options={"target": target})
    for times in (0, 2):
        torch.testing.assert_close(compiled(x := torch.randn(3, 5, device=device), times), fn(x, times))


@pytest.mark.parametrize("dynamic", [False, True])
def test_positions_are_divided_as_in_eager(dynamic, device):
    def fn(x):
        at = torch.arange(len(x), device=x.device)
        return x + at * 1000003 // 7, x + at * 1000003 % 1009, (at - 5) // 3 + (at - 5) % 4, at // -3 + at.fmod(6) // 2

    x = torch.arange(5000, device=device)
    torch.testing.assert_close(torch.compile(fn, backend="fusegen", dynamic=dynamic)(x), fn(x))


@pytest.mark.parametrize(
    ("factor", "modulus", "rounds"), [(1103515245, 2**31 - 1, 3), (997, 1009, 8), (2**30, 1000, 1)]
)
def test_a_hash_of_positions_wraps_as_in_eager(factor, modulus, rounds, device):
    def fn(x):
        at = torch.arange(len(x), device=x.device)
        wrapped = (at * factor // 3 * factor // 7 * factor) % modulus
        for _ in range(rounds):
            at = (at * factor + 12345) % modulus
        return x + at, x + wrapped

    x = torch.arange(300, device=device)
    for dynamic in (False, True):
        torch.testing.assert_close(torch.compile(fn, backend="fusegen", dynamic=dynamic)(x), fn(x))


def test_a_value_for_each_column_does_not_keep_a_long_reduction_from_being_split():
    def fn(x, mean):
        rounded = mean.bfloat16()
        centred = x - rounded.float()
        return centred * (centred * x).sum(0), rounded

    launches = plan(fn, torch.empty(400_000, 64), torch.empty(64), runs=False).launches
    assert max(launch.programs for launch in launches if launch.nests[0].combines) > 100
