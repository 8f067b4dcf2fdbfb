"""Runs a model's `forward`, and its encoder's, as compiled code."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from torchlower.errors import ArgumentError, LoweringError
from torchlower.generation.cache import BufferedLayer, with_buffered_layers
from torchlower.generation.compiled import CompiledCall, CompiledStep, Tensors, Variants, tensors_and_constants
from torchlower.generation.conventions import ENCODED, FROM_ENCODER, KEPT, Conventions, at_least
from torchlower.generation.prefix import LastText
from torchlower.generation.threads import on_all_threads
from torchlower.generation.tracing import trace_call, trace_step
from torchlower.options import CompileOptions
from torchlower.tensors import CPU

_FLAGS = ("output_attentions", "output_hidden_states", "output_router_logits")


class Runner:
    def __init__(self, model: Any, options: CompileOptions) -> None:
        self.options, self.conventions, self.dtype = options, Conventions.of(model), model.dtype
        self._config, self._model, self._kept_model = model.config, weakref.ref(model), model
        self._decoder_config = model.config.get_text_config(decoder=True)
        self._source_names = {model.main_input_name, "inputs_embeds"}
        self.steps, self.encoders = Variants[CompiledStep](), Variants[CompiledCall]()
        self._last, self._lock = LastText(), threading.RLock()

    @property
    def model(self) -> Any:
        if (model := self._model()) is None:
            raise LoweringError(
                "this needs the model's own weights, which a quantized generator lets go of once it has compiled; "
                "keep a reference to the model",
                "options",
            )
        return model

    def _given(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Without those that say nothing, so that they do not make another kind of call."""
        return {
            name: x
            for name, x in inputs.items()
            if x is not None and not (x is False and name in _FLAGS and not getattr(self._config, name, False))
        }

    def encode(self, inputs: Mapping[str, Any]) -> Any:
        inputs = self._given(inputs)
        as_object = inputs.pop("return_dict", True)
        if (ids := inputs.get("input_ids")) is not None:
            inputs["attention_mask"] = inputs.get("attention_mask", torch.ones_like(ids)).long()
        tensors, constants = tensors_and_constants(inputs)

        def compile(example: Tensors) -> CompiledCall:
            return CompiledCall(trace_call(self.model.get_encoder(), example, constants, self.options), self.options)

        def general(given: Tensors) -> Tensors:
            return {name: at_least(x, 2, 2 if "input_ids" in given else 1) for name, x in given.items()}

        with self._lock:
            call = self.encoders.get(tensors, constants, general, compile)
        output = call.output_kind(**call.fields(call.arguments(tensors)))
        return output if as_object else output.to_tuple()

    def forward(self, inputs: Mapping[str, Any], first_position: int | None) -> Any:
        """`first_position` is what `generate` would give the first token of a text, if it gives positions."""
        names, inputs = self.conventions, self._given(inputs)
        as_object, cache = inputs.pop("return_dict", True), inputs.pop(names.cache, inputs.pop("past_key_values", None))
        gives_cache = inputs.pop("use_cache", getattr(self._decoder_config, "use_cache", True)) or cache is not None
        encoded = self._encoded(inputs) if names.prefix else None
        cache = self._complete(cache)
        layers = with_buffered_layers(cache.self_attention_cache if names.prefix else cache)
        is_plain = self._fill_in(inputs, cache.get_seq_length(), first_position)
        tensors, constants = tensors_and_constants(inputs)

        def compile(example: Tensors) -> CompiledStep:
            return CompiledStep(
                trace_step(self.model, names, len(layers), example, constants, self.options), self.options
            )

        with self._lock:
            step = self.steps.get(tensors, constants, names.general_example, compile)
            self._kept_model = None if self.options.quantize else self._kept_model
            own = [layers[number] for number in step.layers]
            fields = self._step(step, own, self._cross(step, cache, tensors), tensors, is_plain and not constants)
        fields |= {name: getattr(encoded, source, None) for name, source in FROM_ENCODER.items() if encoded is not None}
        output = step.output_kind(**fields, **({names.cache: cache} if gives_cache else {}))
        return output if as_object else output.to_tuple()

    def _encoded(self, inputs: dict[str, Any]) -> Any:
        """Leaves the encoder's last states among the inputs, in place of what it encodes."""
        source = {name: inputs.pop(name) for name in self._source_names & inputs.keys()}
        encoded = inputs.get(ENCODED)
        if encoded is None:
            encoded = self.encode(source | {name: inputs.get(name) for name in ("attention_mask", *_FLAGS[:2])})
        inputs[ENCODED] = states = encoded[0]
        if "input_ids" in self._source_names:
            inputs["attention_mask"] = inputs.get("attention_mask", torch.ones(states.shape[:2], device=CPU)).long()
        return encoded

    def _complete(self, cache: Any) -> Any:
        """The caller's cache or a new one, with all its layers."""
        if cache is None:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if self.conventions.prefix else DynamicCache()
        if isinstance(cache, EncoderDecoderCache) != bool(self.conventions.prefix) or not hasattr(
            cache, "get_seq_length"
        ):
            raise ArgumentError(f"this model cannot take a {type(cache).__name__} as its cache")
        for part in (cache.self_attention_cache, cache.cross_attention_cache) if self.conventions.prefix else (cache,):
            part.layers = part.layers or DynamicCache(config=self._decoder_config).layers
        return cache

    def _fill_in(self, inputs: dict[str, Any], past: int, first_position: int | None) -> bool:
        """Gives every call a mask, positions and the places of its logits, so that one compiled form serves them all.

        Says whether the call is of a single text's tokens alone, with no padding and with the usual positions.
        """
        names = self.conventions
        if not isinstance(new := names.new_tokens(inputs), torch.Tensor) or new.ndim < 2:
            raise ArgumentError(f"the call needs '{names.tokens}', as a tensor of a batch of texts")
        batch, count = new.shape[:2]
        if past + count > names.limit:
            raise ArgumentError(
                f"the text has reached {past + count} tokens, but the model takes at most {names.limit}"
            )
        if names.tokens in inputs and not new.is_floating_point():
            inputs[names.tokens] = new.long()
        mask = inputs.get(names.mask)
        if mask is not None and mask.shape != (batch, past + count):
            raise ArgumentError(f"'{names.mask}' must have shape {[batch, past + count]}, but has {list(mask.shape)}")
        is_plain = mask is None or bool(mask.all())
        inputs[names.mask] = torch.ones(batch, past + count, dtype=torch.int64, device=CPU) if is_plain else mask.long()
        if (positions := inputs.get(names.positions)) is None and is_plain and first_position is not None:
            positions = torch.arange(first_position + past, first_position + past + count, device=CPU)[None]
        if positions is not None:
            inputs[names.positions] = positions.expand(batch, count) if positions.ndim == 2 else positions
            start = past + (first_position or 0)
            is_plain = is_plain and batch == 1 and positions.tolist() == [[*range(start, start + count)]]
        if KEPT in names.parameters and isinstance(kept := inputs.get(KEPT, 0), int):
            inputs[KEPT] = torch.arange(max(count - kept, 0) if kept else 0, count, device=CPU)
        is_text = inputs.keys() <= {names.tokens, names.mask, names.positions, KEPT}
        return is_plain and batch == 1 and is_text and getattr(self._decoder_config, "is_causal", True)

    def _cross(self, step: CompiledStep, cache: Any, tensors: Tensors) -> list[torch.Tensor]:
        if step.cross is None:
            return []
        layers = [cache.cross_attention_cache.layers[number] for number in step.cross_layers]
        if not all(cache.is_updated.get(number) for number in step.cross_layers):
            with on_all_threads():
                results = step.cross.run(step.arguments(tensors))
            for number, layer, keys, values in zip(step.cross_layers, layers, results[::2], results[1::2], strict=True):
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values, cache.is_updated[number] = keys, values, True
        cross, (batch, length) = [x for layer in layers for x in (layer.keys, layer.values)], tensors[ENCODED].shape[:2]
        if any(
            x.shape != (batch, heads, length, width) or x.dtype != dtype
            for x, (heads, width, dtype) in zip(cross, step.cross_types, strict=True)
        ):
            raise ArgumentError("the cache holds keys and values of another input than the encoder's outputs")
        return [x.contiguous() for x in cross]

    def _step(
        self,
        step: CompiledStep,
        layers: Sequence[BufferedLayer],
        cross: list[torch.Tensor],
        tensors: dict[str, torch.Tensor],
        is_plain: bool,
    ) -> dict[str, Any]:
        names, last = self.conventions, self._last
        (batch, length), count = tensors[names.mask].shape, names.new_tokens(tensors).shape[1]
        if any(layer.get_seq_length() != length - count for layer in layers):
            raise ArgumentError("the layers of the cache hold different numbers of tokens")
        tokens = tensors[names.tokens][0].tolist() if is_plain else []
        if is_plain and length == count and KEPT in tensors:
            tensors, tokens = self._after_common_start(step, layers, tensors, tokens)
        is_followed = is_plain and last.follows(layers)
        last.leave(layers)
        for layer, types in zip(layers, step.buffer_types, strict=True):
            layer.reserve(types, batch, length, names.limit, self.dtype)
        fields = step.fields([*[x for layer in layers for x in layer.buffers], *cross, *step.arguments(tensors)])
        for layer in layers:
            layer.length = length
        if is_followed:
            last.record(layers, tokens)
        return fields

    def _after_common_start(
        self, step: CompiledStep, layers: Sequence[BufferedLayer], tensors: dict[str, torch.Tensor], tokens: list[int]
    ) -> tuple[dict[str, torch.Tensor], list[int]]:
        """Fills the empty layers from the last text, and gives the call for the tokens that are left."""
        reused = self._last.common_length(tokens[: max(int(tensors[KEPT].min()), 0)])
        rest = {name: x[:, reused:] if name in self.conventions.per_token else x for name, x in tensors.items()}
        rest[KEPT] = tensors[KEPT] - reused
        if not step.takes(rest):
            return tensors, tokens
        self._last.lend(layers, reused, self.dtype)
        return rest, tokens[reused:]
