"""Divides a program at the custom calls that have handlers, for an engine that cannot call out of its own code."""

import functools
from dataclasses import replace

from torchlower.driver import decomposition
from torchlower.driver.partitioning import Compile, in_pieces
from torchlower.engines.engine import EAGER, engine_class
from torchlower.frontends.pytorch.capture.constants import with_own_constants
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.frontends.pytorch.custom_calls import handled_call
from torchlower.ir.handlers import HANDLERS
from torchlower.options import CompileOptions
from torchlower.runtime.compiled import CompiledFunction


def around_handlers(program: Program, options: CompileOptions, compile_whole: Compile) -> CompiledFunction:
    if not HANDLERS or engine_class(str(options.engine)).takes_custom_calls:
        return compile_whole(program, options)
    divided = decomposition.for_rules(program, options)
    if not any(handled_call(node.target) for node in divided.graph.nodes):
        return compile_whole(program, options)
    divided, options = with_own_constants(divided), replace(options, decompositions=None, table=None)
    reasons = {}
    for node in divided.graph.nodes:
        if call := handled_call(node.target):
            node.target = functools.partial(call.run)
            node.target.__name__ = str(call.operator)
            reasons[node] = f"the handler of '{call.name}' runs it"
    return in_pieces(divided, replace(options, fallback=EAGER), reasons, lambda piece, _: compile_whole(piece, options))
