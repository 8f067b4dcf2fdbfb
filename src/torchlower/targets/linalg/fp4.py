"""4-bit floats, which are read with MLIR's own type for them."""

from torchlower.ir import Node
from torchlower.ir.composites import is_composite
from torchlower.targets.linalg.function import Body, FunctionWriter, Position, Tensor
from torchlower.targets.writer import SSA


def is_conversion(node: Node) -> bool:
    return is_composite(node, "from_fp4") and not node["kept"]


def write(w: FunctionWriter, node: Node, nibbles: Tensor) -> list[SSA]:
    def element(body: Body, at: Position) -> list[SSA]:
        bits = body.cast("arith.trunci", body.read(nibbles, at), "i4")
        return [body.cast("arith.extf", body.cast("arith.bitcast", bits, "f4E2M1FN"), "f32")]

    return w.tabulate([node.result.type], element)
