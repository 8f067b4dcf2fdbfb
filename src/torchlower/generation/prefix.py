"""Remembers the last text and its cache, so that the next one computes only what follows their common start."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from torchlower.generation.cache import BufferedLayer


def text_of(layers: Sequence[BufferedLayer]) -> list[int] | None:
    """The tokens of which the layers hold the keys and values, if that is known."""
    text = layers[0].text
    if text is None or any(layer.text is not text or layer.length != layers[0].length for layer in layers):
        return None
    del text[layers[0].length :]
    return text


class LastText:
    def __init__(self) -> None:
        self._layers: Sequence[BufferedLayer] = ()
        self._cache: Any = None

    def remember(self, cache: Any, layers: Sequence[BufferedLayer]) -> None:
        self._cache, self._layers = weakref.ref(cache), layers

    def common_length(self, tokens: list[int]) -> int:
        pairs = zip(text_of(self._layers) or () if self._layers else (), tokens, strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    def lend(self, layers: Sequence[BufferedLayer], length: int) -> None:
        """Gives empty layers the first tokens. They get the very buffers if the cache that had those is gone."""
        is_in_use = bool(self._layers) and self._cache() is not None
        for layer, source in zip(layers, self._layers, strict=False) if length or not is_in_use else ():
            if source.buffers:
                buffers = [_copy_of_start(x, length) for x in source.buffers] if is_in_use else source.buffers
                layer.take(buffers, length, source.dtype)
        self._layers = self._layers if is_in_use else ()


def _copy_of_start(buffer: torch.Tensor, length: int) -> torch.Tensor:
    with torch.inference_mode(False):
        copy = torch.empty_like(buffer)
    copy[:, :, :length] = buffer[:, :, :length]
    return copy
