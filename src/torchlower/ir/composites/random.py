"""Random bits from the counter-based generator Threefry-2x32."""

from typing import Any, TypeVar

from torchlower.ir import DType, Size, Value, ops
from torchlower.ir.composites.definition import composite

Word = TypeVar("Word", bound=Any)  # anything with the operators of a u32

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def threefry(key: tuple[Word, Word], a: Word, b: Word) -> tuple[Word, Word]:
    keys = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    a, b = a + keys[0], b + keys[1]
    for block in range(5):
        for rotation in _ROTATIONS[block % 2]:
            a = a + b
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        a, b = a + keys[(block + 1) % 3], b + keys[(block + 2) % 3] + (block + 1)
    return a, b


@composite
def random_bits(key: Value, *, count: Size, draw: int) -> tuple[Value, Value]:
    """Two independent vectors of u32. `draw` tells apart the uses of one key."""
    words = ops.bitcast(key, DType.U32)
    return threefry((words[0], words[1]), ops.arange(count, DType.U32), ops.full((count,), draw, DType.U32))
