"""The small logistic models: Platt's, a temperature, and their like."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._inputs.classes import at_label
from torchmc._inputs.rows import LogitRows
from torchmc._ops.policy import allocate, row_blocks, surely_none
from torchmc._solvers.newton import Problem, Quadratic, minimise

_CERTAIN = 16.7  # the logit at which a float32 probability reaches 1


def log_loss(logits: Tensor, target: Tensor, probs: Tensor) -> Tensor:
    """Each row's loss. ``probs`` is the sigmoid of the logits, which saves an exponential."""
    of_likelier = probs.maximum(1 - probs).log_()
    return torch.addcmul(logits.relu() - of_likelier, target, logits, value=-1)


class _SumOverRows(Problem):
    def __init__(self, of_block: Callable[[Tensor, slice], Quadratic], blocks: list[slice]) -> None:
        self.of_block, self.blocks = of_block, blocks

    def __call__(self, point: Tensor) -> Quadratic:
        sums = self.of_block(point, self.blocks[0])
        for block in self.blocks[1:]:
            for total, part in zip(sums, self.of_block(point, block), strict=True):
                total += part
        self.last_loss = sums[0]
        return sums


def by_row(features_of: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
    """``(..., P, N)`` features of ``(..., N)`` logits, made a block at a time as ``(P, n)``."""
    flat = logits.flatten()
    features = allocate(flat, features_of(flat[:0]).shape[0], flat.shape[0])
    for block in row_blocks(flat.shape[0], 8, flat.device):
        features[:, block] = features_of(flat[block])
    return features.unflatten(1, logits.shape).movedim(0, -2)


def fit_logistic(
    features: Tensor, target: Tensor, weight: Tensor, offset: Tensor | None = None
) -> Tensor:
    """``(..., P)`` coefficients of least weighted log loss for ``(..., P, N)`` float64 features.

    The other arguments are ``(..., N)``, with one leading size at most.
    """
    if features.ndim == 2:
        return fit_logistic(features[None], target[None], weight[None])[0]
    scale = features.amax(2).maximum(-features.amin(2)).clamp_(min=1e-100)
    # The loss is a mean, in coefficients of features that are scaled to a largest size of 1.
    per_weight = weight.sum(1).reciprocal_()
    per_scale = per_weight[:, None] / scale
    per_square = per_scale[:, :, None] / scale[:, None]

    def of_block(scaled: Tensor, block: slice) -> Quadratic:
        x, y, w = features[..., block], target[:, block], weight[:, block]
        logits = ((scaled / scale)[..., None] * x).sum(1)
        logits = logits if offset is None else logits.add_(offset[:, block])
        probs, weighted = logits.sigmoid(), x * w[:, None]
        # Sums, not matrix products: on a GPU one thread block would take all these rows.
        gradient = torch.linalg.vecdot(weighted, (probs - y)[:, None])
        curved = weighted.mul_(torch.addcmul(probs, probs, probs, value=-1)[:, None])
        hessian = torch.linalg.vecdot(curved[:, :, None], x[:, None])
        loss = torch.linalg.vecdot(log_loss(logits, y, probs), w) * per_weight
        return loss, gradient * per_scale, hessian * per_square

    blocks = row_blocks(target.shape[1], 8 * target.shape[0], target.device)
    return minimise(_SumOverRows(of_block, blocks), torch.zeros_like(scale)) / scale


def fit_softmax(
    features_of: Callable[[Tensor], Tensor], rows: LogitRows, start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """``(P,)`` coefficients, and their least mean log loss.

    Features are ``(P, K, n)``, of ``(K, n)`` logits: sums along a short last axis are slow.
    """
    logits, weight = rows.logits, rows.weight_or_ones() / rows.weight_or_ones().sum()

    def of_block(point: Tensor, block: slice) -> Quadratic:
        features = features_of(classes_first(logits[block]))
        below = features - features.amax(1, keepdim=True)
        label = torch.stack([at_label(feature.T, rows.target[block]) for feature in below])
        scores = (below * point[0, :, None, None]).sum(0)
        top = scores.amax(0)
        probs = scores.sub_(top).exp_()
        loss = (total := probs.sum(0)).log() + top - point[0] @ label
        mean = (probs.div_(total) * below).sum(1)
        below -= mean[:, None]
        spread = (below * (probs * weight[block])).flatten(1) @ below.flatten(1).T
        return (loss @ weight[block])[None], ((mean - label) @ weight[block])[None], spread[None]

    count = len(features_of(classes_first(logits[:1])))
    blocks = row_blocks(logits.shape[0], 2 * logits.shape[1] * count, logits.device)
    problem = _SumOverRows(of_block, blocks)
    point = minimise(problem, weight.new_zeros(1, count) if start is None else start[None])
    return point[0], problem.last_loss[0]


def classes_first(values: Tensor) -> Tensor:
    """``(n, K)`` as ``(K, n)`` in float64."""
    return values.T.to(torch.float64, memory_format=torch.contiguous_format)


def finite_and_infinite(logits: Tensor) -> Tensor:
    """``(2, ...)`` the logits with 0 for infinite ones, and the signs of those."""
    infinite = logits.abs() > 1e38
    return torch.stack([logits.masked_fill(infinite, 0), logits.sign() * infinite])


def infinity_stand_in(logits: Tensor, fit_apart: Callable[[], Tensor]) -> Tensor:
    """The size given to infinite logits: past every finite one, and what their labels bear out.

    A share of no votes is not a probability of 0. If it were taken as nearly that, a few labels
    against it would flatten the whole fit.

    Args:
        fit_apart: Gives the coefficients of :func:`finite_and_infinite`, first among others.
    """

    def largest(some: Tensor) -> Tensor:
        return torch.stack([some.nan_to_num(posinf=0, neginf=0).abs_().max(), some.abs().max()])

    blocks = row_blocks(logits.shape[0], logits[0].numel(), logits.device)
    of_finite, of_all = torch.stack([largest(logits[block]) for block in blocks]).amax(0).double()
    most = of_finite.clamp(min=_CERTAIN)
    if of_all <= 1e38:
        return most
    slope, size = fit_apart()[:2]
    return torch.where(slope > 0, (size / slope).maximum(1.05 * of_finite).minimum(most), most)


def softmax_stand_in(rows: LogitRows) -> Tensor:
    """:func:`infinity_stand_in` for one factor on ``(N, K)`` logits."""
    return infinity_stand_in(rows.logits, lambda: fit_softmax(finite_and_infinite, rows)[0])


def binary_stand_in(logits: Tensor, target: Tensor, weight: Tensor, with_level: bool) -> Tensor:
    """:func:`infinity_stand_in` for a straight line in ``(..., N)`` logits: one for them all."""
    logits, target, weight = logits.flatten(), target.flatten(), weight.flatten()

    def features(some: Tensor) -> Tensor:
        return pad(finite_and_infinite(some), (0, 0, 0, int(with_level)), value=1)

    return infinity_stand_in(logits, lambda: fit_logistic(by_row(features, logits), target, weight))


def finite(logits: Tensor, stand_in: Tensor | float) -> Tensor:
    infinite = logits.abs() > 1e38
    return (
        logits if surely_none(infinite) else torch.where(infinite, logits.sign() * stand_in, logits)
    )
