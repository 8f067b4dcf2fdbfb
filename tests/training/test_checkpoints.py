"""Activation checkpointing lowers the memory that the native engine plans, and changes no gradient."""

import copy
import functools

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchlower
from tests.helpers import assert_matches, slow
from torchlower.engines.native.runtime import executable


class Blocks(nn.Module):
    def __init__(self, reentrant, depth=6, dropout=0.1):
        super().__init__()
        self.first, self.reentrant = nn.Linear(8, 8), reentrant
        layers = (
            (nn.LayerNorm(8), nn.Linear(8, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, 8)) for _ in range(depth)
        )
        self.blocks = nn.ModuleList(nn.Sequential(*each) for each in layers)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + (block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant))
        return x.square().mean()


def arena_bytes(run):
    executable._idle_workspaces.clear()
    run()
    (workspace,) = executable._idle_workspaces
    return workspace.words[1]


def memory_of_step(model, x, loss_fn=lambda model, x: model(x), optimizer=torch.optim.SGD):
    step = torchlower.train_step(model, optimizer(model.parameters(), 0.01), loss_fn, engine="native")
    step(x)
    return arena_bytes(lambda: step(x))


def memory_of_compiled(model, x, loss_fn=lambda model, x: model(x)):
    """The arena, and what the forward pass saves."""
    compiled, saved = torch.compile(loss_fn, backend="torchlower", fullgraph=True), {}

    def pack(tensor):
        saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    compiled(model, x).backward()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return arena_bytes(lambda: compiled(model, x).backward()) + sum(saved.values())


@functools.cache
def memory_of_blocks(measure, reentrant):
    return measure(Blocks(reentrant), torch.randn(4096, 8))


@pytest.mark.parametrize("reentrant", [False, *slow(True)])
@pytest.mark.parametrize("measure", [memory_of_step, *slow(memory_of_compiled)])
def test_checkpoints_halve_the_memory(measure, reentrant):
    assert memory_of_blocks(measure, reentrant) < memory_of_blocks(measure, None) / 2


@pytest.mark.slow
@pytest.mark.parametrize("measure", [memory_of_step, memory_of_compiled])
@pytest.mark.parametrize("family", ["GPT2", "Llama", "Mixtral"])
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_transformers_checkpoints_halve_the_memory(measure, family):
    sizes = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 8, "num_attention_heads": 2}
    if family != "GPT2":
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    model.loss_type = "ForCausalLM"
    arguments = torch.randint(32, (16, 64)), lambda model, tokens: model(tokens, labels=tokens).loss
    plain = measure(copy.deepcopy(model), *arguments)
    model.gradient_checkpointing_enable()
    assert measure(model, *arguments) < plain / 2


def test_torch_compile_saves_neither_a_mask_nor_what_was_dropped():
    x, saved = torch.randn(512, 8), []
    compiled = torch.compile(Blocks(False, depth=1), backend="torchlower", fullgraph=True)
    compiled(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
        compiled(x)
    assert max(tensor.numel() for tensor in saved) == x.numel()


def _nested(function, x):
    return checkpoint(lambda x: function(checkpoint(function, x, use_reentrant=False)), x, use_reentrant=False)


def _selective(function, x):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint(lambda x: function(function(x)), x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("route", ["train_step", "torch.compile"])
@pytest.mark.parametrize("twice", [_nested, _selective])
def test_dropout_in_other_kinds_of_checkpoint_repeats_its_mask(route, twice):
    def loss_fn(model):
        kept = twice(nn.functional.dropout, model[0] * 1)
        return kept.sum(), kept

    model = nn.ParameterList([torch.ones(400)])
    if route == "train_step":
        step = torchlower.train_step(model, torch.optim.SGD(model.parameters(), 1.0), loss_fn, engine="native")
        _, kept = step()
        gradient, again = 1 - model[0], step()[1]
    else:
        compiled = torch.compile(loss_fn, backend="torchlower", fullgraph=True)
        loss, kept = compiled(model)
        (gradient,), again = torch.autograd.grad(loss, model[0]), compiled(model)[1]
    assert torch.equal(gradient, kept) and 60 < kept.count_nonzero() < 140
    assert 0 < (again * kept).count_nonzero() < 60


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_step_with_checkpoints_follows_eager(reentrant):
    model, x = Blocks(reentrant, depth=2, dropout=0.0), torch.randn(16, 8)
    eager = copy.deepcopy(model)
    step = torchlower.train_step(model, torch.optim.SGD(model.parameters(), 1.0), Blocks.__call__, engine="native")
    (expected := eager(x)).backward()
    torch.optim.SGD(eager.parameters(), 1.0).step()
    assert_matches([step(x), model.state_dict()], [expected, eager.state_dict()])


def test_an_index_inside_a_checkpoint_is_still_checked():
    def loss_fn(model, index):
        return checkpoint(lambda x: x[index].sin(), model[0] * 2, use_reentrant=False).sum()

    model = nn.ParameterList([torch.ones(4)])
    step = torchlower.train_step(model, torch.optim.SGD(model.parameters(), 1.0), loss_fn, engine="native")
    with pytest.raises(torchlower.ArgumentError, match="index"):
        step(torch.tensor([1, 4]))


@pytest.mark.parametrize("target", ["stablehlo", *slow("linalg", "tosa")])
def test_the_lowered_step_repeats_its_mask(target):
    def loss_fn(model):
        kept = checkpoint(nn.functional.dropout, model[0] * 1, use_reentrant=False)
        return kept.sum(), kept

    model = nn.ParameterList([torch.ones(200)])
    module = torchlower.train_step(model, torch.optim.SGD(model.parameters(), 1.0), loss_fn).lower(target=target)
    _, kept = module.compile()()
    assert torch.equal(1 - model[0], kept) and 70 < kept.count_nonzero() < 130
