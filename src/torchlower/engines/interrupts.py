"""Keeps Ctrl-C from landing between two writes that belong together."""

import signal
import threading
from typing import Any


class Uninterrupted:
    """A context that delivers a Ctrl-C only on leaving. Python delivers signals to the main thread alone."""

    def __enter__(self) -> None:
        self._received: list[Any] = []
        self._handler = signal.getsignal(signal.SIGINT)
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, lambda *details: self._received.append(details))
        else:
            self._handler = None

    def __exit__(self, *_: Any) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
            if self._received:
                self._handler(*self._received[0])
