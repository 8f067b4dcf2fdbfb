import pytest
import torch

import torchlower
from tests.building.harness import ANY_ROWS, perceptron


@pytest.fixture(scope="session")
def net(tmp_path_factory):
    """Tests must leave it as it is."""
    folder = tmp_path_factory.mktemp("out of the way é") / "net"
    return torchlower.build(perceptron(), torch.randn(3, 64), folder, dynamic_shapes=ANY_ROWS)
