"""The first elements in sorted order."""

from torchlower.ir import Size, Value, ops
from torchlower.ir.composites.definition import composite


@composite
def top_k(x: Value, *, k: Size, axis: int, largest: bool) -> list[Value]:
    """The values, and their positions."""
    return [ops.narrow(part, axis, 0, k) for part in ops.sort_with_positions(x, axis, largest)]
