"""`replace_inductor`, by itself and under libraries that name Inductor."""

import copy
from unittest import mock

import pytest
import torch
from torch import compile as compile_imported_early
from torch._dynamo.backends import registry

from fusegen import backend, switch
from fusegen.switch import replace_inductor


@pytest.fixture
def compiles(monkeypatch):
    """The options of each graph that reaches fusegen. Inductor gets its place back afterwards."""
    monkeypatch.setenv("FUSEGEN_CPU_TARGET", "aten")
    wrapper, seen, trace = torch._TorchCompileInductorWrapper, [], backend.capture.trace
    monkeypatch.setattr(wrapper, "__call__", wrapper.__call__)
    monkeypatch.setitem(registry._COMPILER_FNS, "inductor", registry.lookup_backend("inductor"))
    monkeypatch.setattr(backend.capture, "trace", lambda *args: seen.append(args[2].options) or trace(*args))
    yield seen
    wrapper.__new__ = lambda cls, *args, **kwargs: object.__new__(cls)  # Python cannot take a __new__ back
    replace_inductor.cache_clear()


def module_compiled(fn):
    module = type("Module", (torch.nn.Module,), {"forward": staticmethod(fn)})()
    module.compile()
    return module


WAYS = {
    "by default": lambda fn: torch.compile(fn),
    "by name": lambda fn: torch.compile(backend="inductor")(fn),
    "imported early": compile_imported_early,
    "Module.compile": module_compiled,
    "Dynamo's registry": lambda fn: torch._dynamo.optimize("inductor")(fn),
}


@pytest.mark.quick
@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_ask_for_inductor(way, compiles):
    replace_inductor()
    assert WAYS[way](lambda x: x + 1)(torch.ones(1)).item() == 2 and len(compiles) == 1


@pytest.mark.quick
def test_modes_and_options_carry_over_even_if_given_before(compiles):
    early = torch.compile(lambda x: x + 1, mode="max-autotune-no-cudagraphs")
    replace_inductor()
    by_mode = torch.compile(lambda x: 1 + x, mode="max-autotune-no-cudagraphs")
    by_options = torch.compile(lambda x: x * 2, options={"fallback_random": True, "products": "library"})
    assert [fn(torch.ones(1)).item() for fn in (early, by_mode, by_options)] == [2, 2, 2]
    assert [options.autotune for options in compiles] == [True, True, False]
    assert compiles[2].eager_random and compiles[2].products == "library"


@pytest.mark.quick
def test_it_speaks_once_and_leaves_other_backends_alone(compiles):
    with mock.patch.object(switch.logging.getLogger("torch.fusegen"), "warning") as log:
        replace_inductor()
        replace_inductor()
    assert log.call_count == 1
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)).item() == 2 and not compiles


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))


def test_the_trainer_of_transformers(llama, compiles, tmp_path):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (16, 8))]

    def trained(**settings):
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        arguments = TrainingArguments(
            tmp_path, max_steps=2, use_cpu=True, optim="sgd", learning_rate=0.5, **quiet, **settings
        )
        Trainer(model := copy.deepcopy(llama), arguments, train_dataset=data).train()
        return list(model.parameters())

    want = trained()
    replace_inductor()
    with mock.patch.dict("os.environ"):  # where the Trainer may leave its choice of backend
        torch.testing.assert_close(trained(torch_compile=True, torch_compile_mode="max-autotune-no-cudagraphs"), want)
    assert compiles and all(options.autotune for options in compiles)


@pytest.mark.filterwarnings("ignore:fusegen runs a graph without")
def test_the_compile_inside_generate(llama, compiles):
    from transformers import CompileConfig

    config = CompileConfig()
    config._compile_all_devices = True  # or it would not compile on a CPU
    prompt = torch.randint(3, 32, (1, 4))
    settings = {"cache_implementation": "static", "do_sample": False, "min_new_tokens": 4, "max_new_tokens": 4}
    want = llama.eval().generate(prompt, disable_compile=True, **settings)
    replace_inductor()
    assert torch.equal(llama.generate(prompt, compile_config=config, **settings), want)
    assert compiles and all(options.cuda_graphs for options in compiles)
