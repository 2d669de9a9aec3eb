"""The small logistic models: Platt's, a temperature, and their like."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchmc._ops.policy import allocate, row_blocks, surely_none
from torchmc._solvers.newton import Problem, Quadratic, minimise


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
        return sums


def by_row(features_of: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
    """``(P, N)`` features, made a block of ``(N,)`` logits at a time."""
    features = allocate(logits, features_of(logits[:0]).shape[0], logits.shape[0])
    for block in row_blocks(logits.shape[0], 8, logits.device):
        features[:, block] = features_of(logits[block])
    return features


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

    blocks = row_blocks(target.shape[1], 8, target.device)
    return minimise(_SumOverRows(of_block, blocks), torch.zeros_like(scale)) / scale


def fit_softmax_scale(logits: Tensor, labelled: Tensor, weight: Tensor, infinity: Tensor) -> Tensor:
    """The ``(1,)`` factor on ``(N, K)`` logits of least log loss; ``labelled`` is the label's."""
    weight = weight / weight.sum()

    def of_block(factor: Tensor, block: slice) -> Quadratic:
        scores, label = finite(logits[block].double(), infinity), labelled[block]
        top = scores.amax(1)
        below = scores - top[:, None]
        log_probs = (below * factor).log_softmax(1)
        loss = (below[:, 0] + top - label) * factor[0] - log_probs[:, 0]
        probs = log_probs.exp_()
        mean = torch.linalg.vecdot(probs, below)
        spread = torch.linalg.vecdot(probs, below.sub_(mean[:, None]).square_())
        sums = torch.stack([loss, mean + top - label, spread]) @ weight[block]
        return sums[:1], sums[None, 1:2], sums[None, None, 2:]

    blocks = row_blocks(logits.shape[0], 4 * logits.shape[1], logits.device)
    return minimise(_SumOverRows(of_block, blocks), weight.new_zeros(1, 1))[0]


def infinity_stand_in(logits: Tensor) -> Tensor:
    """The size given to infinite logits: past every finite one, and past float32's resolution."""

    def largest_finite(some: Tensor) -> Tensor:
        return some.nan_to_num(posinf=0, neginf=0).abs_().max().double()

    blocks = row_blocks(logits.shape[0], logits[0].numel(), logits.device)
    return torch.stack([largest_finite(logits[block]) for block in blocks]).max().clamp(min=16.7)


def finite(logits: Tensor, stand_in: Tensor | float) -> Tensor:
    infinite = logits.abs() > 1e38
    return (
        logits if surely_none(infinite) else torch.where(infinite, logits.sign() * stand_in, logits)
    )
