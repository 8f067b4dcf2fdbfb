"""Shows a back end the 8-bit floats that a product multiplies, which the rules widen for engines that lack them."""

from torchlower.ir import DType, Graph, Node, Value
from torchlower.passes.rewrite import Replacement, copy_node, rewrite

_MULTIPLIED = (DType.F8E4M3, DType.F8E5M2, DType.F8E4M3FNUZ, DType.F8E5M2FNUZ)


def narrow_products(graph: Graph) -> Graph:
    def rule(node: Node, operands: list[Value]) -> Replacement:
        if node.op != "dot_general" or node["dtype"] is not DType.F32:
            return None
        dtypes = {_source_type(x) for x in operands}
        return copy_node(node, list(map(_narrow, operands))) if len(dtypes) == 1 and dtypes <= {*_MULTIPLIED} else None

    has_narrow = any(x.dtype in _MULTIPLIED for node in graph.walk() for x in node.operands)
    return rewrite(graph, rule) if has_narrow else graph


def _source_type(x: Value) -> DType:
    x = x.before_views()
    widening = x.produced_by("convert") if x.dtype is DType.F32 else None
    return widening.operands[0].dtype if widening else x.dtype


def _narrow(x: Value) -> Value:
    assert x.node is not None
    source, *others = x.node.operands
    return source if x.node.op == "convert" else copy_node(x.node, [_narrow(source), *others])[0]
