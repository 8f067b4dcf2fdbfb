"""Regenerates src/torchlower/torch_dialect/operators.txt. Run it when PyTorch, torch-mlir or IREE changes version.

An operator is listed if a call with the operands and results of PyTorch's schema is accepted by both torch-mlir's and
IREE's build of the dialect.
"""

import re
from importlib import metadata
from pathlib import Path

import torch
from iree.compiler import ir as iree_ir
from torch_mlir import ir as torch_mlir_ir
from torch_mlir.dialects import torch as dialect

from torchlower.frontends.torch_dialect import vocabulary

LIST = Path(vocabulary.__file__).with_name("operators.txt")

# Verifiers check ranks and sizes against each other where they are known, so they are left open.
TENSOR = "!torch.vtensor<*,f32>"
# The probe's element type does not suit every operator, which says nothing about its operands and results.
ABOUT_ELEMENTS = re.compile(r"' op .*(dtype|element type)")


def probe_type(schema_type: str) -> str:
    kind = vocabulary.required(schema_type)
    special = {"Tensor": TENSOR, "number": vocabulary.INT, "Generator": vocabulary.NONE}
    return special.get(kind) or f"!torch.{vocabulary.dialect_type(kind)}"


def probe(name: str, schema: torch.FunctionSchema) -> str:
    types = [probe_type(str(argument.type)) for argument in schema.arguments]
    results = [probe_type(str(result.type)) for result in schema.returns]
    arguments = ", ".join(f"%a{i}: {type}" for i, type in enumerate(types))
    call = f"torch.{name} {', '.join(f'%a{i}' for i in range(len(types)))} : {', '.join(types)}"
    call = f"%r:{len(results)} = {call} -> {', '.join(results)}" if results else call
    return f"func.func @probe({arguments}) {{\n{call}\nreturn\n}}"


def accepts(ir, context, text: str) -> bool:
    try:
        ir.Module.parse(text, context)
    except ir.MLIRError as error:
        return bool(ABOUT_ELEMENTS.search(error.error_diagnostics[0].message))
    return True


def registered() -> list[str]:
    builds = [(torch_mlir_ir, torch_mlir_ir.Context()), (iree_ir, iree_ir.Context())]
    dialect.register_dialect(builds[0][1])
    # Importing this defines the quantized_decomposed operators.
    import torch.ao.quantization.fx._decomposed

    known = {getattr(item, "OPERATION_NAME", None) for item in vars(dialect).values()}
    found = []
    for schema in torch._C._jit_get_all_schemas():
        name = ".".join(filter(None, [schema.name.replace("::", "."), schema.overload_name]))
        candidate = f"torch.{name}" in known and not schema.is_mutable
        if candidate and all(accepts(*build, probe(name, schema)) for build in builds):
            found.append(name)
    return sorted(set(found))


if __name__ == "__main__":
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "torch-mlir", "iree-base-compiler"))
    LIST.write_text("\n".join([f"# Made by scripts/update_torch_operators.py with {versions}.", *registered(), ""]))
