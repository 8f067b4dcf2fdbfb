"""Sparse weights. They are constants, and a product with one visits only the elements that it stores."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from torchlower.errors import UnsupportedError
from torchlower.frontends.pytorch.capture.recorder import untraced

_PRODUCTS = {"mm", "_sparse_mm", "spmm", "dsmm", "mv", "matmul", "__matmul__"}
_SUMS = {"add", "sub", "add_", "sub_", "__add__", "__radd__", "__sub__", "__rsub__", "__iadd__", "__isub__"}


def is_sparse(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    with torch._C.DisableTorchFunction():
        return value.layout not in (torch.strided, torch.jagged) and not is_fake(value)


def _times_matrix(x: torch.Tensor, matrix: torch.Tensor, transposed: bool = False) -> torch.Tensor:
    """`x @ matrix`, or `x @ matrix.T`."""
    with untraced():
        stored = matrix.detach().to_sparse_coo().coalesce()
        if (stored.ndim, stored.sparse_dim()) != (2, 2):
            raise UnsupportedError("a product takes a sparse tensor only if it is a matrix of single numbers")
        step = -1 if transposed else 1
        (sources, targets), (inner, outer) = [row.clone() for row in stored.indices()][::step], stored.shape[::step]
        values = stored.values().clone()
    torch._check(x.shape[-1] == inner, lambda: "the shapes of a product with a sparse matrix do not agree")
    return x.new_zeros(*x.shape[:-1], outer).index_add(-1, targets, x.index_select(-1, sources) * values)


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if is_sparse(b):
        return _times_matrix(a, b)
    return _times_matrix(b, a, True) if b.ndim == 1 else _times_matrix(b.mT, a, True).mT.contiguous()


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    product = _times_matrix(input, weight, True) if is_sparse(weight) else _product(input, weight.T)
    return product if bias is None else product + bias


def _added_product(start: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    return _product(a, b) * alpha + (start * beta if beta else 0)


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    if not any(map(is_sparse, tensors)):
        return NotImplemented
    name = getattr(function, "__name__", "").partition(".")[0]
    writes = is_sparse(tensors[0]) and (name.startswith(("__i", "__set")) or (name[-1] == "_" and name[-2] != "_"))
    if all(map(is_sparse, tensors)) and not writes:
        with untraced():
            return function(*args, **kwargs)
    if name in _PRODUCTS and len(args) == 2 and not kwargs:
        return _product(*args)
    if name == "__rmatmul__":
        return _product(*reversed(args))
    if name == "linear":
        return _linear(*args, **kwargs)
    if name in ("addmm", "addmv", "_sparse_addmm") and not is_sparse(args[0]):
        return _added_product(*args, **kwargs)
    if name in _SUMS and not writes:
        with untraced():
            args = [x.to_dense() if is_sparse(x) else x for x in args]
        return function(*args, **kwargs)
    raise UnsupportedError(f"'{name}' cannot take a sparse weight; products and sums can, or use to_dense()")
