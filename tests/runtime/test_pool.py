"""The memory that CUDA graphs share: little is taken, and none that a caller holds is written."""

import itertools
import random
from unittest import mock

import pytest
import torch

from fusegen.runtime.cuda_graphs.pool import LARGEST_SMALL, UNIT, Loan, Output, Segment, lies_in_a_pool, surrendered
from fusegen.runtime.cuda_graphs.recording import Recording
from tests.runtime.helpers import fill_free_blocks, replayed, reserved
from tests.runtime.programs import (
    STEPS,
    exact_functions,
    shuffled_calls,
    shuffled_calls_in_threads,
    small_integers,
    two_graphs,
)

gpu = pytest.mark.gpu
pytestmark = pytest.mark.filterwarnings("error:fusegen runs a graph without")
MB = 2**20


@pytest.mark.parametrize("is_small", [False, True])
def test_a_segment_is_divided_into_requests_that_come_from_it(is_small):
    rng = random.Random(0)
    sizes = range(UNIT, MB + 1, UNIT) if is_small else range(MB + UNIT, 3 * MB, UNIT)
    for _ in range(200):
        segment, blocks, end = Segment(64 * MB, 84 * MB, is_small), [], 64 * MB
        while (start := end + rng.choice([0, UNIT, MB, 3 * MB])) + (size := rng.choice(sizes)) <= segment.end:
            blocks.append((start, end := start + size))
        pieces = segment.pieces([0, *itertools.chain(*blocks), 99 * MB])
        ends = list(itertools.accumulate(pieces, initial=segment.start))
        assert ends[-1] == segment.end and all(size > 0 and (size <= LARGEST_SMALL) == is_small for size in pieces)
        assert not any(start < cut < end for start, end in blocks for cut in ends)
        assert not any(sum(low <= start < high for start, _ in blocks) > 1 for low, high in itertools.pairwise(ends))


@pytest.mark.parametrize("hold", [lambda t: t, lambda t: t[1:], lambda t: t.detach(), lambda t: t.untyped_storage()])
def test_a_loan_is_surrendered_only_if_nothing_else_reaches_it(hold):
    loan = Loan(torch.UntypedStorage(16), Output(), frozenset())
    loan.mark_idle()
    args = [loan.words.data, loan.words.data]
    held = hold(args[0])
    assert surrendered(args, {0: loan, 1: loan}) == set()
    del held
    assert surrendered(args, {0: loan, 1: loan}) == {loan} and surrendered(args, {0: loan}) == set()
    args.clear()
    assert loan.holders() == 0


@gpu
@pytest.mark.parametrize("step", STEPS)
def test_training_takes_about_the_memory_of_the_default_mode(step, captures):
    x = torch.randn(2**16, 256, device="cuda")

    def train(mode):
        torch._dynamo.reset()
        (model, loss_of), _fillers = two_graphs("cuda"), fill_free_blocks()
        compiled, before = torch.compile(loss_of, backend="fusegen", mode=mode), reserved()
        torch.cuda.reset_peak_memory_stats()
        for number in range(10):
            loss = step(model, compiled, x)
            if number == 5:
                captures.reset_mock()
        assert not captures.called
        return torch.cuda.max_memory_reserved() - before, [loss.item(), [p.grad.clone() for p in model.parameters()]]

    (plain, want), (shared, got) = train(None), train("reduce-overhead")
    torch.testing.assert_close(got, want)
    assert shared < 1.15 * plain


@gpu
def test_sizes_share_memory():
    compiled = replayed(lambda x: (x * 2).cumsum(1).flip(0).cumsum(0)[-1] + 1, dynamic=True)
    x = torch.ones(4096, 4096, device="cuda")
    before, used = reserved(), []
    for rows in range(4096, 4090, -1):
        for _ in range(3):
            compiled(x[:rows])
        used.append(reserved() - before)
    assert used[0] > 60 * MB and used[-1] < 1.2 * used[0]


@gpu
def test_a_reset_returns_the_memory_once_no_result_lies_in_it():
    compiled, x = replayed(lambda x: x + 1), torch.ones(2**22, device="cuda")
    before = reserved()
    compiled(x)
    result = compiled(x)
    torch.compiler.reset()
    reserved()
    others = [torch.zeros_like(x) for _ in range(4)]
    assert result.eq(2).all()
    del result, others
    assert reserved() - before < 8 * MB


@gpu
def test_gradients_that_are_dropped_at_once_are_lent():
    model, loss_of = two_graphs("cuda")
    compiled, x = replayed(loss_of), torch.randn(8, 256, device="cuda")
    for _ in range(300):
        torch.autograd.grad(compiled(x), list(model.parameters()))
    assert all(map(lies_in_a_pool, torch.autograd.grad(compiled(x), list(model.parameters()))))


@gpu
def test_a_backward_pass_spares_saved_tensors_that_are_needed_again(replays):
    model, loss_of = two_graphs("cuda")
    compiled, x = replayed(loss_of), torch.randn(2**15, 256, device="cuda")
    want = torch.autograd.grad(torch.compile(lambda x: loss_of(x), backend="fusegen")(x), list(model.parameters()))
    for passes in (1, 1, 1, 3, 1, 2):
        loss = compiled(x)
        for left in reversed(range(passes)):
            torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters()), retain_graph=left > 0), want)
    assert replays.call_count == 2 * 5 + 2 * 8


@gpu
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_the_next_call_works_after_a_failed_capture(error, replays):
    first, second = replayed(lambda x: x + 1), replayed(lambda x: x @ x)
    x = torch.ones(1024, 1024, device="cuda")
    second(first(x))
    held = first(x)
    with mock.patch.object(Recording, "_sort_results", side_effect=error), pytest.raises(error):
        second(held)
    assert second(held).eq(4096).all() and held.eq(2).all() and replays.call_count == 2


@gpu
def test_two_leaves_with_one_gradient_do_not_share_its_memory():
    a, b = (torch.zeros(8, device="cuda", requires_grad=True) for _ in range(2))
    compiled = replayed(lambda a, b: (a + b).sin().sum())
    for _ in range(4):
        a.grad = b.grad = None
        compiled(a, b).backward()
        a.grad.mul_(3)
        assert a.grad.eq(3).all() and b.grad.eq(1).all()


@gpu
def test_inference_mode_has_recordings_of_its_own():
    compiled, xs = replayed(lambda x: x + 1), [torch.full((4,), float(n), device="cuda") for n in range(4)]
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            for x in xs:
                assert compiled(x).is_inference() == (mode is torch.inference_mode)
                assert torch.equal(compiled(x), x + 1)


@pytest.fixture(
    params=[
        ("expandable_segments:False", "expandable_segments:False"),
        ("expandable_segments:True", "expandable_segments:False"),
        ("max_split_size_mb:21", "max_split_size_mb:100000"),
        ("roundup_power2_divisions:2", "roundup_power2_divisions:1"),
    ],
    ids=lambda settings: settings[0],
)
def allocator(request):
    reserved()
    torch._C._accelerator_setAllocatorSettings(request.param[0])
    yield
    torch._dynamo.reset()
    reserved()
    torch._C._accelerator_setAllocatorSettings(request.param[1])


@gpu
def test_no_order_of_calls_writes_over_what_is_held(allocator, replays):
    weight = small_integers(64, 1, "cuda").requires_grad_()
    for seed in range(3):
        torch._dynamo.reset()
        shuffled_calls(seed, weight, exact_functions(), steps=120)
    assert replays.call_count > 200


@gpu
def test_threads_share_a_pool(replays):
    shuffled_calls_in_threads(small_integers(64, 1, "cuda").requires_grad_(), [None, None, torch.cuda.Stream()])
    assert replays.call_count > 80
