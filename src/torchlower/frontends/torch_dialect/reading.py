"""Reads a Torch-dialect module, as text or bytecode, back into programs.

The dialect writes every dynamic size as `?`, and does not say which are equal. So a function is traced at example
sizes, and what its operators demand of them becomes the program's requirements, which are checked at run time.
"""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree

from torchlower.errors import LoweringError, Problem, UnsupportedError, needs_extra
from torchlower.frontends.pytorch.capture.building import Examples
from torchlower.frontends.pytorch.capture.importers import import_plain_graph
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.frontends.pytorch.capture.recorder import TRACING_LOCK, outside_tracing
from torchlower.frontends.torch_dialect.interpreting import Interpreter, Reading, body_of, place_of
from torchlower.frontends.torch_dialect.literals import Literals
from torchlower.frontends.torch_dialect.vocabulary import BOOL, EXAMPLES, FLOAT, INT, NONE, split_tensor_type

# Tried in turn as the example of every dynamic size: many divisors, and room for windows and for short tables.
_GUESSES = (120, 24, 6, 720)
_LARGEST_SEARCHED = 1024
_DIAGNOSTIC_LENGTH = 1500  # characters; a diagnostic may print a whole weight
_AFFINE = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Mod": operator.mod,
    "FloorDiv": operator.floordiv,
    "CeilDiv": lambda a, b: (a + b - 1) // b,
}
_HELD_IN_TENSOR = {FLOAT: torch.float64, BOOL: torch.bool}


def parse(source: str | bytes, file: str, purpose: str) -> Any:
    """An `iree.compiler.ir.Module`."""
    with needs_extra("iree", purpose):
        from iree.compiler import ir
    try:
        return ir.Module.parse(source, ir.Context())
    except ir.MLIRError as error:
        problems = [
            Problem(d.message[:_DIAGNOSTIC_LENGTH], place_of(d.location, file)) for d in error.error_diagnostics
        ]
        raise LoweringError(problems or f"{file} is not valid MLIR", "read") from None


def read(source: str | bytes, file: str = "<module>") -> dict[str, Program]:
    """A program for each public function."""
    module = parse(source, file, "reading the Torch dialect")
    operations = [each.operation for each in module.body.operations]
    if other := next((each.name for each in operations if each.name != "func.func"), None):
        raise LoweringError(f"{file} holds a '{other}'; only functions, as the FX importer writes, are read", "read")
    functions = {each.attributes["sym_name"].value: each for each in operations}
    public = [name for name, each in functions.items() if _is_public(each)]
    if not public:
        raise LoweringError(f"{file} has no public function", "read")
    shared = Reading(Examples(), Literals(module), functions, file)
    with TRACING_LOCK, outside_tracing():
        return {name: _read_function(name, shared) for name in public}


def _is_public(function: Any) -> bool:
    return "sym_visibility" not in function.attributes or function.attributes["sym_visibility"].value == "public"


def _read_function(name: str, shared: Reading) -> Program:
    """Prefers a trace that leaves every dynamic size free."""
    fixed, failure = None, None
    for guess in _GUESSES:
        trace = _Trace(shared.functions[name], shared, guess)
        try:
            graph = trace.until_consistent()
        except LoweringError as error:
            failure = failure or error
            if not trace.values or isinstance(error.__cause__, UnsupportedError):
                break
            continue
        if not trace.fixes_a_size():
            return import_plain_graph(graph)
        fixed = fixed or graph
    if fixed is None:
        assert failure is not None
        raise failure
    return import_plain_graph(fixed)


class _Trace:
    def __init__(self, function: Any, shared: Reading, guess: int) -> None:
        self._function, self._reading, self._guess = function, shared, guess
        self.values: dict[str, int] = {}  # the example of each dynamic size, by its name
        self._mended: set[str] = set()
        self._sizes: dict[str, Any] = {}

    def fixes_a_size(self) -> bool:
        equations = [guard for guard in self._reading.examples.guards if isinstance(guard, sympy.Eq)]
        return any(equation.rhs.is_Integer and equation.rhs != 0 for equation in equations)

    def until_consistent(self) -> torch.fx.Graph:
        while True:
            reading = self._reading = dataclasses.replace(self._reading, examples=Examples(), tensor_of={})
            try:
                return self._trace()
            except LoweringError:
                raise
            except Exception as error:
                refused = reading.examples.guards[reading.guards_before :]
                if isinstance(error, UnsupportedError) or not refused or not self._mend(~refused[-1]):
                    reason = str(error).strip().split("\n")[0]
                    reason = reason if isinstance(error, UnsupportedError) else f"PyTorch refuses it: {reason}"
                    raise LoweringError([Problem(reason, reading.location)], "read") from error

    def _mend(self, wanted: sympy.Basic) -> bool:
        """Changes the example of one size, at most once for each, so that the condition holds."""
        names = self._reading.examples.symbols
        for symbol in reversed(
            [each for each in names if each in wanted.free_symbols and names[each] not in self._mended]
        ):
            condition = wanted.xreplace({s: sympy.Integer(self.values[n]) for s, n in names.items() if s != symbol})
            for value in _candidates(condition, self.values[names[symbol]]):
                if value >= 2 and condition.xreplace({symbol: sympy.Integer(value)}) == sympy.true:
                    self.values[names[symbol]] = value
                    self._mended.add(names[symbol])
                    return True
        return False

    def _trace(self) -> torch.fx.Graph:
        interpreter, block, self._sizes = Interpreter(self._reading), body_of(self._function), {}
        bindings = {
            each.operands[0]: each for each in block.operations if each.operation.name == "torch.bind_symbolic_shape"
        }
        attributes = self._function.attributes
        recorded = list(attributes[EXAMPLES]) if EXAMPLES in attributes else [None] * len(block.arguments)
        arguments = [
            interpreter.placeholder(f"arg{i}", self._argument(f"arg{i}", str(value.type), bindings.get(value), sizes))
            for i, (value, sizes) in enumerate(zip(block.arguments, recorded, strict=True))
        ]
        types = [str(value.type) for value in block.arguments]
        results = interpreter.run(block, [interpreter.given(*pair) for pair in zip(arguments, types, strict=True)])
        interpreter.graph.output(tuple(pytree.tree_leaves(results)))
        return interpreter.graph

    def _argument(self, name: str, type: str, binding: Any, recorded: Any) -> Any:
        if type == NONE:
            return None
        if type in _HELD_IN_TENSOR:
            return self._reading.examples.tensor((), _HELD_IN_TENSOR[type])
        if type == INT or getattr(recorded, "value", 0) >= 2:
            return self._size(name, recorded)
        if (parts := split_tensor_type(type)) is None:
            raise UnsupportedError(f"'{name}' is a {type}; only numbers and ranked, typed Torch tensors are read")
        shape: list[Any] = parts[0]
        for axis in (axis for axis, size in enumerate(shape) if size is None):
            if binding is None:
                shape[axis] = self._size(f"{name}.shape[{axis}]", None if recorded is None else recorded[axis])
            else:
                expression = binding.attributes["shape_expressions"].value.results[axis]
                shape[axis] = self._affine(
                    expression, list(binding.operands)[1:], None if recorded is None else recorded[axis]
                )
        return self._reading.examples.tensor(shape, parts[1])

    def _size(self, name: str, recorded: Any, lower: int = 0, upper: int | None = None) -> Any:
        if name not in self._sizes:
            value = self._guess if recorded is None else recorded.value
            value = self.values.setdefault(name, max(min(value, upper or value), lower, 2))
            self._sizes[name] = self._reading.examples.size(name, value, lower, upper)
        return self._sizes[name]

    def _affine(self, expression: Any, symbols: list[Any], recorded: Any = None) -> Any:
        kind = type(expression).__name__.removeprefix("Affine").removesuffix("Expr")
        if kind == "Constant":
            return expression.value
        if kind == "Symbol":
            declared = symbols[expression.position].owner.attributes
            upper = declared["max_val"].value
            return self._size(
                declared["symbol_name"].value, recorded, declared["min_val"].value, upper if upper < 2**62 else None
            )
        return _AFFINE[kind](self._affine(expression.lhs, symbols), self._affine(expression.rhs, symbols))


def _candidates(condition: sympy.Basic, present: int) -> Iterator[int]:
    """The solutions of a polynomial equation; otherwise, small sizes from the nearest outwards."""
    if isinstance(condition, sympy.Eq) and not condition.has(sympy.Function):
        return (int(root) for root in sympy.solve(condition) if root.is_Integer)
    return iter(sorted(range(2, _LARGEST_SEARCHED), key=lambda value: abs(value - present)))
