import numpy as np
import pytest
import torch

import torchlower
from tests.building.harness import package
from tests.generation.models import VOCABULARY, families, inputs_for, texts, tiny


@families("llama", "t5")
def test_prefill_and_decode_give_eagers_logits(family, tmp_path):
    model = tiny(family)
    examples = inputs_for(model, 1, 4) if family == "whisper" else None
    built = torchlower.load(torchlower.build(torchlower.generator(model), (), tmp_path, examples))
    for batch, length, padding in [(1, 1, 0), (3, 21, 5)]:
        inputs = inputs_for(model, batch, length, padding)
        start = (
            {"decoder_input_ids": torch.ones(batch, 1, dtype=torch.int64)} if model.config.is_encoder_decoder else {}
        )
        logits = [built.prefill(**inputs, **start)]
        tokens = torch.randint(3, VOCABULARY, (batch, 9))
        logits += [built.decode(part) for part in tokens.split([1, 1, 6, 1], 1)]
        if start:
            whole = inputs | {"decoder_input_ids": torch.cat([start["decoder_input_ids"], tokens], 1)}
        else:
            mask = torch.cat([inputs["attention_mask"], torch.ones_like(tokens)], 1)
            whole = {"input_ids": torch.cat([inputs["input_ids"], tokens], 1), "attention_mask": mask}
            whole |= {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if family not in ("bloom", "mpt") else {}
        expected = model(**whole).logits[:, [-10, -9, -8, -2, -1]]
        torch.testing.assert_close(torch.stack(logits, 1), expected, rtol=0, atol=3e-4)
    built.reset()
    if start:
        with pytest.raises(torchlower.ArgumentError, match="call prefill first"):
            built.decode(tokens)
    else:
        assert torch.equal(built.decode(tokens), built.prefill(tokens))


def test_the_cache_grows_to_the_limit_and_survives_bad_calls(tmp_path):
    model = tiny("llama", num_hidden_layers=1)
    llm, tokens = torchlower.generator(model, "int4"), texts(2, 600)["input_ids"]
    built = package(torchlower.build(llm, tmp_path)).load()
    built.prefill(tokens[:, :3].numpy())
    built.decode(tokens[:, 3:290].numpy())
    for call, args, message in [
        (built.decode, [[[5]]], "the batch has 2 texts"),
        (built.decode, [[[5], [VOCABULARY]]], "out of"),
        (built.prefill, [[[-1]]], "out of"),
        (built.prefill, [[[1, 2]], [[1]]], "must have the shape of 'input_ids'"),
        (built.prefill, [[[]]], "is empty"),
        (built.decode, [tokens.numpy()], "has reached 890 tokens, but the model takes at most 600"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(*args)
    np.testing.assert_allclose(built.decode(tokens[:, 290:].numpy()), llm(tokens).logits[:, -1], atol=0.03)
