"""What fusegen assumes of torch's private API. A failure here means that torch has changed under it."""

import inspect
import operator
from unittest import mock

import pytest
import torch
from torch._functorch import aot_autograd, partitioners
from torch._functorch._aot_autograd import autograd_cache, schemas
from torch._higher_order_ops import wrap
from torch.utils.checkpoint import checkpoint

from fusegen import torch_internals
from fusegen.doctor import examine
from fusegen.torch_internals import cuda, dynamo, operators, tensors

pytestmark = pytest.mark.quick

PATCHED = {  # with the parameters that lead
    partitioners.choose_saved_values_set: ["joint_graph", "node_info", "memory_budget"],
    aot_autograd.create_aot_state: ["stack", "flat_fn"],
    schemas.MemoryFormatMeta.from_tensor: ["t"],
    autograd_cache.AOTAutogradCache.iterate_over_candidates: ["local", "remote_cache", "key"],
    autograd_cache.AOTAutogradCache._write_to_local_cache: ["key", "content"],
    autograd_cache.AOTAutogradCache.save: ["key", "entry"],
    autograd_cache.check_node_safe: ["node"],
    partitioners.reordering_to_mimic_autograd_engine: ["gm"],
    wrap.tag_activation_checkpoint_impl: ["gmod"],
}


def test_this_torch_is_a_checked_one():
    assert torch_internals.unchecked_version() is None


def test_an_unchecked_torch_gets_one_warning_and_a_note_from_the_doctor(capsys, recwarn):
    torch_internals.warn_of_unchecked_version.cache_clear()
    with mock.patch.object(torch_internals, "CHECKED_VERSIONS", ("1.0",)):
        for fn in (lambda x: x + 1, lambda x: x * 2):
            torch.compile(fn, backend="fusegen")(torch.ones(2))
        assert examine()
    assert sum("checked on torch 1.0" in str(warning.message) for warning in recwarn) == 1
    assert "checked on torch 1.0" in capsys.readouterr().out


@pytest.mark.parametrize("function", PATCHED, ids=lambda function: function.__name__)
def test_patched_functions_keep_their_parameters(function):
    assert list(inspect.signature(function).parameters)[: len(PATCHED[function])] == PATCHED[function]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (partitioners, "choose_saved_values_set"),
        (aot_autograd, "create_aot_state"),
        (schemas.MemoryFormatMeta, "from_tensor"),
        (wrap, "tag_activation_checkpoint_impl"),
        (autograd_cache, "autograd_cache_key"),
        (autograd_cache.AOTAutogradCache, "iterate_over_candidates"),
        (autograd_cache.AOTAutogradCache, "_write_to_local_cache"),
    ],
)
def test_torch_still_calls_what_is_patched(owner, name, tmp_path, monkeypatch):
    """A patch that torch bypassed would fail silently."""
    monkeypatch.setenv("FUSEGEN_CACHE_DIR", str(tmp_path))
    called, start = [], mock._patch.__enter__

    def spying(patch):
        if patch.attribute == name and patch.getter() is owner:
            ours = patch.new
            patch.new = staticmethod(lambda *args, **kwargs: called.append(name) or ours(*args, **kwargs))
        return start(patch)

    monkeypatch.setattr(mock._patch, "__enter__", spying)
    compiled = torch.compile(lambda x: checkpoint(torch.sin, x, use_reentrant=False), backend="fusegen")
    compiled(torch.ones(2, requires_grad=True)).sum().backward()
    assert called


def test_settings_can_be_read():
    for path in (*dynamo.ATTENTION_SETTINGS, dynamo.ATTENTION_ORDER, dynamo.FILL_SETTING, *dynamo.LIBRARY_SETTINGS):
        assert isinstance(operator.attrgetter(path)(torch)(), bool | list)
    assert cuda.library_settings() == cuda.library_settings()


def test_reference_counts():
    x = torch.ones(4)
    assert (tensors.storage_use_count(tensors.storage_id_of(x)), tensors.tensor_use_count(x)) == (2, 1)
    view = x[1:]
    assert tensors.storage_use_count(tensors.storage_id_of(x)) == 3 and tensors.base_of(view) is x


def test_native_guards_tell_tensors_apart():
    x = torch.ones(2, 2)
    check = tensors.guard_on([x])
    others = x.t(), x.double(), x[:1], torch._neg_view(x), torch._efficientzerotensor(2, 2)
    assert check(x + 1) and not any(map(check, others))
    assert tensors.overlapping([x[0], x[:, 0]]) == {0, 1} and not tensors.overlapping([x[0], x[1]])


def test_schemas():
    op = torch.ops.aten.add_.Tensor
    assert (operators.base_name(op), operators.written_arguments(op)) == ("add_", ("self",))
    assert operators.named_arguments(op, (1, 2), {}) == {"self": 1, "other": 2, "alpha": 1}


@pytest.mark.skipif("name" not in inspect.signature(torch.compile).parameters, reason="this torch takes no name")
def test_a_compiled_function_may_be_given_a_name():
    assert torch.compile(lambda x: x + 1, backend="fusegen", name="shift")(torch.ones(())) == 2
