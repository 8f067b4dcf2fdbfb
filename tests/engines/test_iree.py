from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from torchlower.engines import get_engine
from torchlower.errors import LoweringError
from torchlower.ir import DType, TensorType, ops
from torchlower.ir.builder import trace
from torchlower.options import TargetOptions
from torchlower.targets import linalg

COUNT = 1 << 14  # enough for memory to be shared rather than copied
VECTOR = TensorType((COUNT,), DType.F32)
RAMP = np.arange(COUNT, dtype=np.float32)


def load(function, weights=(), **options):
    graph = linalg.legalize(trace(function, [VECTOR] * (len(weights) + 1)), TargetOptions())
    text = str(linalg.write({"main": graph}, TargetOptions()))
    return get_engine("iree", options).load(text, "main", [VECTOR], [x.type for x in graph.results], weights)


@pytest.fixture(scope="module")
def aliasing():
    def function(weight, x):
        total, constant = weight + x, ops.constant(RAMP)
        looped = ops.cond(x[0] > -1, lambda: [constant], lambda: [total])
        return [total, total, total[1:], x, x[16:], weight, constant, constant * 2, ops.zeros_like(x), *looped]

    return load(function, [RAMP])


def expected(x):
    ramp = torch.from_numpy(RAMP)
    return [ramp + x, ramp + x, (ramp + x)[1:], x, x[16:], ramp, ramp, ramp * 2, x * 0, ramp]


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_results_share_memory_with_nothing(aliasing, offset):
    x = torch.ones(COUNT + offset)[offset:]
    for _ in range(2):
        for result, wanted in zip(aliasing([x]), expected(torch.ones(COUNT)), strict=True):
            assert torch.equal(result, wanted)
            result.fill_(-5)
    assert torch.equal(x, torch.ones(COUNT))


def test_calls_from_several_threads_keep_their_results(aliasing):
    inputs = [torch.full((COUNT,), float(i)) for i in range(32)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: aliasing([x]), inputs))
    torch.testing.assert_close(outputs, [expected(x) for x in inputs], rtol=0, atol=0)


def test_flags_and_devices_pass_through():
    flags = ["--iree-hal-local-target-device-backends=vmvx"]
    assert torch.equal(
        load(lambda x: x + 1, flags=flags, device="local-sync")([torch.ones(COUNT)])[0], torch.ones(COUNT) * 2
    )
    with pytest.raises(LoweringError, match="no-such-flag"):
        load(lambda x: x, flags=["--no-such-flag"])
    with pytest.raises(LoweringError, match="no-such-driver"):
        load(lambda x: x, device="no-such-driver")


def test_a_compiler_failure_carries_its_diagnostic():
    with pytest.raises(LoweringError, match="undeclared SSA value") as raised:
        get_engine("iree").load("func.func @main() -> i32 { return %0 : i32 }", "main", [], [])
    assert raised.value.stage == "engine"
