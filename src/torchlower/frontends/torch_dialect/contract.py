"""The backend contract: the operators that the target `torch` leaves whole."""

import torch
from torch import fx

from torchlower.frontends.pytorch.rules.core_decompositions import ON_BOOLS
from torchlower.frontends.pytorch.rules.registry import aten
from torchlower.frontends.torch_dialect.spellings import SPELLINGS
from torchlower.frontends.torch_dialect.vocabulary import operator_name, registered_operators

# The operators that the dialect's back ends convert directly; a name without an overload stands for all of them.
_CORE_NAMES = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil clamp cos cosh div eq erf exp expm1 floor ge gelu gelu_backward gt isinf
    le log log10 log1p log2 logical_and logical_not logical_or logical_xor lt maximum minimum mul ne neg pow reciprocal
    relu remainder round.default rsqrt sigmoid sin sinh sqrt sub tan tanh threshold_backward where.self imag real
    cat constant_pad_nd diagonal flip permute slice slice_scatter squeeze.dim transpose tril triu unfold unsqueeze
    view.dtype view_as_complex view_as_real
    bmm mm avg_pool2d avg_pool3d max_pool2d_with_indices_backward
    cumprod cumsum max.default max.dim min.default min.dim prod sort.default sum
    embedding gather index_select scatter.src scatter_add scatter_reduce nonzero
    uniform
"""
_CORE = frozenset(f"aten.{name}" for name in _CORE_NAMES.split())
_ABOUT_NUMBERS = (aten.sym_size.int, aten.sym_numel.default, aten.item.default, aten._local_scalar_dense.default)


def is_in_contract(node: fx.Node) -> bool:
    target = node.target
    if target in SPELLINGS or target in _ABOUT_NUMBERS or node.meta.get("val") is None:
        return True
    if target in ON_BOOLS:
        values = [node.args[0].meta["val"] if isinstance(node.args[0], fx.Node) else None, node.meta["val"]]
        first = [value[0] if isinstance(value, tuple | list) else value for value in values]
        return not all(getattr(value, "dtype", None) is torch.bool for value in first)
    if target is aten.slice_scatter.default:
        return all(isinstance(size, int) for size in node.meta["val"].shape)
    is_core = str(target) in _CORE or str(target.overloadpacket) in _CORE
    # Back ends fuse quantization into its neighbours, so they want to see it.
    return (is_core or target.namespace == "quantized_decomposed") and operator_name(target) in registered_operators()
