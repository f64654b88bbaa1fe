"""Options and errors."""

from unittest import mock

import pytest
import torch

import fusegen
from fusegen import config
from fusegen.config import Options, resolve
from fusegen.lowering import LOWERINGS

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"colour": 1}}, "no option 'colour'.*max_kernel_args"),
        ({"mode": "fast"}, "no mode 'fast'.*reduce-overhead"),
        ({"options": {"cpu_target": "gpu"}}, "cpu_target must be one of .*'interpreter'"),
        ({"options": {"max_kernel_args": 0}}, "max_kernel_args must be an integer from 4"),
        ({"options": {"foreach_tables": "no"}}, "foreach_tables must be True or False"),
        ({"options": {"max_autotun": True}}, "no option 'max_autotun'. Did you mean 'max_autotune'"),
        ({"options": {"max_autotune": "no"}}, "max_autotune must be True or False"),
    ],
)
def test_bad_settings_are_refused_with_the_valid_ones(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="fusegen", **settings)(torch.ones(2))


@pytest.fixture
def not_yet_warned():
    config._warn_ignored.cache_clear()


@pytest.mark.filterwarnings("error:fusegen ignores")
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"triton.cudagraphs": True, "fallback_random": True}, {"cuda_graphs": True, "eager_random": True}),
        ({"max-autotune": True, "coordinate_descent_tuning": False}, {"autotune": True}),
        ({"autotune": False, "max_autotune": True}, {}),
        ({"trace.enabled": True, "trace.debug_dir": "here"}, {"debug_dir": "here"}),
        ({"trace.enabled": True}, {"debug_dir": "torch_compile_debug"}),
        ({"trace.debug_dir": "here", "emulate_precision_casts": True}, {}),
    ],
)
def test_inductors_options_are_translated(theirs, ours, not_yet_warned):
    assert resolve(options=theirs) == resolve(options=ours)


def test_every_mode_of_inductor_is_known():
    assert set(torch._inductor.list_mode_options()) <= set(config.MODES)


@pytest.mark.parametrize("settings", [{"mode": "lite"}, {"options": {"fallback_random": True}}])
def test_inductors_ways_to_draw_eagers_numbers(settings):
    def noisy(x):
        return x + torch.rand_like(x)

    x = torch.zeros(8)
    draws = [(torch.manual_seed(1), fn(x))[1] for fn in (noisy, torch.compile(noisy, backend="fusegen", **settings))]
    assert torch.equal(*draws)


def test_inductors_settings_and_variables_count_least(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CUDAGRAPHS", "1")
    monkeypatch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE", "1")
    monkeypatch.delenv("FUSEGEN_CPU_TARGET")
    with torch._inductor.config.patch(fallback_random=True):
        assert resolve() == Options(cuda_graphs=True, autotune=True, eager_random=True)
        monkeypatch.setenv("FUSEGEN_AUTOTUNE", "0")
        assert resolve(options={"fallback_random": False}) == Options(cuda_graphs=True)
    assert resolve() == Options(cuda_graphs=True)


def test_what_has_no_meaning_here_gets_one_warning(monkeypatch, recwarn, not_yet_warned):
    monkeypatch.setenv("TORCHINDUCTOR_FREEZING", "1")
    with torch._inductor.config.patch(shape_padding=False):
        for fn in (lambda x: x + 1, lambda x: x * 2):
            assert torch.compile(fn, backend="fusegen", options={"nan_asserts": True})(torch.ones(1)).item() == 2
    warned = [str(warning.message) for warning in recwarn if "fusegen ignores" in str(warning.message)]
    for words in ("'TORCHINDUCTOR_FREEZING'", "'shape_padding'", "nearest option is 'check'"):
        assert sum(words in message for message in warned) == 1


def test_a_fault_names_the_stage_the_op_and_the_line():
    broken = LOWERINGS[torch.ops.aten.sin.default]._replace(rule=lambda *_: 1 / 0)
    expected = r"(?s)CompileError: fusegen failed in the lowering of aten.sin.default.*test_interface.py.*x.sin\(\)"
    with mock.patch.dict(LOWERINGS, {torch.ops.aten.sin.default: broken}), pytest.raises(Exception, match=expected):
        fusegen.explain(lambda x: x.sin())(torch.ones(2))


def test_library_calls_and_fallbacks_are_listed(device, library_products):
    x = torch.randn(6, 6, device=device, requires_grad=True)
    report = fusegen.explain(lambda x: (x @ x).relu() + x.detach().matrix_exp())(x)
    torch.testing.assert_close(report.result, (x @ x).relu() + x.detach().matrix_exp())
    assert [str(call) for call in report.library_calls] == ["aten.mm.default"] * 3
    assert [str(call) for call in report.fallbacks] == ["aten.linalg_matrix_exp.default"]
    assert all(kernel.name in kernel.source and kernel.name in str(report) for kernel in report.kernels)
