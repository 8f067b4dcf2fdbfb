"""The IR's own meaning, in NumPy. It compiles nothing, runs slowly, and tells a wrong rule from a wrong target."""

from collections.abc import Callable
from typing import Any

from torchlower.engines.engine import Code, Engine, Job
from torchlower.errors import UnsupportedError
from torchlower.ir.handlers import HANDLERS
from torchlower.ir.interpreter import interpret
from torchlower.options import IR
from torchlower.passes.pipeline import Pipeline
from torchlower.passes.rewrite import refusal


class Interpreter(Engine):
    name = "interpreter"
    targets = (IR,)
    dynamic_shapes = True

    def pipeline(self, job: Job) -> Pipeline:
        return []

    def load(self, code: Code) -> Callable[..., Any]:
        for node in code.graph.walk():
            if node.op == "custom_call" and node["name"] not in HANDLERS:
                raise refusal(node, UnsupportedError(f"nothing supplies the custom call '{node['name']}'"), "engine")
        return lambda *arrays: interpret(code.graph, arrays)
