"""When a result agrees with eager's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchlower.diagnostics.conformance.cases import Case

Tensors = Sequence[torch.Tensor]

TOLERANCES = {torch.float64: 1e-7, torch.complex128: 1e-7, torch.float16: 1e-2, torch.bfloat16: 5e-2}
DEFAULT_TOLERANCE = 1e-3
# In float64, eager's values of these are up to 3e-6 from the true ones. The tests hold ours to mpmath's.
_INEXACT_IN_EAGER = ("special.airy_ai", "special.bessel_")


def tolerance_of(entry: str, dtype: torch.dtype) -> float:
    return DEFAULT_TOLERANCE if entry.startswith(_INEXACT_IN_EAGER) else TOLERANCES.get(dtype, DEFAULT_TOLERANCE)


def _top_k(case: Case, outputs: Tensors) -> Tensors:
    values, positions = outputs
    dim = case.sample.args[1] if len(case.sample.args) > 1 else -1
    return [values.sort(dim).values, case.sample.input.gather(dim, positions).sort(dim).values]


def _selected(dim_position: int) -> Callable[[Case, Tensors], Tensors]:
    def determined(case: Case, outputs: Tensors) -> Tensors:
        x, args = case.sample.input, case.sample.args
        if len(outputs) == 1 or x.ndim == 0:
            return outputs
        dim = case.sample.kwargs.get("dim", args[dim_position] if len(args) > dim_position else -1)
        positions = outputs[1] if outputs[1].ndim == x.ndim else outputs[1].unsqueeze(dim)
        return [outputs[0], x.gather(dim, positions).reshape(outputs[1].shape)]

    return determined


def _singular_vectors(case: Case, outputs: Tensors) -> Tensors:
    if len(outputs) == 1 or not case.sample.kwargs.get("compute_uv", True):
        return outputs
    u, s, vh = outputs
    vh, count = vh.mH if case.entry.name == "svd" else vh, s.shape[-1]
    return [s, (u[..., :count] * s[..., None, :]) @ vh[..., :count, :], u.mH @ u, vh @ vh.mH]


def _eigenvectors(_: Case, outputs: Tensors) -> Tensors:
    values, vectors = outputs
    return [values, (vectors * values[..., None, :]) @ vectors.mH, vectors.mH @ vectors]


def in_fixed_order(case: Case, outputs: Any) -> Any:
    """Sorts a general matrix's eigenvalues along a slanted line, on which neither conjugates nor real numbers tie."""
    if case.entry.name not in ("linalg.eig", "linalg.eigvals"):
        return outputs
    values = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
    order = (values.real + 0.37 * values.imag).argsort(-1)
    if values is outputs:
        return values.gather(-1, order)
    return values.gather(-1, order), outputs[1].gather(-1, order[..., None, :].expand_as(outputs[1]))


def _general_eigenvectors(case: Case, outputs: Tensors) -> Tensors:
    values, vectors = in_fixed_order(case, outputs)
    residual = case.sample.input.to(vectors.dtype) @ vectors - vectors * values[..., None, :]
    return [values, 1 + residual.abs(), torch.linalg.vector_norm(vectors, dim=-2)]


# PyTorch leaves part of these results open: which of equal elements is named, or a vector's sign.
# Each function gives the part that is determined.
DETERMINED_PART: dict[str, Callable[[Case, Tensors], Tensors]] = {
    "topk": _top_k,
    "kthvalue": _selected(1),
    "mode": _selected(0),
    "svd": _singular_vectors,
    "linalg.svd": _singular_vectors,
    "linalg.eigh": _eigenvectors,
    "linalg.eig": _general_eigenvectors,
    "linalg.eigvals": lambda case, outputs: [in_fixed_order(case, outputs[0])],
}


def difference(
    ours: Tensors, theirs: Tensors, tolerance: float, *, values: bool = True, floor: float = 0.1
) -> str | None:
    if len(ours) != len(theirs):
        return f"{len(ours)} results in place of {len(theirs)}"
    for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"result {position} is {a.dtype}{list(a.shape)} in place of {b.dtype}{list(b.shape)}"
        a, b = a.detach(), b.detach()
        if values and (wrong := ~_close(a, b, tolerance, floor)).any():
            count = f"{int(wrong.sum())} of {b.numel()}"
            return f"result {position} has {a[wrong][0].item()} in place of {b[wrong][0].item()} ({count} differ)"
    return None


def _close(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float, share: float) -> torch.Tensor:
    """Each element is held to its own size, or to a share of the median size if it has cancelled to less."""
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return ours == theirs
    tolerance = max(tolerance, TOLERANCES.get(theirs.dtype, DEFAULT_TOLERANCE))
    wide = torch.complex128 if theirs.is_complex() else torch.float64
    ours, theirs = ours.to(wide), theirs.to(wide)
    finite = theirs[theirs.isfinite()].abs()
    floor = share * max(float(finite.median()) if finite.numel() else 0.0, 0.1)
    return torch.isclose(ours, theirs, rtol=tolerance, atol=tolerance * floor, equal_nan=True)
