"""Newton's method, and the small logistic models that it solves."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchmc._ops.cells import row_blocks

# Loss, gradient and Hessian at a point.
Quadratic = tuple[Tensor, Tensor, Tensor]


def log_loss(logits: Tensor, target: Tensor) -> Tensor:
    return softplus(logits, threshold=40) - target * logits


def newton_step(
    objective: Callable[[Tensor], Quadratic], point: Tensor, here: Quadratic, step: Tensor
) -> tuple[Tensor, Quadratic]:
    """Halve ``step`` until it lowers the loss; the new point and the objective there."""
    for _ in range(40):
        there = objective(point + step)
        if there[0] <= here[0] + 1e-12 * here[0].abs():
            return point + step, there
        step = step / 2
    return point, here


def minimise(objective: Callable[[Tensor], Quadratic], point: Tensor) -> Tensor:
    """The minimum of a convex mean loss. Where there is none, a point at which it is flat."""
    here = objective(point)
    for _ in range(100):
        _, gradient, hessian = here
        step = -torch.linalg.pinv(hessian, rtol=1e-13, hermitian=True) @ gradient
        if -gradient @ step < 1e-11:
            return point + step
        point, here = newton_step(objective, point, here, step)
    return point


def fit_logistic(
    features: Tensor, target: Tensor, weight: Tensor, offset: Tensor | None = None
) -> Tensor:
    """``(P,)`` coefficients of least weighted log loss for ``(P, N)`` float64 features."""
    scale = features.abs().amax(1).clamp(min=1e-100)
    features, weight = features / scale[:, None], weight / weight.sum()

    def block_sums(coefficients: Tensor, block: slice) -> Quadratic:
        x, y, w = features[:, block], target[block], weight[block]
        logits = coefficients @ x if offset is None else coefficients @ x + offset[block]
        probs = logits.sigmoid()
        return log_loss(logits, y) @ w, x @ ((probs - y) * w), (x * (probs * (1 - probs) * w)) @ x.T

    def objective(coefficients: Tensor) -> Quadratic:
        blocks = row_blocks(target.shape[0], 4, target.device)
        parts = zip(*(block_sums(coefficients, block) for block in blocks), strict=True)
        loss, gradient, hessian = (torch.stack(part).sum(0) for part in parts)
        return loss, gradient, hessian

    return minimise(objective, torch.zeros_like(scale)) / scale


def fit_softmax_scale(logits: Tensor, labelled: Tensor, weight: Tensor) -> Tensor:
    """The ``(1,)`` factor on ``(N, K)`` logits of least log loss; ``labelled`` is the label's."""
    weight = weight / weight.sum()

    def objective(factor: Tensor) -> Quadratic:
        log_probs = (logits * factor).log_softmax(1)
        probs = log_probs.exp()
        mean = (probs * logits).sum(1)
        spread = (probs * (logits - mean[:, None]).square()).sum(1)
        loss = (logits[:, 0] - labelled) * factor - log_probs[:, 0]
        return loss @ weight, ((mean - labelled) @ weight)[None], (spread @ weight)[None, None]

    return minimise(objective, weight.new_zeros(1))


def infinity_stand_in(logits: Tensor) -> Tensor:
    """The size given to infinite logits: past every finite one, and past float32's resolution."""
    return logits.nan_to_num(posinf=0, neginf=0).abs().max().clamp(min=16.7)


def finite(logits: Tensor, stand_in: Tensor | float) -> Tensor:
    return torch.where(logits.abs() > 1e38, logits.sign() * stand_in, logits)
