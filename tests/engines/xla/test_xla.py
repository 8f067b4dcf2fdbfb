import types

import pytest
import torch

import torchlower
from tests.helpers import assert_matches, load_text
from torchlower.driver.compiler import full_precision_products
from torchlower.driver.frontend import capture, to_function
from torchlower.engines.engine import get_engine
from torchlower.engines.xla import cluster, cuda
from torchlower.options import CompileOptions
from torchlower.targets.target import get_target


def test_precision_follows_pytorchs_settings():
    assert full_precision_products() == {"dot_general"}
    try:
        torch.backends.cuda.matmul.allow_tf32 = True
        with torch.backends.cudnn.flags(allow_tf32=False):
            assert full_precision_products() == {"conv"}
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_text_at_full_precision_runs():
    model, x = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 3), torch.nn.Linear(4, 2)), torch.randn(1, 2, 6)
    options = CompileOptions(full_precision=frozenset({"conv", "dot_general"}))
    graph = get_target("stablehlo").legalize(to_function(capture(model, (x,))).graph, options)
    text = str(get_target("stablehlo").write({"main": graph}, options))
    assert text.count("HIGHEST") == 4
    run = load_text(get_engine("xla"), text, "main", [graph.arguments[0].type], [graph.results[0].type])
    assert_matches(run([x]), model(x))


def test_the_gpus_executable_on_a_cpu_device(monkeypatch):
    """This checks its arguments and results. Streams and CUDA's memory need a GPU."""
    monkeypatch.setattr(cuda, "xla_device", lambda _: cluster.own_cpu_devices(1)[0])
    x = torch.arange(6)
    module = torchlower.lower(lambda x: x * 2**40, x)
    (argument,), (result,) = module.signature.arguments, module.signature.results
    device = types.SimpleNamespace(type="cuda")
    run = load_text(get_engine("xla"), str(module), "main", [argument.type], [result.type], device=device)
    assert torch.equal(run([x])[0], x * 2**40)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine may have the plug-in")
def test_a_missing_cuda_plug_in_is_named():
    with pytest.raises(ImportError, match=r"jax\[cuda"):
        cluster.cuda_devices()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_on_a_gpu():
    model, x = torch.nn.Linear(64, 64).cuda(), torch.randn(8, 64, device="cuda")
    fast = torchlower.compile(model, x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        late = torch.randn_like(x)
        assert_matches(fast(late), model(late))
