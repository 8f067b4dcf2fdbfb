"""Drives the reference model's two programs."""

import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import tosa_tools

from torchlower.errors import ArgumentError, LoweringError
from torchlower.ir import TensorType
from torchlower.targets.attributes import unquote
from torchlower.tensors import to_array, to_tensor

LEVELS = {"none": "NONE", "8k": "EIGHTK"}
_STRING = r'"[^"]*"'  # our text escapes a quote as \22


def _run_tool(name: str, *arguments: str, folder: Path) -> str | None:
    """What the tool printed, if it failed."""
    tool = next(path for root in tosa_tools.__path__ if (path := Path(root, "bin", name)).exists())
    run = subprocess.run([tool, *arguments], cwd=folder, capture_output=True, text=True, errors="replace")
    lines = [line[:500] for line in (run.stderr + run.stdout).splitlines()]
    return "\n".join(lines[:12]) or f"{name} ended with status {run.returncode}" if run.returncode else None


def with_only(text: str, entry: str) -> str:
    """The module with one of its functions, named `main`: the model runs nothing else."""
    headers = list(re.finditer(rf"func\.func @({_STRING}|[\w$.]+)\(", text))
    ends = [header.start() for header in headers[1:]] + [text.rindex("}")]
    for header, end in zip(headers, ends, strict=False):
        if (unquote(header[1]) if header[1][0] == '"' else header[1]) == entry:
            if len(headers) == 1 and entry == "main":
                return text
            return f"{text[: headers[0].start()]}func.func @main({text[header.end() : end]}}}\n"
    raise LoweringError(f"the module has no function named {entry!r}", "engine")


class Executable:
    def __init__(self, text: str, level: str, results: Sequence[TensorType]) -> None:
        self._level, self._results = level, results
        checks = re.findall(rf"torchlower\.check = ({_STRING}), torchlower\.code = (\d+)", text)
        self._messages = {code: unquote(message) for message, code in checks}
        self._directory = tempfile.TemporaryDirectory(prefix="torchlower-tosa-")
        self._folder = Path(self._directory.name)
        self._serialize(text)

    def _serialize(self, text: str) -> None:
        stated = re.search(r"torchlower\.tosa_extensions = \[([^]]*)\]", text)
        extensions = ",".join(re.findall(r"\w+", stated[1])) if stated else ""
        target = f"specification_version=1.0 profiles=pro_int,pro_fp level={self._level}"
        source = self._folder / "module.mlir"
        source.write_text(text, encoding="utf-8")
        failure = _run_tool(
            "tosa-opt",
            source.name,
            f"--tosa-attach-target={target}" + (f" extensions={extensions}" if extensions else ""),
            "--tosa-validate=strict-op-spec-alignment validate-function-signature",
            "--tosa-serialize=tosa-flatbuffer-filename=module.tosa",
            "--mlir-print-op-on-diagnostic=false",
            "--mlir-elide-elementsattrs-if-larger=1",
            "-o=module.mlir.out",
            folder=self._folder,
        )
        source.unlink()
        if failure:
            raise LoweringError(f"the module is not valid TOSA 1.0 at level {self._level}:\n{failure}", "engine")

    def __call__(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arrays = list(map(to_array, arguments))
        inputs = [f"TosaInput_{at}" for at in range(len(arrays))]
        outputs = [f"TosaOutput_{at}" for at in range(len(self._results))]
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            folder = Path(name)
            for tensor, array in zip(inputs, arrays, strict=True):
                np.save(folder / f"{tensor}.npy", array)
            description = {
                "tosa_file": "../module.tosa",
                "ifm_name": inputs,
                "ifm_file": [f"{tensor}.npy" for tensor in inputs],
                "ofm_name": outputs,
                "ofm_file": [f"{tensor}.npy" for tensor in outputs],
            }
            (folder / "desc.json").write_text(json.dumps(description))
            options = ["--test_desc=./desc.json", f"--tosa_level={LEVELS[self._level]}", "--terminate_early"]
            if failure := _run_tool("tosa_reference_model", *options, folder=folder):
                raise self._explained(failure)
            results = zip(outputs, self._results, strict=True)
            return [to_tensor(_read(folder / f"{tensor}.npy", type)) for tensor, type in results]

    def _explained(self, failure: str) -> Exception:
        for number in re.findall(r"\d+", failure):
            if number in self._messages:
                return ArgumentError(self._messages[number])
        if "overflow" in failure:
            return ArgumentError(f"an integer does not fit in the 32 bits that TOSA has:\n{failure}")
        return RuntimeError(f"the TOSA reference model failed:\n{failure}")


def _read(path: Path, type: TensorType) -> np.ndarray:
    """The model names and widens element types in its own way, so only the header's length is trusted."""
    data = path.read_bytes()
    elements = data[10 + int.from_bytes(data[8:10], "little") :]
    stored = np.dtype(f"i{len(elements) // type.numel}") if type.dtype.is_integer else type.dtype.numpy
    return np.frombuffer(elements, stored).astype(type.dtype.numpy).reshape(type.shape)
