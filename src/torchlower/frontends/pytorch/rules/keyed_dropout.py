"""Dropout that draws from a key of its own, in place of the program's."""

from contextlib import AbstractContextManager
from typing import Any, cast

from torchlower.frontends.pytorch.capture.keyed_dropout import KEY_SCALE, KEYED_DROPOUT
from torchlower.frontends.pytorch.rules.random import native_dropout
from torchlower.frontends.pytorch.rules.registry import Call, calling, current_call, rule
from torchlower.ir import DType, Value, ops


class _KeyedCall:
    def __init__(self, call: Call, key: Value) -> None:
        self._call, self._key, self._draws = call, key, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def random_key(self) -> tuple[Value, int]:
        self._draws += 1
        return self._key, self._draws


def drawing_from(key: Value) -> AbstractContextManager[None]:
    return calling(cast(Call, _KeyedCall(current_call(), key)))


@rule(KEYED_DROPOUT, widen=True)
def keyed_dropout(x: Value, dropped: float, training: bool | None, key: Value) -> tuple[Value, Value]:
    with drawing_from(ops.convert(key * KEY_SCALE, DType.I32)):
        return native_dropout(x, dropped, training)
