"""TOSA operators as IR nodes, and the views of a tensor that most of them need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchlower.ir import DType, Node, Shape, TensorType, Value, ops

MAX_RANK = 6
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


@dataclass(frozen=True)
class Verbatim:
    """An attribute that is already MLIR text."""

    text: str


def operator(name: str, operands: Sequence[Value], shape: Sequence[int], dtype: DType, **attributes: Any) -> Value:
    """`tosa.<name>`. The attribute `shapes` holds the operands of type `!tosa.shape`, which follow the first.

    An attribute whose name starts with `_` is for our passes, and is not printed.
    """
    return ops.custom_call(f"tosa.{name}", operands, [TensorType(shape, dtype)], **attributes)[0]


def is_operator(node: Node | None, *names: str) -> bool:
    return node is not None and node.op == "custom_call" and node["name"].removeprefix("tosa.") in names


def i32(number: int) -> Verbatim:
    return Verbatim(f"{number} : i32")


def zero_point(number: int, dtype: DType) -> Value:
    return ops.constant(np.array([number]), dtype)


def tile(x: Value, shape: Shape) -> Value:
    """Stretches axes of size 1."""
    multiples = tuple(size if have == 1 else 1 for size, have in zip(shape, x.shape, strict=True))
    return x if x.shape == shape else operator("tile", [x], shape, x.dtype, shapes=(multiples,))


def around(x: Value, first: int, last: int | None = None) -> Value:
    """`x` with the axes before `first` merged into one, and so those after `last`."""
    end = (first if last is None else last) + 1
    return ops.reshape(x, (math.prod(x.shape[:first]), *x.shape[first:end], math.prod(x.shape[end:])))
