"""torch-mlir's pass pipelines by name, run in place on a module in the Torch dialect."""

import dataclasses
import difflib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torchlower.driver.module import Module
from torchlower.driver.programs import make_module
from torchlower.errors import LoweringError
from torchlower.frontends.pytorch.capture.operators import resolve
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.frontends.torch_dialect.reading import read
from torchlower.options import CompileOptions
from torchlower.serialization.record import ModuleRecord
from torchlower.signature import Signature, Slot
from torchlower.targets.target import get_target

TO_CONTRACT = "torchdynamo-export-to-torch-backend-pipeline"
PASS_OF_TARGET = {
    "torch": TO_CONTRACT,
    **{target: f"torch-backend-to-{target}-backend-pipeline" for target in ("linalg-on-tensors", "stablehlo", "tosa")},
}
_TO_CONTRACT = (TO_CONTRACT, "torch-function-to-torch-backend-pipeline")  # they differ only in what they can read
_TARGET_OF_PASS = {name: target for target, name in PASS_OF_TARGET.items()} | dict.fromkeys(_TO_CONTRACT, "torch")
# torch-mlir needs this pass to recognize quantization operators, which here are always recognized.
_MATCH_QUANTIZED = "torch-match-quantized-custom-ops"
PASSES = (*_TARGET_OF_PASS, _MATCH_QUANTIZED)

_OPTIONS = {
    **dict.fromkeys(_TARGET_OF_PASS, ("allow-non-finites",)),
    **dict.fromkeys(_TO_CONTRACT, ("backend-legal-ops", "decompose-complex-ops", "extra-library")),
    _MATCH_QUANTIZED: (),
}
_ANCHORS = ("builtin.module", "func.func", "any")
_TOKEN = re.compile(
    r"\s*(?:(?P<name>[\w.-]+)\s*(?:(?P<opens>\()|\{(?P<options>(?:[^{}]|\{[^{}]*\})*)\})?|(?P<mark>[,)]))"
)
_TRUTH = {"true": True, "1": True, "": True, "false": False, "0": False}


@dataclass(frozen=True)
class Pass:
    name: str
    options: Mapping[str, str]

    @staticmethod
    def parse(name: str, options: str = "") -> "Pass":
        """`options` are as MLIR writes them: `key=value`, with spaces between."""
        if name not in PASSES:
            nearest = difflib.get_close_matches(name, PASSES, n=1, cutoff=0.8)
            hint = f"did you mean '{nearest[0]}'?" if nearest else f"it has {', '.join(PASSES)}"
            others = "" if nearest else ". Save the module, and run other passes with iree-opt or mlir-opt"
            raise LoweringError(f"torchlower has no pass or pipeline '{name}'; {hint}{others}", "options")
        given = {key: value.strip("{}\"'") for key, _, value in (word.partition("=") for word in options.split())}
        if unknown := [key for key in given if key not in _OPTIONS[name]]:
            known = ", ".join(_OPTIONS[name]) or "none"
            raise LoweringError(f"'{name}' has no option '{unknown[0]}'; it has {known}", "options")
        if given.get("extra-library"):
            reason = "extra-library has no use here: a custom operator's shapes come from its fake implementation"
            raise LoweringError(reason, "options")
        return Pass(name, given)

    def flag(self, key: str, default: bool = True) -> bool:
        value = self.options.get(key, str(default)).lower()
        if value not in _TRUTH:
            raise LoweringError(f"the option '{key}' of '{self.name}' must be true or false, not '{value}'", "options")
        return _TRUTH[value]


def parse_pipeline(pipeline: str) -> list[Pass]:
    """The passes of a textual pipeline, such as `builtin.module(a{option=1},func.func(b))`, in order."""
    return list(_passes(pipeline.strip()))


def _passes(pipeline: str) -> Iterator[Pass]:
    position, depth = 0, 0
    while position < len(pipeline) and depth >= 0 and (token := _TOKEN.match(pipeline, position)):
        position = token.end()
        if token["opens"] and token["name"] not in _ANCHORS:
            raise LoweringError(f"passes cannot run on '{token['name']}'; name builtin.module", "options")
        depth += bool(token["opens"]) - (token["mark"] == ")")
        if token["name"] and not token["opens"]:
            yield Pass.parse(token["name"], token["options"] or "")
    if position < len(pipeline) or depth:
        raise LoweringError(f"the pipeline '{pipeline}' is not of the form builtin.module(pass,...)", "options")


def read_module(source: str | bytes, file: str) -> Module:
    return make_module(read(source, file), CompileOptions(target="raw", table={}))


def print_after(name: str, module: Module) -> None:
    print(f"// -----// IR Dump After {name} //----- //\n{module}", file=sys.stderr)


def run_passes(module: Module, passes: Sequence[Pass], print_ir: bool = False) -> None:
    """Leaves the module as it was if any pass fails."""
    if not isinstance(module, Module):
        reason = f"a pipeline takes a module from torchlower, not a {type(module).__name__}; see torchlower-opt"
        raise LoweringError(reason, "options")
    result = module
    for each in passes:
        if not get_target(result.target).reads_aten:
            raise LoweringError(f"'{each.name}' takes the Torch dialect, but the module is {result.target}", "options")
        result = _run(each, result)
        if print_ir:
            print_after(each.name, result)
    module.record, module.programs = result.record, result.programs


def _run(step: Pass, module: Module) -> Module:
    if step.name == _MATCH_QUANTIZED or not step.flag("decompose-complex-ops"):
        return module
    before = module.record.options
    options = CompileOptions(
        target=_TARGET_OF_PASS[step.name],
        keep=before.keep | resolve(filter(None, step.options.get("backend-legal-ops", "").split(","))),
        assertions=before.assertions,
        narrow_f64=before.narrow_f64,
        shape_expressions=before.shape_expressions,
        infinities=step.flag("allow-non-finites"),
    )
    return make_module(module.programs or _read_back(module.record), options)


def _read_back(record: ModuleRecord) -> Mapping[str, Program]:
    """A module that was loaded from a file has only its text, which does not say how it is called."""
    return {
        name: dataclasses.replace(
            program, signature=_called_like(record.signatures[name], program.signature), tensors=record.tensors[name]
        )
        for name, program in read(str(record.text)).items()
    }


def _called_like(saved: Signature, traced: Signature) -> Signature:
    def slots(named: Sequence[Slot], typed: Sequence[Slot]) -> tuple[Slot, ...]:
        return tuple(dataclasses.replace(a, type=b.type, size=b.size) for a, b in zip(named, typed, strict=True))

    arguments, results = slots(saved.arguments, traced.arguments), slots(saved.results, traced.results)
    return dataclasses.replace(saved, arguments=arguments, results=results, requirements=traced.requirements)
