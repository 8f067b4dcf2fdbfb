"""Tiny, randomly initialised `transformers` architectures, each with a maker of inputs at any batch size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

WIDTH, VOCABULARY, LENGTH = 32, 99, 8
ENCODER = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {**ENCODER, "vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "use_cache": False}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
STATE_SPACE = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "vocab_size": VOCABULARY,
    "state_size": 4,
    "use_cache": False,
}
STACKS = {
    "d_model": WIDTH,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}
SEQUENCE_TO_SEQUENCE = {**STACKS, "vocab_size": VOCABULARY, "pad_token_id": 1, "use_cache": False}
T5 = {
    "d_model": WIDTH,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 1,
    "num_heads": 4,
    "vocab_size": VOCABULARY,
    "use_cache": False,
}
PATCHES = {**ENCODER, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
WAVES = {**ENCODER, "conv_dim": (16, 16), "conv_stride": (4, 3), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 8}
BACKBONE = {"model_type": "resnet", **STAGES, "embedding_size": 8, "out_features": ["stage1", "stage2"]}


def tokens(batch):
    mask = torch.ones(batch, LENGTH, dtype=torch.long)
    mask[1:, -2:] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (batch, LENGTH)), "attention_mask": mask}


def targets(batch):
    return {"decoder_input_ids": torch.randint(3, VOCABULARY, (batch, 5))}


def token_pairs(batch):
    return tokens(batch) | targets(batch)


def images(batch):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def waves(batch):
    return {"input_values": torch.randn(batch, 200)}


def spectrograms(batch):
    return {"input_features": torch.randn(batch, 8, 20)} | targets(batch)


@dataclass(frozen=True)
class Architecture:
    class_name: str
    inputs: Callable[[int], dict]
    settings: dict

    def build(self):
        model_class = getattr(transformers, self.class_name)
        return model_class(model_class.config_class(**self.settings)).eval()


ZOO = {
    architecture.class_name: architecture
    for architecture in (
        Architecture(*row)
        for row in [
            ("BertModel", tokens, TEXT),
            ("RobertaModel", tokens, TEXT),
            ("AlbertModel", tokens, {**TEXT, "embedding_size": 16}),
            (
                "DistilBertModel",
                tokens,
                {"dim": WIDTH, "n_layers": 1, "n_heads": 4, "hidden_dim": 48, "vocab_size": VOCABULARY},
            ),
            ("DebertaV2Model", tokens, {**TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
            ("MPNetModel", tokens, TEXT),
            (
                "ModernBertModel",
                tokens,
                {**TEXT, "num_hidden_layers": 2, "local_attention": 4, "cls_token_id": 0, "sep_token_id": 2},
            ),
            ("GPT2LMHeadModel", tokens, {**TEXT, "use_cache": False}),
            ("GPTNeoXForCausalLM", tokens, {**TEXT, "use_cache": False}),
            ("OPTForCausalLM", tokens, {**TEXT, "ffn_dim": 48, "word_embed_proj_dim": WIDTH, "use_cache": False}),
            ("BloomForCausalLM", tokens, {**TEXT, "use_cache": False}),
            ("MistralForCausalLM", tokens, {**DECODER, "sliding_window": 4}),
            ("Qwen3ForCausalLM", tokens, {**DECODER, "head_dim": 8}),
            ("Gemma2ForCausalLM", tokens, {**DECODER, "head_dim": 8, "sliding_window": 4}),
            ("Phi3ForCausalLM", tokens, DECODER),
            ("MixtralForCausalLM", tokens, {**EXPERTS, "num_local_experts": 4}),
            (
                "Qwen2MoeForCausalLM",
                tokens,
                {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
            ),
            ("MambaForCausalLM", tokens, STATE_SPACE),
            (
                "Mamba2ForCausalLM",
                tokens,
                {**STATE_SPACE, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
            ),
            ("T5ForConditionalGeneration", token_pairs, T5),
            ("BartForConditionalGeneration", token_pairs, SEQUENCE_TO_SEQUENCE),
            ("PegasusForConditionalGeneration", token_pairs, SEQUENCE_TO_SEQUENCE),
            ("ViTModel", images, PATCHES),
            ("BeitModel", images, {**PATCHES, "use_relative_position_bias": True}),
            ("Dinov2Model", images, {**PATCHES, "image_size": 48}),
            (
                "SwinModel",
                images,
                {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
            ),
            ("ConvNextModel", images, {**STAGES, "num_stages": 2}),
            ("ResNetModel", images, {**STAGES, "embedding_size": 8}),
            ("MobileNetV2Model", images, {"depth_multiplier": 0.25, "image_size": 32}),
            ("YolosForObjectDetection", images, {**PATCHES, "image_size": [48, 48], "num_detection_tokens": 4}),
            ("DetrForObjectDetection", images, {**STACKS, "backbone_config": BACKBONE, "num_queries": 4}),
            (
                "SegformerForSemanticSegmentation",
                images,
                {
                    **STAGES,
                    "num_encoder_blocks": 2,
                    "sr_ratios": [2, 1],
                    "patch_sizes": [7, 3],
                    "strides": [4, 2],
                    "num_attention_heads": [1, 2],
                    "mlp_ratios": [2, 2],
                    "decoder_hidden_size": 16,
                },
            ),
            ("Wav2Vec2Model", waves, WAVES),
            ("ConvBertModel", tokens, {**TEXT, "embedding_size": WIDTH, "conv_kernel_size": 3}),
            ("FNetModel", lambda batch: {"input_ids": tokens(batch)["input_ids"]}, TEXT),
            (
                "XLNetModel",
                tokens,
                {"d_model": WIDTH, "n_layer": 1, "n_head": 4, "d_inner": 48, "vocab_size": VOCABULARY},
            ),
            ("FalconForCausalLM", tokens, {**TEXT, "alibi": True, "use_cache": False}),
            ("OlmoeForCausalLM", tokens, {**EXPERTS, "num_experts": 4}),
            # Its first call would rescale its weights in place, which makes them arguments of the text.
            ("RwkvForCausalLM", tokens, {**STATE_SPACE, "num_hidden_layers": 2, "rescale_every": 0}),
            (
                "LongT5Model",
                token_pairs,
                {**T5, "local_radius": 3, "encoder_attention_type": "transient-global", "global_block_size": 2},
            ),
            (
                "PoolFormerModel",
                images,
                {**STAGES, "num_encoder_blocks": 2, "patch_sizes": [7, 3], "strides": [4, 2], "padding": [2, 1]},
            ),
            (
                "UperNetForSemanticSegmentation",
                images,
                {"backbone_config": BACKBONE, "hidden_size": 8, "pool_scales": [1, 3], "use_auxiliary_head": False},
            ),
            ("WavLMModel", waves, WAVES),
            (
                "WhisperForConditionalGeneration",
                spectrograms,
                {
                    **SEQUENCE_TO_SEQUENCE,
                    "num_mel_bins": 8,
                    "max_source_positions": 10,
                    "bos_token_id": 0,
                    "eos_token_id": 2,
                    "decoder_start_token_id": 0,
                },
            ),
        ]
    )
}
