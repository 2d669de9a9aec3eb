"""Curves' coefficients under a prior that is estimated along with them."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchmc._solvers.newton import Problem, Quadratic
from torchmc._solvers.splines.shrinkage import Shrinkage

_ROUNDING = 1e-6  # of a Hessian that was multiplied in float32, which must stay positive


def label_variances(probs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's squared residual, and what its label being 0 or 1 would add to that."""
    return (target - probs).square_(), torch.addcmul(target, target, target, value=-1)


def label_noise(observed: Tensor, softness: Tensor) -> Tensor:
    """The labels' variance over that of 0/1 labels, from the sums of those two."""
    return ((observed + 1) / (observed + 1 + softness)).clamp(min=0.01)


class Posterior(Problem):
    """The log loss plus the prior's penalty. The prior is estimated anew at every step."""

    cheap_steps = False

    def __init__(self, likelihood: Callable[[Tensor], Quadratic], prior: Shrinkage) -> None:
        self.likelihood, self.prior = likelihood, prior

    def __call__(self, point: Tensor) -> Quadratic:
        return self.likelihood(point)

    def penalised(self, loss: Tensor, point: Tensor) -> Tensor:
        return loss + self.prior.penalty(point)

    def propose(self, point: Tensor, here: Quadratic, taken: Tensor) -> tuple[Tensor, Tensor]:
        _, gradient, hessian = here
        hessian.diagonal(0, 2, 3).mul_(1 + _ROUNDING)
        shape = *hessian.shape[:3], 1
        pull = (hessian @ point.view(shape)).sub_(gradient.view(shape))
        move = self.prior.solve(hessian, pull, taken) - point
        # A move within one standard error, and short in logits, leaves a negligible one after it.
        surprise = torch.linalg.vecdot(move.view(shape), hessian @ move.view(shape), dim=2)
        return move, (surprise.amax((1, 2)) < 1) & (move.abs().amax(1) < 0.2)
