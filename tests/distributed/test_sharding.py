"""Meshes within one process. `test_processes.py` has those over several."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import torchlower
from tests.helpers import assert_matches
from tests.training.test_accumulation import Groups
from tests.training.test_training import sgd
from torchlower import ArgumentError, LoadError, LoweringError, Sharding

GRID = Sharding(
    {"data": 2, "the model": 2},
    inputs=[(Shard(0), Replicate())],
    parameters={"0.*": (Replicate(), Shard(0)), "*.weight": (Shard(-1), Shard(-1))},
)
FULLY = Sharding({"data": 4}, inputs=[Shard(0)], parameters={"*": Shard(0)})


def network():
    return nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4))


def loss_fn(model, x, y):
    return nn.functional.mse_loss(model(x), y)


def batch():
    return torch.randn(8, 8), torch.randn(8, 4)


def eager_step(model, optimizer, x, y):
    optimizer.zero_grad()
    (loss := loss_fn(model, x, y)).backward()
    optimizer.step()
    return loss


def test_compile_agrees_and_freezes_its_weights():
    model, x = network().eval(), torch.randn(8, 8)
    fast, expected = torchlower.compile(model, x, sharding=GRID), model(x)
    model[0].weight.data.zero_()
    assert_matches(fast(x), expected)


@pytest.mark.parametrize("weights", ["inline", "external"])
def test_the_text_has_the_annotations_and_survives_saving(tmp_path, weights):
    model, x = network().eval(), torch.randn(8, 8)
    module = torchlower.lower(model, x, sharding=GRID, weights=weights)
    assert '<["data"=2, "the model"=2]>' in str(module)
    assert ("sdy.sharding_constraint" in str(module)) == (len(module.signature.arguments) == 1) == (weights == "inline")
    assert module.signature.arguments[-1].split == (("data",), ())
    module.save(tmp_path / "m.mlir")
    for each in (module, torchlower.load(tmp_path / "m.mlir")):
        assert_matches(each.compile()(x), model(x))


def test_a_dynamic_size_must_divide_at_each_call(tmp_path):
    model, shapes = network().eval(), ({0: torch.export.Dim("batch")},)
    torchlower.lower(model, torch.randn(8, 8), dynamic_shapes=shapes, sharding=FULLY).save(tmp_path / "m.mlir")
    loaded, x = torchlower.load(tmp_path / "m.mlir").compile(), torch.randn(12, 8)
    for fast in (torchlower.compile(model, torch.randn(8, 8), dynamic_shapes=shapes, sharding=FULLY), loaded):
        assert_matches(fast(x), model(x))
        with pytest.raises(ArgumentError, match="dimension 0 of 'input' must divide among 4 devices"):
            fast(x[:6])


def test_written_inputs_assertions_and_randomness():
    def program(x, index):
        torch._assert_async((index >= 0).all(), "no negatives")
        return x.mul_(2)[index], torch.rand_like(x)

    x, index, sharding = torch.ones(4, 3), torch.tensor([3, 0, 1]), Sharding({"a": 2}, inputs=[Shard(0), None])
    fast = torchlower.compile(program, (x, index), sharding=sharding)
    picked, noise = fast(x, index)
    assert (picked.tolist(), x.tolist(), noise.unique().numel()) == ([[2] * 3] * 3, [[2] * 3] * 4, 12)
    with pytest.raises(ArgumentError, match="no negatives"):
        fast(x, -index)


@pytest.mark.parametrize("sharding", [GRID, FULLY, Sharding({"data": 4}, [Shard(0)])], ids=["grid", "fully", "data"])
def test_training_keeps_the_model_and_the_optimizer_current(sharding):
    models = [model := network(), copy.deepcopy(model)]
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in models)
    step = torchlower.train_step(model, ours, loss_fn, sharding=sharding)
    for _ in range(3):
        data = batch()
        assert_matches(step(*data), eager_step(models[1], theirs, *data))
    assert_matches(model.state_dict(), models[1].state_dict(), 1e-3)
    assert_matches(ours.state[model[3].weight], theirs.state[models[1][3].weight])


def test_accumulation_over_batches_of_two_sizes():
    rows = {0: torch.export.Dim("rows")}
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 4))
    groups = Groups(model, sgd, accumulate=2, sharding=GRID, dynamic_shapes=(rows, rows))
    for _ in range(2):
        groups.train(*((torch.randn(size, 8), torch.randn(size, 4)) for size in (4, 6)))
    with pytest.raises(LoweringError, match="size 5, which does not divide"):
        groups.step(torch.randn(5, 8), torch.randn(5, 4))
    assert groups.step.compilations == 2


def test_fully_sharded_each_device_holds_a_quarter_even_on_meta():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 4))
    step = torchlower.train_step(model, torch.optim.AdamW(model.parameters()), loss_fn, sharding=FULLY)
    plan, whole = step.lower(*batch()).plan(), 3 * sum(parameter.nbytes for parameter in model.parameters())
    assert 0.25 <= plan.arguments / whole < 0.251
    assert (plan.devices, plan.results < 1000, bool(plan.collectives)) == (4, True, True)
    with pytest.raises(ArgumentError, match=r"'0\.weight' is on the meta device.*load_checkpoint"):
        step(*batch())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": {"*.wieght": Shard(0)}}, r"'\*.wieght' matches no parameter; the nearest name is '\d.weight'"),
        ({"mesh": {"a": 3}, "parameters": {"3.*": Shard(0)}}, "dimension 0 of '3.weight' has size 4.* 3 devices.*'a'"),
        ({"mesh": {"a": 3}, "inputs": [Shard(0)]}, "dimension 0 of 'input' has size 8"),
        ({"parameters": {"*": Shard(1)}}, r"'0.bias' has 1 dimensions, so it cannot be sharded by Shard\(1\)"),
        ({"inputs": [Shard(0), Shard(0)]}, r"places 2 inputs, but there are 1 tensors \(input\)"),
        ({"inputs": [(Shard(0), Replicate())]}, r"inputs\[0\] needs one Shard\(dim\) or Replicate\(\) for each axis"),
        ({"parameters": {"*": Partial()}}, r"the pattern '\*' needs one Shard"),
        ({"mesh": {"a": 0}}, "positive size"),
        ({"mesh": {'a"é': 2}}, "only ASCII letters"),
        ({"mesh": (2, 2)}, "must be a dict"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(LoweringError, match=message):
        torchlower.lower(network().eval(), torch.ones(8, 8), sharding=Sharding(**{"mesh": {"a": 2}, **options}))


def test_only_xla_shards():
    with pytest.raises(LoweringError, match="only StableHLO on XLA"):
        torchlower.compile(network(), torch.ones(8, 8), engine="iree", sharding=FULLY)


@pytest.fixture
def saved(tmp_path):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, betas=(0.8, 0.9))
    eager_step(model, optimizer, *batch())
    torchlower.save_checkpoint(tmp_path / "a run é", model, optimizer)
    return tmp_path / "a run é", model, optimizer


def test_a_checkpoint_resumes_on_meta_under_a_mesh(saved):
    folder, reference, theirs = saved
    with torch.device("meta"):
        model = network()
    ours, data = torch.optim.AdamW(model.parameters()), batch()
    torchlower.load_checkpoint(folder, model, ours, sharding=GRID)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert_matches(
        torchlower.train_step(model, ours, loss_fn, sharding=GRID)(*data), eager_step(reference, theirs, *data)
    )
    assert_matches(model[3].weight, reference[3].weight)


def test_a_checkpoint_in_format_1_loads(request):
    model = nn.Linear(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    torchlower.load_checkpoint(request.config.rootpath / "tests/serialization/data/checkpoint-1", model, optimizer)
    assert model.weight.flatten().tolist() == list(range(8))
    assert optimizer.state[model.weight]["momentum_buffer"].flatten().tolist() == list(range(10, 18))
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_plain_safetensors_and_tied_weights_load(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False))
    model[1].weight = model[0].weight
    safetensors.torch.save_file({"1.weight": torch.eye(2).half()}, tmp_path / "model.safetensors")
    torchlower.load_checkpoint(tmp_path, model)
    assert torch.equal(model[0].weight, torch.eye(2))


def test_a_failed_save_leaves_the_last_checkpoint_and_a_good_one_clears_up(saved, monkeypatch):
    folder, model, optimizer = saved
    before, fresh = copy.deepcopy(model.state_dict()), network()
    eager_step(model, optimizer, *batch())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(json, "dumps", lambda x: (_ for _ in ()).throw(KeyboardInterrupt) if "files" in x else "{}")
        torchlower.save_checkpoint(folder, model, optimizer)
    torchlower.load_checkpoint(folder, fresh)
    assert_matches(fresh.state_dict(), before, 0)
    (folder / "notes.txt").touch()
    torchlower.save_checkpoint(folder, model, optimizer)
    assert len(list(folder.iterdir())) == 3


def test_writers_that_know_nothing_of_each_other_leave_a_whole_checkpoint(saved):
    folder, model, _ = saved
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: torchlower.save_checkpoint(folder, model), range(16)))
    torchlower.load_checkpoint(folder, fresh := network())
    assert_matches(fresh.state_dict(), model.state_dict(), 0)


def _edit(pattern, change):
    return lambda folder: [path.write_bytes(change(path.read_bytes())) for path in folder.glob(pattern)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_edit("*.json", lambda data: data[:50]), "truncated"),
        (_edit("*.json", lambda data: data.replace(b'"format": 1', b'"format": 2')), "upgrade torchlower"),
        (_edit("*.json", lambda data: data.replace(b'"groups"', b'"grumps"')), "its optimizer cannot be read"),
        (_edit("*.safetensors", lambda data: data[:-9]), "truncated"),
        (lambda folder: next(folder.glob("*.safetensors")).unlink(), "lacks its file"),
        (lambda folder: (folder / "checkpoint.json").unlink(), "never finished"),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(saved, damage, message):
    damage(saved[0])
    model = network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(LoadError, match=message):
        torchlower.load_checkpoint(saved[0], model, torch.optim.AdamW(model.parameters()))
    assert_matches(model.state_dict(), before, 0)


def test_a_checkpoint_of_something_else_is_refused(saved):
    model = network()
    with pytest.raises(LoadError, match="another kind of optimizer"):
        torchlower.load_checkpoint(saved[0], model, torch.optim.SGD(model.parameters()))
    model[3] = nn.Linear(64, 5)
    with pytest.raises(LoadError, match=r"'3.weight' must have shape \[5, 64\]"):
        torchlower.load_checkpoint(saved[0], model)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def blocks(kind, depth, width):
    return kind(
        *(nn.Sequential(nn.Linear(width, 4 * width), nn.Tanh(), nn.Linear(4 * width, width)) for _ in range(depth))
    )


def temporaries(model, rows):
    step = torchlower.train_step(model, torch.optim.SGD(model.parameters()), lambda m, x: m(x).sum(), sharding=FULLY)
    return step.lower(torch.zeros(rows, model[0][0].in_features)).plan().temporaries


def test_a_fully_sharded_step_never_holds_all_weights_or_gradients_whole():
    model = blocks(nn.Sequential, 8, 256)
    assert temporaries(model, 8) < 0.5 * sum(parameter.nbytes for parameter in model.parameters())


def test_a_sharded_step_honours_checkpoints():
    assert temporaries(blocks(Checkpointed, 16, 16), 4096) < 0.6 * temporaries(blocks(nn.Sequential, 16, 16), 4096)
    model, x = blocks(Checkpointed, 2, 8), torch.randn(8, 8)
    model(x).square().sum().backward()
    expected = [parameter - parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    torchlower.train_step(model, optimizer, lambda m, x: m(x).square().sum(), sharding=FULLY)(x)
    assert_matches(list(model.parameters()), expected)
