"""Writes `torch.bind_symbolic_shape`, which says how a tensor's dynamic sizes follow from the arguments'."""

from collections.abc import Sequence

from torchlower.frontends.torch_dialect.vocabulary import INT
from torchlower.ir import Size, sizes
from torchlower.ir.sizes import UNBOUNDED, Max, Min, SizeSymbol
from torchlower.targets.text import quote
from torchlower.targets.writer import SSA, Writer, listed

_AFFINE = {"add": "+", "mul": "*", "floor_div": "floordiv"}
_LARGEST = 2**63 - 1


class ShapeBindings:
    def __init__(self, writer: Writer, symbols: Sequence[SizeSymbol]) -> None:
        self._writer = writer
        self._bound: set[SSA] = set()
        self._symbols = {}
        for symbol in symbols:
            limits = f"min_val = {symbol.lower}, max_val = {_LARGEST if symbol.upper == UNBOUNDED else symbol.upper}"
            self._symbols[symbol] = writer.assign(INT, f"torch.symbolic_int {quote(symbol.name)} {{{limits}}} : {INT}")

    def bind(self, tensor: SSA, shape: Sequence[Size | None]) -> None:
        """Does nothing for a static shape, or for one that an affine map cannot express."""
        affine = [size for size in shape if isinstance(size, int) or (size is not None and not size.has(Max, Min))]
        involved = sizes.symbols_in(*affine)
        if tensor in self._bound or len(affine) < len(shape) or not involved or not involved <= self._symbols.keys():
            return
        self._bound.add(tensor)
        names = {symbol: f"s{i}" for i, symbol in enumerate(s for s in self._symbols if s in involved)}
        results = [
            sizes.compute(size, lambda leaf: names.get(leaf, str(leaf)), lambda op, a, b: f"({a} {_AFFINE[op]} {b})")
            for size in affine
        ]
        operands = listed(self._symbols[symbol] for symbol in names)
        mapping = f"affine_map<()[{listed(names.values())}] -> ({listed(results)})>"
        self._writer.statement(f"torch.bind_symbolic_shape {tensor}, [{operands}], {mapping} : {tensor.type}")
