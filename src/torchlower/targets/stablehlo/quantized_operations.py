"""The text of operations on quantized types. Any other operation sees the integers, through a `bitcast_convert`."""

from collections.abc import Collection, Sequence

from torchlower.ir import Graph, Node, Value
from torchlower.targets.stablehlo.operations import Operands, OperationWriter
from torchlower.targets.stablehlo.quantized import Uniform, typed_operands
from torchlower.targets.writer import SSA, tensor_type


class QuantizedWriter(OperationWriter):
    def __init__(self, full_precision: Collection[str]) -> None:
        super().__init__(full_precision)
        self._types: dict[SSA, Uniform] = {}
        self._stored: dict[Value, Uniform] = {}  # constants that are only ever read as one type

    def find_quantized_constants(self, graph: Graph) -> None:
        wanted: dict[Value, set[Uniform | None]] = {result: {None} for result in graph.results}
        for node in graph.nodes:
            for x, type in zip(node.operands, [*typed_operands(node), *[None] * len(node.operands)], strict=False):
                wanted.setdefault(x, set()).add(type)
        for x, (first, *others) in wanted.items():
            if first is not None and not others and x.produced_by("constant"):
                self._stored[x] = first

    def retyped(self, x: SSA, value: Value, type: Uniform | None = None) -> SSA:
        if self._types.get(x) == type:
            return x
        if (x, type) not in self.known:
            plain = self.retyped(x, value) if type else x
            text = type.of(value.type) if type else tensor_type(value.type)
            self.known[x, type] = self._as(type, self.call(text, "bitcast_convert", [plain]))
        return self.known[x, type]

    def _as(self, type: Uniform | None, x: SSA) -> SSA:
        self._types.update({x: type} if type else {})
        return x

    def translate(self, node: Node, operands: Operands) -> SSA | Sequence[SSA]:
        if takes := typed_operands(node):
            return self._write_typed(node, operands, takes)
        if node.op == "constant" and (stored := self._stored.get(node.result)):
            type, storage = stored.of(node.result.type), tensor_type(node.result.type)
            pieces = '"stablehlo.constant"() {value = ', node["value"], f" : {storage}}} : () -> {type}"
            return self._as(stored, self.assign(type, *pieces))
        if not self._types:
            return super().translate(node, operands)
        if node.op in ("transpose", "reshape") and (source := self._types.get(operands[0])):
            moves = source.axis is None and node.result.type.is_static and node.operands[0].type.is_static
            if moves:
                rest = f", dims = {list(node['permutation'])}" if node.op == "transpose" else ""
                return self._as(source, self.call(source.of(node.result.type), node.op, operands, rest))
        return super().translate(node, list(map(self.retyped, operands, node.operands)))

    def _write_typed(self, node: Node, operands: Operands, takes: Sequence[Uniform | None]) -> SSA | Sequence[SSA]:
        if len(operands) > len(takes):  # padding has to be masked, by the real sizes that follow
            return self.write_graph(node["body"], list(map(self.retyped, operands, node.operands)))
        operands, gives = list(map(self.retyped, operands, node.operands, takes)), node["attributes"]["gives"]
        type = gives.of(node.result.type) if gives else tensor_type(node.result.type)
        if node["name"] != "quant.contract":
            return self._as(gives, self.call(type, f"uniform_{node['name'].removeprefix('quant.')}", operands))
        contraction = node["body"].results[0].node
        return self._as(gives, getattr(self, f"_write_{contraction.op}")(contraction, operands, type))
