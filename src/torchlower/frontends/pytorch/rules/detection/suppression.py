"""Non-maximum suppression."""

from torchlower.frontends.pytorch.capture.detection import NMS, threshold_below
from torchlower.frontends.pytorch.rules.masks import true_coordinates
from torchlower.frontends.pytorch.rules.registry import rule
from torchlower.ir import DType, Value, ops


def _overlap(a: list[Value], b: list[Value]) -> Value:
    """The intersection over the union of boxes that are given as their four coordinates and their area."""
    width, height = (ops.maximum(ops.minimum(a[i + 2], b[i + 2]) - ops.maximum(a[i], b[i]), 0) for i in (0, 1))
    shared = width * height
    return shared / (a[4] + b[4] - shared)


@rule(NMS, widen=True)
def select_boxes(
    boxes: Value,
    scores: Value,
    iou_threshold: Value,
    eligible: Value | None = None,
    limit: Value | None = None,
    labels: Value | None = None,
) -> Value:
    """Rows of (image, class, box), for each image and class by falling score.

    `boxes` is [images, boxes, 4], with the low corner first, and `scores` and `eligible` are [images, classes, boxes].
    A class keeps at most `limit` boxes. With `labels`, [images, boxes], a box suppresses only those of its own label.
    Each pass of the loop keeps one box for every image and class, so memory grows only with the number of boxes.
    """
    images, _, count = scores.shape
    boxes = ops.assume_shape(boxes, (images, count, 4), "each box needs a score")
    if 0 in scores.shape:
        return ops.full((0, 3), 0, DType.I64)
    order = ops.sort_with_positions(scores, 2, descending=True)[1]
    image, category, rank = (ops.iota(scores.shape, axis) for axis in range(3))
    columns = [boxes[..., at] for at in range(4)]
    columns += [(columns[2] - columns[0]) * (columns[3] - columns[1]), *([] if labels is None else [labels])]
    ordered = [ops.gather(column, [image, order]) for column in columns]
    most = count if limit is None else ops.reshape(limit, ())

    def keep_best(passes: Value, waiting: Value, kept: Value) -> list[Value]:
        place = ops.iota(scores.shape, 2)
        first = ops.reduce_min(ops.where(waiting, place, count), 2, keepdim=True)
        best = [ops.gather(x, [ops.iota(first.shape, 0), ops.iota(first.shape, 1), first]) for x in ordered]
        covered = _overlap(best, ordered) > ops.reshape(iou_threshold, ())
        if labels is not None:
            covered = covered & ops.eq(best[5], ordered[5])
        is_best = ops.eq(place, first)
        return [passes + 1, waiting & ~(covered | is_best), kept | is_best]

    waiting = ops.full(scores.shape, True, DType.BOOL)
    if eligible is not None:
        waiting = ops.gather(ops.broadcast_to(eligible, scores.shape), [image, category, order])
    _, _, kept = ops.while_loop(
        lambda passes, waiting, _: (passes < most) & ops.reduce(waiting, "or"),
        keep_best,
        [ops.constant(0), waiting, ops.full(rank.shape, False, DType.BOOL)],
    )
    found = true_coordinates(kept)
    return ops.stack([*found[:2], ops.gather(order, found)], 1)


@rule("torchvision::nms", widen=True)
def nms(boxes: Value, scores: Value, iou_threshold: float) -> Value:
    threshold = ops.constant(iou_threshold if boxes.dtype is DType.F64 else threshold_below(iou_threshold), boxes.dtype)
    return select_boxes(boxes[None], scores[None, None], threshold)[:, 2]
