"""Random chains of views, permutes, slices and broadcasts, on both engines against eager."""

import math

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.export import Dim
from torch.fx.experimental import _config as symbolic_shapes

import torchlower
from tests.helpers import slow

EXAMPLE = (5, 7, 6)
OTHER_SIZES = [(1, 1), (2, 9), (8, 3)]
MAX_RANK = 5


def merge(x, a, _):
    return x.flatten(a, min(a + 1, x.dim() - 1))


def split(x, a, _):
    """Cuts two neighbouring axes anew, so that each new size is the other's old one."""
    return x.reshape(*x.shape[:a], *reversed(x.shape[a : a + 2]), *x.shape[a + 2 :])


def regroup(x, a, _):
    return x.reshape(-1, x.shape[a]) if a % 2 else x.reshape(x.shape[a], -1)


def unflatten(x, a, _):
    return x.reshape(math.prod(x.shape)).unflatten(0, (x.shape[a], 1, -1))


def permute(x, a, choice):
    return x.movedim(a, choice % x.dim())


def cut(x, a, choice):
    """Never empty, whatever the size."""
    window = [slice(None, None, 2), slice(None, 1), slice(-1, None), slice(None, None, 3)][choice % 4]
    return x[(slice(None),) * a + (window,)]


def select(x, a, choice):
    return x.select(a, -(choice % 2)) if x.dim() > 1 else x


def broadcast(x, a, choice):
    if x.dim() == MAX_RANK:
        return x
    size = x.shape[0] if choice % 2 else 2
    return x.unsqueeze(a).expand(*x.shape[:a], size, *x.shape[a:])


STEPS = [merge, split, regroup, unflatten, permute, cut, select, broadcast]
chains = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 4), st.integers(0, 7)), min_size=2, max_size=5)
programs = st.lists(chains, min_size=4, max_size=4)
dynamic_axes = st.sampled_from([(0, 1), (0,), (1,), ()])


class Chains(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, x):
        results = []
        for chain in self.program:
            y = x
            for step, axis, choice in chain:
                y = step(y, axis % y.dim(), choice)
            results.append(y + 1)
        return results


def numbered(shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)


def check(engine, program, dynamic):
    model = Chains(program)
    shapes = {"x": dict.fromkeys(dynamic, Dim.DYNAMIC)} if dynamic else None
    with symbolic_shapes.patch(backed_size_oblivious=True):  # or export may rule out sizes of 1
        exported = torch.export.export(model, (numbered(EXAMPLE),), dynamic_shapes=shapes)
        compiled = torchlower.compile(exported, (numbered(EXAMPLE),), engine=engine)
    others = {(*(other[axis] if axis in dynamic else EXAMPLE[axis] for axis in (0, 1)), 6) for other in OTHER_SIZES}
    for shape in sorted({EXAMPLE, *others}):
        x = numbered(shape)
        try:
            results = compiled(x)
        except torchlower.ArgumentError:
            with pytest.raises((AssertionError, RuntimeError)):  # a size may be refused only if export ruled it out
                exported.module()(x)
        else:
            torch.testing.assert_close(results, model(x), rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["xla", "iree"])
@pytest.mark.parametrize("examples", [6, *slow(100)])
def test_chains_match_eager(engine, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(programs, dynamic_axes)
    def run(program, dynamic):
        check(engine, program, dynamic)

    run()
