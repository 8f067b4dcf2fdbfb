"""Programs that export cannot trace as they are, or would trace along another path than eager takes."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import rnn

import torchlower
from tests.helpers import assert_matches

ENGINE = "interpreter"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_agrees(model, args, *others, **options):
    compiled = torchlower.compile(model, args, engine=ENGINE, **options)
    for inputs in (args, *others):
        assert_matches(compiled(*inputs), model(*inputs))
    return compiled


def test_narrow_takes_a_tensor_start():
    x = torch.randn(2, 6)
    starts = [(x, torch.tensor(start)) for start in (1, -3, 4)]
    compiled = assert_agrees(lambda x, start: x.narrow(1, start, 2) * 2, *starts)
    with pytest.raises(torchlower.ArgumentError, match="must lie inside"):
        compiled(x, torch.tensor(5))


TRAILING = torch.tensor([[False, False, False, True], [False, False, True, True]])


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("options", [{}, {"mask_check": False}, {"enable_nested_tensor": False}])
def test_encoder_gives_what_eager_does_at_padded_positions(grad, options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8), **options).eval(), torch.randn(2, 4, 8)
    others = [] if "mask_check" in options else [(x, None, TRAILING.flip(1))]
    with torch.set_grad_enabled(grad):
        assert_agrees(model, (x, None, TRAILING), *others)


@torch.no_grad()
def test_transformer_takes_masks_with_no_hint():
    model, x = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval(), torch.randn(2, 4, 8)
    causal = nn.Transformer.generate_square_subsequent_mask(4)
    assert_agrees(model, (x, x + 1, causal, causal), (x, x, causal.T, torch.zeros(4, 4)))


class Holder(nn.Module):
    def __init__(self, function, weight):
        super().__init__()
        self.function, self.weight = function, weight

    def forward(self, x):
        return self.function(self.weight, x)


def sparse_products(weight, x):
    products = weight @ x, torch.sparse.mm(weight, x), weight @ x[:, 0], torch.addmm(x, weight, x, beta=2, alpha=3)
    return *products, nn.functional.linear(x.T, weight), x.T @ weight.t(), x[0, 0] + weight.to_dense() * weight.shape[0]


@pytest.mark.parametrize("holder", [nn.Parameter, nn.Buffer, lambda weight: weight])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_weight_touches_only_what_it_stores(layout, holder):
    model = Holder(sparse_products, holder(torch.randn(4, 4).relu().to_sparse(layout=layout)))
    weight, x = model.weight, torch.randn(4, 5)
    x[1, 1] = torch.inf
    assert_agrees(model, (x[:, :3].clone(),), (x,), dynamic_shapes=({1: Dim.DYNAMIC},))
    assert model.weight is weight


def test_other_uses_of_a_sparse_weight_are_refused_by_name():
    with pytest.raises(torchlower.LoweringError, match=r"(?s)'mul' cannot take a sparse weight.*test_substitutes"):
        torchlower.lower(Holder(lambda w, x: w * x, torch.eye(2).to_sparse()), torch.ones(2, 2))


@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8, torch.qint32])
def test_quantized_tensors(dtype):
    def program(weight, x):
        q = torch.quantize_per_tensor(x, 0.125, 3, dtype)
        by_tensors = torch.quantize_per_tensor(x, x.max() / 53, torch.tensor(2), dtype)
        rows = torch.quantize_per_channel(x, torch.tensor([0.125, 0.37]), torch.tensor([1, 4]), 0, dtype)
        return q.int_repr(), torch.dequantize(q.t()), by_tensors.dequantize(), rows.dequantize() + weight.dequantize()

    weight = nn.Buffer(torch.quantize_per_tensor(torch.randn(400), 0.05, 1, dtype))
    assert_agrees(Holder(program, weight), (torch.arange(-400, 400).reshape(2, -1) / 16,))


def test_quantized_result():
    def quantize(x):
        return torch.quantize_per_tensor(x, 0.1, 3, torch.quint8)

    x = torch.randn(5)
    assert torch.equal(torchlower.compile(quantize, x, engine=ENGINE)(x), quantize(x))
    with pytest.raises(torchlower.LoweringError, match="'relu' cannot take a quantized tensor"):
        torchlower.lower(lambda x: torch.relu(quantize(x)), x)


def test_calibrated_fake_quantize_module():
    model = torch.ao.quantization.FakeQuantize()
    model(torch.randn(50))
    model.disable_observer()
    names = list(model.state_dict())
    assert_agrees(model, (torch.randn(20),))
    assert list(model.state_dict()) == names


class Packing(nn.Module):
    def __init__(self, layer, total_length):
        super().__init__()
        self.layer, self.total_length = layer, total_length

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, final = self.layer(packed)
        return packed.data, packed.batch_sizes, rnn.pad_packed_sequence(output, True, -1.0, self.total_length), final


@pytest.mark.parametrize(
    "layer, total_length",
    [(nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), None), (nn.GRU(3, 2, bias=False), 6)],
    ids=["lstm", "gru"],
)
def test_packed_sequences_take_their_lengths_from_each_call(layer, total_length):
    x, lengths = torch.randn(3, 5, 3), torch.tensor([2, 4, 1])
    spoilt = copy.deepcopy(x)
    spoilt[0, 2:] = torch.nan
    compiled = assert_agrees(Packing(layer, total_length), (x, torch.tensor([5, 3, 3])), (spoilt, lengths))
    with pytest.raises(torchlower.ArgumentError, match="each length must be from 1"):
        compiled(x, torch.tensor([2, 0, 1]))


def test_exported_program_with_a_sparse_weight():
    model, x = Holder(torch.mm, nn.Buffer(torch.eye(3).flip(0).to_sparse_csr())), torch.randn(3, 2)
    assert_matches(torchlower.compile(torch.export.export(model, (x,)), engine=ENGINE)(x), model(x))


@torch.no_grad()
def test_encoder_that_a_function_closes_over():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    assert_agrees(lambda x, mask: model(x, src_key_padding_mask=mask), (torch.randn(2, 4, 8), TRAILING))
