"""The fused cells that recurrent layers use on CUDA tensors. Each has a workspace that holds its gates."""

from torchlower.frontends.pytorch.capture import cuda_fakes  # noqa: F401  (it registers them)
from torchlower.frontends.pytorch.rules.recurrent import chunks, lstm_gate_gradients, lstm_gates
from torchlower.frontends.pytorch.rules.registry import aten, rule
from torchlower.ir import Value, ops


def _biased(gates: Value, bias: Value | None) -> Value:
    return gates if bias is None else gates + bias


@rule(aten._thnn_fused_lstm_cell, widen=True)
def lstm_cell(
    from_input: Value, from_hidden: Value, memory: Value, input_bias: Value | None, hidden_bias: Value | None
) -> tuple[Value, Value, Value]:
    admit, keep, candidate, emit = gates = lstm_gates(
        _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    )
    memory = keep * memory + admit * candidate
    return emit * ops.tanh(memory), memory, ops.concatenate(gates, -1)


@rule(aten._thnn_fused_lstm_cell_backward_impl, widen=True)
def lstm_cell_backward(
    hidden_grad: Value | None, memory_grad: Value | None, old: Value, new: Value, workspace: Value, has_bias: bool
) -> tuple[Value, Value, Value | None]:
    grads = (ops.zeros_like(new) if grad is None else grad for grad in (hidden_grad, memory_grad))
    total_grad, old_grad = lstm_gate_gradients(chunks(workspace, 4), old, new, *grads)
    return total_grad, old_grad, ops.reduce_sum(total_grad, 0) if has_bias else None


@rule(aten._thnn_fused_gru_cell, widen=True)
def gru_cell(
    from_input: Value, from_hidden: Value, hidden: Value, input_bias: Value | None, hidden_bias: Value | None
) -> tuple[Value, Value]:
    given, recurrent = chunks(_biased(from_input, input_bias), 3), chunks(_biased(from_hidden, hidden_bias), 3)
    reset, keep = ops.logistic(given[0] + recurrent[0]), ops.logistic(given[1] + recurrent[1])
    candidate = ops.tanh(given[2] + reset * recurrent[2])
    return candidate + keep * (hidden - candidate), ops.concatenate([reset, keep, candidate, hidden, recurrent[2]], -1)


@rule(aten._thnn_fused_gru_cell_backward, widen=True)
def gru_cell_backward(grad: Value, workspace: Value, has_bias: bool) -> list[Value | None]:
    reset, keep, candidate, hidden, recurrent = chunks(workspace, 5)
    candidate_grad = grad * (1 - keep) * (1 - candidate * candidate)
    shared = [candidate_grad * recurrent * reset * (1 - reset), grad * (hidden - candidate) * keep * (1 - keep)]
    totals = [ops.concatenate([*shared, last], -1) for last in (candidate_grad, candidate_grad * reset)]
    return [*totals, grad * keep, *(ops.reduce_sum(total, 0) if has_bias else None for total in totals)]
