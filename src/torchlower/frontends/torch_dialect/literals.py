"""Reads the elements of a parsed module's constants."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchlower.errors import UnsupportedError
from torchlower.ir import DType
from torchlower.tensors import ir_dtype, to_tensor

_ALIGNMENT_BYTES = 4  # a resource starts with its alignment
_BLOB = re.compile(r'^\s+(\S.*?): "0x([0-9A-F]*)",?$', re.MULTILINE)
_ELEMENT = re.compile(r"[^\[\](), ]+")


class Literals:
    """MLIR's bindings hand out the memory of only some attributes. For the others, they print it."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._tensors: dict[Any, torch.Tensor] = {}

    @functools.cached_property
    def _resources(self) -> dict[str, str]:
        text = self._module.operation.get_asm()
        return dict(_BLOB.findall(text, max(text.rfind("\n{-#\n"), 0)))

    def tensor(self, literal: Any, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if literal.result not in self._tensors:
            elements = self._elements(literal, ir_dtype(dtype))
            if elements.size not in (1, np.prod(shape)):
                raise UnsupportedError(f"the constant holds {elements.size} elements, but its shape is {shape}")
            array = np.full(shape, elements[0]) if elements.size == 1 else elements.reshape(shape)
            self._tensors[literal.result] = to_tensor(array)
        return self._tensors[literal.result]

    def _elements(self, literal: Any, dtype: DType) -> np.ndarray:
        try:
            return np.array(memoryview(literal.attributes["value"]), dtype.numpy).reshape(-1)
        except (TypeError, BufferError, ValueError):
            printed = literal.get_asm(use_local_scope=True, assume_verified=True).partition("(")[2]
        kind, _, body = printed.rpartition("> : tensor<")[0].partition("<")
        if kind == "dense_resource":
            if body not in self._resources:
                raise UnsupportedError("the constant's values were left out when the module was printed")
            return np.frombuffer(bytes.fromhex(self._resources[body])[_ALIGNMENT_BYTES:], dtype.numpy)
        if kind != "dense":
            raise UnsupportedError(f"a {kind} constant is not supported")
        if body.startswith('"0x'):
            return np.frombuffer(bytes.fromhex(body[3:-1]), dtype.numpy)
        part = dtype.real if dtype.is_complex else dtype
        return np.array([_number(text, part) for text in _ELEMENT.findall(body)], part.numpy).view(dtype.numpy)


def _number(text: str, dtype: DType) -> Any:
    if text.startswith("0x"):  # the bits of a float
        return np.array(int(text, 16), f"u{dtype.bits // 8}").view(dtype.numpy)[()]
    return float(text) if dtype.is_float else text == "true" if dtype.is_bool else int(text)
