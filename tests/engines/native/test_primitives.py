import pytest

from tests.engines.native.harness import build, call, call_guarded, on_cpus
from torchlower.diagnostics.conformance.primitive_cases import CASES, EMPTY_SIZES, SIZES


@pytest.mark.parametrize("case", CASES, ids=str)
def test_static_sizes(case):
    graph, inputs = case.graph(), case.inputs()
    case.check(graph, inputs, call(build(graph), inputs))


def check_every_size(case, cpu):
    graph = case.graph(dynamic=True)
    compiled = build(graph, cpu, isolated=True)
    for sizes in SIZES + EMPTY_SIZES * case.empty_ok:
        inputs = case.inputs(sizes)
        for at_end in (False, True):
            case.check(graph, inputs, call_guarded(compiled, inputs, at_end))


@on_cpus("x86-64-v3")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_one_compile_serves_every_size_within_its_buffers(case, cpu):
    check_every_size(case, cpu)


@pytest.mark.slow
@on_cpus("host", "x86-64")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_size_on_other_processors(case, cpu):
    check_every_size(case, cpu)
