"""Several samples traced as one program, and run on any back end."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.export import Dim
from torch.utils import _pytree as pytree

from torchlower.diagnostics.conformance.backends import Backend
from torchlower.diagnostics.conformance.cases import Case, as_tensors
from torchlower.diagnostics.conformance.comparison import DETERMINED_PART, Tensors, in_fixed_order
from torchlower.errors import LoweringError
from torchlower.frontends.pytorch.capture.export import export
from torchlower.frontends.pytorch.capture.importers import import_export, import_graph


class UntraceableError(Exception):
    """PyTorch itself cannot make a graph of the sample."""


class Forward:
    """Through `torch.export`. The results to compare are the outputs, and then the inputs after the call."""

    is_dynamic = False

    def __init__(self, cases: Sequence[Case]) -> None:
        self.cases = cases
        inputs = [case.inputs() for case in cases]
        shapes = pytree.tree_map(lambda x: dict.fromkeys(range(x.ndim), Dim.AUTO), inputs)
        dynamic_shapes = (shapes,) if self.is_dynamic and any(pytree.tree_leaves(shapes)) else None
        try:
            exported = export(self._program, (inputs,), None, dynamic_shapes)
        except LoweringError:
            self._require_plain_export(dynamic_shapes)
            raise
        self._captured = import_export(exported)

    def _require_plain_export(self, dynamic_shapes: Any) -> None:
        """Tells a sample that PyTorch cannot trace from one that only our way of tracing fails on."""
        module = type("Sample", (torch.nn.Module,), {"forward": lambda _, inputs: self._program(inputs)})()
        try:
            torch.export.export(module, ([case.inputs() for case in self.cases],), dynamic_shapes=dynamic_shapes)
        except Exception as error:
            raise UntraceableError(f"torch.export cannot trace it: {type(error).__name__}: {error}") from error

    def _program(self, inputs: list[list[torch.Tensor]]) -> list[Any]:
        return [pytree.tree_leaves(case(tensors)) for case, tensors in zip(self.cases, inputs, strict=True)]

    def _observe(self, program: Callable[..., Any]) -> list[Tensors]:
        inputs = [[tensor.detach() for tensor in case.inputs()] for case in self.cases]
        observed: list[Tensors] = []
        for case, outputs, tensors in zip(self.cases, program(inputs), inputs, strict=True):
            determined = DETERMINED_PART.get(case.entry.name, lambda _, outputs: outputs)
            observed.append([*determined(case, as_tensors(outputs)), *tensors])
        return observed

    def expected(self) -> list[Tensors]:
        return self._observe(self._program)

    def actual(self, backend: Backend) -> list[Tensors]:
        return self._observe(backend.load(self._captured))


class Dynamic(Forward):
    is_dynamic = True


class Gradient:
    """Through AOTAutograd's two graphs, tuned as under `torch.compile`. The results are outputs and gradients."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self.cases = cases
        graphs: list[fx.GraphModule] = []
        self._runners: list[Callable[..., Any]] = []

        def note(module: fx.GraphModule, _: Any) -> Any:
            position = len(graphs)
            graphs.append(module)
            self._runners.append(module)
            return make_boxed_func(lambda *arguments: list(self._runners[position](*arguments)))

        self._traced = aot_function(self._program, note, note, min_cut_rematerialization_partition)
        try:
            self._observe(self._traced)
        except Exception as error:
            raise UntraceableError(f"AOTAutograd could not trace it: {type(error).__name__}: {error}") from error
        self._captured = [import_graph(module, guarded=True) for module in graphs]

    def _program(self, inputs: list[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
        """The outputs are copied, or AOTAutograd would leave the gradient of a view to eager."""
        results = [
            case.sample.output_process_fn_grad(in_fixed_order(case, case(x)))
            for case, x in zip(self.cases, inputs, strict=True)
        ]
        return [[y.clone() for y in pytree.tree_leaves(ys) if _is_differentiable(y)] for ys in results]

    def _observe(self, program: Callable[..., Any]) -> list[Tensors]:
        inputs = [case.inputs() for case in self.cases]
        outputs = program(inputs)
        wanted = [[x for x in tensors if x.requires_grad] for tensors in inputs]
        flat_outputs = [y for y in itertools.chain(*outputs) if y.requires_grad]
        flat_wanted = list(itertools.chain(*wanted))
        if not (flat_outputs and flat_wanted):
            raise UntraceableError("no output has a gradient")
        generator = torch.Generator().manual_seed(0)
        weights = [_drawn_like(y, generator) for y in flat_outputs]
        grads: Iterator[Any] = iter(torch.autograd.grad(flat_outputs, flat_wanted, weights, materialize_grads=True))
        return [[*ys, *itertools.islice(grads, len(xs))] for ys, xs in zip(outputs, wanted, strict=True)]

    def expected(self) -> list[Tensors]:
        return self._observe(self._program)

    def actual(self, backend: Backend) -> list[Tensors]:
        self._runners[:] = map(backend.tuned().load, self._captured)
        return self._observe(self._traced)


def _drawn_like(y: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The same values at every precision."""
    return torch.randn(y.shape, generator=generator, dtype=torch.cfloat if y.is_complex() else torch.float).to(y.dtype)


def _is_differentiable(output: Any) -> bool:
    return isinstance(output, torch.Tensor) and (output.is_floating_point() or output.is_complex())


Batch = Forward | Gradient
MODES: dict[str, type[Batch]] = {"forward": Forward, "gradient": Gradient, "dynamic": Dynamic}
