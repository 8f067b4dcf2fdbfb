"""Quantized programs: the composites that mark them, and the rewrites that every target shares."""

from torchlower.ir import Graph
from torchlower.passes.quantized.contractions import integer_contractions
from torchlower.passes.quantized.packing import pack_nibbles


def lower_quantized(graph: Graph) -> Graph:
    """Makes contractions of quantized operands integer ones, and stores 4-bit weights two to a byte."""
    return pack_nibbles(integer_contractions(graph))
