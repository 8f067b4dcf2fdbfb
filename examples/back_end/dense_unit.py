"""An engine for a made-up accelerator, which has a dense layer and two activations and nothing else.

NumPy plays the part of the device. `pip install examples/back_end` registers the engine as "dense-unit".
"""

import numpy as np

from torchlower import extend

INSTRUCTIONS = {
    "aten.linear": lambda x, weight, bias=0: x @ weight.T + bias,
    "aten.relu": lambda x: np.maximum(x, 0),
    "aten.tanh": np.tanh,
}


def refuse_other_types(node, operands):
    """A refusal in a pass names the user's line, and sends the operator to the fallback if there is one."""
    if node.op == "composite" and any(x.dtype is not extend.DType.F32 for x in (*operands, *node.results)):
        raise extend.UnsupportedError("the dense unit computes only in float32")


class DenseUnit(extend.Engine):
    name = "dense-unit"
    targets = ("ir",)
    supports = frozenset(INSTRUCTIONS)
    passes = (extend.Pass.of_rules("refuse_other_types", refuse_other_types),)
    dynamic_shapes = True

    def load(self, code):
        """Each supported operator is one composite node of its own name, and each weight is a constant."""
        graph = code.graph
        weights = {node.result: node["value"] for node in graph.nodes if node.op == "constant"}
        program = [node for node in graph.nodes if node.op == "composite"]

        def run(*arguments):
            memory = weights | dict(zip(graph.arguments, arguments, strict=True))
            for node in program:
                memory[node.result] = INSTRUCTIONS[node["name"]](*(memory[x] for x in node.operands))
            return [memory[result] for result in graph.results]

        return run
