"""OpInfo's samples, with the values on which kernels most often differ put into them."""

import itertools
import math

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo

from torchlower.diagnostics.conformance.backends import Backend
from torchlower.diagnostics.conformance.cases import Case, entries, seeded_cases
from torchlower.diagnostics.conformance.comparison import DEFAULT_TOLERANCE, TOLERANCES, difference
from torchlower.diagnostics.conformance.modes import Forward

MAGNITUDES = [0.0, 1e-20, 1e-4, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 30.0, 88.0, 100.0, 1e20, math.inf]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0]


def grid(dtype):
    if dtype.is_floating_point:
        return torch.tensor([math.nan, *MAGNITUDES, *(-m for m in MAGNITUDES)]).to(dtype)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return torch.tensor([n for n in (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 31, 64, high) if n >= low], dtype=dtype)


def _sprinkled(tensor, with_special):
    """Few distinct values, so that there are ties."""
    if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
        return tensor
    coarse = (tensor / 3).round() + 0.0
    special = torch.tensor(SPECIAL, dtype=tensor.dtype)[torch.randint(len(SPECIAL), tensor.shape)]
    return torch.where(torch.rand(tensor.shape) < 0.15, special, coarse) if with_special else coarse


def special_cases(name, dtype=torch.float32, count=4):
    entry, values = entries()[name], grid(dtype)
    if isinstance(entry, BinaryUfuncInfo):
        others = values if dtype.is_floating_point else values[(values != 0) & (values != -1)]  # those trap in eager
        options = entry.sample_kwargs("cpu", dtype, values)[0]
        samples = [SampleInput(values[:, None], args=(others,), kwargs=options)]
    else:
        usual = [case.sample for case in itertools.islice(seeded_cases(entry, dtype, False), 8 * count)]
        usual = sorted(usual, key=lambda sample: -min(getattr(sample.input, "numel", int)(), 20))[:count]
        if isinstance(entry, UnaryUfuncInfo):
            samples = [SampleInput(values, args=s.args, kwargs=s.kwargs) for s in usual[:2]]
        else:
            samples = [SampleInput(_sprinkled(s.input, i), args=s.args, kwargs=s.kwargs) for i, s in enumerate(usual)]
    return [case for number, sample in enumerate(samples) if (case := Case(entry, sample, number)).runs_in_eager()]


def differences(cases, backend="interpreter", *, signed_zeros=False):
    batch, found = Forward(cases), []
    for case, ours, theirs in zip(cases, batch.actual(Backend(backend, portable=True)), batch.expected(), strict=True):
        tolerance = TOLERANCES.get(theirs[0].dtype, DEFAULT_TOLERANCE)
        if signed_zeros:
            signs = [(a.signbit() & (b == 0), b.signbit() & (b == 0)) for a, b in zip(ours, theirs, strict=True)]
            ours, theirs = [*ours, *(a for a, _ in signs)], [*theirs, *(b for _, b in signs)]
        if reason := difference(ours, theirs, tolerance, values=case.deterministic):
            found.append(f"{case}: {reason}")
    return found
