"""Mixtures of experts train as in eager, and cost what their routed tokens do."""

import copy

import pytest
import torch
import transformers

import torchlower
from tests.helpers import DEEP, assert_gradients_match, assert_matches, slow
from torchlower.driver.frontend import capture, to_function

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "use_cache": False,
}
ROUTINGS = [[6, 12, 18, 24], [0, 0, 24, 24], [1, 2, 3, 24], [7, 14, 21, 24]]


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_local_experts=4))


def qwen():
    sizes = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 8}
    config = transformers.Qwen2MoeConfig(**SIZES, **sizes, shared_expert_intermediate_size=8)
    return transformers.Qwen2MoeForCausalLM(config)


MODELS = [mixtral, *slow(qwen)]


@pytest.mark.parametrize("make", MODELS)
def test_a_step_follows_eager(make):
    def loss_fn(model, tokens):
        return model(tokens, labels=tokens, output_router_logits=True).loss

    model = make().train()
    eager = copy.deepcopy(model)
    loss_fn(model, torch.zeros(1, 2, dtype=torch.long))  # it hooks the routers when first asked for their logits
    optimizer = torch.optim.SGD(eager.parameters(), 0.5)
    step = torchlower.train_step(model, torch.optim.SGD(model.parameters(), 0.5), loss_fn, engine="native")
    for tokens in torch.randint(32, (3, 2, 9)):
        optimizer.zero_grad()
        (expected := loss_fn(eager, tokens)).backward()
        optimizer.step()
        assert_matches(step(tokens), expected)
    assert_matches(model.state_dict(), eager.state_dict(), cancels=DEEP)
    assert step.compilations == 1


@pytest.mark.slow
@pytest.mark.parametrize("make", [mixtral, qwen])
def test_torch_compile_gives_eagers_gradients(make):
    assert_gradients_match(make().train(), {"input_ids": torch.randint(32, (2, 9))}, "native")


@pytest.mark.parametrize(
    ("engine", "dynamic"),
    [("native", False), ("native", True), *slow(("xla", False), ("iree", False))],
)
def test_groups_of_any_size_stay_apart(engine, dynamic):
    import transformers.integrations.moe  # noqa: F401  (it defines the operator)

    def product(rows, weights, ends):
        return torch.ops.transformers.grouped_mm_fallback(rows, weights.mT, ends)

    compiled = torch.compile(product, backend="torchlower", dynamic=dynamic, options={"engine": engine})
    for routing in ROUTINGS + [[70, 70, 199, 200], [0, 1, 1, 2]] * dynamic:
        rows, weights, grad = torch.randn(routing[-1], 8), torch.randn(4, 12, 8), torch.randn(routing[-1], 12)
        rows[0, 0] = weights[1, 0, 0] = grad[-1, 0] = torch.nan
        inputs, ends = (rows.requires_grad_(), weights.requires_grad_()), torch.tensor(routing, dtype=torch.int32)
        ours, theirs = (function(*inputs, ends) for function in (compiled, product))
        assert_matches(*([y, torch.autograd.grad(y, inputs, grad)] for y in (ours, theirs)))


def test_the_work_does_not_grow_with_the_experts():
    rows, weights = torch.randn(512, 8).bfloat16(), torch.randn(32, 8, 8).bfloat16()
    ends = torch.arange(16, 513, 16, dtype=torch.int32)
    for operands in [(rows, weights), (rows.T, rows)]:
        graph = to_function(capture(lambda a, b, ends: torch._grouped_mm(a, b, ends), (*operands, ends))).graph
        (product,) = (node for node in graph.walk() if node.op == "dot_general")
        assert rows.numel() <= product.operands[0].numel <= 2 * rows.numel()
