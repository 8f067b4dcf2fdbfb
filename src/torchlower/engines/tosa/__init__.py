"""Arm's TOSA reference model. It validates a module strictly, and then runs it slowly and exactly."""

import importlib

from torchlower.engines.engine import Code, Engine, Executable
from torchlower.errors import needs_extra


class ReferenceModel(Engine):
    name = "tosa"
    targets = ("tosa",)
    dynamic_shapes = True  # so that the target refuses them, as it does in `lower`
    raises_assertions = True
    second_opinion = ("iree", None, "IREE")

    def __init__(self, level: str = "none") -> None:
        with needs_extra("tosa", "the engine 'tosa'"):
            self._model = importlib.import_module(f"{__name__}.reference_model")
        if level not in self._model.LEVELS:
            raise ValueError(f"unknown TOSA level {level!r}; the levels are {', '.join(self._model.LEVELS)}")
        self._level = level

    def executable(self, code: Code) -> Executable:
        return self._model.Executable(self._model.with_only(code.text, code.entry), self._level, code.results)
