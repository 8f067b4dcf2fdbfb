"""Arm's TOSA reference model. It validates a module strictly, and then runs it slowly and exactly."""

import importlib
import re

from torchlower.engines.engine import Code, Engine, Executable
from torchlower.errors import LoweringError, needs_extra


class ReferenceModel(Engine):
    name = "tosa"
    targets = ("tosa",)
    raises_assertions = True
    takes_custom_calls = False
    second_opinion = ("iree", None, "IREE")

    def __init__(self, level: str = "none") -> None:
        with needs_extra("tosa", "the engine 'tosa'"):
            self._model = importlib.import_module(f"{__name__}.reference_model")
        if level not in self._model.LEVELS:
            raise ValueError(f"unknown TOSA level {level!r}; the levels are {', '.join(self._model.LEVELS)}")
        self._level = level

    def executable(self, code: Code) -> Executable:
        if re.search(r"tensor<[\dx]*\?x", code.text):
            remedy = "run it on another engine, or use `compile`, which fixes them at each call"
            raise LoweringError(
                f"the reference model needs static sizes, and the module has dynamic ones; {remedy}", "engine"
            )
        return self._model.Executable(self._model.with_only(code.text, code.entry), self._level, code.results)
