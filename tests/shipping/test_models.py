"""What can be saved, and that it then does what the module did."""

import collections
import copy
import dataclasses

import pytest
import torch
from torch.export import Dim

import fusegen
from tests.shipping.helpers import edited, left_to_pytorch, module_of, on_another_machine, reloaded

Pair = collections.namedtuple("Pair", ["total", "view"])


@dataclasses.dataclass
class Result:
    doubled: torch.Tensor
    count: int


torch.export.register_dataclass(Result, serialized_type_name="tests.shipping.Result")


class Function(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


FRESH = """
import json, sys, torch
cases = torch.load("cases.pt")
before = set(sys.modules)
import fusegen
plain = fusegen.load("llama", plain_outputs=True)
answers = [plain(ids, use_cache=False) for ids, _ in cases]
heavy = sorted({"torch._dynamo", "sympy", "triton", "transformers", "fusegen.ir"} & (sys.modules.keys() - before))
for answer, (ids, logits) in zip(answers, cases):  # after that, since comparing imports sympy
    torch.testing.assert_close(answer, {"logits": logits})
result = fusegen.load("llama")(input_ids=ids, use_cache=False)
torch.testing.assert_close(result.logits, logits)
print(json.dumps([heavy, type(result).__name__]))
"""


def llama(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config).to(device).eval().requires_grad_(False)


def test_a_llama_answers_in_a_fresh_process_with_no_compiler(device, tmp_path):
    model = llama(device)
    prompts = [torch.randint(50, shape, device=device) for shape in ((2, 9), (4, 16), (1, 5), (3, 1), (1, 1), (2, 2))]
    shapes = {"input_ids": {0: Dim.DYNAMIC(max=4), 1: Dim.DYNAMIC(max=16)}, "use_cache": None}
    fusegen.save(model, tmp_path / "llama", (prompts[0],), {"use_cache": False}, dynamic_shapes=shapes)
    torch.save([(ids, model(ids, use_cache=False).logits) for ids in prompts], tmp_path / "cases.pt")
    assert on_another_machine(FRESH, tmp_path, PATH="", CXX="") == [[], "CausalLMOutputWithPast"]
    assert not (tmp_path / "FUSEGEN_CACHE_DIR").exists()


def decoded(decoder, prompt, count):
    """The tokens and the logits of greedy decoding, one position a call."""
    tokens, logits = [*prompt.view(-1, 1, 1)], []
    for position in torch.arange(count, device=prompt.device):
        logits.append(decoder(input_ids=tokens[position], cache_position=position.view(1)))
        if position + 1 == len(tokens):
            tokens.append(logits[-1].argmax(-1))
    return tokens, logits


@pytest.mark.parametrize("source", ["module", "program"])
def test_a_llama_decodes_with_a_static_cache(source, device, tmp_path):
    model, executorch = llama(device), pytest.importorskip("transformers.integrations.executorch")
    model.generation_config.update(use_cache=True, cache_implementation="static")
    eager, decoder = (executorch.TorchExportableModuleWithStaticCache(model, 1, 8, device) for _ in range(2))
    example = {"input_ids": torch.tensor([[1]], device=device), "cache_position": torch.tensor([0], device=device)}
    if source == "module":
        loaded = reloaded(decoder, tmp_path, (), example)
    else:
        loaded = reloaded(torch.export.export(decoder, (), example), tmp_path)
    for prompt in torch.randint(50, (2, 3), device=device):
        torch.testing.assert_close(decoded(loaded, prompt, 8), decoded(eager, prompt, 8))
    torch.testing.assert_close(loaded.weights["key_cache_0"], eager.key_cache_0)


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("step", torch.full((4,), 0.5), persistent=False)

    def forward(self, x, pair):
        self.total += x.sum(0) * self.step
        x.mul_(2)
        return Pair(self.total + torch.tensor([1.0, 2, 3, 4], device=x.device), x[:, 1]), Result(pair[1] * 2, len(x))


@pytest.mark.quick
@pytest.mark.parametrize("source", ["module", "decomposed program"])
def test_mutations_and_structures(source, device, tmp_path):
    def arguments(rows):
        return torch.randn(4, rows, device=device).t(), [3, torch.randn(2, device=device)]

    eager = Stateful().to(device)
    example = torch.randn(5, 4, device=device), arguments(5)[1]
    if source == "module":
        loaded = reloaded(copy.deepcopy(eager), tmp_path, example)
    else:
        program = torch.export.export(copy.deepcopy(eager), example).run_decompositions()
        loaded = reloaded(program, tmp_path)
    for _ in range(2):
        ours = arguments(5)
        theirs = copy.deepcopy(ours)
        (pair, result), (wanted_pair, wanted) = loaded(*ours), eager(*theirs)
        assert (type(pair), type(result)) == (Pair, Result)
        torch.testing.assert_close((pair, vars(result), ours), (wanted_pair, vars(wanted), theirs))
    torch.testing.assert_close(loaded.weights["total"], eager.total)
    with pytest.raises(ValueError, match=r"writes to x, which overlaps pair\[1\]"):
        loaded(example[0], [3, example[0][0, :2]])
    assert fusegen.load(tmp_path / "model", plain_outputs=True)(*ours)[1].keys() == {"doubled", "count"}


@pytest.mark.quick
def test_a_program_from_a_file_keeps_its_conditions(device, tmp_path):
    model = Function(lambda x: x.sin() if x.shape[0] % 3 == 0 else x.cos())
    example, shapes = (torch.randn(6, 8, device=device),), ({0: Dim.AUTO, 1: 2 * Dim("half", min=2, max=8)},)
    torch.export.save(torch.export.export(model, example, dynamic_shapes=shapes), tmp_path / "program.pt2")
    loaded = reloaded(torch.export.load(tmp_path / "program.pt2"), tmp_path)
    torch.testing.assert_close(loaded(x := torch.randn(9, 14, device=device)), x.sin())
    with pytest.raises(ValueError, match=r"saved for sizes with .*% 3.* = 8 from dimension 0 of x"):
        loaded(x[:8])
    with pytest.raises(ValueError, match="from 4 to 16 in steps of 2, not 13"):
        loaded(x[:, :13])


def test_weights_whose_names_differ_only_in_punctuation(tmp_path):
    model = module_of(lambda self, x: self.a(x) * self.a_bias, a=torch.nn.Linear(2, 2))
    model.a_bias = torch.nn.Parameter(torch.randn(2))
    loaded = reloaded(model.requires_grad_(False), tmp_path, (x := torch.randn(2),))
    torch.testing.assert_close((loaded(x), loaded.weights), (model(x), model.state_dict()))


def test_sizes_that_depend_on_data(device, tmp_path):
    model = Function(lambda x: (x[x > 0] * 2, x.shape[0] + 1))
    loaded = reloaded(model, tmp_path, (torch.randn(8, device=device),), dynamic_shapes=({0: Dim("n", max=16)},))
    torch.testing.assert_close(loaded(x := torch.randn(13, device=device)), model(x))


def test_what_cannot_be_saved_is_refused(tmp_path):
    path, x, options = tmp_path / "model", torch.ones(2, 3), {"cpu_target": "aten"}
    refused = {
        "no compiled form of this out_dtype of aten.mul.Tensor": left_to_pytorch,
        "no kernel for fusegen.": lambda x: torch.nn.functional.layer_norm(x, (3,)),
    }
    for message, fn in refused.items():
        with pytest.raises(ValueError, match=message):
            fusegen.save(Function(fn), path, (x,), options=options)
    with pytest.raises(TypeError, match="example inputs, as a tuple"):
        fusegen.save(Function(torch.sin), path, x)
    with pytest.raises(OSError, match="a folder that exists"):
        fusegen.save(Function(torch.sin), path / "model", (x,))
    assert not path.exists()


@pytest.mark.gpu
def test_binaries_for_another_torch_are_rebuilt(tmp_path):
    fusegen.save(Function(lambda x: x.softmax(-1)), tmp_path / "model", (x := torch.randn(4, 99, device="cuda"),))
    older = edited(tmp_path / "model", tmp_path / "older", "manifest.json", lambda d: d["platform"].update(torch="2.0"))
    torch.testing.assert_close(fusegen.load(older)(x), x.softmax(-1))


@pytest.mark.gpu
def test_a_saved_model_replays_cuda_graphs(tmp_path, replays):
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU()).cuda().requires_grad_(False)
    loaded = reloaded(model, tmp_path, (torch.randn(4, 16, device="cuda"),), mode="reduce-overhead")
    for x in torch.randn(8, 4, 16, device="cuda"):
        torch.testing.assert_close(loaded(x), model(x))
    assert replays.called
