"""Batches of varying size, with one program."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim

import torchlower
from tests.helpers import slow
from tests.training.test_accumulation import Groups
from tests.training.test_training import Twins, adamw, batch, mlp, sgd, squared_error

BATCH, LENGTH = Dim("batch", max=64), Dim("length", max=32)
ROWS = ({0: BATCH}, {0: BATCH})


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes))


def gpt2():
    options = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=32, n_embd=32, n_layer=1, n_head=2, **options)
    return transformers.GPT2LMHeadModel(config)


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, **sizes, **rates))


def padded_tokens(size, length):
    tokens = torch.randint(1, 50, (size, length))
    mask = torch.arange(length) < torch.randint(2, length + 1, (size, 1))
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


@pytest.mark.parametrize("make_model", [llama, *slow(gpt2, bert)])
def test_a_language_model_with_masks_and_labels(make_model):
    shapes = ({name: {0: BATCH, 1: LENGTH} for name in ("input_ids", "attention_mask", "labels")},)
    twins = Twins(make_model(), sgd, lambda model, inputs: model(**inputs).loss, dynamic_shapes=shapes)
    for size, length in [(3, 7), (2, 32), (8, 8), (1, 5), (17, 2)]:
        twins.train(transformers.BatchEncoding(padded_tokens(size, length)))
    assert twins.step.compilations == 1


def test_a_convolutional_network_with_batch_norm():
    layers = [nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    shapes = {"x": {0: BATCH, 2: Dim("height", min=8), 3: Dim("width", min=8)}, "y": {0: BATCH}}
    twins = Twins(model, sgd, lambda model, x, y: F.cross_entropy(model(x), y), dynamic_shapes=shapes)
    for size, height, width in [(4, 12, 12), (1, 9, 16), (33, 40, 23), (2, 8, 8)]:
        twins.train(torch.randn(size, 3, height, width), torch.randint(5, (size,)))
    assert twins.step.compilations == 1


@pytest.mark.parametrize("engine", ["native", *slow("xla", "iree")])
def test_with_accumulation_and_a_first_batch_of_one(engine):
    groups = Groups(mlp(), adamw, accumulate=2, dynamic_shapes=ROWS, engine=engine)
    groups.train(batch(1), batch(4))
    groups.train(batch(64), batch(1))
    assert groups.step.compilations == 2


def test_derived_sizes_integers_and_sizes_that_python_keeps():
    def loss_fn(model, x, *, pairs, count):
        model.seen += x.shape[0]
        return (model(x) - pairs[1:].view(-1, 2, 3).sum(1)).square().sum() / count, x.shape[0] * count

    model = mlp()
    model.register_buffer("seen", torch.zeros((), dtype=torch.int64))
    shapes = {"x": [BATCH, 4], "pairs": {-2: 2 * BATCH + 1}, "count": Dim.DYNAMIC}
    twins = Twins(model, sgd, loss_fn, dynamic_shapes=shapes)
    for size, count in [(3, 7), (5, 1), (1, 300)]:
        twins.train(batch(size)[0], pairs=torch.randn(2 * size + 1, 3), count=count)
    assert twins.step.compilations == 1


@pytest.mark.parametrize(
    ("loss_fn", "sizes", "compilations"),
    [
        (lambda model, x, y: squared_error(model, x, y) * (2 if x.shape[0] > 4 else 1), [3, 5, 4, 9, 1], 2),
        (lambda model, x, y: squared_error(model, x, y) * (2 if x.shape[0] == 1 else 1), [3, 1, 4, 1], 2),
        (lambda model, x, y: squared_error(model, x, y) * (2 if x.shape[0] - 1 else 1), [1, 3, 1], 2),
        (lambda model, x, y: model(x).squeeze().softmax(0).square().sum(), [3, 1, 4], 2),
        (lambda model, x, y: (model(x) - y).square().sum(), [3, 0, 4], 2),
    ],
    ids=["branch", "branch_on_one", "one_first", "squeeze", "empty"],
)
def test_a_size_for_which_the_trace_does_not_hold_gets_another_program(loss_fn, sizes, compilations):
    twins = Twins(nn.Linear(4, 3), sgd, loss_fn, dynamic_shapes=ROWS, engine="interpreter")
    for size in sizes:
        twins.train(*batch(size))
    assert twins.step.compilations == compilations


@pytest.mark.parametrize("lengths", [(8, 3, 20), (3, 8, 20)])
def test_a_length_that_leaves_one_element_gets_another_program(lengths):
    shapes = ({2: LENGTH},)
    twins = Twins(nn.Conv1d(2, 2, 3), sgd, lambda m, x: m(x).sin().mean(), dynamic_shapes=shapes, engine="interpreter")
    for length in lengths:
        twins.train(torch.randn(2, 2, length))
    assert twins.step.compilations == 2


def test_a_kept_tensor_and_a_kept_size_follow_the_batch():
    def loss_fn(model, x):
        model.sizes.append(x.shape[0])
        model.last = y = model(x)
        return y.sum() / x.shape[0] ** 0.5

    model = nn.Linear(4, 3)
    model.sizes, model.last = [], None
    twins = Twins(model, sgd, loss_fn, dynamic_shapes=ROWS[:1], engine="interpreter")
    for size in (3, 5, 2):
        twins.train(batch(size)[0])
        torch.testing.assert_close(model.last, twins.eager.last)
    assert (model.sizes, twins.step.compilations) == ([3, 5, 2], 1)


def test_batch_norm_refuses_a_single_value_as_in_eager():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    step = torchlower.train_step(model, sgd(model), squared_error, dynamic_shapes=ROWS, engine="interpreter")
    step(*batch(3))
    with pytest.raises(torchlower.LoweringError, match="more than 1 value per channel"):
        step(*batch(1))


def test_only_an_automatic_size_may_be_fixed():
    def loss_fn(model, x):
        return model(x).sum() / len(x)

    twins = Twins(mlp(), sgd, loss_fn, dynamic_shapes=({0: Dim.AUTO},), engine="interpreter")
    for size in (3, 4, 3):
        twins.train(batch(size)[0])
    assert twins.step.compilations == 2
    with pytest.raises(torchlower.LoweringError, match=r"(?s)(?=.*fixes the dynamic size 'batch').*len\(x\)"):
        torchlower.train_step(twins.model, twins.optimizer, loss_fn, dynamic_shapes=({0: BATCH},))(batch()[0])


@pytest.mark.parametrize(
    ("shapes", "sizes", "message"),
    [
        (ROWS, (65, 65), "batch is 65, from dimension 0 of argument 'x', but must be from 0 to 64"),
        (({0: Dim("n", min=2)}, None), (1, 1), "n is 1, from dimension 0 of argument 'x', but must be at least 2"),
        (({0: Dim.AUTO(max=4)}, None), (5, 5), "must be from 0 to 4"),
        (ROWS, (4, 5), "dimension 0 of argument 'y' must be batch, but is 5; batch is 4, from dimension 0 of .*'x'"),
        (({0: 2 * BATCH}, None), (5, 5), r"must be 2\*batch, but is 5"),
        (({0: 4}, None), (5, 5), "must be 4, but is 5"),
        (ROWS[:1], (4, 4), r"one for each of \(x, y\)"),
        ({"z": None}, (4, 4), "names 'z'"),
        ({"x": {2: BATCH}}, (4, 4), "has 2 dimensions"),
        ({"x": {0: "batch"}}, (4, 4), "a Dim, an integer or None"),
        (BATCH, (4, 4), "must be a tuple"),
    ],
)
def test_what_does_not_fit_the_declaration_is_refused(shapes, sizes, message):
    model = mlp()
    with pytest.raises(torchlower.ArgumentError, match=message):
        step = torchlower.train_step(model, sgd(model), squared_error, dynamic_shapes=shapes)
        step(batch(sizes[0])[0], batch(sizes[1])[1])


def test_variadic_arguments_and_the_lowered_step():
    def loss_fn(model, *inputs, **targets):
        return squared_error(model, inputs[0], targets["y"])

    shapes = (({0: BATCH},), {"y": {0: BATCH}})
    twins = Twins(mlp(), sgd, loss_fn, dynamic_shapes=shapes, engine="interpreter")
    for size in (3, 5):
        x, y = batch(size)
        twins.train(x, y=y)
    assert twins.step.compilations == 1
    module = twins.step.lower(x, y=y)
    assert module.signature.symbols == ("batch",)
    twins.step = module.compile()
    twins.train(x[:2], y=y[:2])
