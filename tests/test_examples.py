import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import torchlower
from examples import custom_operator, generate, sampling_loop, train
from examples.resnet import ResNet
from tests.helpers import slow
from tests.runtime.test_state import results_written_in_place
from torchlower.driver.compiler import Compiler
from torchlower.engines.xla.host import HostExecutable


@pytest.mark.parametrize("target", ["stablehlo", "linalg"])
def test_custom_operator(target, capsys):
    custom_operator.main(target)
    assert "example.capped_head" in capsys.readouterr().out


@pytest.mark.parametrize("engine", ["xla", "iree"])
def test_sampling_loop(engine, capsys):
    sampling_loop.main(engine)
    assert len(capsys.readouterr().out.splitlines()) == 5


def small_gpt(layers, dropout=0.0):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(
        vocab_size=64, n_positions=32, n_embd=32, n_layer=layers, n_head=2, **rates, **ends
    )
    return transformers.GPT2LMHeadModel(config)


def assert_generates_like(model, functions, prompt, count, capacity):
    expected = model.generate(prompt, max_new_tokens=count, do_sample=False, eos_token_id=[], pad_token_id=0)
    assert generate.generate(functions, prompt, count, capacity).tolist() == expected[0, prompt.shape[1] :].tolist()


def check_generation(model, prompt, count, capacity, engine, monkeypatch):
    compilations, compile_for = [], Compiler.__call__
    monkeypatch.setattr(Compiler, "__call__", lambda *args: compilations.append(args) or compile_for(*args))
    calls, cached = results_written_in_place(monkeypatch), generate.CachedModel(model, capacity)
    assert_generates_like(model, generate.compile(cached, engine), prompt, count, capacity)
    assert len(compilations) == 2
    assert calls[-1].count(tuple(cached.keys_0.shape)) == 2 * model.config.num_hidden_layers


def small_llama():
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.3, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("engine", ["native", "xla", *slow("iree")])
def test_generation_with_a_small_llama(engine, monkeypatch):
    loaded, construct, capacity = [], HostExecutable.__init__, 2048
    monkeypatch.setattr(HostExecutable, "__init__", lambda *args: loaded.append(args[1]) or construct(*args))
    check_generation(small_llama(), torch.tensor([[3, 4, 5, 6]]), 12, capacity, engine, monkeypatch)
    if engine == "xla":  # `decode` is static, and so is compiled first
        memory = loaded[0].get_compiled_memory_stats()
        assert memory.temp_size_in_bytes < 2 * capacity * 32 * 4  # no room for a copy of the keys or of the values


@pytest.mark.parametrize("target", ["stablehlo", *slow("linalg")])
def test_generation_from_one_module(target):
    model = small_llama()
    functions = generate.lower(generate.CachedModel(model, 32), target).compile()
    assert_generates_like(model, functions, torch.tensor([[3, 4, 5, 6]]), 12, 32)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "xla", "iree"])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_greedy_text_equals_that_of_transformers(name, engine, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The history of the compiler begins", return_tensors="pt").input_ids
    check_generation(model, prompt, 64, 128, engine, monkeypatch)


@pytest.mark.slow
def test_fine_tuning_a_small_gpt_with_dropout():
    tokens = torch.randint(64, (2, 8))
    batches = [(tokens[:, :length], torch.ones(2, length, dtype=torch.int64)) for length in (6, 8)] * 15
    losses = list(train.fine_tune(small_gpt(1, dropout=0.1), batches, learning_rate=1e-2))
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
def test_fine_tuning_distilgpt2():
    model, batches = train.load(2)
    losses = list(train.fine_tune(copy.deepcopy(model), batches * 4))
    assert losses == pytest.approx(list(train.fine_tune_in_eager(model, batches * 4)), rel=1e-4)
    assert losses[-2] < losses[0] - 1


def check_losses_track_eager(model, make_optimizer, loss_fn, batches, engine, tolerance):
    eager = copy.deepcopy(model)
    step = torchlower.train_step(model, make_optimizer(model.parameters()), loss_fn, engine=engine)
    optimizer, ours, theirs = make_optimizer(eager.parameters()), [], []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_fn(eager, *batch)
        loss.backward()
        optimizer.step()
        theirs.append(loss.item())
        ours.append(step(*batch).item())
    print(theirs[0], theirs[-1], max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)))
    assert ours == pytest.approx(theirs, rel=tolerance) and sum(theirs[-5:]) < sum(theirs[:5])


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "xla", "iree"])
def test_fifty_steps_of_a_small_gpt(engine):
    batches = [(torch.randint(64, (4, 16)),) for _ in range(5)] * 10
    check_losses_track_eager(small_gpt(2), torch.optim.AdamW, train.next_token_loss, batches, engine, 1e-4)


@pytest.mark.slow
def test_fifty_steps_of_resnet18():
    """In f64, since in f32 an activation near zero flips and the two runs drift apart.

    With a batch of 4, the last batch norms magnify any difference tenfold in each step, in eager too.
    """
    batches = [(torch.randn(16, 3, 32, 32, dtype=torch.float64), torch.randint(10, (16,))) for _ in range(5)] * 10
    check_losses_track_eager(
        ResNet(classes=10).double(),
        lambda parameters: torch.optim.SGD(parameters, 1e-3, momentum=0.9),
        lambda model, x, y: F.cross_entropy(model(x), y),
        batches,
        "xla",
        1e-8,
    )
