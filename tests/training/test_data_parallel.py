"""A model that is wrapped in `DistributedDataParallel`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import torchlower
from tests.helpers import slow
from tests.training.test_training import batch, sgd, squared_error

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@pytest.mark.parametrize("engine", ["native", *slow("xla")])
def test_two_processes_train_as_the_eager_loop_does(engine, tmp_path):
    command = [sys.executable, "-m", "tests.training.data_parallel_worker"]
    options = {"env": {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}, "cwd": Path(__file__).parents[2]}
    workers = [subprocess.Popen([*command, str(rank), tmp_path / "store", engine], **options) for rank in range(2)]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


@pytest.fixture
def wrapped(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield DistributedDataParallel(nn.Linear(4, 3))
    distributed.destroy_process_group()


def test_the_wrapper_still_works_in_eager(wrapped):
    x, y = batch()
    step = torchlower.train_step(wrapped, sgd(wrapped), squared_error, engine="interpreter")
    for _ in range(2):
        expected = squared_error(wrapped, x, y)
        expected.backward()
        torch.testing.assert_close(step(x, y), expected.detach())
    assert "forward" not in vars(wrapped) and step.compilations == 2


def test_what_cannot_be_followed_is_refused(wrapped):
    optimizer = sgd(wrapped)
    with pytest.raises(torchlower.LoweringError, match=r"averages gradients.*that very module"):
        torchlower.train_step(wrapped.module, optimizer, lambda _, x: wrapped(x).sum())(batch()[0])
    with pytest.raises(torchlower.ArgumentError, match="takes the place"):
        torchlower.train_step(wrapped, optimizer, squared_error, sharding=torchlower.Sharding({"data": 1}))
    step = torchlower.train_step(wrapped, optimizer, squared_error)
    with pytest.raises(torchlower.LoweringError, match="is wrapped"):
        step.lower(*batch())
    wrapped.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(torchlower.LoweringError, match="communication hook"):
        step(*batch())
    with (
        pytest.raises(torchlower.LoweringError, match="with join"),
        (other := DistributedDataParallel(nn.Linear(4, 3))).join(),
    ):
        torchlower.train_step(other, sgd(other), squared_error)
