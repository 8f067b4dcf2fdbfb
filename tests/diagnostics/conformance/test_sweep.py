"""The sweep must notice what goes wrong, and outlive it."""

import math
import os
import time

import pytest
import torch

from scripts.coverage_page import write_docs
from torchlower.diagnostics.conformance.backends import Backend
from torchlower.diagnostics.conformance.comparison import difference
from torchlower.diagnostics.conformance.judging import judge
from torchlower.diagnostics.conformance.results import CRASH, PASS, REFUSED, WRONG, Column, Result, Store
from torchlower.diagnostics.conformance.workers import Task, run_isolated
from torchlower.frontends.pytorch.rules.registry import RULES, Rule
from torchlower.ir import ops


@pytest.mark.parametrize("ours", [[1.002, 1.0, 1e6], [math.nan, 1.0, 1e6], [1.0, 1.0, math.inf]])
def test_a_large_element_does_not_hide_a_wrong_one(ours):
    assert difference([torch.tensor(ours)], [torch.tensor([1.0, 1.0, 1e6])], 1e-3)


@pytest.mark.parametrize("mode", ["forward", "gradient", "dynamic"])
def test_a_wrong_rule_is_found(mode, monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.cos.default, Rule(ops.sin, False, None))
    (result,) = judge("sin" if mode == "gradient" else "cos", mode, "float32", [Backend("interpreter")], 2)
    assert result.status == WRONG


def _misbehave(task):
    for backend in (each.engine for each in task.backends):
        if backend == "xla":
            os._exit(3)
        if backend == "iree":
            time.sleep(60)
        yield Result(task.entry, Column(task.mode, task.dtype, backend), PASS)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_or_a_hang_costs_one_result(monkeypatch):
    monkeypatch.setattr(Task, "results", _misbehave)
    task = Task("add", "forward", "float32", tuple(map(Backend, ("interpreter", "xla", "iree", "tosa"))), 1)
    assert [(result.status, result.reason) for result in run_isolated([task], 1, 3)] == [
        (PASS, ""),
        (CRASH, "the process ended with status 3"),
        (CRASH, "no result in 3 s"),
        (PASS, ""),
    ]


def test_the_page_holds_the_latest_results(tmp_path):
    column, store = Column("forward", "float32", "xla"), Store(tmp_path / "results.jsonl")
    store.add(Result("add", column, WRONG, "it differs", 2))
    store.add(Result("add", column, PASS, "", 2))
    store.add(Result("mul", column, REFUSED, "it has no rule @ sample 1", 2))
    store.add(Result("rand", column, PASS, "", 2, deterministic=False))
    write_docs(list(Store(tmp_path / "results.jsonl").results.values()), tmp_path / "page.md")
    page = (tmp_path / "page.md").read_text()
    assert "| forward | StableHLO on XLA | 50.0% | 2 | 4 | 1 | 0 | 0 |" in page
    assert "| `mul` | forward; float32; xla | refused | it has no rule |" in page
