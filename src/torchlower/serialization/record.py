"""All that a module holds, and that a file of it must give back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from torchlower.ir import TensorType
from torchlower.options import CompileOptions
from torchlower.signature import Signature
from torchlower.targets.text import Text


@dataclass(frozen=True)
class Entry:
    """The types that a function has in the text, which a target may have narrowed or padded."""

    arguments: Sequence[TensorType]
    results: Sequence[TensorType]
    checks: str = ""  # a module whose `main` takes the same arguments, and gives 0 or the number of a failure
    failures: Sequence[str] = ()


@dataclass(frozen=True)
class ModuleRecord:
    """Each mapping is by function name."""

    text: Text
    options: CompileOptions  # those that the text was written with, its target among them
    signatures: Mapping[str, Signature]
    entries: Mapping[str, Entry]
    tensors: Mapping[str, Mapping[str, torch.Tensor]]  # weights and state, by slot name
