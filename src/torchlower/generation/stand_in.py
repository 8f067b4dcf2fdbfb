"""A model of the same class whose `forward` is compiled, so that all of Transformers' own generation runs on it."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers import GenerationMixin

from torchlower.errors import ArgumentError, LoweringError
from torchlower.frontends.pytorch.capture.recorder import TRACING_LOCK
from torchlower.generation.bans import with_direct_bans
from torchlower.generation.runner import Runner
from torchlower.generation.sampling import sample, takes_short_way
from torchlower.generation.threads import on_one_thread
from torchlower.options import CompileOptions
from torchlower.tensors import CPU

_ONLY_COMPILED = "a generator has the model's weights only inside its compiled code; use the model itself"


class Generator:
    """Comes before the model's own class among the bases. Its modules are the model's, without their weights."""

    torchlower_runner: Runner
    device = property(lambda self: CPU)
    dtype = property(lambda self: self.torchlower_runner.conventions.dtype)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with on_one_thread():
            return super().generate(*args, **kwargs)  # type: ignore[misc]

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        arguments = input_ids, with_direct_bans(logits_processor), stopping_criteria, generation_config
        if synced_gpus or not takes_short_way(self, type(self).__bases__[1], generation_config, inputs):
            return super()._sample(*arguments, synced_gpus=synced_gpus, streamer=streamer, **inputs)  # type: ignore[misc]
        return sample(self, *arguments, streamer, inputs)

    def explain(self) -> str:
        """The kernels of all that it has compiled so far."""
        runner = self.torchlower_runner
        return "\n\n".join(each.loaded.explain() for each in (*runner.encoders, *runner.steps))

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], *_: Any, **__: Any) -> "Generator":
        probe = function(torch.empty(0, dtype=self.dtype, device=CPU))
        if (probe.dtype, probe.device) != (self.dtype, CPU):
            raise ArgumentError("a generator cannot change its type or device; convert the model and make another")
        return self

    def state_dict(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentError(_ONLY_COMPILED)

    load_state_dict = save_pretrained = state_dict

    def _prepare_cache_for_generation(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        """The other implementations differ only in where they keep the same keys and values."""
        if generation_config.cache_implementation == "quantized":
            raise ArgumentError("a generator has no quantized cache; with quantize= its cache has 16 bits")
        generation_config.cache_implementation = None
        return super()._prepare_cache_for_generation(generation_config, *args, **kwargs)  # type: ignore[misc]


def stand_in_for(model: Any, options: CompileOptions) -> Generator:
    if not isinstance(model, GenerationMixin) or isinstance(model, Generator):
        raise LoweringError(
            f"a generator needs a model of Transformers that can generate, not a {type(model).__name__}", "options"
        )
    with TRACING_LOCK:
        if model.device.type not in ("cpu", "meta"):
            raise LoweringError(f"a generator runs on the CPU, but the model is on {model.device}", "options")
        runner, stand_in = Runner(model, options), _without_weights(model, {})
    kind = type(model)
    stand_in.__class__ = type(kind.__name__, (Generator, kind), {"__module__": kind.__module__})
    stand_in.torchlower_runner, stand_in.generation_config = runner, copy.deepcopy(model.generation_config)
    if runner.conventions.prefix:
        stand_in.get_encoder().forward = _by_keywords(model.get_encoder().forward, runner.encode)
    stand_in.forward, runner.first_position = _by_keywords(model.forward, runner.forward), _first_position(stand_in)
    return stand_in


def _first_position(model: Any) -> int | None:
    names = model.torchlower_runner.conventions
    if names.prefix or names.positions not in names.parameters:
        return None
    tokens = torch.ones(1, 2, dtype=torch.int64, device=CPU)
    positions = model._prepare_position_ids_for_generation(tokens, {"attention_mask": tokens})
    return int(positions[0, 0]) if positions.shape == (1, 2) else None


def _by_keywords(original: Callable[..., Any], run: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    """Transformers reads from a `forward`'s signature what it should pass."""
    signature = inspect.signature(original)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return run({**signature.bind_partial(*args).arguments, **kwargs} if args else kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return forward


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ArgumentError(f"this part of the model cannot be called on its own: {_ONLY_COMPILED}")


def _without_weights(module: torch.nn.Module, copies: dict[torch.nn.Module, Any]) -> Any:
    """The hooks are left out too, since they are compiled in."""
    if module not in copies:
        copies[module] = shell = object.__new__(type(module))
        state: dict[str, Any] = {
            name: OrderedDict() if "hooks" in name and isinstance(x, dict) else x for name, x in vars(module).items()
        }
        for table in ("_parameters", "_buffers"):
            state[table] = {name: _on_meta(x) for name, x in state[table].items()}
        state["_modules"] = {
            name: x if x is None else _without_weights(x, copies) for name, x in state["_modules"].items()
        }
        vars(shell).update(state, forward=_refuse)
    return copies[module]


def _on_meta(x: torch.Tensor | None) -> torch.Tensor | None:
    shell = None if x is None else torch.empty(x.shape, dtype=x.dtype, device="meta")
    return torch.nn.Parameter(shell, requires_grad=False) if isinstance(x, torch.nn.Parameter) else shell
