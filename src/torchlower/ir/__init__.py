"""The IR: tensor types with symbolic sizes, a few dozen primitives, and the means to build, check and run them."""

from typing import TYPE_CHECKING, Any

from torchlower.errors import needs_extra
from torchlower.ir import ops
from torchlower.ir.graph import Graph, Node, Value
from torchlower.ir.sizes import Shape, Size
from torchlower.ir.traits import Trait
from torchlower.ir.types import DType, TensorType

__all__ = ["DType", "Graph", "Node", "Shape", "Size", "TensorType", "Trait", "Value", "ops"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Scripts written for torch-mlir find MLIR's own classes here, such as `Context` and `Operation`."""
        if not name[0].isupper():
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        with needs_extra("iree", f"torchlower.ir.{name}"):
            from iree.compiler import ir
        return getattr(ir, name)
