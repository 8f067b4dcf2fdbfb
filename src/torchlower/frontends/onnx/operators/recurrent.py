"""Recurrent layers. The inputs' share of every gate is one product, taken before the loop."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchlower.frontends.onnx import registry
from torchlower.frontends.onnx.operators import activations as _  # noqa: F401  (gates name their operators)
from torchlower.frontends.onnx.operators.indexing import reverse_sequences
from torchlower.frontends.onnx.registry import operator
from torchlower.frontends.onnx.tracing import control, ops
from torchlower.frontends.onnx.tracing.tensor import Tensor, cast, expand

_ACTIVATIONS = "Relu Tanh Sigmoid LeakyRelu ThresholdedRelu HardSigmoid Elu Softsign Softplus"
_GATE_FUNCTIONS: dict[str, Any] = {
    **{name.lower(): registry.OPERATORS["", name][1].function for name in _ACTIVATIONS.split()},
    "affine": lambda x, *, alpha=1.0, beta=0.0: x * alpha + beta,
    "scaledtanh": lambda x, *, alpha=1.0, beta=1.0: ops.tanh(x * beta) * alpha,
}


@dataclass(frozen=True)
class _Direction:
    number: int
    weights: Tensor  # for the hidden state
    bias: Tensor | None
    functions: Sequence[Callable[[Tensor], Tensor]]
    clip: float | None

    def gate(self, which: int, x: Tensor) -> Tensor:
        return self.functions[which](x if self.clip is None else ops.clamp(x, -self.clip, self.clip))

    def share(self, hidden: Tensor, first: int = 0, count: int | None = None) -> Tensor:
        """The hidden state's share of some gates."""
        width = self.weights.shape[1]
        rows = first * width, None if count is None else (first + count) * width
        return ops.linear(hidden, ops.cut(self.weights, 0, *rows), self.bias and ops.cut(self.bias, 0, *rows))


# From a direction, the input's share of the gates and the state, to the next state.
Cell = Callable[..., list[Tensor]]


@operator("RNN")
def simple(x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, **options: Any) -> Any:
    def cell(own: _Direction, given: Tensor, hidden: Tensor) -> list[Tensor]:
        return [own.gate(0, given + own.share(hidden))]

    return _layer(cell, ["Tanh"], x, w, r, b, lengths, [h], **options)


@operator("GRU")
def gated(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> Any:
    def cell(own: _Direction, given: Tensor, hidden: Tensor) -> list[Tensor]:
        given_keep, given_reset, given_new = ops.chunks(given, 1, 3)
        shares = (
            ops.chunks(own.share(hidden), 1, 3) if linear_before_reset else ops.chunks(own.share(hidden, 0, 2), 1, 2)
        )
        keep, reset = own.gate(0, given_keep + shares[0]), own.gate(0, given_reset + shares[1])
        new = own.gate(1, given_new + (reset * shares[2] if linear_before_reset else own.share(reset * hidden, 2)))
        return [new + keep * (hidden - new)]

    return _layer(cell, ["Sigmoid", "Tanh"], x, w, r, b, lengths, [h], **options)


@operator("LSTM")
def long_short_term(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> Any:
    def cell(own: _Direction, given: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        *totals, new = ops.chunks(given + own.share(hidden), 1, 4)

        def gate(which: int, seen: Tensor) -> Tensor:
            if peepholes is None:
                return own.gate(0, totals[which])
            peephole = ops.chunks(ops.select(ops.widened(peepholes), 0, own.number), 0, 3)[which]
            return own.gate(0, totals[which] + peephole * seen)

        admit = gate(0, memory)
        memory = (1 - admit if input_forget else gate(2, memory)) * memory + admit * own.gate(1, new)
        return [gate(1, memory) * own.functions[2](memory), memory]

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], x, w, r, b, lengths, [h, c], **options)


def _layer(
    cell: Cell,
    usual: list[str],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    direction: str = "forward",
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    layout: int = 0,
    hidden_size: int = 0,
) -> tuple[Tensor, ...]:
    dtype, batch_axis = x.dtype, 0 if layout else 1
    x, w, r = ops.move_axis(ops.widened(x), batch_axis, 1), ops.widened(w), ops.widened(r)
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    functions = _gate_functions(activations or usual * len(ways), activation_alpha, activation_beta)
    shape, runs = (len(ways), x.shape[1], r.shape[2]), []
    states = [
        expand(ops.move_axis(ops.widened(s), batch_axis, 1), shape) if s else ops.full(shape, 0, x.dtype)
        for s in initial
    ]
    for way, backwards in enumerate(ways):
        biases = ops.chunks(ops.select(ops.widened(b), 0, way), 0, 2) if b else [None, None]
        own = _Direction(way, ops.select(r, 0, way), biases[1], functions[way * len(usual) :], clip)
        given = ops.linear(_reversed(x, lengths) if backwards else x, ops.select(w, 0, way), biases[0])
        *final, history = _run(functools.partial(cell, own), given, [ops.select(s, 0, way) for s in states], lengths)
        runs.append([_reversed(history, lengths) if backwards else history, *final])
    history, *final = (cast(ops.stack(parts, -3), dtype) for parts in zip(*runs, strict=True))
    return tuple(ops.move_axis(each, -2, 0) if layout else each for each in (history, *final))


def _gate_functions(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Any]:
    """Each function that has an alpha or a beta takes the next one."""
    unused, functions = {"alpha": list(alphas), "beta": list(betas)}, []
    for function in (_GATE_FUNCTIONS[name.lower()] for name in names):
        own = [name for name in inspect.signature(function).parameters if unused.get(name)]
        functions.append(functools.partial(function, **{name: unused[name].pop(0) for name in own}))
    return functions


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return ops.flip(x, 0) if lengths is None else reverse_sequences(x, lengths)


def _run(cell: Cell, given: Tensor, state: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
    """The last state, and the hidden state at every time. Past a sequence's length, that is zero."""

    def step(*arguments: Tensor) -> list[Tensor]:
        old, (now, *is_within) = arguments[: len(state)], arguments[len(state) :]
        new = cell(now, *old)
        if not is_within:
            return [*new, new[0]]
        return [
            *(ops.where(is_within[0], *pair) for pair in zip(new, old, strict=True)),
            ops.where(is_within[0], new[0], 0),
        ]

    if lengths is None:
        return control.scan(step, state, [given])
    times = ops.along(ops.arange(given.shape[0]), 0, 3)
    return control.scan(step, state, [given, times < ops.along(cast(lengths, torch.int64), 1, 3)])
