"""Compares a drawn program with eager."""

import contextlib
import math
import os
import statistics
import warnings
from unittest import mock

import torch

from fusegen.capture.attention import relative
from fusegen.capture.passes import missing_gradients
from fusegen.capture.passes.chunks import choice, writing
from fusegen.lowering.ops.attention import finite_masks, formulas, walks
from fusegen.scheduler.placement import checks
from tests.compare import assert_same, observe, significant_strides
from tests.fuzz import reach
from tests.fuzz.memory import GuardedMemory

TIMES_THE_NOISE = 4  # as in the tests of models
FEW = 64  # elements. Among fewer, a sample of the noise may be small by luck
SHAKES = 7  # for a result with so few, the median of so many samples is taken


class Invalid(Exception):
    """Eager refuses the program, as it may once that has shrunk or grown."""


def _each_tensor(change, args):
    return [change(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]


def _in_float64(tensor, change=lambda wide: wide):
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return tensor.clone()
    return change(tensor.detach().to(torch.float64, copy=True)).requires_grad_(tensor.requires_grad)


def _shaking(size, seed):
    """Changes float64 copies of tensors at random, by about that share. Zeros stay zeros."""
    generator = torch.Generator().manual_seed(seed)

    def shaken(wide):
        return wide * (1 + size * torch.randn(wide.shape, generator=generator).to(wide))

    return lambda tensor: _in_float64(tensor, shaken)


def _cotangent(output):
    """Eighths, which every dtype holds. Where the output is not finite, a gradient means nothing."""
    torch.manual_seed(output.numel())
    eighths = torch.randint(-8, 9, output.shape, device=output.device) / 8
    return torch.where(output.isfinite(), eighths, 0).to(output.dtype)


def _results(fn, args, trains):
    """The outputs, what became of the inputs, and the gradients."""
    leaves = {n: arg for n, arg in enumerate(args) if isinstance(arg, torch.Tensor) and arg.requires_grad}
    with torch.set_grad_enabled(trains):
        outputs = fn(*args)
    seen = {f"output {n}": output for n, output in enumerate(outputs)}
    seen |= {f"input {n}": arg for n, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
    grads = [torch.zeros_like(leaf) for leaf in leaves.values()]
    if live := [output for output in outputs if trains and output.requires_grad]:
        grads = torch.autograd.grad(live, [*leaves.values()], [*map(_cotangent, live)], materialize_grads=True)
    seen |= {f"gradient of input {n}": grad for n, grad in zip(leaves, grads)}
    return {key: tensor.detach() for key, tensor in seen.items()}


def _assert_within_noise(got, eager, truth, shaken, step):
    """The noise is how far the float64 result is from eager's, or moves when the inputs change by one rounding."""
    got, eager, truth, *shaken = (tensor.double() for tensor in (got, eager, truth, *shaken))
    is_finite = eager.isfinite()
    torch.testing.assert_close(got.where(~is_finite, 0), eager.where(~is_finite, 0), equal_nan=True)
    assert got[is_finite].isfinite().all(), f"{(~got[is_finite].isfinite()).sum()} of {got.numel()} are not finite"
    is_finite &= torch.stack([truth, *shaken]).isfinite().all(0)
    if not is_finite.any():
        return
    times = TIMES_THE_NOISE * (4 if is_finite.sum() < FEW else 1)
    for name, order in (("norm", 2), ("largest element", torch.inf)):
        ours, theirs, *moved = (torch.linalg.vector_norm((x - truth)[is_finite], order) for x in (got, eager, *shaken))
        size = torch.linalg.vector_norm(truth[is_finite], order)
        noise = max(theirs, statistics.median(moved), size * step / 2)
        assert ours <= times * noise, f"the error's {name} is {ours:.3g}, the noise {noise:.3g}, the value's {size:.3g}"


def _gaps_of(tensor):
    """The bytes of its storage that belong to none of its elements."""
    storage = tensor.untyped_storage().clone()
    tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()).view(
        {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    ).zero_()
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)


def _compare_inexact(program, compiled, make_args, guarded, settings):
    def reference(dtype, change):
        fn = program.function(*settings, dtype, is_reference=True)
        return _results(fn, _each_tensor(change, make_args()), program.trains)

    step = torch.finfo(program.dtype).eps
    try:
        eager = reference(None, lambda tensor: tensor)
    except Exception as error:
        raise Invalid(error) from error
    shakes = SHAKES if any(want.numel() < FEW for key, want in eager.items() if not key.startswith("input")) else 1
    truth = reference(torch.float64, _in_float64)
    shaken = [reference(torch.float64, _shaking(step / 2, seed)) for seed in range(shakes)]
    got = _results(compiled, guarded, program.trains)
    assert got.keys() == eager.keys(), f"there are {list(got)}, and in eager {list(eager)}"
    has_eagers_layouts = not any(line.reference for line in program.lines)
    for key, want in eager.items():
        try:
            assert (got[key].shape, got[key].dtype) == (want.shape, want.dtype), f"{got[key].shape} {got[key].dtype}"
            if has_eagers_layouts and key.startswith("output"):
                assert significant_strides(got[key]) == significant_strides(want), f"strides {got[key].stride()}"
            if key.startswith("input"):
                assert torch.equal(_gaps_of(got[key]), _gaps_of(want)), "its gaps were written to"
            if want.is_floating_point() and want.element_size() > 1:
                _assert_within_noise(got[key], want, truth[key], [each[key] for each in shaken], step)
            else:
                torch.testing.assert_close(got[key].double(), want.double(), rtol=0, atol=0, equal_nan=True)
        except AssertionError as error:
            raise AssertionError(f"{key}: {error}") from None


def _compare_exact(program, compiled, make_args, guarded, settings):
    try:
        want = observe(program.function(*settings), make_args())
    except Exception as error:
        raise Invalid(error) from error
    assert_same(observe(compiled, guarded), want)


def _difference(program, device, backend, memory):
    torch._dynamo.reset()
    options = dict(program.options)
    if os.environ.get("FUSEGEN_CPU_TARGET") == "cpp":
        options["cpu_target"] = "cpp"
    fn, named = program.function(device), {"options": options} if backend == "fusegen" else {}
    compiled = torch.compile(fn, backend=backend, dynamic=program.dynamic, fullgraph=True, **named)
    for is_grown in (False, True) if program.dynamic else (False,):
        fn.__globals__.update(program.scope(device, is_grown))
        try:
            guarded = _each_tensor(memory.copy_of, program.arguments(device, is_grown))
        except Exception as error:
            raise Invalid(error) from error
        compare = _compare_inexact if program.dtype else _compare_exact
        try:
            compare(program, compiled, lambda g=is_grown: program.arguments(device, g), guarded, (device, is_grown))
            memory.assert_bands_intact()
        except Invalid:
            if not is_grown:
                raise
        except Exception as error:
            return error
    return None


def _is_pytorchs_own(error, program, device):
    """Whether tracing alone fails alike. A line with a reference is one on which eager's values cannot be trusted."""
    if isinstance(error, AssertionError) and any(line.reference for line in program.lines):
        return False
    theirs = _difference(program, device, "aot_eager", GuardedMemory())
    return theirs is not None and isinstance(theirs, AssertionError) == isinstance(error, AssertionError)


def _with_small_chunks(program):
    """So that a small loss is planned as a large one would be."""
    stack = contextlib.ExitStack()
    if any(".reshape(-1)" in line.code for line in program.lines) and all(size.value < 1000 for size in program.sizes):
        stack.enter_context(mock.patch.multiple(choice, LEAST_ROWS=4, LEAST_BYTES=1, TIME_WEIGHT=0))
        stack.enter_context(mock.patch.object(writing, "ROW_TILE", 2))
        stack.enter_context(mock.patch.object(missing_gradients, "LEAST_BYTES", 64))
    return stack


def _with_short_contexts(program):
    """So that short attention is planned as a long one would be, in most programs."""
    stack = contextlib.ExitStack()
    if len(program.lines) % 4:
        stack.enter_context(mock.patch.object(finite_masks, "LEAST_SCORES", 0))
        for module in (relative, formulas):
            stack.enter_context(mock.patch.object(module, "LARGE_BYTES", 0))
        stack.enter_context(mock.patch.object(walks, "PROGRAMS", 1))
    return stack


def _with_checks_apart(program):
    """Small products then give up their checks, as long ones do."""
    is_small = dict(program.options).get("products") == "generated"
    return mock.patch.multiple(checks, SHARE=math.inf, GROUP_ROWS=1) if is_small else contextlib.nullcontext()


def judge(program, device):
    """A verdict: "passed", "failed", "invalid", or "untraceable" if it fails under aot_eager too."""
    memory, backwards = GuardedMemory(), "1" * (len(program.lines) % 2)  # races show in one order or the other
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.dict(os.environ, FUSEGEN_TEST_REVERSE_PROGRAMS=backwards),
        mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None),  # for gradients on a CPU
        _with_small_chunks(program),
        _with_short_contexts(program),
        _with_checks_apart(program),
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        try:
            with reach.noting() as reached, memory.serving_wrappers():
                error = _difference(program, device, "fusegen", memory)
        except Invalid as refusal:
            return {"verdict": "invalid", "detail": str(refusal)[:300]}
        if error is None:
            return {"verdict": "passed", "reached": reached}
        outcome = {"verdict": "failed", "detail": f"{type(error).__name__}: {str(error).strip()[:600]}"}
        if "CUDA error" not in outcome["detail"] and _is_pytorchs_own(error, program, device):
            outcome["verdict"] = "untraceable"
        return outcome
