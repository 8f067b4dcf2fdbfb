import copy
import gc
import threading
import weakref

import pytest
import torch
import transformers as tf

import torchlower
from tests.generation.models import VOCABULARY, families, inputs_for, texts, tiny
from tests.helpers import slow
from torchlower.generation.step import Step


@pytest.fixture(scope="module")
def pair():
    model = tiny("llama")
    return model, torchlower.generator(model)


def assert_same_texts(model, llm, inputs, **options):
    results = []
    for each in (model, llm):
        torch.manual_seed(1)
        results.append(each.generate(**inputs, **{"max_new_tokens": 12} | options))
    assert results[1].tolist() == results[0].tolist()
    return results[0]


def variant_count(llm):
    return len(list(llm.torchlower_runner.steps))


@families("mixtral", "bloom", "t5")
def test_one_compile_gives_eagers_tokens(family):
    model = tiny(family)
    llm = torchlower.generator(model)
    for batch, length, padding, beams in [(1, 1, 0, 1), (1, 9, 0, 1), (3, 21, 5, 1), (2, 4, 1, 3)]:
        assert_same_texts(model, llm, inputs_for(model, batch, length, padding), min_new_tokens=9, num_beams=beams)
    assert variant_count(llm) == 1
    inputs = inputs_for(model, 2, 8)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(*(x.generate(**inputs, **options).logits for x in (llm, model)), rtol=0, atol=3e-4)


class Bonus(tf.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores + 5.0 * (torch.arange(VOCABULARY) == input_ids.shape[1])


class AfterMultipleOfFive(tf.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return input_ids[:, -1] % 5 == 0


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 1.3, "top_p": 0.9, "top_k": 40, "num_return_sequences": 2},
        {"do_sample": True, "num_beams": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [*range(100), 999]},
        {"begin_suppress_tokens": [*range(200)], "eos_token_id": [*range(40)], "min_length": 12},
        {"eos_token_id": [*range(40)], "min_new_tokens": 3},
        {"logits_processor": [Bonus()], "stopping_criteria": [AfterMultipleOfFive()]},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_of_generate(pair, options):
    assert_same_texts(*pair, texts(3, 7, 2), **options)
    assert variant_count(pair[1]) == 1


def test_speculation_takes_back_tokens(pair):
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8, 5, 6, 7, 9, 5, 6]])}
    assert_same_texts(*pair, inputs, prompt_lookup_num_tokens=3)
    draft = tiny("llama", num_hidden_layers=1)
    assert_same_texts(*pair, inputs, assistant_model=draft)


def test_a_streamer_gets_what_it_gets_from_the_model(pair):
    class Recorder(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    inputs, records = texts(1, 5), [Recorder(), Recorder()]
    for each, record in zip(pair, records, strict=True):
        each.generate(**inputs, max_new_tokens=5, streamer=record)
    assert records[0] == records[1]


def test_a_pipeline_takes_it(pair):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    expected, actual = (
        tf.pipeline("text-generation", model=x, tokenizer=tokenizer)(
            ["w5 w9 w4", "w8"], do_sample=False, max_new_tokens=6, batch_size=2
        )
        for x in pair
    )
    assert actual == expected


def test_the_cache_grows_to_the_limit_and_no_further(pair):
    model, llm = pair
    assert_same_texts(model, llm, texts(1, 120), min_new_tokens=150, max_new_tokens=150)
    assert llm.generate(**texts(1, 595), min_new_tokens=6, max_new_tokens=6).shape[1] == 601
    for length in (595, 601):
        with pytest.raises(torchlower.ArgumentError, match="601 tokens, but the model takes at most 600"):
            llm.generate(**texts(1, length), min_new_tokens=9, max_new_tokens=9)
    assert_same_texts(model, llm, texts(1, 4))


def test_the_next_turn_computes_only_what_is_new(pair, monkeypatch):
    (model, llm), counts, run = pair, [], Step.run
    monkeypatch.setattr(Step, "run", lambda step: counts.append(step._tensors["input_ids"].shape[1]) or run(step))

    def turn(tokens):
        counts.clear()
        return assert_same_texts(model, llm, {"input_ids": tokens}, min_new_tokens=12), counts[0]

    first, _ = turn(texts(1, 30)["input_ids"])
    second, computed = turn(torch.cat([first, texts(1, 5)["input_ids"]], 1))
    assert computed == 6
    assert turn(second[:, :20])[1] == 1
    edited = second.clone()
    edited[0, 10] += 1
    assert turn(edited)[1] == second.shape[1] - 10


@torch.no_grad()
def test_a_cache_that_the_caller_holds_stays_whole(pair):
    (model, llm), prompt, more = pair, texts(1, 9)["input_ids"], texts(1, 3)["input_ids"]
    expected = model(torch.cat([prompt, more], 1)).logits[:, 9:]
    for maker in pair:
        cache = maker(prompt, use_cache=True).cache
        llm.generate(torch.cat([prompt[:, :4], more], 1), max_new_tokens=9)
        for user in pair:
            torch.testing.assert_close(user(more, cache=copy.deepcopy(cache)).logits, expected, rtol=0, atol=1e-4)


def test_an_edited_cache_is_not_reused(pair):
    (model, llm), prompt = pair, texts(1, 9)
    cache = llm(**prompt).cache
    cache.layers[1].values.zero_()
    llm(texts(1, 1)["input_ids"], cache=cache)
    assert_same_texts(model, llm, prompt)


def test_threads_share_a_generator_and_keep_their_own_count_of_threads(pair):
    (model, llm), prompts, results, before = pair, [texts(1, n) for n in (5, 9, 9)], {}, torch.get_num_threads()
    threads = [
        threading.Thread(target=lambda at=at: results.update({at: llm.generate(**prompts[at], max_new_tokens=40)}))
        for at in range(3)
    ]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert [results[at].tolist() for at in range(3)] == [
        model.generate(**x, max_new_tokens=40).tolist() for x in prompts
    ]
    with torch.inference_mode():
        assert_same_texts(model, llm, prompts[0])
    assert_same_texts(model, llm, prompts[0])
    assert torch.get_num_threads() == before


def test_other_kinds_of_call_are_compiled_when_they_come():
    model = tiny("llama", num_hidden_layers=1)
    llm, inputs = torchlower.generator(model), texts(2, 6)
    arguments = {"inputs_embeds": model.model.embed_tokens(inputs["input_ids"]), "labels": inputs["input_ids"]}
    actual, expected = (x(**arguments, output_hidden_states=True, use_cache=False) for x in (llm, model))
    assert type(actual) is type(expected)
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=1e-4)


@torch.no_grad()
def test_a_cache_of_another_type_or_shape_is_never_read_as_it_lies(pair):
    (model, llm), prompt, more = pair, texts(1, 9)["input_ids"], texts(1, 1)["input_ids"]
    halved, narrowed = llm(prompt).cache, llm(prompt).cache
    for layer in halved.layers:  # as a quantized generator leaves it
        layer.buffers = [x.half() for x in layer.buffers]
    for layer in narrowed.layers:  # as a model with fewer heads does
        layer.buffers = [x[:, :1].clone() for x in layer.buffers]
    expected = model(torch.cat([prompt, more], 1)).logits[:, 9:]
    torch.testing.assert_close(llm(more, cache=halved).logits, expected, rtol=0, atol=0.01)
    with pytest.raises(torchlower.ArgumentError, match="the cache holds"):
        llm(more, cache=narrowed)


@pytest.mark.slow
@torch.no_grad()
def test_the_prefix_cache_takes_nothing_from_another_generator(pair):
    (model, llm), prompt = pair, texts(1, 9)["input_ids"]
    other = torchlower.generator(tiny("llama", initializer_range=0.3))
    llm(prompt[:, 6:], cache=other(prompt[:, :6]).cache)
    torch.testing.assert_close(llm(prompt, logits_to_keep=1).logits, model(prompt).logits[:, -1:], rtol=0, atol=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_hidden_states_that_the_config_asks_for_cover_the_whole_prompt():
    model, inputs = tiny("llama", num_hidden_layers=1, output_hidden_states=True), texts(1, 5)
    llm = torchlower.generator(model)
    for _ in range(2):
        actual, expected = (x(**inputs, logits_to_keep=1).hidden_states for x in (llm, model))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_eval_reaches_the_model_that_is_traced():
    model = tiny("gpt2").train()
    assert not torchlower.generator(model).eval().training
    assert not any(module.training for module in model.modules())


@pytest.mark.slow
@torch.no_grad()
def test_the_first_call_fixes_neither_dropout_nor_autocast():
    model, inputs = tiny("llama", num_hidden_layers=1, attention_dropout=0.5).train(), texts(1, 9)
    llm = torchlower.generator(model)
    assert not torch.equal(llm(**inputs).logits, llm(**inputs).logits)
    llm.eval()
    with torch.autocast("cpu", torch.bfloat16):
        assert llm(**inputs).logits.dtype == torch.bfloat16
    torch.testing.assert_close(*(x(**inputs, logits_to_keep=1).logits for x in (llm, model)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("rope_type", ["dynamic", "longrope"])
def test_rope_that_changes_with_the_length_is_refused(rope_type):
    rope = {"rope_type": rope_type, "rope_theta": 1e4, "factor": 2.0}
    if rope_type == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 300}
    with pytest.raises(torchlower.LoweringError, match=f"RoPE scaling of the type '{rope_type}'"):
        torchlower.generator(tiny("llama", rope_parameters=rope))


@pytest.mark.slow
@pytest.mark.parametrize("rope_type", ["linear", "yarn"])
def test_rope_with_fixed_scaling(rope_type):
    model = tiny(
        "llama", num_hidden_layers=1, rope_parameters={"rope_type": rope_type, "rope_theta": 1e4, "factor": 2.0}
    )
    assert_same_texts(model, torchlower.generator(model), texts(2, 9, 3))


def test_bad_calls_are_refused(pair):
    model, llm = pair
    refusals = {
        "out of range": lambda: llm.generate(torch.tensor([[3, VOCABULARY]]), max_new_tokens=2),
        "must have shape": lambda: llm(texts(1, 4)["input_ids"], attention_mask=torch.ones(1, 1, 4, 4)),
        "is empty": lambda: llm(torch.ones(1, 0, dtype=torch.int64)),
        "the cache holds": lambda: llm(texts(2, 1)["input_ids"], cache=llm(**texts(1, 4)).cache),
        "cannot keep a StaticLayer": lambda: llm(**texts(1, 4), cache=tf.StaticCache(model.config, 9)),
        "use the model itself": lambda: llm.model.norm(torch.ones(64)),
        "cannot change its type": llm.half,
        "only inside its compiled code": llm.disable_adapters,
        "would never run": lambda: llm.model.norm.register_forward_hook(print),
    }
    for message, call in refusals.items():
        with pytest.raises(torchlower.ArgumentError, match=message):
            call()
    with pytest.raises(torchlower.LoweringError, match="not a Linear"):
        torchlower.generator(torch.nn.Linear(2, 2))
    with pytest.raises(torchlower.LoweringError, match="'int8', 'int4' or None"):
        torchlower.generator(model, "int3")
    assert_same_texts(model, llm, texts(1, 4))


@pytest.mark.parametrize(
    ("family", "quantize", "dtype", "bound"),
    [
        ("llama", "int4", torch.float32, 0.1),
        *slow(
            ("llama", "int8", torch.bfloat16, 0.005),
            ("llama", None, torch.float16, 0.001),
            ("qwen3_moe", "int8", torch.float32, 0.005),
            ("gpt2", "int8", torch.float32, 0.005),
        ),
    ],
)
def test_narrow_weights_stay_near_and_let_the_model_go(family, quantize, dtype, bound):
    model, tokens = tiny(family).to(dtype), texts(2, 30)["input_ids"]
    with torch.no_grad():
        expected, llm, alive = (
            model(tokens).logits.float().log_softmax(-1),
            torchlower.generator(model, quantize),
            weakref.ref(model),
        )
    del model
    llm.generate(tokens, max_new_tokens=3)
    gc.collect()
    actual = llm(tokens).logits.float().log_softmax(-1)
    assert torch.nn.functional.kl_div(actual, expected, log_target=True, reduction="none").sum(-1).mean() < bound
    assert (alive() is None) == bool(quantize)
    if quantize:
        assert f"{quantize} product" in llm.explain()
        with pytest.raises(torchlower.LoweringError, match="keep a reference to the model"):
            llm(tokens, output_hidden_states=True)


@pytest.mark.slow
def test_a_model_that_branches_on_the_length_is_traced_again():
    class Halving(tf.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, position_ids=None, cache=None, logits_to_keep=0, **kwargs):
            position_ids = (
                position_ids // 2 if attention_mask is not None and attention_mask.shape[1] > 9 else position_ids
            )
            return super().forward(
                input_ids, attention_mask, position_ids, cache, logits_to_keep=logits_to_keep, **kwargs
            )

    model = Halving(tiny("llama").config).eval()
    llm = torchlower.generator(model)
    assert_same_texts(model, llm, texts(2, 5, 1))
    assert variant_count(llm) == 2
    prompt = texts(1, 14)["input_ids"]
    llm(prompt[:, :8])  # its keys are at other positions than those of the longer prompt
    torch.testing.assert_close(
        *(x(prompt, torch.ones_like(prompt), torch.arange(14)[None], logits_to_keep=1).logits for x in (llm, model)),
        rtol=0,
        atol=1e-4,
    )


@pytest.mark.slow
def test_a_recurrent_model_is_refused():
    model = tf.MambaForCausalLM(tf.MambaConfig(vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=1)).eval()
    with pytest.raises(torchlower.ArgumentError, match="cache of keys and values"):
        torchlower.generator(model).generate(**texts(1, 3), max_new_tokens=2)
