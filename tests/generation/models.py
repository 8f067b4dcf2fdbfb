"""Tiny models of many families, with weights large enough that their texts vary."""

import pytest
import torch
import transformers as tf

from tests.helpers import slow_except

VOCABULARY = 211
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.15}
_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 600,
}
_PLAIN = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_BART = {
    **{
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 96)]
    },
    "d_model": 64,
    "decoder_start_token_id": 1,
    "init_std": 0.15,
}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}

DECODERS = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "mixtral": _LLAMA | {"sliding_window": 6, "num_local_experts": 4},
    "bloom": _PLAIN,
    "gpt2": _PLAIN,
    "mistral": _LLAMA | {"sliding_window": 6},
    "qwen2": _LLAMA,
    "qwen3_moe": _LLAMA | _EXPERTS | {"num_experts": 8, "head_dim": 24},
    "gemma2": _LLAMA | {"sliding_window": 6, "head_dim": 16, "attn_implementation": "eager"},
    "gemma3_text": _LLAMA | {"sliding_window": 6, "head_dim": 16},
    "phi": _LLAMA,
    "phi3": _LLAMA,
    "opt": _PLAIN | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "gpt_neox": _PLAIN | {"intermediate_size": 96},
    "gpt_neo": {
        "hidden_size": 64,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 6,
    },
    "gptj": _PLAIN | {"rotary_dim": 8},
    "gpt_bigcode": _PLAIN,
    "falcon": _PLAIN | {"alibi": True, "multi_query": False},
    "mpt": _PLAIN,
    "olmoe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": _LLAMA | {"num_local_experts": 4},
    "gpt_oss": _LLAMA | {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "deepseek_v3": _LLAMA
    | _EXPERTS
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12},
    "stablelm": _LLAMA,
    "cohere": _LLAMA,
    "starcoder2": _LLAMA | {"sliding_window": 6},
}
ENCODER_DECODERS = {
    "t5": {
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 96,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
        "initializer_factor": 2.0,
    },
    "whisper": _BART
    | {"num_mel_bins": 8, "max_source_positions": 20, "begin_suppress_tokens": [5], "suppress_tokens": [7]},
    "bart": _BART,
    "marian": _BART | {"decoder_vocab_size": VOCABULARY},
}


def tiny(family, **changes):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **_COMMON | (DECODERS | ENCODER_DECODERS)[family] | changes)
    kinds = {"whisper": tf.AutoModelForSpeechSeq2Seq} | dict.fromkeys(DECODERS, tf.AutoModelForCausalLM)
    return kinds.get(family, tf.AutoModelForSeq2SeqLM).from_config(config).eval()


def texts(batch, length, padding=0):
    """The first has so much padding on its left."""
    tokens, mask = torch.randint(3, VOCABULARY, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
    tokens[0, :padding] = mask[0, :padding] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def inputs_for(model, batch, length, padding=0):
    is_speech = model.main_input_name == "input_features"
    return {"input_features": torch.randn(batch, 8, 40)} if is_speech else texts(batch, length, padding)


def families(*quick):
    return pytest.mark.parametrize("family", slow_except(DECODERS | ENCODER_DECODERS, *quick))
