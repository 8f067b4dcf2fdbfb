"""`module.operation`: the ways in which MLIR's Python bindings print and serialize a module."""

import io
import sys
from typing import IO, Any

from torchlower.errors import LoweringError, needs_extra
from torchlower.targets.target import get_target
from torchlower.targets.text import Text

# Later versions record that of the builtin dialect, and builds of MLIR older than IREE's then refuse the file.
_UNIVERSAL_BYTECODE = 0


class Operation:
    """It prints the text with no build of MLIR. All else, such as `walk`, is that of the bindings' own operation."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __str__(self) -> str:
        return str(self._module)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_module":
            raise AttributeError(name)
        return getattr(self._module._operations().operation, name)

    def get_asm(
        self,
        binary: bool = False,
        large_elements_limit: int | None = None,
        large_resource_limit: int | None = None,
        enable_debug_info: bool = False,
        **flags: bool,
    ) -> Any:
        """Any other of MLIR's printing flags, such as `print_generic_op_form`, needs an engine's build of MLIR."""
        text = self._module.record.text
        # Text that was loaded from a file, or printed by MLIR, does not know where its constants and locations are.
        is_opaque = len(text.pieces) == 1 and (
            enable_debug_info or {large_elements_limit, large_resource_limit} != {None}
        )
        if any(flags.values()) or is_opaque:
            limits = {"large_elements_limit": large_elements_limit, "large_resource_limit": large_resource_limit}
            return self._copy().get_asm(binary=binary, enable_debug_info=enable_debug_info, **limits, **flags)
        printed = "".join(text.chunks(large_elements_limit, enable_debug_info))
        return printed.encode() if binary else printed

    def print(
        self,
        large_elements_limit: int | None = None,
        large_resource_limit: int | None = None,
        enable_debug_info: bool = False,
        *,
        file: IO[Any] | None = None,
        binary: bool = False,
        **flags: bool,
    ) -> None:
        text = self.get_asm(binary, large_elements_limit, large_resource_limit, enable_debug_info, **flags)
        (file or (sys.stdout.buffer if binary else sys.stdout)).write(text)

    def verify(self) -> bool:
        """Raises a `LoweringError` unless MLIR accepts the module."""
        return bool(self._copy().verify())

    def write_bytecode(self, file: IO[bytes] | str, desired_version: int | None = None) -> None:
        if desired_version is None and not get_target(self._module.target).in_jaxlib:
            desired_version = _UNIVERSAL_BYTECODE
        buffer = io.BytesIO()
        self._copy().write_bytecode(buffer, desired_version)
        if isinstance(file, str):
            with open(file, "wb") as opened:
                opened.write(buffer.getvalue())
        else:
            file.write(buffer.getvalue())

    def _copy(self) -> Any:
        return self._module.to_mlir().operation


def portable_artifact(text: Text, version: str | None) -> bytes:
    with needs_extra("xla", "writing a portable artifact"):
        from jax.extend.mlir import serialize_portable_artifact
        from jax.extend.mlir.dialects import stablehlo
    oldest, newest = stablehlo.get_minimum_version(), stablehlo.get_current_version()
    if version is None:
        version = stablehlo.get_version_from_compatibility_requirement(
            stablehlo.StablehloCompatibilityRequirement.WEEK_12
        )
    if not _numbers(oldest) <= _numbers(version) <= _numbers(newest):
        raise LoweringError(f"the StableHLO version must be from {oldest} to {newest}, not {version!r}", "options")
    try:
        return serialize_portable_artifact(str(text), version)
    except RuntimeError as error:
        raise LoweringError(f"StableHLO {version} cannot express the module: {str(error)[:1000]}", "target") from error


def _numbers(version: str) -> tuple[int, ...]:
    parts = str(version).split(".")
    return tuple(map(int, parts)) if len(parts) == 3 and all(part.isdecimal() for part in parts) else ()
