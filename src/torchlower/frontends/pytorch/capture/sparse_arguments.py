"""Sparse arguments and results. The graph computes on their dense values, and the function's type says the rest."""

from typing import Any

import torch
from torch import fx

from torchlower.errors import LoweringError, Problem
from torchlower.frontends.pytorch.capture.graphs import aten, walk
from torchlower.frontends.pytorch.capture.locations import locate

_CONVERSIONS = ("to_sparse", "to_dense", "coalesce")
_ON_DENSE = {aten._sparse_mm.default: aten.mm.default, aten._sparse_addmm.default: aten.addmm.default}
# These would see which elements are stored.
_ABOUT_STORAGE = ("indices", "values", "nnz", "sparse", "coalesced", "dense_dim")


def is_sparse_example(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout not in (torch.strided, torch.jagged)


def encoding_of(tensor: torch.Tensor) -> str:
    """The attribute of MLIR's `sparse_tensor` dialect that describes the same storage."""
    first = tensor.ndim - tensor.sparse_dim() - tensor.dense_dim()
    axes = [f"d{axis}" for axis in range(tensor.ndim)]
    stored = axes[first : first + tensor.sparse_dim()]
    if tensor.layout is torch.sparse_coo:
        kinds = ["compressed(nonunique)", *["singleton(nonunique, soa)"] * (len(stored) - 2), "singleton(soa)"]
        levels, bits = list(zip(stored, kinds if len(stored) > 1 else ["compressed"], strict=False)), 64
    else:
        by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
        bits = (tensor.col_indices() if by_rows else tensor.row_indices()).dtype.itemsize * 8
        is_blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
        blocks = list(zip(stored, tensor.values().shape[first + 1 : first + 3], strict=True)) if is_blocked else []
        outer = [f"{axis} floordiv {size}" for axis, size in blocks] or stored
        levels = list(zip(outer if by_rows else outer[::-1], ("dense", "compressed"), strict=True))
        levels += [(f"{axis} mod {size}", "dense") for axis, size in blocks]
    levels = [*((axis, "batch") for axis in axes[:first]), *levels]
    levels += [(axis, "dense") for axis in axes[first + len(stored) :]]
    mapping = f"({', '.join(axes)}) -> ({', '.join(f'{axis} : {kind}' for axis, kind in levels)})"
    return f"#sparse_tensor.encoding<{{ map = {mapping}, posWidth = {bits}, crdWidth = {bits} }}>"


def make_dense(graph: fx.Graph) -> None:
    """Gives every node a dense example, and notes in its `meta` the "encoding" of one that had a sparse example."""
    for node in walk(graph):
        example = node.meta.get("val")
        takes_sparse = any("encoding" in source.meta for source in node.all_input_nodes)
        if is_sparse_example(example) and hasattr(example, "fake_mode"):
            node.meta["encoding"] = encoding_of(example)
            with example.fake_mode:
                node.meta["val"] = torch.empty(example.shape, dtype=example.dtype, device=example.device)
        if node.op == "call_function" and (takes_sparse or "encoding" in node.meta):
            _on_dense(node)


def _on_dense(node: fx.Node) -> None:
    name = getattr(node.target, "__name__", "").lstrip("_")
    written = getattr(getattr(node.target, "_schema", None), "is_mutable", False) and "encoding" in node.args[0].meta
    if name.startswith(_CONVERSIONS):
        node.target, node.args, node.kwargs = aten._to_copy.default, node.args[:1], {"dtype": node.meta["val"].dtype}
    elif node.target in _ON_DENSE:
        node.target = _ON_DENSE[node.target]
    elif node.target is aten._assert_tensor_metadata.default:
        node.args, node.kwargs = node.args[:1], {}
    elif written or any(word in name for word in _ABOUT_STORAGE):
        reason = "it depends on which elements a sparse tensor stores, and the program sees only their values"
        raise LoweringError([Problem(reason, locate(node))], "capture")
    else:
        node.kwargs = {key: value for key, value in node.kwargs.items() if key != "layout"}
