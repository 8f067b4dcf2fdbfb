"""The names of torch-mlir's `compiler_utils`."""

import enum

from torchlower.errors import LoweringError
from torchlower.options import canonical_target

__all__ = ["OutputType", "TorchMlirCompilerError"]

TorchMlirCompilerError = LoweringError


class OutputType(enum.Enum):
    TORCH = "torch"
    LINALG_ON_TENSORS = "linalg-on-tensors"
    TOSA = "tosa"
    STABLEHLO = "stablehlo"
    RAW = "raw"

    @staticmethod
    def get(spec: "str | OutputType") -> "OutputType":
        try:
            return OutputType(canonical_target(spec))
        except LoweringError:
            raise ValueError(f"output_type must be one of {', '.join(OutputType.__members__)}, not {spec!r}") from None
