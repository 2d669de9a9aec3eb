"""How far to trust each group's own rows: prior variances, averaged over what the data allow.

A coefficient's prior spread is log-normal about that of its kind (level, slope or bend) over all
groups, which is log-normal about one spread for everything. All three are summed over a grid
instead of maximised, so that weak evidence moves them little and none is needed to start.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

KINDS = 3  # level, slope, bend


class Belief(NamedTuple):
    """Typical prior spreads in logits, and the standard deviations of their logs at each tier."""

    spreads: tuple[float, float, float]
    overall: float
    between_kinds: float
    between_groups: float


def _log_normal(gap: Tensor, deviation: float) -> Tensor:
    # A thin, wide component lets one group, or one kind, stand far from the rest.
    mixture = (-0.5 * (gap / deviation) ** 2).exp() + 0.001 * (-0.5 * (gap / 3) ** 2).exp()
    return mixture / mixture.sum(-1, keepdim=True)


def _normalised(log_weight: Tensor) -> Tensor:
    return (log_weight - log_weight.amax(-1, keepdim=True)).clamp_(min=-200).exp_()


class Shrinkage:
    """The Gaussian prior under which ``(T, B)`` coefficients have their full posterior means.

    Args:
        kind: ``(B,)`` the kind of each basis function.
        scale: ``(B,)`` each basis function's spread relative to its kind's.
        noise: ``(T,)`` how much noisier each term's rows are than the likelihood assumes.
    """

    def __init__(self, belief: Belief, kind: Tensor, scale: Tensor, noise: Tensor) -> None:
        grid = torch.linspace(math.log(0.003), math.log(20), 30, out=scale.new_empty(30))
        gap = grid - grid[:, None]
        spreads = scale.new_tensor(belief.spreads)
        self.top = _log_normal(grid - spreads[0].log(), belief.overall)
        shifts = (spreads / spreads[0]).log()[:, None, None]
        self.kind_given_top = _log_normal(gap - shifts, belief.between_kinds)
        self.group_given_kind = _log_normal(gap, belief.between_groups)
        self.kind, self.noise = kind, noise[:, None]
        self.of_kind = (kind == torch.arange(KINDS, device=kind.device)[:, None]).to(scale.dtype)
        self.candidates = (scale[:, None] * grid.exp()).square()
        self.variance = (scale * spreads[kind]).square() / self.noise

    def _posterior(self, hessian: Tensor, pull: Tensor) -> tuple[Tensor, Tensor]:
        """Posterior means, and posterior over prior variances."""
        spread = self.variance.sqrt().flatten()
        precision = hessian * spread * spread[:, None]
        precision.diagonal().add_(1)
        covariance = torch.cholesky_inverse(torch.linalg.cholesky_ex(precision).L)
        mean = spread * (covariance @ (spread * pull))
        return mean.view_as(self.variance), covariance.diagonal().view_as(self.variance)

    def _reconsider(self, mean: Tensor, remaining: Tensor) -> None:
        # What the data say of each coefficient once its own prior is taken away.
        information = ((1 / remaining - 1).clamp(min=0) / self.variance / self.noise)[..., None]
        pull = (mean / (remaining * self.variance * self.noise))[..., None]
        inflation = 1 + self.candidates * information
        reach = self.candidates / inflation
        group = _normalised(self.of_kind @ (pull.square() * reach - inflation.log()) * 0.5)
        if group.shape[0] > 1:  # everyone's curve is already fitted, so says nothing of groups
            group[-1] = 1

        up_from_group = group @ self.group_given_kind.T
        kind = _normalised(up_from_group.log().sum(0))
        up_from_kind = (self.kind_given_top @ kind[..., None])[..., 0]
        top = self.top * _normalised(up_from_kind.log().sum(0))
        kind = kind * ((top / up_from_kind)[:, None] @ self.kind_given_top)[:, 0]
        group = group * ((kind / up_from_group) @ self.group_given_kind)
        chance = (group / group.sum(-1, keepdim=True))[:, self.kind]

        variance = (chance * reach).sum(-1) / (chance / inflation).sum(-1) / self.noise
        self.variance = variance.pow(0.7) * self.variance.pow(0.3)  # damped: groups overlap

    def solve(self, hessian: Tensor, pull: Tensor, rounds: int) -> Tensor:
        """Update the prior for the loss ``b H b / 2 - pull b``; returns the posterior means."""
        for _ in range(rounds):
            self._reconsider(*self._posterior(hessian, pull))
        return self._posterior(hessian, pull)[0]
