"""Remembers the last text and its cache, so that the next one computes only what follows their common start."""

import itertools
import weakref
from collections.abc import Sequence

import torch

from torchlower.generation.cache import BufferedLayer


class LastText:
    """It follows single texts without padding, whose positions count from 0."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._buffers: list[Sequence[torch.Tensor]] = []
        self._owner: weakref.ref[BufferedLayer] | None = None

    def common_length(self, tokens: list[int]) -> int:
        pairs = zip(self._tokens, tokens, strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    def lend(self, layers: Sequence[BufferedLayer], length: int, dtype: torch.dtype) -> None:
        """Gives empty layers the first tokens. They get the very buffers if the cache that had those is gone."""
        is_in_use = self._owner is not None and self._owner() is not None
        if not self._buffers or (is_in_use and not length):
            return
        for layer, buffers in zip(layers, self._buffers, strict=True):
            layer.take([_copy_of_start(x, length) for x in buffers] if is_in_use else buffers, length, dtype)
        self._buffers, self._owner = [layer.buffers for layer in layers], weakref.ref(layers[0])
        del self._tokens[length:]

    def follows(self, layers: Sequence[BufferedLayer]) -> bool:
        """Whether the layers hold the start of this text, and nothing else has written them."""
        past = layers[0].get_seq_length()
        return not past or (
            past <= len(self._tokens) and all(x.buffers is y for x, y in zip(layers, self._buffers, strict=True))
        )

    def leave(self, layers: Sequence[BufferedLayer]) -> None:
        """Before the layers are written."""
        if self._buffers and any(x.buffers is y for x, y in zip(layers, self._buffers, strict=False)):
            del self._tokens[layers[0].get_seq_length() :]

    def record(self, layers: Sequence[BufferedLayer], tokens: Sequence[int]) -> None:
        """After the layers, which it follows, have taken these tokens."""
        self._tokens[layers[0].length - len(tokens) :] = tokens
        self._buffers, self._owner = [layer.buffers for layer in layers], weakref.ref(layers[0])


def _copy_of_start(buffer: torch.Tensor, length: int) -> torch.Tensor:
    with torch.inference_mode(False):
        copy = torch.empty_like(buffer)
    copy[:, :, :length] = buffer[:, :, :length]
    return copy
