import numpy as np

from torchlower.ir import DType, TensorType, ops
from torchlower.ir.builder import trace
from torchlower.ir.interpreter import interpret
from torchlower.passes.weight_layout import contract_weights_last


def test_only_a_weight_with_one_user_is_transposed():
    table, x = np.arange(12, dtype="f").reshape(3, 4), np.arange(6, dtype="f").reshape(2, 3)

    def function(x):
        shared = ops.constant(-table)
        return [x @ ops.constant(table), x @ shared, shared[0]]

    graph = contract_weights_last(trace(function, [TensorType(x.shape, DType.F32)]))
    assert [node["value"].shape for node in graph.nodes if node.op == "constant"] == [(3, 4), (4, 3)]
    np.testing.assert_equal(interpret(graph, [x]), [x @ table, x @ -table, -table[0]])
