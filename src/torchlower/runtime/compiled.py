"""The callable that stands in for the model."""

import copy
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from torchlower.engines import Executable
from torchlower.runtime.arguments import Symbols, as_tensor, bind_sizes, flatten_call
from torchlower.runtime.in_place import written_arguments
from torchlower.runtime.interrupts import Uninterrupted
from torchlower.runtime.resident import ResidentTensors
from torchlower.signature import Signature

CACHED_SIZES = 32  # executables kept for one function, on an engine that compiles for each set of sizes


class Source(Protocol):
    """Makes executables that take and give the signature's types."""

    per_size: bool

    def __call__(self, symbols: Symbols) -> Executable: ...


class CompiledFunction:
    """Called like the model that it was made from."""

    def __init__(self, signature: Signature, tensors: Mapping[str, torch.Tensor], source: Source) -> None:
        self.signature = signature
        self._source = source
        self._inputs = [slot for slot in signature.arguments if slot.kind == "input"]
        self._is_random = any(slot.kind == "key" for slot in signature.arguments)
        self._written = written_arguments(signature)
        self._updates = sum(slot.kind != "output" for slot in signature.results)
        self._sized = [position for position, slot in enumerate(self._inputs) if slot.size is not None]
        self._numbers = [position for position, slot in enumerate(signature.results) if slot.is_number]
        leaves = tuple(name for name, tree in signature.inputs.items() if tree.kind == "leaf")
        is_flat = len(leaves) == len(signature.inputs) and leaves == signature.positional[: len(leaves)]
        self._flat_arity = len(leaves) if is_flat else None
        self._resident = self._make_resident(tensors)
        self._compiling = threading.Lock()
        self._ready: dict[Any, Executable] = {}  # by the inputs' shapes, once those are checked
        self._executable = functools.lru_cache(CACHED_SIZES)(functools.partial(_compile, source))
        if not (source.per_size and signature.symbols):
            self._executable(())

    def _make_resident(self, tensors: Mapping[str, torch.Tensor]) -> ResidentTensors:
        slots = self.signature.arguments
        return ResidentTensors(slots, [tensors[s.name] for s in slots if s.kind in ("weight", "state")], self._written)

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> "CompiledFunction":
        """The same compiled code on other weights and state, by slot name."""
        other = copy.copy(self)
        other._resident = self._make_resident(tensors)
        return other

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_flat = len(args) == self._flat_arity and not kwargs
        results = self.run(args if is_flat else flatten_call(self.signature, args, kwargs))
        return self.signature.outputs.build(iter(results))

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """From one value for each input slot to one for each output slot."""
        tensors = list(map(as_tensor, self._inputs, inputs))
        executable = self._executable_for(tensors)
        if self._written or self._resident.locks:
            results = self._run_locked(executable, inputs, tensors, self._resident.locks)
        else:
            results = self._launch(
                executable, self._resident.arguments() + tensors if self._resident.tensors else tensors
            )
        for position in self._numbers:
            results[position] = results[position].item()
        return results[self._updates :]

    def _launch(self, executable: Executable, tensors: list[torch.Tensor]) -> list[Any]:
        if self._is_random:
            tensors.append(self._key())
        return executable(tensors)

    def _key(self) -> torch.Tensor:
        return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device="cpu")

    def _run_locked(
        self, executable: Executable, inputs: Sequence[Any], tensors: list[torch.Tensor], locks: Sequence[Any]
    ) -> list[Any]:
        if locks:
            with locks[0]:
                return self._run_locked(executable, inputs, tensors, locks[1:])
        tensors = self._resident.arguments() + tensors
        self._resident.refuse_shared_writes(inputs)
        given = [*self._resident.tensors, *inputs]
        with Uninterrupted():
            results = self._launch(executable, tensors)
            overwritten = []
            for position, result in self._written.items():
                if results[result] is given[position]:
                    overwritten.append(given[position])
                else:
                    given[position].detach().copy_(results[result])
            if overwritten:  # so that autograd notices, as it does after an in-place operator
                torch.autograd.graph.increment_version(overwritten)
        return results

    def _executable_for(self, tensors: Sequence[torch.Tensor]) -> Executable:
        shapes = tuple([tensor.shape for tensor in tensors] + [int(tensors[position]) for position in self._sized])
        executable = self._ready.get(shapes)
        if executable is None:
            key = [torch.empty(2, dtype=torch.int32)] if self._is_random else []
            symbols = bind_sizes(self.signature, [*self._resident.arguments(), *tensors, *key])
            with self._compiling:
                if len(self._ready) >= CACHED_SIZES * (1 if self._source.per_size else 32):
                    self._ready.clear()
                executable = self._executable(tuple(symbols.items()) if self._source.per_size else ())
                self._ready[shapes] = executable
        return executable


def _compile(source: Source, symbols: tuple[Any, ...]) -> Executable:
    return source(dict(symbols))


class CompiledFunctions:
    """The functions of a module that has several, each as an attribute and as an item."""

    def __init__(self, functions: Mapping[str, CompiledFunction]) -> None:
        vars(self).update(functions)

    def __getitem__(self, name: str) -> CompiledFunction:
        return vars(self)[name]
