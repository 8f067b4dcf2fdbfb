import gc
import threading
import weakref

import pytest
import torch

import torchlower
from torchlower import collector
from torchlower.collector import collect_if_grown, collecting_rarely

USERS = (900, 7, 5)


@pytest.fixture(autouse=True)
def users_settings():
    before = gc.get_threshold()
    gc.set_threshold(*USERS)
    yield
    gc.enable()
    gc.set_threshold(*before)


class Cycle:
    def __init__(self):
        self.itself = self


def old_garbage():
    cycle = Cycle()
    gc.collect(1)
    return weakref.ref(cycle)


def test_settings_come_back_after_a_compilation_and_after_a_failure():
    seen = []

    def function(x):
        seen.append(gc.get_threshold())
        return x + 1 if x.ndim else x.missing

    torchlower.lower(function, torch.ones(2))
    with pytest.raises(torchlower.LoweringError):
        torchlower.lower(function, torch.ones(()))
    assert seen and USERS not in seen
    assert gc.get_threshold() == USERS


def test_the_last_of_overlapping_threads_restores_the_settings():
    entered, may_leave = threading.Event(), threading.Event()

    @collecting_rarely()
    def other():
        entered.set()
        may_leave.wait()

    thread = threading.Thread(target=other, daemon=True)
    with collecting_rarely():
        thread.start()
        entered.wait()
    meanwhile = gc.get_threshold()
    may_leave.set()
    thread.join()
    assert meanwhile != USERS == gc.get_threshold()


def test_settings_that_the_user_chooses_meanwhile_stay():
    with collecting_rarely():
        gc.set_threshold(1, 2, 3)
    assert gc.get_threshold() == (1, 2, 3)


def test_what_the_user_froze_stays_frozen():
    gc.collect()
    gc.freeze()
    try:
        with collecting_rarely():
            pass
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()


def test_a_series_of_compilations_does_not_put_off_the_full_collection_for_ever():
    gc.collect()
    counts = []
    for _ in range(2):
        with collecting_rarely():
            for _ in range(3):
                gc.collect(1)
        counts.append(gc.get_count()[2])
    assert counts[1] >= 3


@pytest.mark.parametrize("is_enabled", [True, False])
def test_old_garbage_goes_once_memory_has_grown(monkeypatch, is_enabled):
    monkeypatch.setattr(collector, "_peak_memory", lambda: 1 << 30)
    if not is_enabled:
        gc.disable()
    with collecting_rarely():
        garbage = old_garbage()
        collect_if_grown()
        assert garbage() is not None
        monkeypatch.setattr(collector, "_peak_memory", lambda: 2 << 30)
        collect_if_grown()
        assert (garbage() is None) == is_enabled
    assert gc.isenabled() == is_enabled
