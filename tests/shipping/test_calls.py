"""Calls that differ from the example in ways that tracing does not see."""

import collections
import contextlib
import json
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fusegen
from tests.shipping.helpers import module_of, reloaded

BATCH = Dim("batch", min=1, max=64)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def variant_count(folder):
    with zipfile.ZipFile(folder / "model") as file:
        return len(json.loads(file.read("manifest.json")).get("variants", ()))


@pytest.mark.parametrize("example", ["qqq", "qkv"])
def test_attention_takes_any_inputs_whatever_its_example(example, tmp_path):
    model, tensors = nn.MultiheadAttention(8, 2).eval(), dict(zip("qkv", torch.randn(3, 5, 2, 8)))
    loaded = reloaded(model, tmp_path, tuple(map(tensors.get, example)))
    for names in ("qkv", "qqq", "qkk", "qqv", "qkq"):
        assert_close(loaded(*map(tensors.get, names)), model(*map(tensors.get, names)))


@pytest.mark.quick
def test_examples_that_share_memory(tmp_path):
    def forward(self, items, *, other):
        return items[0].add_(1) - 2 * items[1] + 3 * other + 4 * self.weight

    model, base = module_of(forward, weight=nn.Parameter(torch.randn(4))), torch.randn(6)
    for a, b, c in ([base[:4]] * 3, (base[:4], base[1:5], base[2:]), [model.weight] * 3):
        loaded = reloaded(model, tmp_path, ([a, b],), {"other": c})
        x, y, z = torch.randn(3, 4)
        assert_close(loaded([x.clone(), y], other=z), model([x.clone(), y], other=z))


@pytest.mark.quick
def test_a_model_that_tests_identity(tmp_path):
    model = module_of(lambda self, x, y, z: x * 5 if x is y and y is not z else x + y - z)
    loaded, (x, y, z) = reloaded(model, tmp_path, (*torch.randn(3, 4),)), torch.randn(3, 4)
    for args in ((x, y, z), (x, x, z), (x, x, x), (x, y, y), (x, x[:], z)):
        assert_close(loaded(*args), model(*args))
    assert variant_count(tmp_path) == 1


def test_many_inputs_that_may_be_identical(tmp_path):
    items = [*torch.randn(6, 4)]
    loaded = reloaded(module_of(lambda self, items: sum(items)), tmp_path, (items,))
    assert_close(loaded([items[0]] * 3 + items[3:]), items[0] * 3 + sum(items[3:]))
    loaded = reloaded(module_of(lambda self, items: sum(items) * (items[0] is not items[1])), tmp_path, (items,))
    assert_close(loaded(items), sum(items))
    with pytest.raises(ValueError, match=r"when items\[0\] is items\[1\]"):
        loaded([items[0], items[0], *items[2:]])


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_a_program_that_was_exported_with_one_tensor_twice(is_decomposed, tmp_path):
    def exported(*args):
        program = torch.export.export(model, args)
        return program.run_decompositions() if is_decomposed else program

    model, (x, y) = module_of(lambda self, x, y: x - 2 * y + self.w, w=nn.Parameter(torch.randn(4))), torch.randn(2, 4)
    assert_close(reloaded(exported(x, y), tmp_path)(y, y), model(y, y))
    assert_close((loaded := reloaded(exported(x, x), tmp_path))(y, y), model(y, y))
    with pytest.raises(ValueError, match="saved for calls in which x is y"):
        loaded(x, y)
    with pytest.raises(ValueError, match="example for y was its own weight"):
        reloaded(exported(x, model.w), tmp_path)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_the_order_of_a_dict(kind, tmp_path):
    given = kind(a=torch.randn(2), b=torch.randn(3), c=torch.randn(4))
    other = kind((key, given[key]) for key in "bac")
    by_key = module_of(lambda self, parts: torch.cat([parts[key].sin() for key in sorted(parts)]))
    assert_close(reloaded(by_key, tmp_path, (given,))(other), by_key(other))
    for forward in (lambda self, parts: torch.cat([*parts.values()]), lambda self, parts: [*parts.values()][1] * 2):
        loaded = reloaded(model := module_of(forward), tmp_path, (given,))
        assert_close(loaded(given), model(given))
        with pytest.raises(ValueError, match=r"order of the keys of parts, which must be \['a', 'b', 'c'\]"):
            loaded(other)


def test_the_order_of_keywords(tmp_path):
    a, b = torch.randn(2), torch.randn(3)
    loaded = reloaded(module_of(lambda self, **parts: torch.cat([*parts.values()])), tmp_path, (), {"a": a, "b": b})
    assert_close(loaded(a=a, b=b), torch.cat([a, b]))
    with pytest.raises(ValueError, match="order of its keyword arguments"):
        loaded(b=b, a=a)


BRANCHES = {
    "equal": lambda self, x: x * 1 if x.shape[0] == 1 else x - x.mean(0),
    "greater": lambda self, x: x - x.mean(0) if x.size(0) > 1 else x * 1,
    "truth": lambda self, x: x + 1 if x.shape[0] - 1 else x * 2,
    "shape": lambda self, x: x * 2 if x.shape == (1, 8) else x + 1,
    "count": lambda self, x: x * 2 if x.numel() < 16 else x + 1,
    "structure": lambda self, x: x[0] * 2 if x.shape[0] in (0, 1) else (x + 1, x * 3),
    "test as a number": lambda self, x: x * int(x.shape[0] > 1),
    "size of a slice": lambda self, x: x * x[:2].shape[0],
    "layout": lambda self, x: x * 2 if x.t().is_contiguous() else x + 1,
    "squeeze": lambda self, x: x.squeeze().softmax(0),
    "squeeze one dimension": lambda self, x: x.squeeze(0).softmax(0),
    "larger of two": lambda self, x: x / max(x.shape[0], 2),
}


@pytest.mark.parametrize("batch", [BATCH, Dim.DYNAMIC], ids=["named", "unnamed"])
@pytest.mark.parametrize("case", BRANCHES)
def test_a_branch_on_a_size_of_one(case, batch, tmp_path):
    model = module_of(BRANCHES[case])
    loaded = reloaded(model, tmp_path, (torch.randn(4, 8),), dynamic_shapes=({0: batch},))
    for rows in (1, 2, 5):
        assert_close(loaded(x := torch.randn(rows, 8)), model(x))
    with pytest.raises(ValueError, match="dimension 0 of x"):
        loaded(torch.randn(0, 8))


@pytest.mark.quick
@pytest.mark.parametrize("batch", [BATCH, Dim.DYNAMIC, Dim.AUTO], ids=["named", "dynamic", "auto"])
def test_a_model_with_no_branch_takes_a_size_of_one_with_one_program(batch, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())
    loaded = reloaded(model, tmp_path, (torch.randn(4, 8),), dynamic_shapes=({0: batch},))
    assert_close(loaded(x := torch.randn(1, 8)), model(x))
    assert variant_count(tmp_path) == 0


def test_a_declared_minimum_holds(tmp_path):
    model, example = module_of(BRANCHES["equal"]), (torch.randn(4, 8),)
    program = torch.export.export(model, example, dynamic_shapes=({0: Dim("batch", min=2)},))
    by_name = {"x": [Dim.DYNAMIC(min=2), None]}
    for loaded in (reloaded(model, tmp_path, example, dynamic_shapes=by_name), reloaded(program, tmp_path)):
        with pytest.raises(ValueError, match="dimension 0 of x must be at least 2"):
            loaded(torch.randn(1, 8))


def test_a_size_of_one_below_the_range_that_tracing_found(tmp_path):
    model = module_of(lambda self, x: x + 1 if x.shape[0] > 2 else x * 2)
    loaded = reloaded(model, tmp_path, (torch.randn(4, 8),), dynamic_shapes=({0: Dim.DYNAMIC},))
    for x in (torch.randn(1, 8), torch.randn(3, 8)):
        assert_close(loaded(x), model(x))
    with pytest.raises(ValueError, match="= 2 from dimension 0 of x"):
        loaded(torch.randn(2, 8))


def test_a_size_of_one_broadcasts(tmp_path):
    model, shapes = module_of(lambda self, x, y: (x - y).sum(0) / y.shape[0]), [{0: Dim.DYNAMIC}] * 2
    loaded = reloaded(model, tmp_path, (*torch.randn(2, 4, 8),), dynamic_shapes=shapes)
    for rows in ((1, 1), (1, 3), (3, 1), (5, 5)):
        assert_close(loaded(*(args := [torch.randn(n, 8) for n in rows])), model(*args))
    with pytest.raises(ValueError, match="dimension 0 of y must be 2 to match"):
        loaded(torch.randn(2, 8), torch.randn(3, 8))


def test_two_sizes_of_one_that_only_matter_together(tmp_path):
    model = module_of(lambda self, x: x * torch.sym_min(x.shape[0] + x.shape[1], 3))
    loaded = reloaded(model, tmp_path, (torch.randn(4, 3),), dynamic_shapes=([Dim.DYNAMIC] * 2,))
    for x in map(torch.randn, ((1, 1), (1, 3), (2, 1))):
        assert_close(loaded(x), model(x))


@pytest.mark.parametrize("source", ["module", "program"])
def test_sizes_of_one_that_compiling_rules_out(source, tmp_path):
    model = module_of(lambda self, x: x.transpose(0, 1).reshape(-1, 8) * 2)
    example, shapes = (torch.randn(4, 3, 8),), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    if source == "module":
        loaded = reloaded(model, tmp_path, example, dynamic_shapes=shapes)
    else:
        loaded = reloaded(torch.export.export(model, example, dynamic_shapes=shapes), tmp_path)
    for x in map(torch.randn, ((1, 1, 8), (1, 3, 8), (2, 1, 8), (2, 5, 8))):
        assert_close(loaded(x), model(x))


def test_an_exported_program_that_squeezes_refuses_a_size_of_one(tmp_path):
    program = torch.export.export(module_of(BRANCHES["squeeze"]), (torch.randn(4, 8),), dynamic_shapes=({0: BATCH},))
    with pytest.raises(ValueError, match="= 1 from dimension 0 of x"):
        reloaded(program, tmp_path)(torch.randn(1, 8))


def test_variants_for_two_sizes_share_their_buffers(tmp_path):
    def forward(self, x):
        self.total += x.sum() * (2 if x.shape[0] == 1 and x.shape[1] == 1 else 1)
        return x.add_(1) * self.total

    model, shapes = module_of(forward, total=nn.Buffer(torch.zeros(()))), ({0: BATCH, 1: Dim("length", max=9)},)
    loaded = reloaded(model, tmp_path, (torch.randn(4, 3),), dynamic_shapes=shapes)
    for x in map(torch.randn, ((1, 1), (3, 1), (1, 3), (2, 2), (1, 1))):
        assert_close((loaded(copy := x.clone()), copy), (model(x), x))


def test_a_variant_of_a_model_that_stores_a_tensor(tmp_path):
    def notes(self, x):
        self.last = x.sum(0)
        return x * 2 if x.shape[0] == 1 else x + 1

    def recalls(self, x):
        before, self.last = self.last, x.sum(0)
        return x + before if x.shape[0] == 1 and before is not None else x * 2

    example, shapes, x = (torch.randn(4, 8),), ({0: BATCH},), torch.randn(1, 8)
    for last in (None, torch.zeros(8)):
        assert_close(reloaded(module_of(notes, last=last), tmp_path, example, dynamic_shapes=shapes)(x), x * 2)
        with pytest.raises(ValueError, match="= 1 from dimension 0 of x"):
            reloaded(module_of(recalls, last=last), tmp_path, example, dynamic_shapes=shapes)(x)


def test_a_size_of_one_on_which_the_module_fails_is_refused(tmp_path):
    loaded = reloaded(nn.BatchNorm1d(8), tmp_path, (torch.randn(4, 8),), dynamic_shapes=({0: BATCH},))
    with pytest.raises(ValueError, match="= 1 from dimension 0 of input"):
        loaded(torch.randn(1, 8))


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@pytest.mark.parametrize("target", ["cpp", "aten"])
def test_the_default_dtype_and_device_change_nothing(target, tmp_path):
    def forward(self, x):
        return x * torch.hann_window(8) + torch.fft.fftfreq(8) + torch.eye(8)[:4] + torch.logspace(0, 1, 8) + x.max()

    model, x = module_of(forward), torch.randn(8, 4).t()
    wanted = model(x)
    reloaded(model, tmp_path, (x.contiguous(),), options={"cpu_target": target})
    for context in (default_dtype(torch.bfloat16), default_dtype(torch.float64), torch.device("meta")):
        with context:
            found = fusegen.load(tmp_path / "model")(x)
        assert_close(found, wanted)


def test_an_op_that_reads_the_default_dtype(tmp_path):
    model, x = module_of(lambda self, x: torch.special.airy_ai(x) * 2), torch.arange(4)
    assert_close((loaded := reloaded(model, tmp_path, (x,)))(x), model(x))
    with default_dtype(torch.float64), pytest.raises(ValueError, match=r"airy_ai.* needs the default dtype"):
        loaded(x)
