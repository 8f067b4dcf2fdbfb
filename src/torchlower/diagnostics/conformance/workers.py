"""Runs tasks in forked processes, so that a crash or a hang costs one result and not the sweep."""

import gc
import multiprocessing
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait

from torchlower.diagnostics.conformance import large, primitives
from torchlower.diagnostics.conformance.backends import Backend
from torchlower.diagnostics.conformance.judging import judge
from torchlower.diagnostics.conformance.results import CRASH, Column, Result

_TASKS_PER_WORKER = 150  # PyTorch's and the engines' caches only grow


@dataclass(frozen=True)
class Task:
    entry: str
    mode: str
    dtype: str
    backends: tuple[Backend, ...]
    samples: int | None

    def results(self) -> Iterator[Result]:
        if self.mode == primitives.MODE:
            return primitives.judge_primitives(self.entry, self.backends)
        if self.mode == large.MODE:
            return large.judge_large(self.entry, self.dtype, self.backends, self.samples)
        return judge(self.entry, self.mode, self.dtype, self.backends, self.samples)


def _serve(connection: Connection, parents_end: Connection) -> None:
    parents_end.close()
    gc.set_threshold(20_000, 20, 50)
    while True:
        try:
            task = connection.recv()
        except EOFError:
            return
        for result in task.results():
            connection.send(result)


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, self.connection), daemon=True
        )
        self._process.start()
        theirs.close()
        self.served = 0

    def begin(self, task: Task) -> None:
        self.task, self.heard_at, self.served = task, time.monotonic(), self.served + 1
        self.connection.send(task)

    def next_result(self, timeout: float) -> Result | None:
        """The result for the task's next back end, if it is known by now."""
        try:
            if self.connection.poll():
                return self._advance(self.connection.recv())
            if time.monotonic() - self.heard_at < timeout:
                return None
            reason = f"no result in {timeout:.0f} s"
        except (EOFError, ConnectionError):
            self._process.join()
            reason = f"the process ended with status {self._process.exitcode}"
        self.stop()
        task = self.task
        return self._advance(Result(task.entry, Column(task.mode, task.dtype, task.backends[0].engine), CRASH, reason))

    def _advance(self, result: Result) -> Result:
        self.task, self.heard_at = replace(self.task, backends=self.task.backends[1:]), time.monotonic()
        return result

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


def run_isolated(tasks: Iterable[Task], jobs: int, timeout: float) -> Iterator[Result]:
    """The caller must not have started an engine: their threads do not survive a fork."""
    pending, busy, idle = deque(tasks), list[_Worker](), list[_Worker]()
    gc.freeze()
    try:
        while pending or busy:
            while pending and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker())
                busy[-1].begin(pending.popleft())
            wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if result := worker.next_result(timeout):
                    yield result
                if worker.task.backends and not worker.connection.closed:
                    continue
                busy.remove(worker)
                if worker.task.backends:
                    pending.appendleft(worker.task)
                elif worker.served < _TASKS_PER_WORKER and not worker.connection.closed:
                    idle.append(worker)
                else:
                    worker.stop()
    finally:
        gc.unfreeze()
        for worker in busy + idle:
            worker.stop()
