"""Python's arithmetic on symbolic numbers, as the Torch dialect's operations on `int`, `float` and `bool`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchlower.errors import UnsupportedError
from torchlower.frontends.torch_dialect.operations import OperationWriter
from torchlower.frontends.torch_dialect.vocabulary import BOOL, FLOAT, INT
from torchlower.targets.writer import SSA

# Each name takes a suffix for its operands' type, as in "aten.add.int".
_OVERLOADED: dict[str, Callable[..., Any]] = {
    **{f"aten.{name}": getattr(operator, name) for name in "add sub mul neg pow floordiv eq ne lt le gt ge".split()},  # noqa: SIM905
    "aten.div": operator.truediv,
    "aten.remainder": operator.mod,
    "aten.__and__": operator.and_,
    "aten.__or__": operator.or_,
    "aten.__xor__": operator.xor,
    "prim.max": torch.sym_max,
    "prim.min": torch.sym_min,
    "aten.sqrt": torch.sym_sqrt,
    "aten.ceil": math.ceil,
    "aten.floor": math.floor,
    "aten.Int": math.trunc,
    "aten.Float": torch.sym_float,
}
_ONLY_READ = {"aten.__not__": torch.sym_not, "aten.Int": torch.sym_int, "prim.abs": operator.abs, "aten.log": math.log}
_NAMES = {function: name for name, function in _OVERLOADED.items()} | {torch.sym_int: "aten.Int"}


def python_call(name: str, operands: Sequence[Any]) -> tuple[Callable[..., Any], Sequence[Any]] | None:
    """The Python call that an operation stands for when all its operands are numbers."""
    stem = ".".join(name.split(".")[:2])
    if name == "aten.Int.bool":
        return torch.sym_ite, (*operands, 1, 0)
    if stem == "aten.Bool":
        return operator.ne, (*operands, 0)
    function = _ONLY_READ.get(stem) or _OVERLOADED.get(stem)
    return None if function is None else (function, operands)


def write_arithmetic(writer: OperationWriter, function: Any, numbers: Sequence[Any], type: str) -> SSA:
    operands = [writer.operand(number) for number in numbers]
    types = {operand.type for operand in operands}
    if function in (operator.not_, torch.sym_not):
        return writer.compute("aten.__not__", BOOL, writer.operand(operands[0], "bool"))
    if function is torch.sym_float:
        return writer.operand(operands[0], "float")
    if function is torch.sym_ite and list(numbers[1:]) == [1, 0]:
        return writer.operand(operands[0], "int")
    if function not in _NAMES:
        raise UnsupportedError("the Torch dialect has no operation for it")
    if FLOAT in types or type == FLOAT:
        return _on_floats(writer, function, [writer.operand(operand, "float") for operand in operands], type)
    if types == {BOOL} and function in (operator.and_, operator.or_):
        return writer.compute(f"{_NAMES[function]}.bool", BOOL, *operands)
    operands = [writer.operand(operand, "int") for operand in operands]
    if function is operator.mod:  # back ends give the dialect's remainder the sign of the dividend
        whole = writer.compute("aten.mul.int", INT, writer.compute("aten.floordiv.int", INT, *operands), operands[1])
        return writer.compute("aten.sub.int", INT, operands[0], whole)
    if function in (math.ceil, math.floor, math.trunc, torch.sym_int):
        return operands[0]
    return writer.compute(f"{_NAMES[function]}.int", type, *operands)


def _on_floats(writer: OperationWriter, function: Any, operands: list[SSA], type: str) -> SSA:
    """The dialect lacks some operations on floats that follow from its others."""
    if function is operator.le:
        return writer.compute("aten.ge.float", BOOL, *reversed(operands))
    if function is operator.ne:
        return writer.compute("aten.__not__", BOOL, writer.compute("aten.eq.float", BOOL, *operands))
    if function is math.floor:
        negated = writer.compute("aten.neg.float", FLOAT, *operands)
        return writer.compute("aten.neg.int", INT, writer.compute("aten.ceil.float", INT, negated))
    return writer.compute(f"{_NAMES[function]}.float", type, *operands)
