"""Compiling a program in parts."""

import subprocess
from dataclasses import replace

import pytest
import torch

import torchlower
from torchlower.engines.native.processor import host
from torchlower.engines.native.runtime import jit


@pytest.mark.parametrize("can_start", [True, False])
def test_parts_link_and_are_cached_whether_or_not_other_processes_start(can_start, monkeypatch, tmp_path):
    jit.runtime()
    started, run = [], subprocess.run

    def counting(command, **options):
        started.append(run(command if can_start else [str(tmp_path / "absent")], **options))
        return started[-1]

    monkeypatch.setenv("TORCHLOWER_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TORCHLOWER_CACHE_BYTES", raising=False)
    monkeypatch.setattr(jit, "_LINES_PER_PROCESS", 10)
    monkeypatch.setattr(jit, "host", lambda: replace(host(), cores=3))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(subprocess, "run", counting)
    model, x = torch.nn.LSTM(5, 19, 2), torch.randn(7, 3, 5)
    for _ in range(2):
        torch.testing.assert_close(torchlower.compile(model, (x,))(x), model(x))
    assert len(started) == 2 * can_start
