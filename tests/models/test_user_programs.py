import copy

import pytest
import torch

from tests.helpers import ENGINES, assert_matches, check_against_eager, gradients, slow_except
from tests.models.programs import PROGRAMS


@pytest.mark.parametrize("engine", slow_except(ENGINES, "native", "xla"))
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_agrees_with_eager(name, engine):
    model, args, has_gradients, dynamic_shapes, other_args = PROGRAMS[name]()
    check_against_eager(model, args, other_args or args, engine=engine, dynamic_shapes=dynamic_shapes)
    if has_gradients:
        reference = copy.deepcopy(model)
        compiled = torch.compile(model, backend="torchlower", options={"engine": engine}, fullgraph=True)
        assert_matches(gradients(compiled, model, args), gradients(reference, reference, args))
        assert_matches(model.state_dict(), reference.state_dict())
