"""A large result that gets no gradient costs no tensor of zeros."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters

from fusegen.runtime import entry


@pytest.fixture(autouse=True)
def made():
    """The bytes of the zeros that stand for each missing gradient."""
    sizes, zeros = [], entry._zeros

    def noted(*args):
        sizes.append((tensor := zeros(*args)).untyped_storage().nbytes())
        return tensor

    with (
        mock.patch("fusegen.capture.passes.missing_gradients.LEAST_BYTES", 64),
        mock.patch.object(entry, "_zeros", noted),
    ):
        yield sizes


def model(x, w):
    hidden = x.sin()
    logits = F.linear(hidden, w)
    return logits.logsumexp(-1).mean(), logits, hidden.mT, F.linear(x, w * 2)


def arguments(device, batch=2, length=5):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((batch, length, 6), (9, 6))]


def gradients(fn, args, used):
    results = fn(*args)
    return torch.autograd.grad(sum(results[n].cos().sum() for n in used), args)


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_results_may_go_unused(dynamic, device):
    compiled = torch.compile(model, backend="fusegen", dynamic=dynamic)
    for sizes in [(2, 5), (1, 7), (3, 4)][: 1 + 2 * dynamic]:
        args = arguments(device, *sizes)
        for used in [(0,), (0, 1), (0,), (1,), (2, 3), (0, 1, 2, 3), (3,), (0,)]:
            torch.testing.assert_close(gradients(compiled, args, used), gradients(model, args, used))


def test_one_row_stands_for_the_logits_gradient(made, device, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEGEN_CACHE_DIR", str(tmp_path))
    for is_cached in (False, True):
        torch._dynamo.reset()
        made.clear()
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        gradients(torch.compile(lambda x, w: model(x, w)[:2], backend="fusegen"), arguments(device), [0])
        assert made == [9 * 4] and counters["aot_autograd"]["autograd_cache_hit"] == hits + is_cached


class Strided(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad.as_strided(grad.shape, grad.stride()) * 2)


@pytest.mark.parametrize("result", [Strided.apply, lambda x: torch.complex(x, x * 2)], ids=["strides", "complex"])
def test_a_gradient_that_is_read_by_its_strides_is_whole(result, made, device):
    x = torch.randn(8, 6, device=device, requires_grad=True)
    loss, _ = torch.compile(lambda x: (x.sin().sum(), result(x)), backend="fusegen")(x)
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], x.cos())
    assert all(size >= x.nbytes for size in made)


def test_a_gradient_in_another_layout(device):
    args, grad = arguments(device), torch.randn(5, 1, 9, device=device).expand(5, 2, 9).transpose(0, 1)
    compiled = torch.compile(lambda x, w: model(x, w)[:2], backend="fusegen")
    torch.testing.assert_close(*(torch.autograd.grad(fn(*args)[1], args, grad) for fn in (compiled, model)))


def test_under_compiled_autograd(device):
    args = arguments(device)
    loss = torch.compile(model, backend="fusegen")(*args)[0]
    with compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([arg.grad for arg in args], list(torch.autograd.grad(model(*args)[0], args)))
