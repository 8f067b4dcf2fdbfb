"""Runs IR graphs through the TOSA target, converting at the boundary as the callable does."""

import re
from collections import Counter

import numpy as np

from tests.helpers import load_text
from torchlower.engines.engine import get_engine
from torchlower.ir import DType, TensorType
from torchlower.ir.builder import trace
from torchlower.ir.verifier import verify
from torchlower.options import CompileOptions
from torchlower.targets.target import get_target
from torchlower.tensors import to_array, to_tensor


def graph_of(function, *arrays):
    return trace(function, [TensorType(array.shape, DType.of(array)) for array in arrays])


def text_of(graph, **options):
    options = CompileOptions(**options)
    return str(get_target("tosa").write({"main": get_target("tosa").legalize(graph, options)}, options))


def operators_in(text):
    return Counter(re.findall(r'"tosa\.(\w+)"', str(text)))


def _lowered(array, type):
    if np.iscomplexobj(array):
        array = np.stack([array.real, array.imag], -1)
    return array.astype(type.dtype.numpy).reshape(type.shape) if array.size else np.zeros(1, type.dtype.numpy)


def _raised(array, type):
    if type.numel == 0:
        return np.zeros(type.shape, type.dtype.numpy)
    if type.dtype.is_complex:
        array = array.astype(type.dtype.real.numpy).view(type.dtype.numpy)
    return array.astype(type.dtype.numpy).reshape(type.shape)


def run(graph, inputs, engine="tosa", **options):
    options = CompileOptions(**options)
    legal = get_target("tosa").legalize(graph, options)
    verify(legal)
    text = str(get_target("tosa").write({"main": legal}, options))
    assert set(re.findall(r'"(\w+)\.\w+"\(', text)) <= {"tosa"}
    arguments, results = ([x.type for x in values] for values in (legal.arguments, legal.results))
    executable = load_text(get_engine(engine), text, "main", arguments, results)
    outputs = executable([to_tensor(_lowered(*pair)) for pair in zip(inputs, arguments, strict=True)])
    return [_raised(to_array(output), x.type) for output, x in zip(outputs, graph.results, strict=True)]
