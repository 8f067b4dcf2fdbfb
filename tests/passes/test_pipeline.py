import dataclasses

import pytest
import torch

import torchlower
from torchlower import LoweringError
from torchlower.ir import DType, TensorType, ops
from torchlower.ir.builder import trace
from torchlower.passes.pipeline import run_pipeline


def test_every_stage_is_dumped_in_order(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHLOWER_DUMP", str(tmp_path / "stages"))
    module = torchlower.lower(torch.nn.GELU(), torch.ones(2))
    files = sorted((tmp_path / "stages").iterdir())
    names = [path.name.partition("-")[2] for path in files]
    assert names[:3] == ["aten.py", "rules.ir", "simplify.ir"] and "inline_composites.ir" in names
    assert "aten.gelu" in files[0].read_text() and "name=gelu" in files[1].read_text()
    assert files[-1].read_text().strip() == str(module).strip()


def test_a_pass_that_breaks_the_graph_is_named():
    def reverse_nodes(graph):
        return dataclasses.replace(graph, nodes=graph.nodes[::-1])

    graph = trace(lambda x: ops.exp(ops.sin(x)), [TensorType((2,), DType.F32)])
    with pytest.raises(LoweringError, match=r"after the pass 'reverse_nodes'.*before its definition"):
        run_pipeline([reverse_nodes], graph)
