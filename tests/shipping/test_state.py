"""Modules that keep state between calls, or change their arguments."""

import collections
import copy
import dataclasses
import itertools
import random
import re
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import fusegen
from tests.shipping.helpers import module_of, reloaded

CALLS, LAST, SEEN = 0, None, []


@dataclasses.dataclass(slots=True)
class Slots:
    last: object


def replaces(self, x):
    before, self.last = self.last, x * 2
    return before


def returns_a_view_of_the_old(self, x):
    before, self.last = self.last, self.last + x
    return before[1:], self.last


def keeps_its_input(self, x):
    before, self.last = self.last, x
    return x - before


def swaps(self, x):
    self.last, self.other = self.other, self.last + x
    return self.last * 1


def adds_in_place(self, x):
    self.last += x
    return self.last * 1


def counts_in_place(self, x):
    self.last += 1
    return self.last * x


def writes_through_data(self, x):
    self.last.data.add_(x)
    return self.last * 1


def replaces_inside(self, x):
    before, self.inner.last = self.inner.last, self.inner.last + x
    return before


def replaces_a_tuple(self, x):
    h, c = self.pair
    self.pair = c + x, h * 2
    return h + c


def replaces_an_item(self, x):
    self.items["sum"][0] = self.items["sum"][0] + x
    return self.items["sum"][0] * 2


def replaces_a_global(self, x):
    global LAST
    before, LAST = LAST, LAST + x
    return before


def notes_its_result(self, x):
    self.result, self.shape, self.parts = x.sin(), x.shape, [x[:1], x * 2]
    return self.result + 1


def fills_a_cache(self, x):
    if not hasattr(self, "table"):
        self.table = torch.zeros(4)
        self.table[::2] = torch.tensor([1.0, 2.0])
    return x + self.table


def replaces_and_notes(self, x):
    self.note = x + 1
    return replaces_a_tuple(self, x)


KEPT = {
    "a replaced buffer": lambda: module_of(replaces, last=nn.Buffer(torch.ones(4))),
    "a child's buffer": lambda: nn.Sequential(*(module_of(replaces, last=nn.Buffer(torch.ones(4))) for _ in "ab")),
    "a view of the old buffer": lambda: module_of(returns_a_view_of_the_old, last=nn.Buffer(torch.ones(4))),
    "swapped buffers": lambda: module_of(swaps, last=nn.Buffer(torch.ones(4)), other=nn.Buffer(torch.zeros(4))),
    "a write through data": lambda: module_of(writes_through_data, last=nn.Buffer(torch.ones(4))),
    "a replaced attribute": lambda: module_of(replaces, last=torch.ones(4)),
    "a view of the old attribute": lambda: module_of(returns_a_view_of_the_old, last=torch.ones(4)),
    "swapped attributes": lambda: module_of(swaps, last=torch.ones(4), other=torch.zeros(4)),
    "the input": lambda: module_of(keeps_its_input, last=torch.ones(4)),
    "an attribute in place": lambda: module_of(adds_in_place, last=torch.ones(4)),
    "a counter in a tensor": lambda: module_of(counts_in_place, last=torch.tensor(0)),
    "a nested object": lambda: module_of(replaces_inside, inner=types.SimpleNamespace(last=torch.ones(4))),
    "a slot": lambda: module_of(replaces_inside, inner=Slots(torch.ones(4))),
    "a tuple": lambda: module_of(replaces_a_tuple, pair=(torch.ones(4), torch.zeros(4))),
    "an item": lambda: module_of(replaces_an_item, items={"sum": [torch.ones(4)]}),
    "a global": lambda: module_of(replaces_a_global),
    "notes that nothing reads": lambda: module_of(notes_its_result),
    "a cache": lambda: module_of(fills_a_cache),
    "state beside a note": lambda: module_of(replaces_and_notes, pair=(torch.ones(4), torch.zeros(4))),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("case", KEPT)
def test_state_is_kept_as_in_the_module(case, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "LAST", torch.ones(4))
    eager = KEPT[case]()
    loaded = reloaded(eager, tmp_path, (torch.randn(4),))  # which must leave the module as it was
    with torch.no_grad():
        pairs = [(loaded(x), eager(x)) for x in torch.randn(4, 4)]
    torch.testing.assert_close(*zip(*pairs))
    torch.testing.assert_close(*zip(*((loaded.weights[k], v) for k, v in eager.named_buffers()), (0, 0)))


def copies_under_a_view(self, x):
    view = self.last[1:]
    self.last.copy_(x)
    return view


@pytest.mark.parametrize("forward", [replaces, returns_a_view_of_the_old, copies_under_a_view])
def test_an_exported_program_that_replaces_a_buffer(forward, tmp_path):
    eager = module_of(forward, last=nn.Buffer(torch.ones(4)), other=nn.Buffer(torch.zeros(4)))
    loaded = reloaded(torch.export.export(copy.deepcopy(eager), (torch.randn(4),)), tmp_path)
    for x in torch.randn(3, 4):
        torch.testing.assert_close(loaded(x), eager(x))


def writes_inside(self, x):
    return self.inner.last.add_(x) + self.last


def held_twice():
    last = nn.Buffer(torch.ones(4))
    return module_of(writes_inside, last=last, inner=types.SimpleNamespace(last=last))


@pytest.mark.parametrize("source", ["module", "module with a view", "program"])
def test_a_buffer_that_a_plain_object_also_holds(source, tmp_path):
    eager, example = held_twice(), (torch.randn(4),)
    if source == "module with a view":
        eager.inner.last = eager.last[:]
    if source == "program":
        loaded = reloaded(torch.export.export(held_twice(), example), tmp_path)
    else:
        loaded = reloaded(eager, tmp_path, example)
    for x in torch.randn(3, 4):
        torch.testing.assert_close((loaded(x), loaded.weights["last"]), (eager(x), eager.last))


def test_a_refusal_names_the_tensor_or_the_op(tmp_path):
    def prints(self, x):
        torch.ops.aten._print("called")
        return x * 2

    partly_shared, square, example = held_twice(), nn.Buffer(torch.randn(2, 2)), (torch.randn(1),)
    partly_shared.inner.last = partly_shared.last[1:2]
    refused = {
        r"shares memory with another \(as (inner.last and last|last and inner.last) do\)$": partly_shared,
        "changes the shape of x$": module_of(lambda self, x: x.unsqueeze_(0) * 2),
        "changes the shape, strides or storage of w$": module_of(lambda self, x: self.w.t_() * x, w=square),
        "calls aten._print.default, an op with ordered effects$": module_of(prints),
    }
    for message, model in refused.items():
        with pytest.raises(ValueError, match=message):
            reloaded(model, tmp_path, example)
    with pytest.raises(ValueError, match=r"calls aten\._print\.default"):
        reloaded(torch.export.export(module_of(prints), example).run_decompositions(), tmp_path)


def reads_its_counter(self, x):
    self.last = self.last + 1
    return x * int(self.last)


def counts(self, x):
    self.calls += 1
    return x * (self.calls > 5)


def counts_inside(self, x):
    self.inner.calls += 1
    return x * self.inner.calls


def counts_in_its_class(self, x):
    type(self).calls = getattr(type(self), "calls", 0) + 1
    return x * self.calls


def counts_on_a_tensor(self, x):
    self.last.calls = getattr(self.last, "calls", 0) + 1
    return x * self.last.calls


def counts_globally(self, x):
    global CALLS
    CALLS += 1
    return x * CALLS


def appends(self, x):
    self.seen.append(x)
    return sum(self.seen)


def remember(x):
    SEEN.append(x)
    return SEEN[0]


def counter():
    calls = 0

    def count():
        nonlocal calls
        return (calls := calls + 1)

    return count


def starts_from_none(self, x):
    self.last = x if self.last is None else self.last + x
    return self.last * 1


def keeps_its_first_input(self, x):
    if self.last is None:
        self.last = x.clone()
    return x - self.last


def keeps_noise(self, x):
    if self.last is None:
        self.last = torch.randn(4)
    return x + self.last


def accumulates_in_a_cache(self, x):
    if self.last is None:
        self.last = torch.zeros(4)
    self.last[:2] += 1
    return x + self.last


def delays_twice(self, x):
    if self.last is None:
        self.last, self.other = torch.zeros(4), torch.zeros(4)
    before, self.last, self.other = self.last, self.other, x
    return before


def grows(self, x):
    self.last = torch.cat([self.last, x])
    return self.last.sum()


def widens(self, x):
    self.last = self.last + x.double()
    return self.last


def warms_up(self, x):
    is_first, self.is_first = self.is_first, False
    return x * 2 if is_first else x


def assigns_data(self, x):
    self.last.data = self.last + x
    return self.last * 1


def counts_in_an_array(self, x):
    self.calls += 1
    return x * float(self.calls[0])


def tied():
    return module_of(replaces_beside_its_twin, last=(tensor := torch.ones(4)), other=tensor)


def replaces_beside_its_twin(self, x):
    self.last = self.last + x
    return self.last + self.other


REFUSED = [
    ("self.calls", lambda: module_of(counts, calls=0)),
    ("self.inner.calls", lambda: module_of(counts_inside, inner=types.SimpleNamespace(calls=0))),
    ("self.0.calls", lambda: nn.Sequential(module_of(counts, calls=0))),
    ("calls", lambda: module_of(counts_in_its_class)),
    ("self.last.calls", lambda: module_of(counts_on_a_tensor, last=torch.ones(4))),
    ("self.last.calls", lambda: module_of(counts_on_a_tensor, last=nn.Parameter(torch.ones(4)))),
    ("CALLS", lambda: module_of(counts_globally)),
    ("SEEN", lambda: module_of(lambda self, x: remember(x) + x)),
    ("self.seen", lambda: module_of(appends, seen=[])),
    ("self.seen", lambda: module_of(appends, seen=collections.deque(maxlen=3))),
    ("self.count", lambda: module_of(lambda self, x: x * self.count(), count=counter())),
    ("self.steps", lambda: module_of(lambda self, x: x * next(self.steps), steps=itertools.count())),
    ("self.steps", lambda: module_of(lambda self, x: x * next(self.steps), steps=itertools.cycle([1, 1, 1, 2]))),
    ("self.steps", lambda: module_of(lambda self, x: x * next(self.steps), steps=(n // 9 for n in range(99)))),
    ("self.calls", lambda: module_of(counts_in_an_array, calls=np.zeros(1))),
    ("the state of random", lambda: module_of(lambda self, x: x * (random.random() < 0.9))),
    ("the state of numpy.random", lambda: module_of(lambda self, x: x * np.random.rand())),
    ("self.rng", lambda: module_of(lambda self, x: x * self.rng.random(), rng=np.random.default_rng())),
    ("self.last", lambda: module_of(starts_from_none, last=None)),
    ("self.last", lambda: module_of(keeps_its_first_input, last=None)),
    ("self.last", lambda: module_of(keeps_noise, last=None)),
    ("self.last", lambda: module_of(accumulates_in_a_cache, last=None)),
    ("self.last", lambda: module_of(delays_twice, last=None)),
    ("self.last", lambda: module_of(grows, last=nn.Buffer(torch.ones(1)))),
    ("self.last", lambda: module_of(widens, last=nn.Buffer(torch.ones(4)))),
    ("self.last", lambda: module_of(assigns_data, last=nn.Buffer(torch.ones(4)))),
    ("self.last", tied),
    ("self.last", lambda: module_of(reads_its_counter, last=torch.tensor(0))),
    ("self.last", lambda: module_of(replaces, last=nn.Buffer(torch.ones(1).expand(4)))),
    ("self.is_first", lambda: module_of(warms_up, is_first=True)),
]


@pytest.mark.parametrize(("name", "make"), REFUSED, ids=[f"{n}-{name}" for n, (name, _) in enumerate(REFUSED)])
def test_state_that_a_graph_cannot_keep_is_refused_by_name(name, make, tmp_path):
    model = make()
    attributes = dict(vars(model))
    with pytest.raises(ValueError, match=f"fusegen cannot save .*{re.escape(name)}"):
        fusegen.save(model, tmp_path / "model", (torch.randn(4),))
    assert all(vars(model)[key] is value for key, value in attributes.items())
    assert (CALLS, SEEN, len(getattr(model, "seen", ()))) == (0, [], 0)


def keeps_its_first_size(self, x):
    if self.size is None:
        self.size = x.shape[0]
    return x / self.size


def caches_by_size(self, x):
    if self.size is None or self.size != x.shape[0]:
        self.size, self.table = x.shape[0], torch.arange(x.shape[0])
    return x + self.table


def test_state_that_holds_a_dynamic_size(tmp_path):
    example, shapes = (torch.randn(4),), ({0: Dim("n", max=9)},)
    with pytest.raises(ValueError, match=r"changes self\.size"):
        reloaded(module_of(keeps_its_first_size, size=None), tmp_path, example, dynamic_shapes=shapes)
    loaded = reloaded(eager := module_of(caches_by_size, size=None), tmp_path, example, dynamic_shapes=shapes)
    for x in (torch.randn(3), torch.randn(7)):
        torch.testing.assert_close(loaded(x), eager(x))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_layers_that_refresh_their_attributes(tmp_path):
    normed, x = nn.utils.weight_norm(nn.Linear(4, 4)), torch.randn(3, 2, 4)
    with torch.no_grad():
        torch.testing.assert_close((loaded := reloaded(normed, tmp_path, (x,)))(x), normed(x))
        assert loaded.weights.keys() == normed.state_dict().keys()
        torch.testing.assert_close(reloaded(gru := nn.GRU(4, 4), tmp_path, (x,))(x), gru(x))


def doubles_an_item(self, batch):
    batch["x"] = batch["x"] * 2
    return batch["x"]


@pytest.mark.parametrize(
    ("name", "forward"),
    [
        ("batch['x']", doubles_an_item),
        ("batch", lambda self, batch: batch.pop("x") * 2),
        ("batch['past']", lambda self, batch: batch["past"].append(batch["x"]) or batch["x"] * 2),
        ("batch['past'][0]", lambda self, batch: batch["past"].reverse() or batch["x"] * 2),
    ],
)
def test_a_change_to_a_container_argument_is_refused(name, forward, tmp_path):
    batch = {"x": torch.ones(2), "past": [torch.ones(3), torch.ones(4)]}
    with pytest.raises(ValueError, match=f"changes its argument {re.escape(name)}"):
        fusegen.save(module_of(forward), tmp_path / "model", (batch,))


def test_a_model_may_change_its_own_keywords_and_the_tensors_in_a_container(tmp_path):
    def forward(self, items, **extra):
        items[0] += extra.pop("step")
        return items[0] * 2

    loaded = reloaded(module_of(forward), tmp_path, ([torch.ones(2)],), {"step": torch.ones(())})
    assert loaded(items := [torch.ones(2)], step=torch.tensor(2.0)).tolist() == [6, 6]
    assert items[0].tolist() == [3, 3]
