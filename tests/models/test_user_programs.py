import copy

import pytest
import torch

from tests.helpers import assert_matches, check_against_eager, gradients, user_programs

CASES = user_programs()


@pytest.mark.parametrize("engine", ["xla", "iree"])
@pytest.mark.parametrize("name", CASES)
def test_program_agrees_with_eager(name, engine):
    case = CASES[name]()
    model, args = case["model"], case["args"]
    others = [case["other_args"]] if case["other_args"] else [args]
    check_against_eager(model, args, *others, engine=engine, dynamic_shapes=case["dynamic_shapes"])
    if case["backward"]:
        reference = copy.deepcopy(model)
        compiled = torch.compile(model, backend="torchlower", options={"engine": engine}, fullgraph=True)
        assert_matches(gradients(compiled, model, args), gradients(reference, reference, args))
        assert_matches(model.state_dict(), reference.state_dict())
