"""The `sdy` annotations that XLA's partitioner reads."""

import itertools
from collections.abc import Sequence

from torchlower.ir import Value
from torchlower.options import MeshAxes, Split
from torchlower.targets.text import quote
from torchlower.targets.writer import listed

CONSTRAINT = "sdy.sharding_constraint"  # in the IR, a custom call of this name with the attribute `split`
_MESH = '@"torchlower.mesh"'


def mesh(axes: MeshAxes) -> str:
    return f"sdy.mesh {_MESH} = <[{listed(f'{quote(name)}={size}' for name, size in axes)}]>"


def layout(split: Split, rank: int) -> str:
    dimensions = ("{" + listed(map(quote, axes)) + "}" for axes in split or [()] * rank)
    return f"<{_MESH}, [{listed(dimensions)}]>"


def annotated(texts: Sequence[str], values: Sequence[Value], splits: Sequence[Split]) -> list[str]:
    entries = zip(texts, values, itertools.chain(splits, itertools.repeat(())), strict=False)
    return [f"{text} {{sdy.sharding = #sdy.sharding{layout(split, x.rank)}}}" for text, x, split in entries]
