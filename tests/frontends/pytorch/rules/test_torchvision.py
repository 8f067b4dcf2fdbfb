"""torchvision's operators and detection models. Its wheels need a CUDA build of PyTorch, so it may be missing."""

import pytest
import torch

import torchlower
from tests.helpers import DEEP, assert_matches, gradients, slow

torchvision = pytest.importorskip("torchvision")
vision = torchvision.ops
ENGINES = ["native", *slow("interpreter", "xla", "iree")]


def random_boxes(count, extent, low=0.0):
    corners = torch.rand(count, 2, 2) * (extent - low) + low
    return torch.cat([corners.amin(1), corners.amax(1)], 1)


def regions(count=9):
    """Some lie partly or wholly outside, one is a point and one is upside down."""
    odd = torch.tensor([[5.0, 5, 5, 5], [9, 9, 3, 3], [60, 60, 80, 80], [1, 3, 9, 13], [-5, -1, 27, 21]])
    boxes = torch.cat([random_boxes(count, 30, -6), odd])
    return torch.cat([torch.randint(2, (len(boxes), 1)).float(), boxes], 1)


def check(function, *args, engine, **options):
    assert_matches(torchlower.compile(function, args, engine=engine, **options)(*args), function(*args), cancels=DEEP)


@pytest.mark.parametrize("engine", ENGINES)
def test_nms(engine):
    def suppress(boxes, scores):
        return [vision.nms(boxes, scores, threshold) for threshold in (0.0, 0.3, 0.7)]

    count = torch.export.Dim("count", max=500)
    example = random_boxes(50, 20), torch.rand(50)
    compiled = torchlower.compile(suppress, example, engine=engine, dynamic_shapes=({0: count}, {0: count}))
    on_the_threshold = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1], [0, 0, 7, 1]]), torch.tensor([3.0, 2, 1])
    tied = random_boxes(300, 8).round(), torch.randint(5, (300,)).float()
    for args in (example, on_the_threshold, tied, (torch.zeros(0, 4), torch.zeros(0))):
        assert_matches(compiled(*args), suppress(*args))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("count", [200, 1200])
def test_batched_nms(engine, count):
    batched_nms = vision.batched_nms

    def suppress(boxes, scores, labels):
        chosen = scores > 0.05
        return batched_nms(boxes[chosen], scores[chosen], labels[chosen], 0.3)

    check(suppress, random_boxes(count, 20, -20), torch.rand(count), torch.randint(4, (count,)), engine=engine)


class Pools(torch.nn.Module):
    def forward(self, x, rois):
        options = [(-1, False), (-1, True), (2, False), (3, True)]
        aligned = [vision.roi_align(x, rois, (3, 4), 0.5, samples, shifts) for samples, shifts in options]
        return *aligned, vision.roi_pool(x, rois, (3, 2), 0.5)


class Deformable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = vision.DeformConv2d(12, 4, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), bias=False)
        self.grouped = vision.DeformConv2d(12, 4, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2)

    def forward(self, x, offset, mask):
        return self.plain(x, offset[:, :12]), self.grouped(x, offset, mask)


def layers():
    yield Pools(), (torch.randn(2, 3, 10, 13), regions())
    yield Deformable(), (torch.randn(2, 12, 7, 6), 2 * torch.randn(2, 36, 4, 4), torch.rand(2, 18, 4, 4))


@pytest.mark.parametrize("engine", ENGINES)
def test_layers(engine):
    for model, args in layers():
        check(model, *args, engine=engine)


@pytest.mark.parametrize("engine", ENGINES)
def test_gradients(engine):
    for model, args in layers():
        args = [x.requires_grad_(x.ndim == 4) for x in args]
        compiled = torch.compile(model, backend="torchlower", options={"engine": engine}, fullgraph=True)
        assert_matches(gradients(compiled, model, args), gradients(model, model, args), cancels=DEEP)


def test_the_torch_dialect_keeps_the_operators():
    text = str(torchlower.lower(lambda *a: vision.nms(*a, 0.5), (random_boxes(5, 9), torch.rand(5)), target="torch"))
    assert "torchvision.nms" in text


def detector(name):
    options = {"weights_backbone": None, "num_classes": 4}
    if "ssd" not in name:
        options |= {"min_size": 96, "max_size": 128}
    if "rcnn" in name:
        options |= {"rpn_post_nms_top_n_test": 40, "box_detections_per_img": 20}
    else:
        options |= {"score_thresh": 0.011, "topk_candidates": 50, "detections_per_img": 20}
    model = torchvision.models.get_model(name, **options).eval()
    for layer in model.backbone.modules():  # untrained statistics would make every score alike
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
    with torch.no_grad():
        model.backbone(torch.randn(4, 3, 96, 128))
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "xla", "iree"])
@pytest.mark.parametrize(
    "name", ["fasterrcnn_mobilenet_v3_large_fpn", "fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn"]
)
def test_a_detection_model_lowers_whole(name, engine):
    model, images = detector(name), [torch.rand(3, 90, 120), torch.rand(3, 100, 80)]
    with torch.no_grad():
        if engine == "native":
            compiled = torchlower.compile(model, (images,))
        else:
            compiled = torchlower.lower(model, (images,), target="stablehlo" if engine == "xla" else "linalg").compile()
        for given in (images, [torch.rand_like(image) for image in images]):
            expected = model(given)
            assert all(len(found["boxes"]) for found in expected)
            assert_matches(compiled(given), expected, 1e-3, cancels=DEEP)
