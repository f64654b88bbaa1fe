"""Outputs, gradients and updated buffers of real models are as close to float64's as eager's are."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from fusegen.backend import compile_graph
from fusegen.debug.summary import summarize
from tests.models.zoo import ZOO, mixture_of_experts, unet

MAY_FALL_BACK = ("sort", "topk", "nonzero", "unique")


@pytest.fixture(autouse=True)
def exact_convolutions():
    """TF32 would hide errors a thousand times those of float32."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def observe(case, device, dtype, wrap=lambda fn: fn):
    model = copy.deepcopy(case.model).to(device, dtype)
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), case.inputs)
    outputs = tree_leaves(wrap(lambda inputs: case.call(model, inputs))(inputs))
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(out.shape, generator=generator).to(out) / out.numel() ** 0.5 for out in outputs]
    torch.autograd.backward(outputs, weights)
    seen = {f"output {number}": output.detach() for number, output in enumerate(outputs)}
    seen |= {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return seen | dict(model.named_buffers())


def assert_as_accurate(got, eager, exact):
    """Sums in another order round differently, and a deep model magnifies that, so float64 is the judge."""
    assert got.keys() == eager.keys()
    for name, truth in exact.items():
        assert (got[name].dtype, got[name].shape) == (eager[name].dtype, eager[name].shape), name
        ours, eagers = ((seen[name].double() - truth.double()).norm().item() for seen in (got, eager))
        size = truth.double().norm().item()
        assert ours <= 4 * eagers + 1e-5 * size, (
            f"{name} of size {size:.2g} is off by {ours:.2g}, eager's by {eagers:.2g}"
        )


def observe_compiled(case, device, dtype):
    graphs = []

    def compiled(fn):
        return torch.compile(fn, backend=lambda *args: compile_graph(*args, observer=graphs.append))

    seen = observe(case, device, dtype, compiled)
    report = summarize(graphs, None)
    assert {kernel.graph for kernel in report.kernels} >= {"forward", "backward"}
    assert not {call.op for call in report.fallbacks if not any(name in call.op for name in MAY_FALL_BACK)}
    return seen


@pytest.mark.parametrize("build", ZOO)
def test_forward_and_gradients(build, device):
    case = build(full=device == "cuda")
    got = observe_compiled(case, device, torch.float32)
    assert_as_accurate(got, observe(case, device, torch.float32), observe(case, device, torch.float64))


@pytest.mark.gpu
@pytest.mark.parametrize("build", ZOO)
def test_replayed_training_follows_eager(build):
    """The parameters change at each step, so a stale or overwritten tensor shows."""
    case = build(full=False)
    inputs = tree_map_only(torch.Tensor, lambda x: (x.double() if x.is_floating_point() else x).cuda(), case.inputs)

    def train(wrap):
        model = copy.deepcopy(case.model).cuda().double()
        optimizer, call = torch.optim.SGD(model.parameters(), lr=1e-3), wrap(lambda inputs: case.call(model, inputs))
        for step in range(7):
            loss = sum(output.sin().mean() for output in tree_leaves(call(inputs)))
            if step >= 3:  # until then, the gradients accumulate
                optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss, model.state_dict()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fusegen runs a graph without CUDA graphs, because (copying|its sizes or)")
        got = train(lambda fn: torch.compile(fn, backend="fusegen", mode="reduce-overhead"))
    torch.testing.assert_close(got, train(lambda fn: fn), rtol=1e-5, atol=1e-7)  # some layers compute in float32


@pytest.mark.gpu
def test_full_unet_with_max_pooling(device):
    """In float64, where no window's two largest elements are within a rounding of each other."""
    case = unet(full=True, pool=F.max_pool2d)
    got, want = observe_compiled(case, device, torch.float64), observe(case, device, torch.float64)
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-12)


def test_grouped_experts_in_bfloat16(device):
    """Tiny on a GPU too: among many tokens, one rounding is bound to choose another expert."""
    case = mixture_of_experts(full=False, experts="grouped_mm")
    got, eager = observe_compiled(case, device, torch.bfloat16), observe(case, device, torch.bfloat16)
    case.model.set_experts_implementation("eager")  # the grouped product has no float64
    assert_as_accurate(got, eager, observe(case, device, torch.float64))
