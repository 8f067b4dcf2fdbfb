"""One of two processes that each train a compiled copy and an eager copy: `python -m ... RANK STORE ENGINE`."""

import contextlib
import copy
import datetime
import sys

import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.export import Dim
from torch.nn.parallel import DistributedDataParallel

import torchlower
from tests.helpers import assert_matches


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(512, 512, bias=False), nn.BatchNorm1d(512), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(512, 3) for _ in range(3))

    def forward(self, x, head):
        return self.heads[head](self.body(x))


def loss_fn(model, x, y, head):
    return F.mse_loss(model(x, head), y)


def compare(rank, engine, accumulate, groups):
    """Each group lists the head that each of its calls uses."""
    network, rows = Network(), {0: Dim("batch")}
    model, eager = (DistributedDataParallel(copy.deepcopy(network), find_unused_parameters=True) for _ in range(2))
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1, 0.9, weight_decay=0.1) for each in (model, eager))
    options = {"accumulate": accumulate, "dynamic_shapes": (rows, rows, None), "max_grad_norm": 2.0}
    step = torchlower.train_step(model, ours, loss_fn, engine=engine, **options)
    for heads in groups:
        theirs.zero_grad()
        for count, head in enumerate(heads, 1):
            x, y = torch.randn(6 + rank + count, 512), torch.randn(6 + rank + count, 3)
            with contextlib.nullcontext() if count == len(heads) else eager.no_sync():
                loss = loss_fn(eager, x, y, head)
                (loss / len(heads)).backward()
            assert_matches(step(x, y, head), loss)
        assert step.flush() == (len(heads) < accumulate)
        nn.utils.clip_grad_norm_(eager.parameters(), 2.0)
        theirs.step()
        assert_matches(model.state_dict(), eager.state_dict(), cancels="a weight near 0 moves as far as any")
        assert ours.state_dict()["state"].keys() == theirs.state_dict()["state"].keys()
    assert_same_everywhere(model)
    step(x, y, head)
    for _ in range(rank if accumulate > 2 else 0):  # the processes end with groups of different sizes
        step(x, y, head)
    step.flush()
    assert_same_everywhere(model)


def assert_same_everywhere(model):
    own = nn.utils.parameters_to_vector(model.parameters()).detach()
    distributed.broadcast(first := own.clone(), 0)
    assert torch.equal(own, first)


def main(rank, store, engine):
    wait = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{store}", wait, world_size=2, rank=rank)
    torch.manual_seed(rank)
    compare(rank, engine, 1, [[0]] * 3)
    compare(rank, engine, 3, [[rank] * 3, [rank] * 2, [rank] * 3])
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
