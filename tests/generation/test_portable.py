import pytest
import torch
import transformers as tf

import torchlower
from tests.generation.models import inputs_for, texts, tiny
from tests.helpers import slow


def assert_follows(model, functions, inputs, *extra):
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options)
    first, *rest = inputs.values()
    logits = [functions.prefill(first, *extra, *rest)]
    logits += [functions.decode(token[:, None]) for token in expected.sequences[:, -4:-1].T]
    torch.testing.assert_close(logits, list(expected.logits), rtol=0, atol=3e-4)


@pytest.mark.parametrize("target", ["stablehlo", *slow("linalg", "torch")])
def test_a_module_takes_prompts_of_any_length(target, tmp_path):
    model = tiny("llama", num_hidden_layers=1)
    torchlower.lower(torchlower.generator(model), kwargs={"max_length": 12}, target=target, weights="external").save(
        tmp_path / "m.mlir"
    )
    functions = torchlower.load(tmp_path / "m.mlir").compile()
    for length in (1, 9):
        assert_follows(model, functions, {"input_ids": texts(1, length)["input_ids"]})
    with pytest.raises(torchlower.ArgumentError, match="cache is full"):
        functions.decode(torch.tensor([[3]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("llama", "tosa"),
        ("gpt2", "linalg"),
        *((x, "stablehlo") for x in ("mixtral", "bloom", "opt", "t5", "whisper", "bart")),
    ],
)
def test_a_module_for_an_example(family, target):
    model = tiny(family)
    inputs, start = inputs_for(model, 2, 8, 3), getattr(model.generation_config, "decoder_start_token_id", None)
    module = torchlower.lower(torchlower.generator(model), kwargs=inputs | {"max_length": 16}, target=target)
    assert_follows(
        model, module.compile(), inputs, *([torch.full((2, 1), start)] if model.config.is_encoder_decoder else [])
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_with_no_example_at_all(family):
    model = tiny(family)
    assert set(torchlower.lower(torchlower.generator(model), target="tosa").signatures) == {"prefill", "decode"}
    start = [torch.zeros(1, 1, dtype=torch.int64)] * model.config.is_encoder_decoder
    assert_follows(
        model, torchlower.lower(torchlower.generator(model)).compile(), {"input_ids": texts(1, 5)["input_ids"]}, *start
    )


@pytest.mark.slow
def test_quantized_weights_stay_narrow_in_the_text():
    model, prompt = tiny("llama"), texts(1, 6)["input_ids"]
    modules = [torchlower.lower(torchlower.generator(model, x), prompt, {"max_length": 8}) for x in (None, "int4")]
    assert len(str(modules[1])) < 0.5 * len(str(modules[0]))
    exact, rounded = (x.compile().prefill(prompt) for x in modules)
    assert torch.cosine_similarity(exact, rounded) > 0.9


def test_examples_and_shapes_that_would_be_ignored_are_refused():
    llm, speech, tokens = torchlower.generator(tiny("llama")), torchlower.generator(tiny("whisper")), torch.ones(1, 4)
    any_length = {1: torch.export.Dim("length")}
    refusals = {
        "and nothing else": lambda: torchlower.lower(llm, (tokens, tokens, tokens)),
        "no 'ids'": lambda: torchlower.lower(llm, tokens, dynamic_shapes={"ids": any_length}),
        "cannot be dynamic": lambda: torchlower.lower(speech, torch.ones(1, 8, 40), dynamic_shapes=[any_length, None]),
    }
    for message, call in refusals.items():
        with pytest.raises(torchlower.LoweringError, match=message):
            call()


@pytest.mark.slow
def test_a_source_that_is_longer_than_the_cache_is_refused():
    examples = texts(1, 4)["input_ids"], torch.zeros(1, 1, dtype=torch.int64)
    llm, shapes = torchlower.generator(tiny("t5", num_layers=1)), ({1: torch.export.Dim.AUTO}, None)
    functions = torchlower.lower(llm, examples, {"max_length": 8}, dynamic_shapes=shapes).compile()
    with pytest.raises(torchlower.ArgumentError, match="too long: the cache holds 8 tokens"):
        functions.prefill(texts(1, 9)["input_ids"], examples[1])


@pytest.mark.slow
def test_decode_keeps_the_mask_of_padded_speech():
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "conv_channels": 16, "input_feat_per_channel": 8}
    model = tf.Speech2TextForConditionalGeneration(tf.Speech2TextConfig(vocab_size=50, init_std=0.15, **sizes)).eval()
    inputs = {"input_features": torch.randn(1, 40, 8), "attention_mask": (torch.arange(40) < 12).long()[None]}
    module = torchlower.lower(torchlower.generator(model), kwargs=inputs | {"max_length": 8})
    assert_follows(model, module.compile(), inputs, torch.full((1, 1), model.config.decoder_start_token_id))
