"""Runs one trial eagerly and compiled, and gives a verdict."""

import contextlib
import functools
import traceback

import torch
from torch.testing._comparison import default_tolerances
from torch.utils._pytree import tree_leaves, tree_map

import fusegen
from tests.compare import significant_strides, tensors_in
from tests.opinfo.draw import draw
from tests.opinfo.tolerances import loosened
from tests.pool import is_poisoned

# From best to worst. A trial that eager itself refuses is "skipped".
VERDICTS = ("generated", "library call", "fallback", "untraceable", "wrong")
_DOUBLE = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
_DOUBLE[torch.complex64] = torch.complex128


def _fresh(leaf, types):
    """A copy with the same strides and offset, in the type that `types` maps its own to."""
    if isinstance(leaf, torch.dtype):
        return types.get(leaf, leaf)
    if not isinstance(leaf, torch.Tensor):
        return leaf
    t, dtype = leaf.detach(), types.get(leaf.dtype, leaf.dtype)
    if t.layout is not torch.strided or t.is_conj() or t.is_neg():
        return t.to(dtype, copy=True).requires_grad_(leaf.requires_grad)
    memory = t.new_empty(0).set_(t.untyped_storage()).to(dtype, copy=True)
    copy = memory.new_empty(0).set_(memory.untyped_storage(), t.storage_offset(), t.shape, t.stride())
    return copy.requires_grad_(leaf.requires_grad)


def _cotangent(output):
    """Multiples of 1/16, which every type holds exactly."""
    steps = torch.randint(-16, 17, output.shape, generator=torch.Generator().manual_seed(1))
    return (steps / 16).to(output.device, output.dtype)


def observe(call, trial, types=None):
    """All that a call shows, by name: its results, its inputs afterwards, and their gradients."""
    args, kwargs = tree_map(functools.partial(_fresh, types=types or {}), (trial.args, trial.kwargs))
    torch.manual_seed(0)
    results, inputs = tree_leaves(call(*args, **kwargs)), tensors_in((args, kwargs))
    seen = {f"result {i}": result for i, result in enumerate(results)}
    seen |= {f"input {i}": t for i, t in enumerate(inputs)}
    outputs, leaves = ([t for t in tensors_in(group) if t.requires_grad] for group in (results, inputs))
    if trial.gradients and outputs and leaves:
        cotangents = [_cotangent(output) for output in outputs]
        gradients = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True, materialize_grads=True)
        seen |= {f"gradient {i}": gradient for i, gradient in enumerate(gradients)}
    if any(t.is_cuda for t in tensors_in(seen)):
        torch.cuda.synchronize()
    return seen


def _is_as_accurate(got, want, exact, one_by_one, slack):
    """Whether each element is close to eager's, or no further from float64 than eager's worst, or its own, is."""
    if not isinstance(exact, torch.Tensor) or exact.shape != want.shape or want.dtype not in _DOUBLE:
        return False
    rtol, atol = default_tolerances(want)
    is_exact = got.to_dense() == exact.to_dense().to(got.dtype)  # also where float64 overflows the type
    got, want, exact = (t.detach().to_dense().to(_DOUBLE[want.dtype]) for t in (got, want, exact))
    allowed = (want - exact).abs().nan_to_num(0, 0, 0)
    allowed = slack * (allowed if one_by_one else allowed.max())
    return bool(
        (is_exact | torch.isclose(got, want, rtol, atol, equal_nan=True) | ((got - exact).abs() <= allowed)).all()
    )


def _compare(name, got, want, exact, rule, one_by_one):
    if not isinstance(want, torch.Tensor):
        assert got == want or (got != got and want != want), f"{name} is {got}, eager has {want}"
        return
    facts = [(t.dtype, tuple(t.shape), t.device, t.layout) for t in (got, want)]
    assert facts[0] == facts[1], f"{name} is {facts[0]}, eager has {facts[1]}"
    if rule.values:
        try:
            torch.testing.assert_close(got, want, rtol=rule.rtol, atol=rule.atol, equal_nan=True)
        except AssertionError as error:
            assert _is_as_accurate(got, want, exact().get(name), one_by_one, rule.slack), f"{name}: {error}"


class StrideError(AssertionError):
    """All but the strides is right."""


def _compare_strides(name, got, want):
    # Autograd promises no layout for a gradient: it restrides one as it accumulates it.
    is_promised = isinstance(want, torch.Tensor) and want.layout is torch.strided and not name.startswith("gradient")
    if is_promised and significant_strides(got) != significant_strides(want):
        raise StrideError(f"{name} has strides {got.stride()}, eager has {want.stride()}")


def _random_state(device):
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])])


class _Examination:
    def __init__(self, case, trial, device):
        self.trial, self.rule = trial, loosened(case.op, case.dtype)
        op = trial.function
        self.function = lambda *args, **kwargs: op(*args, **kwargs)
        self.settings = {"fullgraph": True, "dynamic": trial.dynamic}
        self.want = self._observe_eager()
        after = _random_state(device)
        torch.manual_seed(0)
        self.is_random = not torch.equal(after, _random_state(device))
        self.exact = functools.cache(self._in_float64)

    def _observe_eager(self, types=None):
        seen = observe(self.function, self.trial, types)
        if self.rule.gradients_from_cpu:
            on_cpu = observe(lambda x, *args, **kwargs: self.function(x.cpu(), *args, **kwargs), self.trial, types)
            seen |= {name: value for name, value in on_cpu.items() if name.startswith("gradient")}
        return seen

    def _in_float64(self):
        with contextlib.suppress(Exception):
            return self._observe_eager(_DOUBLE)
        return {}

    def check(self, call, rule):
        got = observe(call, self.trial)
        assert got.keys() == self.want.keys(), f"gives {list(got)}, eager gives {list(self.want)}"
        for name, want in self.want.items():
            _compare(name, got[name], want, self.exact, rule, one_by_one=self.trial.special)
        for name, want in self.want.items() if rule.strides else ():
            _compare_strides(name, got[name], want)

    def check_fusegen(self, rule, **options):
        reports = []

        def call(*args, **kwargs):
            reports.append(fusegen.explain(self.function, options=options, **self.settings)(*args, **kwargs))
            return reports[0].result

        self.check(call, rule)
        return reports[0]

    def outcome(self):
        # Our random stream is not eager's, so values are compared under the option that asks for eager's.
        report = self.check_fusegen(self.rule._replace(values=False) if self.is_random else self.rule)
        if self.is_random:
            self.check_fusegen(self.rule, eager_random=True)
        calls = report.fallbacks or report.library_calls
        verdict = "fallback" if report.fallbacks else "library call" if calls else "generated"
        return {"verdict": verdict, "detail": " ".join(sorted(set(map(str, calls))))}

    def passes_aot_eager(self, strides):
        torch._dynamo.reset()
        try:
            self.check(
                torch.compile(self.function, backend="aot_eager", **self.settings), self.rule._replace(strides=strides)
            )
        except Exception:
            return False
        return True


def _summary(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def judge(case, device, seed=0, announce=lambda outcome: None, verbose=False):
    """The outcome of a case. `announce` is told what the outcome is if the process dies from then on."""
    try:
        trial = draw(case, device, seed)
        if trial is None:
            return {"verdict": "skipped", "detail": "no sample"}
        examination = _Examination(case, trial, device)
    except Exception as error:
        return {"verdict": "skipped", "detail": _summary(error)}
    announce({"verdict": "wrong", "trial": str(trial)})
    try:
        return examination.outcome() | {"trial": str(trial)}
    except Exception as error:
        if verbose:
            traceback.print_exc()
        outcome = {"verdict": "wrong", "detail": _summary(error), "trial": str(trial)}
        only_strides = isinstance(error, StrideError)  # if not, wrong strides under aot_eager excuse nothing
    if is_poisoned(device):
        return outcome
    announce(outcome | {"verdict": "untraceable"})
    return outcome if examination.passes_aot_eager(only_strides) else outcome | {"verdict": "untraceable"}
