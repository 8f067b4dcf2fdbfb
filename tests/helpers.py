"""Running a module's own text on an engine, and comparing with eager."""

import copy

import pytest
import torch

import torchlower
from torchlower import trees
from torchlower.driver.frontend import capture, to_function
from torchlower.engines.engine import Code, default_engine, get_engine
from torchlower.ir import TensorType
from torchlower.ir.interpreter import interpret
from torchlower.tensors import ir_dtype

ENGINES = ["native", "xla", "iree"]  # those that compile
DEEP = "each output of a deep model sums terms as large as its largest"


def slow(*values):
    """Parameters of a test that only `make test-slow` runs. A tuple fills several arguments."""
    return [pytest.param(*(x if isinstance(x, tuple) else (x,)), marks=pytest.mark.slow) for x in values]


def slow_except(values, *quick):
    """All of `values` as parameters, of which `make test` runs only those named."""
    return [x if x in quick else slow(x)[0] for x in values]


def load_text(engine, text, entry, arguments, results, weights=(), **others):
    return engine.executable(Code(arguments, results, text, entry=entry, weights=weights, **others))


def tensors_in(value):
    leaves = []
    trees.flatten(value, leaves)
    return leaves


def assert_matches(actual, expected, tolerance=1e-4, *, cancels=None):
    """Each element agrees to `tolerance` of its own size, and exactly if it is not floating-point.

    A sum that has cancelled keeps the rounding of its terms, so no element is held to less than a tenth of the median
    size. `cancels` gives the reason why a test must use the largest size for that instead.
    """
    actual, expected = tensors_in(actual), tensors_in(expected)
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        theirs = theirs.detach()
        if not (theirs.is_floating_point() or theirs.is_complex()):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
            continue
        sizes = theirs[theirs.isfinite() & (theirs != 0)].abs().double()
        floor = 0.0 if not sizes.numel() else float(sizes.max()) if cancels else 0.1 * float(sizes.median())
        torch.testing.assert_close(
            ours.detach(), theirs, rtol=tolerance, atol=tolerance * max(floor, 1e-3), equal_nan=True
        )


def text_runner(module, entry=None):
    """A function from flat tensors to flat tensors that runs exactly `str(module)`, with no check of ours before it."""
    entry = entry or next(iter(module.signatures))
    engine, text, loaded = get_engine(default_engine(target=module.target)), str(module), {}
    results = [slot.type for slot in module.signatures[entry].results]

    def run(*tensors):
        tensors = [torch.as_tensor(tensor).detach().contiguous() for tensor in tensors]
        types = tuple(TensorType(tensor.shape, ir_dtype(tensor.dtype)) for tensor in tensors)
        key = None if engine.dynamic_shapes else types
        if key not in loaded:
            loaded[key] = load_text(engine, text, entry, types, results)
        return loaded[key](tensors)

    return run


def interpreted(function, *args, dynamic_shapes=None, on=None):
    """The flat results of a function of tensors, lowered for `args` and run by the interpreter on those or on `on`."""
    graph = to_function(capture(function, args, dynamic_shapes=dynamic_shapes)).graph
    return [torch.tensor(result.copy()) for result in interpret(graph, [arg.numpy() for arg in on or args])]


def check_against_eager(model, args, *others, engine="xla", tolerance=1e-4, **options):
    """Compiles on `args`, and compares outputs, written inputs and written buffers on those and on `others`."""
    reference = copy.deepcopy(model)
    compiled = torchlower.compile(model, args, engine=engine, **options)
    for inputs in (args, *others):
        ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
        with torch.no_grad():
            assert_matches(compiled(*ours), reference(*theirs), tolerance)
        assert_matches(ours, theirs, tolerance)
        if isinstance(model, torch.nn.Module):
            assert_matches(dict(model.named_buffers()), dict(reference.named_buffers()), tolerance)
    return compiled


def gradients(run, model, args=(), kwargs=None):
    """The outputs, and the gradients of a fixed random weighting of them for the parameters and inputs."""
    outputs = [output for output in tensors_in(run(*args, **(kwargs or {}))) if output.requires_grad]
    generator = torch.Generator().manual_seed(0)
    loss = sum(
        (output * torch.randn(output.shape, generator=generator, dtype=output.dtype)).sum() for output in outputs
    )
    wanted = [tensor for tensor in (*model.parameters(), *tensors_in(args)) if tensor.requires_grad]
    return outputs, torch.autograd.grad(loss, wanted, allow_unused=True)


def assert_gradients_match(model, inputs, engine):
    """Some gradients are zero but for rounding, as a key's bias is, so the largest of all sets a floor."""
    compiled = torch.compile(model, backend="torchlower", options={"engine": engine})
    (outputs, ours), (expected, theirs) = (gradients(run, model, (), inputs) for run in (compiled, model))
    assert_matches(outputs, expected, cancels=DEEP)
    largest = max(float(gradient.abs().max()) for gradient in theirs if gradient is not None)
    for a, b in zip(ours, theirs, strict=True):
        if b is None:
            assert a is None or not a.any()
        else:
            torch.testing.assert_close(a, b, rtol=0, atol=1e-3 * float(b.abs().max()) + 1e-6 * largest)
