"""Keeps Ctrl-C from landing between two writes that belong together."""

import _signal  # `signal` converts handlers to enums, which takes longer than a small model's whole call
import threading
from typing import Any


class Uninterrupted:
    """A context that delivers a Ctrl-C only on leaving. Python delivers signals to the main thread alone."""

    def __enter__(self) -> None:
        self._received: list[Any] = []
        self._handler: Any = _signal.getsignal(_signal.SIGINT)
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            _signal.signal(_signal.SIGINT, lambda *details: self._received.append(details))
        else:
            self._handler = None

    def __exit__(self, *_: Any) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._received:
                self._handler(*self._received[0])
