"""The other runtimes, each at its best settings on PyTorch's number of threads, as a function of no arguments."""

import functools
import os
import sys
from pathlib import Path

import torch

import torchlower

EXPORTS = Path("build/onnx")  # exporting takes longer than timing, so the files are kept


def eager(model, args, label):
    return functools.partial(model, *args)


def inductor(model, args, label):
    torch.compiler.reset()
    with torch._inductor.config.patch(freezing=True):
        compiled = torch.compile(model, dynamic=False)
        compiled(*args)
    return functools.partial(compiled, *args)


def exported(model, args, label):
    path = EXPORTS / f"{label.replace(' ', '-')}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.onnx.export(model, args, verbose=False).save(path, external_data=False)
    return str(path)


def onnxruntime(model, args, label):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = ort.InferenceSession(exported(model, args, label), options, ["CPUExecutionProvider"])
    feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), args, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feeds)[0])


def openvino(model, args, label, precision="f32"):
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its stub, which sends nothing
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # or it would leave the main thread on one core for the other sides
    }
    request = ov.Core().compile_model(exported(model, args, label), "CPU", settings).create_infer_request()
    arrays = [x.numpy() for x in args]
    return lambda: torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])


def engine(name):
    return lambda model, args, label: functools.partial(torchlower.compile(model, args, engine=name), *args)


PEERS = {"eager": eager, "inductor": inductor, "onnxruntime": onnxruntime, "openvino": openvino}
TITLES = {"eager": "Eager", "inductor": "Inductor", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
