"""What each of two processes runs for `test_processes.py`. The arguments are a task and a folder."""

import copy
import itertools
import os
import pickle
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import torchlower
from examples import sharded
from tests.helpers import assert_matches

RANK = int(os.environ["RANK"])
FULLY = sharded.STYLES["fully-sharded"]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 3e-3)


def eager_losses(steps):
    model = sharded.small_llama()
    optimizer = adamw(model)
    for number in range(steps):
        optimizer.zero_grad()
        (loss := sharded.next_token_loss(model, sharded.batch(number))).backward()
        optimizer.step()
        yield loss.item()


def follow(model, optimizer, sharding, losses, start=0):
    step = torchlower.train_step(model, optimizer, sharded.next_token_loss, sharding=sharding)
    ours = [step(sharded.own_part(sharded.batch(start + at), sharding)).item() for at in range(len(losses))]
    assert ours == pytest.approx(losses, rel=1e-4)
    assert step.compilations == 1


def styles(folder):
    """Ten steps in each style, and then two more from the fully sharded checkpoint under another mesh."""
    losses = list(eager_losses(12))
    for name in ("data-parallel", "tensor-parallel", "fully-sharded"):
        model = sharded.small_llama()
        follow(model, optimizer := adamw(model), sharded.STYLES[name], losses[:10])
    torchlower.save_checkpoint(folder, model, optimizer)
    state = optimizer.state[model.lm_head.weight]["exp_avg"]
    assert [shard.data.shape for shard in state.parts.array.addressable_shards] == [(64, 64)] * 2
    with torch.device("meta"):
        model = sharded.small_llama()
    other = sharded.STYLES["data-and-tensor"]
    torchlower.load_checkpoint(folder, model, optimizer := adamw(model), sharding=other)
    follow(model, optimizer, other, losses[10:], 10)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 4))


def squares(model, x):
    return model(x).square().mean()


def details(folder):
    with pytest.raises(torchlower.ArgumentError, match=r"different values of '0\.weight'"):
        torchlower.train_step(model := network(RANK), adamw(model), squares, sharding=FULLY)(torch.ones(2, 4))
    model, whole, x = network(), network().eval(), torch.randn(8, 4)
    torch.manual_seed(RANK)
    step = torchlower.train_step(model, optimizer := adamw(model), squares, sharding=FULLY)
    step(x.chunk(2)[RANK])
    for misuse in (lambda: model(x), lambda: pickle.dumps(model.state_dict())):
        with pytest.raises(RuntimeError, match="sharded over processes"):
            misuse()
    model.load_state_dict(whole.state_dict())
    assert_matches(torchlower.compile(model.eval(), x.chunk(2)[RANK], sharding=FULLY)(x.chunk(2)[RANK]), whole(x))
    torchlower.save_checkpoint(folder, model, optimizer)
    torchlower.load_checkpoint(folder, model, optimizer)
    assert step(x.chunk(2)[RANK]).item() == pytest.approx(squares(whole, x).item(), rel=1e-5)
    torchlower.load_checkpoint(folder, plain := network(1))
    assert_matches(plain.state_dict(), whole.state_dict(), 0)
    columns = torchlower.Sharding({"a": 2, "b": 2}, parameters={"*.weight": (Shard(1), Shard(0))})
    with torch.device("meta"):
        model = network().eval()
    torchlower.load_checkpoint(folder, model, sharding=columns)
    assert_matches(torchlower.compile(model, x, sharding=columns)(x), whole(x))
    doubled = x.chunk(2)[RANK].clone()
    torchlower.compile(lambda x: x.mul_(2).sum(), doubled, sharding=torchlower.Sharding({"a": 4}, [Shard(0)]))(doubled)
    assert_matches(doubled, 2 * x.chunk(2)[RANK])
    accumulation(x)
    data_parallel(x)


def accumulation(x):
    model, whole = network().eval(), network().eval()
    step = torchlower.train_step(model, adamw(model), squares, sharding=FULLY, accumulate=2)
    optimizer = adamw(whole)
    for _ in range(2):
        optimizer.zero_grad()
        for part in x.chunk(2):
            ((loss := squares(whole, part)) / 2).backward()
            assert_matches(step(part.chunk(2)[RANK]), loss)
        optimizer.step()


def data_parallel(x):
    torch.distributed.init_process_group("gloo")
    reference = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600))
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(reference), bucket_cap_mb=1)  # Dynamo splits the graph
    compiled = torch.compile(model, backend="torchlower")
    for _ in range(2):
        squares(compiled, x.chunk(2)[RANK]).backward()
        squares(reference, x).backward()
    assert_matches([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    torch.distributed.destroy_process_group()


def one_sum(_):
    ranks = torch.full((1,), float(RANK + 1))
    assert torchlower.compile(torch.sum, ranks, sharding=torchlower.Sharding({"a": 2}, [Shard(0)]))(ranks) == 3


def killed(folder):
    """The second process dies between writing its piece of the third checkpoint and saying that it has."""
    model = network()
    step = torchlower.train_step(model, optimizer := adamw(model), squares, sharding=FULLY)
    for number in itertools.count(1):
        step(torch.ones(2, 4))
        if (RANK, number) == (1, 3):
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        torchlower.save_checkpoint(folder, model, optimizer)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
