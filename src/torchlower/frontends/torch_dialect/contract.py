"""What the targets `raw` and `torch` decompose."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from torchlower.frontends.pytorch.capture.decompose import Policy, core_decompositions
from torchlower.frontends.pytorch.capture.graphs import walk
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.frontends.pytorch.capture.recorder import outside_tracing
from torchlower.frontends.pytorch.rules import registry
from torchlower.frontends.torch_dialect import attention
from torchlower.frontends.torch_dialect.decompositions import DECOMPOSITIONS, NORMALIZATIONS, ON_BOOLS, aten
from torchlower.frontends.torch_dialect.spellings import SPELLINGS
from torchlower.frontends.torch_dialect.vocabulary import operator_name, registered_operators

Table = Mapping[Any, Callable[..., Any]]

# The operators that the dialect's back ends convert directly; a name without an overload stands for all of them.
_CORE_NAMES = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil clamp cos cosh div eq erf exp expm1 floor fmod ge gelu gelu_backward gt isinf
    le log log10 log1p log2 logical_and logical_not logical_or logical_xor lt maximum minimum mul ne neg pow reciprocal
    relu remainder round.default rsqrt sigmoid sin sinh sqrt sub tan tanh threshold_backward where.self imag real
    cat constant_pad_nd diagonal flip permute slice slice_scatter squeeze.dim transpose tril triu unfold unsqueeze
    view.dtype view_as_complex view_as_real
    bmm mm avg_pool2d avg_pool3d max_pool2d_with_indices_backward
    cumprod cumsum max.default max.dim min.default min.dim prod sort sum topk
    embedding gather index_select scatter.src scatter_add scatter_reduce nonzero
    rand randn randint bernoulli.default uniform
"""
_CORE = frozenset(f"aten.{name}" for name in _CORE_NAMES.split())
_ABOUT_NUMBERS = (aten.sym_size.int, aten.sym_numel.default, aten.item.default, aten._local_scalar_dense.default)


@functools.cache
def default_table() -> Table:
    """PyTorch's decompositions to its core operators, with ours for attention."""
    table = core_decompositions()
    table[aten._scaled_dot_product_flash_attention_for_cpu.default] = attention.flash_attention
    table[aten.scaled_dot_product_attention.default] = attention.attention
    return table


def with_own_constants(program: Program) -> Program:
    """Copies the tensors in a graph that is ours, so that a module does not follow later changes to the model."""
    copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    with outside_tracing():
        for node in walk(program.graph):
            if isinstance(held := node.meta.get("attribute"), torch.Tensor):
                if id(held) not in copies:
                    copies[id(held)] = held, held.detach().clone()
                node.meta["attribute"] = copies[id(held)][1]
    return program


def _decomposed(program: Program, policy: Policy) -> Program:
    """What cannot be decomposed is still valid in the dialect."""
    program = program.decomposed(policy)
    for node in walk(program.graph):
        node.meta.pop("refusal", None)
    return program


def to_raw(program: Program, defaults: Table, own: Table, keep: frozenset[OpOverload]) -> Program:
    """An entry of `defaults` is passed over where it fails, as it may for dynamic sizes; one of the user's is not."""
    return _decomposed(program, Policy(lambda node: node.target not in defaults, own, keep, fallbacks=defaults))


def to_contract(program: Program, keep: frozenset[OpOverload]) -> Program:
    fallbacks = {**_primitives(), **registry.DECOMPOSITIONS, **DECOMPOSITIONS, **ON_BOOLS}
    return _decomposed(program, Policy(_is_in_contract, NORMALIZATIONS, keep, fallbacks=fallbacks))


def _is_in_contract(node: fx.Node) -> bool:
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


@functools.cache
def _primitives() -> Table:
    """For each of the `prims` that leak out of PyTorch's decompositions, the ATen code that runs it."""
    packets = [getattr(torch.ops.prims, name) for name in torch.ops.prims]
    primitives = [packet.default for packet in packets if "default" in packet.overloads()]
    return {each: each.impl_aten for each in primitives if hasattr(each, "impl_aten")}
