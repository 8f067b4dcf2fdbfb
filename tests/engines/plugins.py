"""Engines from outside, for tests to register."""

from torch import nn

from tests.helpers import load_text
from torchlower import extend
from torchlower.engines.engine import get_engine
from torchlower.ir import DType, TensorType
from torchlower.tensors import to_tensor


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))


def interpreting(**options):
    """Registers the engine "mine" on the IR, and gives the list of the graphs that it loads."""
    graphs = []

    @extend.engine("mine", target="ir", **options)
    def load(graph):
        graphs.append(graph)
        return lambda *arrays: extend.interpret(graph, arrays)

    return graphs


def on_stablehlo(**options):
    """The same for an engine that takes text."""
    texts = []

    @extend.engine("mine", target="stablehlo", **options)
    def load(text, weights=()):
        texts.append(text)

        def run(*arrays):
            arrays = [*weights, *arrays]
            types = [TensorType(x.shape, DType.of(x)) for x in arrays]
            results = load_text(get_engine("xla"), text, "main", types, [TensorType((), DType.I64)])
            return [result.numpy() for result in results(list(map(to_tensor, arrays)))]

        return run

    return texts


def names_in(graph):
    return [node["name"] if node.op == "composite" else node.op for node in graph.nodes if node.op != "constant"]
