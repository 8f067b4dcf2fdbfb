"""The callable that stands in for the model."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from torchlower.engines import Executable
from torchlower.errors import ArgumentError
from torchlower.runtime.arguments import Symbols, as_tensor, bind_sizes, flatten_call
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
        self._held = [tensors[slot.name] for slot in signature.arguments if slot.kind in ("weight", "state")]
        self._is_random = any(slot.kind == "key" for slot in signature.arguments)
        places = {(slot.kind, slot.name): position for position, slot in enumerate(signature.arguments)}
        updates = [places.get((slot.kind, slot.name)) for slot in signature.results if slot.kind != "output"]
        self._updates = len(updates)  # state that was frozen in has a result but no argument
        self._written = {position: result for result, position in enumerate(updates) if position is not None}
        self._sized = [position for position, slot in enumerate(signature.arguments) if slot.size is not None]
        self._numbers = [position for position, slot in enumerate(signature.results) if slot.is_number]
        self._lock = threading.Lock()
        self._checked: dict[Any, tuple[Any, ...]] = {}
        self._executable = functools.lru_cache(CACHED_SIZES)(functools.partial(_compile, source))
        if not (source.per_size and signature.symbols):
            self._executable(())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = self.run(flatten_call(self.signature, args, kwargs))
        return self.signature.outputs.build(iter(results))

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """From one value for each input slot to one for each output slot."""
        given = [*self._held, *inputs]
        if self._is_random:
            given.append(torch.empty(2, dtype=torch.int32))
        tensors = list(map(as_tensor, self.signature.arguments, given))
        executable = self._executable_for(tensors)
        if self._written:
            self._refuse_aliased_writes(given)
        if self._is_random:
            tensors[-1].random_(-(2**31), 2**31)
        results: list[Any] = executable(tensors)
        for position in self._numbers:
            results[position] = results[position].item()
        if self._written:
            with torch.no_grad():
                for position, result in self._written.items():
                    given[position].copy_(results[result])
        return results[self._updates :]

    def _executable_for(self, tensors: Sequence[torch.Tensor]) -> Executable:
        shapes = (*(tensor.shape for tensor in tensors), *(int(tensors[position]) for position in self._sized))
        with self._lock:
            if shapes not in self._checked:
                symbols = bind_sizes(self.signature, tensors)
                if len(self._checked) > 32 * CACHED_SIZES:
                    self._checked.clear()
                self._checked[shapes] = tuple(symbols.items()) if self._source.per_size else ()
            return self._executable(self._checked[shapes])

    def _refuse_aliased_writes(self, given: Sequence[Any]) -> None:
        """The program was traced as if its arguments were separate, so a write would not show through the other."""
        spans = sorted(
            (*_span(value), i) for i, value in enumerate(given) if isinstance(value, torch.Tensor) and value.numel()
        )
        written = set(self._written)
        for at, (_, end, position) in enumerate(spans):
            for start, _, other in spans[at + 1 :]:
                if start >= end:
                    break
                if written & {position, other}:
                    first, second = (self.signature.arguments[i].name for i in (position, other))
                    raise ArgumentError(f"'{first}' and '{second}' share memory, and the program writes one; clone it")


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size()


def _compile(source: Source, symbols: tuple[Any, ...]) -> Executable:
    return source(dict(symbols))


class CompiledFunctions:
    """The functions of a module that has several, each as an attribute and as an item."""

    def __init__(self, functions: Mapping[str, CompiledFunction]) -> None:
        vars(self).update(functions)

    def __getitem__(self, name: str) -> CompiledFunction:
        return vars(self)[name]
