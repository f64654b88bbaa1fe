"""A slice of the OpInfo matrix, one entry for each family of lowerings, and the runner's own guarantees."""

import os
import time

import pytest
import torch

from tests.opinfo import catalog, report, workers
from tests.opinfo.draw import Case
from tests.opinfo.judge import judge

GENERATED = """
    add div.floor_rounding remainder pow clamp lerp where nn.functional.gelu sum var_mean argmax logsumexp cumsum cummax
    softmax log_softmax nn.functional.layer_norm nn.functional.group_norm nn.functional.batch_norm cat roll unfold
    index_select gather scatter_add index_add slice_scatter nn.functional.embedding nn.functional.cross_entropy tril
    _foreach_addcmul _foreach_sqrt
"""
EXPECTED = {**dict.fromkeys(GENERATED.split(), "generated"), "addmm": "library call", "kthvalue": "fallback"}


@pytest.mark.parametrize("op", EXPECTED)
def test_entry(op, device):
    for dtype in ("fp32", "bf16"):
        outcome = judge(Case(op, dtype, 0), device)
        assert outcome["verdict"] == EXPECTED[op], outcome


@pytest.mark.parametrize("op", ["add", "remainder", "sum", "cumsum", "amax", "scatter_add", "bitwise_xor"])
@pytest.mark.parametrize("dtype", ["int64", "bool"])
def test_integer_entry(op, dtype, device):
    outcome = judge(Case(op, dtype, 0), device)
    assert outcome["verdict"] == ("skipped" if (op, dtype) == ("remainder", "bool") else "generated"), outcome


def test_a_wrong_lowering_is_caught(monkeypatch, device):
    from fusegen.lowering import LOWERINGS

    monkeypatch.setitem(LOWERINGS, torch.ops.aten.sin.default, LOWERINGS[torch.ops.aten.cos.default])
    assert judge(Case("sin", "fp32", 0), device)["verdict"] == "wrong"


def test_the_run_outlives_its_workers(monkeypatch):
    def unreliable(case, device, seed, announce, verbose):
        announce({"verdict": "wrong"})
        {"crash": lambda: os._exit(3), "hang": lambda: time.sleep(60), "pass": lambda: None}[case.op]()
        return {"verdict": "generated"}

    catalog.entries()
    monkeypatch.setattr(workers, "judge", unreliable)
    cases = [Case(op, "fp32", 0) for op in ("crash", "hang", "pass")]
    records = list(workers.run_cases(cases, device="cpu", seed=0, jobs=1, timeout=3, deadline=time.monotonic() + 60))
    assert report.verdicts(records, "fp32") == {"crash": "wrong", "hang": "wrong", "pass": "generated"}
    assert "status 3" in records[0]["detail"] and "no answer" in records[1]["detail"]
