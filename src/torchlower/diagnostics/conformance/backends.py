"""An engine, and the route by which the suite reaches it."""

from dataclasses import dataclass, replace

from torchlower.driver.options import options_to_run, own_target
from torchlower.driver.programs import compile_program
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.options import IR, CompileOptions
from torchlower.runtime.compiled import CompiledFunction


@dataclass(frozen=True)
class Backend:
    engine: str
    portable: bool = False  # whether it runs the text of `lower`, and not what `compile` tunes
    fallback: str | None = None

    def options(self) -> CompileOptions:
        target = own_target(self.engine)
        is_text = self.portable and target != IR
        return options_to_run(
            self.engine, target=target if is_text else None, fallback=self.fallback, check_indices=not is_text
        )

    def load(self, program: Program) -> CompiledFunction:
        return compile_program(program, self.options())

    def tuned(self) -> "Backend":
        return replace(self, portable=False)
