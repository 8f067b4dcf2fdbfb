"""LoRA, and what becomes of the frozen weights that a step packs once."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn

import torchlower
from tests.helpers import DEEP, assert_matches, slow
from torchlower.training import frozen


def lora(dropout, reentrant):
    import peft

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, vocab_size=32, num_hidden_layers=2, use_cache=False, initializer_range=0.2)
    )
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    config = peft.LoraConfig(r=4, lora_dropout=dropout, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


class Pair:
    """A step and its eager twin."""

    def __init__(self, model, loss_fn, **options):
        self.model, self.eager, self._loss_fn = model, copy.deepcopy(model), loss_fn
        self.optimizer, self._eager_optimizer = (torch.optim.SGD(m.parameters(), 0.1) for m in (model, self.eager))
        self.step = torchlower.train_step(model, self.optimizer, loss_fn, engine="native", **options)

    def train(self, batch):
        loss = self.step(batch)
        self._eager_optimizer.zero_grad()
        (expected := self._loss_fn(self.eager, batch)).backward()
        self._eager_optimizer.step()
        assert_matches(loss, expected)
        assert_matches(list(self.model.parameters()), list(self.eager.parameters()), cancels=DEEP)

    @property
    def is_packed(self):
        return "packed once" in self.step.explain()


@pytest.mark.parametrize("reentrant", [False, *slow(True)])
def test_lora_with_dropout_and_checkpoints_follows_eager(reentrant):
    """The twin is given the masks that the step drew."""
    masks = {}

    def loss_fn(model, tokens):
        return model(tokens, labels=tokens).loss, [masks.pop(dropout) for dropout in ours]

    model = lora(0.25, reentrant)
    eager, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    ours, theirs = ([m for m in each.modules() if isinstance(m, nn.Dropout)] for each in (model, eager))
    for dropout, twin in zip(ours, theirs, strict=True):
        dropout.register_forward_hook(lambda dropout, _, y: masks.update({dropout: y != 0}))
        twin.register_forward_hook(lambda twin, x, _: x[0] * drawn[theirs.index(twin)] / 0.75)
    optimizer = torch.optim.SGD(eager.parameters(), 0.1)
    step = torchlower.train_step(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn, engine="native")
    for tokens in torch.randint(32, (3, 2, 9)):
        loss, drawn = step(tokens)
        optimizer.zero_grad()
        (expected := eager(tokens, labels=tokens).loss).backward()
        optimizer.step()
        assert_matches(loss, expected)
        assert 0.6 < torch.stack(drawn).float().mean() < 0.9
    assert_matches(model.state_dict(), eager.state_dict(), cancels=DEEP)
    for name, parameter in model.named_parameters():
        assert parameter.grad is None and torch.equal(parameter, before[name]) != parameter.requires_grad
    assert "15 frozen matrices are packed once" in step.explain()


def small_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].requires_grad_(False)
    return model


def squares(model, x):
    return model(x).square().mean()


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data.mul_(2),
    "through a row": lambda layer: layer.weight.data[3].zero_(),
    "through NumPy": lambda layer: layer.weight.numpy().fill(0.5),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight * 2),
    "new strides": lambda layer: setattr(layer.weight, "data", layer.weight.data.T),
    "load": lambda layer: layer.load_state_dict({k: 2 * x for k, x in layer.state_dict().items()}),
    "assign": lambda layer: layer.load_state_dict({k: 2 * x for k, x in layer.state_dict().items()}, assign=True),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_a_packed_weight_is_seen(write):
    pair, x = Pair(small_model(), squares), torch.randn(4, 8)
    pair.train(x)
    assert pair.is_packed
    for _ in range(2):
        write(pair.model[1]), write(pair.eager[1])
        pair.train(x)


@pytest.mark.parametrize("export", [torch.Tensor.numpy, torch.from_dlpack, torch.Tensor.detach])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_write_through_an_old_view_is_seen(export, steps_before):
    pair, x = Pair(small_model(), squares), torch.randn(4, 8)
    for _ in range(steps_before):
        pair.train(x)
    view = export(pair.model[1].weight)
    pair.train(x)
    view[0] = pair.eager[1].weight[0] = 3.0
    pair.train(x)


def test_two_steps_both_see_a_write():
    pair, x = Pair(small_model(), squares), torch.randn(4, 8)
    other = torchlower.train_step(pair.model, torch.optim.SGD(pair.model.parameters(), 0.0), squares, engine="native")
    pair.train(x), other(x)
    pair.model[1].weight.data.mul_(2), pair.eager[1].weight.data.mul_(2)
    assert_matches(other(x), squares(pair.eager, x))
    pair.train(x)


def test_a_weight_that_was_trained_in_between_is_seen():
    pair, x = Pair(small_model(), squares), torch.randn(4, 8)
    for is_trained in (False, True, False):
        pair.model[1].requires_grad_(is_trained), pair.eager[1].requires_grad_(is_trained)
        pair.train(x)


def test_saving_and_resuming_leave_the_weights_packed():
    pair, x = Pair(small_model(), squares), torch.randn(4, 8)
    pair.train(x)
    torch.save(pair.model.state_dict(), file := io.BytesIO())
    pair.model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for _ in range(6):
        pair.train(x)
    assert pair.is_packed


def test_accumulation_leaves_the_weights_packed():
    model = small_model()
    step = torchlower.train_step(model, torch.optim.SGD(model.parameters(), 0.1), squares, accumulate=2)
    for x in torch.randn(16, 4, 8):
        expected = squares(model, x).item()
        assert step(x).item() == pytest.approx(expected, rel=1e-5)
    assert "packed once" in step.explain()


def test_weights_that_would_fill_the_memory_are_not_copied(monkeypatch):
    monkeypatch.setattr(frozen, "_memory", lambda: 1024)
    pair = Pair(small_model(), squares)
    pair.train(torch.randn(4, 8))
    assert not pair.is_packed
