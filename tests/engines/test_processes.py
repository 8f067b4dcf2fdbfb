"""Forks, full disks and signal handlers."""

import errno
import multiprocessing
import resource
import signal
import sys

import pytest
import torch
from torch import nn

import torchlower
from tests.helpers import ENGINES

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def in_forked_child(function):
    """What the function gives or raises."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        torch.set_num_threads(1)  # as a DataLoader's worker does, since OpenMP hangs after a fork too
        try:
            theirs.send(function())
        except Exception as error:
            theirs.send(error)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    try:
        assert ours.poll(60), "the child hangs, or has died"
        return ours.recv()
    finally:
        child.kill()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_forked_child_works_or_says_why_not(engine):
    layer, x = nn.Linear(256, 256), torch.randn(256, 256)
    run = torchlower.compile(layer, x, engine=engine)
    expected = run(x)
    called = in_forked_child(lambda: torch.allclose(run(x), expected, atol=1e-5))
    compiled = in_forked_child(lambda: torch.equal(torchlower.compile(torch.neg, x, engine=engine)(x), -x))
    for outcome in (called, compiled):
        assert "forked" in str(outcome) if engine == "xla" else outcome is True


def test_iree_reports_a_full_disk():
    def compile_with_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
        torchlower.compile(torch.sin, torch.ones(4), engine="iree")

    error = in_forked_child(compile_with_no_room)
    assert isinstance(error, OSError) and error.errno == errno.EFBIG


@pytest.mark.parametrize("engine", ENGINES)
def test_a_call_leaves_the_signal_handler_alone(engine):
    model, x, handlers = nn.BatchNorm1d(4), torch.randn(3, 4), set()
    run = torchlower.compile(model, x, engine=engine)
    sys.setprofile(lambda *_: handlers.add(signal.getsignal(signal.SIGINT)))
    try:
        run(x)
    finally:
        sys.setprofile(None)
    assert handlers == {signal.getsignal(signal.SIGINT)} and model.num_batches_tracked == 1
