"""Curves' coefficients under a prior that is estimated along with them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchmc._solvers.newton import Problem, Quadratic
from torchmc._solvers.splines.shrinkage import Shrinkage

_ROUNDING = 1e-6  # of a Hessian that was multiplied in float32, which must stay positive


class Posterior(Problem):
    """The log loss plus the prior's penalty. The prior is estimated anew at every step.

    No move changes a coefficient by more than ``limit``.
    """

    cheap_steps = False

    def __init__(
        self, likelihood: Callable[[Tensor], Quadratic], prior: Shrinkage, limit: float = math.inf
    ) -> None:
        self.likelihood, self.prior, self.limit = likelihood, prior, limit
        self.last: Tensor | None = None

    def __call__(self, point: Tensor) -> Quadratic:
        return self.likelihood(point)

    def penalised(self, loss: Tensor, point: Tensor) -> Tensor:
        return loss + self.prior.penalty(point)

    def propose(self, point: Tensor, here: Quadratic, taken: Tensor) -> tuple[Tensor, Tensor]:
        _, gradient, hessian = here
        hessian.diagonal(0, 2, 3).mul_(1 + _ROUNDING)
        shape = *hessian.shape[:3], 1
        pull = (hessian @ point.view(shape)).sub_(gradient.view(shape))
        move = self._calmed((self.prior.solve(hessian, pull, taken) - point).view(shape), taken)
        # A move within one standard error, and short in logits, leaves a negligible one after it.
        surprise, move = torch.linalg.vecdot(move, hessian @ move, dim=2), move.flatten(1)
        return move, (surprise.amax((1, 2)) < 1) & (move.abs().amax(1) < 0.2)

    def _calmed(self, move: Tensor, taken: Tensor) -> Tensor:
        """Shorten the ``(B, S, n, 1)`` moves of the Hessian's blocks that swing to and fro.

        One surprising label in a small group can look like strong evidence from here, and like
        none from where that leads, so that prior and coefficients chase each other for ever. A
        block that turns back may from then on go only half as far, which bisects the swing.
        """
        size = move.abs().amax(2, keepdim=True)
        if self.last is None:
            self.last, self.longest = torch.zeros_like(move), torch.full_like(size, self.limit)
        half, taken = self.last.abs().amax(2, keepdim=True) / 2, taken[:, None, None, None]
        swings = taken & ((move * self.last).sum(2, keepdim=True) < 0) & (size > half)
        torch.where(swings, half, self.longest, out=self.longest)
        move = move * (self.longest / size).clamp_(max=1)
        torch.where(taken, move, self.last, out=self.last)
        return move
