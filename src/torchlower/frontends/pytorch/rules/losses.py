"""Losses that pick a class for each sample, and their gradients."""

from torchlower.frontends.pytorch.rules.registry import aten, result_shape, rule
from torchlower.frontends.pytorch.rules.searching import pick_along_last
from torchlower.ir import DType, Value, ops
from torchlower.ir.ops import Operand

_NONE, _MEAN = 0, 1


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == _NONE:
        return ops.reshape(losses, result_shape())
    return ops.mean(losses) if reduction == _MEAN else ops.reduce_sum(losses)


def _with_batch(x: Value, target: Value) -> tuple[Value, Value]:
    """Scores with the classes on axis 1, and a class for each of their other positions."""
    x = x if x.rank >= 2 else ops.reshape(x, (1, x.numel))
    return x, ops.reshape(ops.convert(target, DType.I64), (x.shape[0], *x.shape[2:]))


def _class_weights(weight: Value | None, target: Value, like: Value) -> Value:
    return ops.full(target.shape, 1, like.dtype) if weight is None else ops.gather(ops.flatten(weight), [target])


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default, widen=True)
def nll_loss(x: Value, target: Value, weight: Value | None, reduction: int, ignored: Operand) -> list[Value]:
    scores, target = _with_batch(x, target)
    places = [ops.iota(target.shape, axis) for axis in range(target.rank)]
    picked = ops.gather(scores, [places[0], target, *places[1:]])
    counted, weights = ops.ne(target, ignored), _class_weights(weight, target, x)
    losses, total_weight = ops.where(counted, -picked * weights, 0), ops.reduce_sum(ops.where(counted, weights, 0))
    if reduction == _NONE:
        return [ops.reshape(losses, result_shape()), total_weight if x.rank == 1 else ops.zeros_like(total_weight)]
    total = ops.reduce_sum(losses)
    return [total / total_weight if reduction == _MEAN else total, total_weight]


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default, widen=True)
def nll_loss_backward(
    grad: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Operand, total_weight: Value
) -> Value:
    """A comparison in place of a scatter, so that an engine fuses it into the softmax's gradient."""
    scores, target = _with_batch(x, target)
    grad = ops.reshape(grad, target.shape if reduction == _NONE else ())
    shares = -(grad / total_weight if reduction == _MEAN else grad) * _class_weights(weight, target, x)
    shares = ops.where(ops.ne(target, ignored), shares, 0)
    is_target = ops.eq(ops.iota(scores.shape, 1), target[:, None])
    return ops.reshape(ops.where(is_target, shares[:, None], 0), x.shape)


def _row_gradient(grad: Value, scores: Value, reduction: int) -> Value:
    """The gradient of each sample's sum of hinges, as a column."""
    return ops.flatten(grad)[:, None] / (scores.numel if reduction == _MEAN else scores.shape[1])


def _margins(x: Value, target: Value, margin: Operand, weight: Value | None) -> tuple[Value, Value, Value]:
    """By how much each other class violates the margin, which class is the target, and its weight."""
    scores, target = _with_batch(x, target)
    is_target = ops.eq(ops.iota(scores.shape, 1), target[:, None])
    excess = margin - pick_along_last(scores, target[:, None]) + scores
    return ops.where((excess > 0) & ~is_target, excess, 0), is_target, _class_weights(weight, target, x)[:, None]


@rule(aten.multi_margin_loss.default, widen=True)
def multi_margin_loss(x: Value, target: Value, p: int, margin: Operand, weight: Value | None, reduction: int) -> Value:
    excess, _, weights = _margins(x, target, margin, weight)
    return _reduced(ops.mean(excess**p * weights, 1), reduction)


@rule(aten.multi_margin_loss_backward.default, widen=True)
def multi_margin_loss_backward(
    grad: Value, x: Value, target: Value, p: int, margin: Operand, weight: Value | None, reduction: int
) -> Value:
    excess, is_target, weights = _margins(x, target, margin, weight)
    slopes = (ops.convert(excess > 0, x.dtype) if p == 1 else 2 * excess) * weights
    slopes = ops.where(is_target, -ops.reduce_sum(slopes, 1, keepdim=True), slopes)
    return ops.reshape(slopes * _row_gradient(grad, excess, reduction), x.shape)


def _label_margins(x: Value, target: Value) -> tuple[Value, Value]:
    """By how much each other class (last axis) violates the margin of each label, and how often each is listed."""
    scores = x if x.rank == 2 else ops.reshape(x, (1, x.numel))
    target = ops.reshape(target, scores.shape)
    labels = ops.where(ops.scan(target < 0, "or", 1), -1, target)  # the first negative number ends the list
    counts = ops.scatter(ops.zeros_like(scores), [ops.iota(scores.shape, 0), labels], 1, "add")
    excess = 1 - scores[:, :, None] + scores[:, None]
    return ops.where((excess > 0) & (counts > 0)[:, :, None] & ops.eq(counts, 0)[:, None], excess, 0), counts


@rule(aten.multilabel_margin_loss.default, widen=True)
def multilabel_margin_loss(x: Value, target: Value, reduction: int) -> Value:
    excess, counts = _label_margins(x, target)
    return _reduced(ops.mean(ops.reduce_sum(excess, 2) * counts, 1), reduction)


@rule(aten.multilabel_margin_loss_forward.default, widen=True)
def multilabel_margin_loss_and_labels(x: Value, target: Value, reduction: int) -> list[Value]:
    is_label = _label_margins(x, target)[1] > 0
    return [multilabel_margin_loss(x, target, reduction), ops.reshape(is_label, result_shape(1))]


@rule(aten.multilabel_margin_loss_backward.default, widen=True)
def multilabel_margin_loss_backward(grad: Value, x: Value, target: Value, reduction: int, _: Value) -> Value:
    excess, counts = _label_margins(x, target)
    pairs = ops.where(excess > 0, counts[:, :, None], 0)
    slopes = ops.reduce_sum(pairs, 1) - ops.reduce_sum(pairs, 2)
    return ops.reshape(slopes * _row_gradient(grad, counts, reduction), x.shape)
