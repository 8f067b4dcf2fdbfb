"""What the user asked to be done with a program, in a form that can be done again to a part of it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torchlower.diagnostics.reports.folder import is_enabled, write_report
from torchlower.diagnostics.reports.reduction import smallest_failing
from torchlower.distributed.placing import with_constants
from torchlower.driver.compiler import Compiler, EngineChoice
from torchlower.driver.limits import check_program
from torchlower.driver.module import TORCH_DIALECT, Contents, Module
from torchlower.driver.pipeline import Decompositions, Function, by_overload, decomposition_policy, to_function
from torchlower.engines import TARGET_OF_ENGINE, get_engine
from torchlower.errors import LoweringError
from torchlower.frontends.pytorch.capture.operators import resolve
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.frontends.torch_dialect import contract
from torchlower.options import TargetOptions, canonical_target
from torchlower.runtime.compiled import CompiledFunction
from torchlower.runtime.on_mesh import compiled_function


@dataclass(frozen=True)
class Request:
    target: str
    keep: frozenset[Any] = frozenset()
    decompositions: Decompositions | None = None
    options: TargetOptions = field(default_factory=TargetOptions)
    engine: str | None = None  # if the program is to be compiled, and not only lowered
    engine_options: Mapping[str, Any] | None = None
    tuned: bool = False
    winograd: bool = True
    constants: frozenset[str] = frozenset()  # weights that were captured as arguments only in order to be placed
    table: Decompositions | None = None  # the entries of the default table to apply, unless that is left to us

    @staticmethod
    def to_lower(
        target: Any, keep: Iterable[Any], decompositions: Decompositions | None, options: TargetOptions
    ) -> "Request":
        return Request(canonical_target(target), resolve(keep or ()), decompositions, options)

    @staticmethod
    def to_run(
        engine: str | None,
        target: Any,
        keep: Iterable[Any],
        decompositions: Decompositions | None,
        options: TargetOptions,
        engine_options: Mapping[str, Any] | None,
    ) -> "Request":
        """With no target, the program is tuned for the engine, as `torchlower.compile` does."""
        engines = {dialect: name for name, dialect in TARGET_OF_ENGINE.items()}
        engine = engine or ("xla" if target is None else engines.get(canonical_target(target), "iree"))
        get_engine(engine, engine_options)  # a missing extra or a wrong option should not wait for the capture
        request = Request.to_lower(target or TARGET_OF_ENGINE[engine], keep, decompositions, options)
        return replace(request, engine=engine, engine_options=engine_options, tuned=target is None)

    def with_table(self, table: Decompositions | None) -> "Request":
        """The request with `table` in place of the default table, which `None` stands for."""
        if not table:
            return replace(self, table=None if table is None else {})
        default, given = contract.default_table(), by_overload(table)
        shared = {key: function for key, function in given.items() if function is default.get(key)}
        own = {key: function for key, function in given.items() if key not in shared}
        return replace(self, decompositions=own, table=None if default.keys() <= given.keys() else shared)

    def raw(self, program: Program) -> Program:
        """Other targets have no need of the default table, since they decompose whatever they lack."""
        table = contract.default_table() if self.table is None and self.target == "raw" else self.table or {}
        return contract.to_raw(program, table, by_overload(self.decompositions), self.keep)

    def function(self, program: Program) -> Function:
        if self.table:
            return to_function(self.raw(program), decomposition_policy(self.keep))
        function = to_function(program, decomposition_policy(self.keep, self.decompositions))
        return with_constants(function, self.constants) if self.constants else function

    def _contents(self, programs: Mapping[str, Program]) -> Contents:
        if self.target not in TORCH_DIALECT:
            functions = {name: self.function(program) for name, program in programs.items()}
            return Contents.of_functions(functions, self.target, self.options)
        programs = {name: self.raw(program) for name, program in programs.items()}
        if self.target == "torch":
            programs = {name: contract.to_contract(program, self.keep) for name, program in programs.items()}
        programs = {name: contract.with_own_constants(program) for name, program in programs.items()}
        return Contents.of_programs(programs, self.target, self.keep, self.options)

    def module(self, programs: Mapping[str, Program]) -> Module:
        """A function for each program. A failure is reported."""
        for program in programs.values():
            check_program(program)
        with self.reporting(*programs.values()):
            return Module(self._contents(programs))

    def lower(self, program: Program) -> Module:
        return Module(self._contents({"main": program}))

    def compile(self, program: Program) -> CompiledFunction:
        if not self.tuned:
            return self.lower(program).compile(self.engine, engine_options=self.engine_options)
        function = self.function(program)
        choice = EngineChoice(str(self.engine), self.engine_options, winograd=self.winograd)
        return compiled_function(function.signature, function.tensors, Compiler(function, choice, self.options))

    @contextlib.contextmanager
    def reporting(self, *programs: Program) -> Iterator[None]:
        """Gives a `LoweringError` from the block the command that reproduces it."""
        try:
            yield
        except LoweringError as error:
            if is_enabled() and not error.reproducer and error.stage != "options":
                with contextlib.suppress(Exception):  # the error matters more than its report
                    error.reproducer = self._report(programs, error)
            raise

    def _report(self, programs: Iterable[Program], error: LoweringError) -> str:
        options = TargetOptions(self.options.assertions, self.options.narrow_f64)  # only what a command line can say
        plain = replace(self, decompositions=None, table=None, engine_options=None, options=options)
        for program in programs:
            if failing := smallest_failing(program, error, plain.compile if self.engine else plain.lower):
                return write_report(failing, error, self._command())
        return ""

    def _command(self) -> list[str]:
        words = ["check", "--engine", self.engine] if self.engine else ["lower"]
        words += [] if self.tuned else ["--target", self.target]
        words += [word for name in sorted(map(str, self.keep)) for word in ("--keep", name)]
        words += ["--narrow-f64"] if self.options.narrow_f64 else []
        return words + ([] if self.options.assertions or self.engine else ["--no-assertions"])
