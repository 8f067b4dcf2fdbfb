"""Recurrent layers, as loops over time. The inputs' share of every gate is one product, taken before the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchlower.errors import UnsupportedError
from torchlower.frontends.pytorch.rules.random import keep_scaled
from torchlower.frontends.pytorch.rules.registry import aten, result_shape, rule
from torchlower.ir import DType, Value, ops

_MKLDNN_LSTM = 2


def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = ops.dot_general(x, weight, ([-1], [1]))
    return product if bias is None else product + bias


def chunks(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [ops.narrow(x, -1, i * width, width) for i in range(count)]


@dataclass(frozen=True)
class _Weights:
    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None

    @staticmethod
    def of(tensors: Sequence[Value], has_biases: bool) -> "_Weights":
        rest: list[Value | None] = [*tensors[2:]] if has_biases else [None, None, *tensors[2:]]
        return _Weights(tensors[0], tensors[1], *rest)


# From the input's and the hidden state's shares of the gates, and the state, to the next state.
Cell = Callable[..., list[Value]]


def lstm_gates(total: Value) -> tuple[Value, Value, Value, Value]:
    admit, keep, candidate, emit = chunks(total, 4)
    return ops.logistic(admit), ops.logistic(keep), ops.tanh(candidate), ops.logistic(emit)


def lstm_gate_gradients(
    gates: Sequence[Value], old_memory: Value, memory: Value, hidden_grad: Value, memory_grad: Value
) -> tuple[Value, Value]:
    """The gradients of the gates before their activations, and of the old memory."""
    (admit, keep, candidate, emit), shown = gates, ops.tanh(memory)
    memory_grad = memory_grad + hidden_grad * emit * (1 - shown * shown)
    gate_grads = [
        memory_grad * candidate * admit * (1 - admit),
        memory_grad * old_memory * keep * (1 - keep),
        memory_grad * admit * (1 - candidate * candidate),
        hidden_grad * shown * emit * (1 - emit),
    ]
    return ops.concatenate(gate_grads, -1), memory_grad * keep


def _lstm_cell(from_input: Value, from_hidden: Value, _: Value, memory: Value) -> list[Value]:
    admit, keep, candidate, emit = lstm_gates(from_input + from_hidden)
    memory = keep * memory + admit * candidate
    return [emit * ops.tanh(memory), memory]


def _gru_cell(from_input: Value, from_hidden: Value, hidden: Value) -> list[Value]:
    given, recurrent = chunks(from_input, 3), chunks(from_hidden, 3)
    reset, keep = ops.logistic(given[0] + recurrent[0]), ops.logistic(given[1] + recurrent[1])
    candidate = ops.tanh(given[2] + reset * recurrent[2])
    return [candidate + keep * (hidden - candidate)]


def _at(sequence: Value, time: Value) -> Value:
    return ops.dynamic_slice(sequence, [time, 0, 0], (1, *sequence.shape[1:]))[0]


def _written(sequence: Value, time: Value, item: Value) -> Value:
    return ops.dynamic_update(sequence, item[None], [time, 0, 0])


def _run(
    cell: Cell, x: Value, state: Sequence[Value], weights: _Weights, backwards: bool, recorded: int = 1
) -> tuple[list[Value], list[Value]]:
    """The first `recorded` parts of the state at every time, and the last state."""
    length, from_inputs = x.shape[0], _linear(x, weights.input, weights.input_bias)

    def step(i: Value, *carried: Value) -> list[Value]:
        time, histories, state = length - 1 - i if backwards else i, carried[:recorded], carried[recorded:]
        new = cell(_at(from_inputs, time), _linear(state[0], weights.hidden, weights.hidden_bias), *state)
        if weights.projection is not None:
            new[0] = _linear(new[0], weights.projection)
        return [*(_written(history, time, part) for history, part in zip(histories, new, strict=False)), *new]

    state = [ops.assume_shape(part, (x.shape[1], part.shape[1])) for part in state]
    empty = [ops.full((length, *part.shape), 0, x.dtype) for part in state[:recorded]]
    results = ops.repeat(length, step, [*empty, *state])
    return results[:recorded], results[recorded:]


def _register(operator: Any, cell: Cell) -> None:
    @rule(operator, widen=True)
    def layers(
        x: Value,
        initial: Value | list[Value],
        parameters: list[Value],
        has_biases: bool,
        depth: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Value]:
        parts = [initial] if isinstance(initial, Value) else initial
        directions = 1 + bidirectional
        each = len(parameters) // (depth * directions)
        x, finals = ops.swap_axes(x, 0, 1) if batch_first else x, []
        for layer in range(depth):
            if layer and train and dropout:
                x = keep_scaled(x, dropout)[0]
            outputs = []
            for direction in range(directions):
                index = layer * directions + direction
                weights = _Weights.of(parameters[index * each : (index + 1) * each], has_biases)
                history, final = _run(cell, x, [part[index] for part in parts], weights, direction == 1)
                outputs += history
                finals.append(final)
            x = ops.concatenate(outputs, -1)
        return [ops.swap_axes(x, 0, 1) if batch_first else x, *(ops.stack(p, 0) for p in zip(*finals, strict=True))]


_register(aten.rnn_tanh.input, lambda given, recurrent, _: [ops.tanh(given + recurrent)])
_register(aten.rnn_relu.input, lambda given, recurrent, _: [ops.maximum(given + recurrent, 0)])
_register(aten.gru.input, _gru_cell)
_register(aten.lstm.input, _lstm_cell)


def _fused_lstm(
    tensors: Sequence[Value], mode: int, has_biases: bool, packed: Sequence[int]
) -> tuple[_Weights, list[Value]]:
    """The weights and the initial state among the arguments of oneDNN's layer, whose input always has time first."""
    if mode != _MKLDNN_LSTM or packed:
        raise UnsupportedError("only an LSTM over sequences of one length is supported")
    weights = _Weights.of(tensors[: 4 if has_biases else 2], has_biases)
    return weights, [ops.reshape(part, part.shape[-2:]) for part in tensors[4:6]]


@rule(aten.mkldnn_rnn_layer, widen=True)
def fused_lstm(x: Value, *arguments: Any) -> list[Value]:
    backwards, packed, mode, _, _, has_biases = arguments[6:12]
    weights, state = _fused_lstm(arguments[:6], mode, has_biases, packed)
    (output,), final = _run(_lstm_cell, x, state, weights, backwards)
    workspace = ops.full((0,), 0, DType.U8)
    return [output, *(ops.reshape(part, result_shape(i)) for i, part in enumerate(final, 1)), workspace]


@rule(aten.mkldnn_rnn_layer_backward, widen=True)
def fused_lstm_backward(x: Value, *arguments: Any) -> list[Value]:
    """Runs the layer again for its states, and then carries their gradients back through time."""
    output_grad, hidden_grad, memory_grad, backwards, mode, _, _, has_biases, _, _, packed = arguments[9:20]
    weights, state = _fused_lstm(arguments[:6], mode, has_biases, packed)
    (hiddens, memories), _ = _run(_lstm_cell, x, state, weights, backwards, recorded=2)
    old_hiddens, old_memories = (
        ops.concatenate([history, first[None]], 0)[1:] if backwards else ops.concatenate([first[None], history], 0)[:-1]
        for history, first in zip((hiddens, memories), state, strict=True)
    )
    totals = _linear(x, weights.input, weights.input_bias) + _linear(old_hiddens, weights.hidden, weights.hidden_bias)

    def step(i: Value, total_grads: Value, hidden_grad: Value, memory_grad: Value) -> list[Value]:
        time = i if backwards else x.shape[0] - 1 - i
        if output_grad is not None:
            hidden_grad = hidden_grad + _at(output_grad, time)
        gates, old, new = lstm_gates(_at(totals, time)), _at(old_memories, time), _at(memories, time)
        total_grad, old_grad = lstm_gate_gradients(gates, old, new, hidden_grad, memory_grad)
        return [_written(total_grads, time, total_grad), total_grad @ weights.hidden, old_grad]

    last = [
        ops.full(hiddens.shape[1:], 0, x.dtype) if grad is None else ops.reshape(grad, hiddens.shape[1:])
        for grad in (hidden_grad, memory_grad)
    ]
    total_grads, *state_grads = ops.repeat(x.shape[0], step, [ops.zeros_like(totals), *last])
    weight_grads = [ops.dot_general(total_grads, source, ([0, 1], [0, 1])) for source in (x, old_hiddens)]
    bias_grad = ops.reduce_sum(total_grads, (0, 1))
    state_grads = [ops.reshape(grad, result_shape(i)) for i, grad in enumerate(state_grads, 5)]
    return [total_grads @ weights.input, *weight_grads, bias_grad, bias_grad, *state_grads]
