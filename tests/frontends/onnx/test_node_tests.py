"""The node tests that ship in the `onnx` package. `scripts/onnx_coverage.py` runs them all on each engine."""

import pytest

from scripts import onnx_coverage

REFUSED = ("ai_onnx_ml", "adagrad", "adam", "momentum", "nesterov", "image_decoder")  # other domains, and codecs
CASES = [case for case in onnx_coverage.cases() if case.is_counted()]
PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
def test_on_the_interpreter(part):
    chosen = [case for case in CASES if "_expanded" not in case.name][part::PARTS]
    outcomes = {case.name: onnx_coverage.judge("interpreter", case) for case in chosen}
    assert {name: outcome for name, outcome in outcomes.items() if outcome[0] != _expected(name)} == {}


def _expected(name):
    return "refused" if name.removeprefix("test_").startswith(REFUSED) else "passed"
