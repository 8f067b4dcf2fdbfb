"""Models of the Transformers library, by their name on the Hugging Face Hub or from a folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import click
import torch

from torchlower.cli.cases import Case, parameters_on_meta
from torchlower.errors import needs_extra

_BATCH, _LENGTH = 2, 16  # a size of 1 could not be made dynamic


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Gives the library, and turns its failures into a message."""
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise click.UsageError(f"the folder {name} has no config.json, so it is not a Hugging Face model")
    with needs_extra("hf", f"taking '{name}' as a Hugging Face model"):
        import transformers
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    try:
        # Otherwise Transformers asks the hub to convert a pickled checkpoint, which opens a pull request there.
        with mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
            yield transformers
    except (OSError, ValueError, ImportError) as error:
        raise click.ClickException(f"cannot load '{name}' as a Hugging Face model: {error}") from error


def generating_model(name: str) -> Any:
    """A model from text to text."""
    with _loading(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        return kind.from_pretrained(name, config=config, use_safetensors=True, trust_remote_code=False).eval()


def tokenizer_and_streamer(name: str) -> tuple[Any, Any]:
    with _loading(name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return tokenizer, transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


def find(name: str, meta: bool) -> Case:
    with _loading(name) as transformers:
        model = _load(transformers, name, meta).eval()
    for config in (model.config, model.config.get_text_config()):
        if hasattr(config, "use_cache"):
            config.use_cache = False
    return Case(model, (), _examples(model))


def _load(transformers: Any, name: str, meta: bool) -> Any:
    """Neither pickled weights nor the repository's own code are accepted."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    named = [getattr(transformers, architecture, None) for architecture in config.architectures or ()]
    classes: list[Any] = [
        kind for kind in named if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    ]
    if not meta:
        kind = classes[0] if classes else transformers.AutoModel
        return kind.from_pretrained(name, config=config, use_safetensors=True, trust_remote_code=False)
    with parameters_on_meta():
        if classes:
            return classes[0]._from_config(config)
        return transformers.AutoModel.from_config(config, trust_remote_code=False)


def _examples(model: Any) -> dict[str, torch.Tensor]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    examples = {}

    def tokens() -> torch.Tensor:
        return torch.randint(config.get_text_config().vocab_size, (_BATCH, _LENGTH), generator=generator)

    if model.main_input_name == "input_ids":
        examples = {"input_ids": tokens(), "attention_mask": torch.ones(_BATCH, _LENGTH, dtype=torch.int64)}
    elif model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = (_BATCH, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
        examples = {"pixel_values": torch.randn(shape, generator=generator).to(model.dtype)}
    if examples and getattr(config, "is_encoder_decoder", False) and hasattr(config, "vocab_size"):
        examples["decoder_input_ids"] = tokens()
    return examples
