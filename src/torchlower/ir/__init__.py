"""The IR: tensor types with symbolic sizes, a few dozen primitives, and the means to build, check and run them."""

from torchlower.ir import ops
from torchlower.ir.graph import Graph, Node, Value
from torchlower.ir.sizes import Shape, Size
from torchlower.ir.traits import Trait
from torchlower.ir.types import DType, TensorType

__all__ = ["DType", "Graph", "Node", "Shape", "Size", "TensorType", "Trait", "Value", "ops"]
