"""How far to trust each group's own rows: prior variances, averaged over what the data allow.

A coefficient's prior spread is log-normal about that of its kind (level, slope or bend) over all
groups, which is log-normal about one spread for everything. All three are summed over a grid
instead of maximised, so that weak evidence moves them little and none is needed to start.

With m the typical spreads, and the deviations of :class:`Belief`::

    log top            ~ Normal(log m[level], overall)
    log kind[k]        ~ Normal(log top + log(m[k] / m[level]), between_kinds)
    log spread[g, k]   ~ Normal(log kind[k], between_groups)
    coefficient[g, f]  ~ Normal(0, spread[g, kind of f] * scale[f])

Each tier's normal is mixed with a thin, wide one.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

KINDS = 3  # level, slope, bend
_DAMPING = 0.7  # the share of each round's change, in logs, that is taken; groups overlap
_SPREADS = 0.003, 20.0, 30  # the least, the greatest and how many, in logits
_WIDE_HEIGHT, _WIDE_DEVIATION = 0.001, 3.0  # which let one group or kind stand far from the rest


class Belief(NamedTuple):
    """Typical prior spreads in logits, and the standard deviations of their logs at each tier."""

    spreads: tuple[float, float, float]
    overall: float
    between_kinds: float
    between_groups: float


class Tiers(NamedTuple):
    """A belief on a grid of M spreads, for B bases of K functions."""

    log_top: Tensor  # (M,)
    kind_given_top: Tensor  # (KINDS, M, M)
    group_given_kind: Tensor  # (M, M)
    of_kind: Tensor  # (KINDS, K) 1 where the function is of the kind
    candidates: Tensor  # (B, 1, K, M) the variance that each spread gives each function
    typical: Tensor  # (B, 1, K)


def _log_normal(gap: Tensor, deviation: float) -> Tensor:
    narrow, wide = ((-0.5 * (gap / each) ** 2).exp() for each in (deviation, _WIDE_DEVIATION))
    mixture = narrow + _WIDE_HEIGHT * wide
    return mixture / mixture.sum(-1, keepdim=True)


def on_a_grid(belief: Belief, scale: Tensor) -> Tiers:
    """``scale`` is ``(B, K)``, each basis function's spread relative to its kind's."""
    least, greatest, count = _SPREADS
    grid = torch.linspace(
        math.log(least), math.log(greatest), count, dtype=scale.dtype, device=scale.device
    )
    gap, spreads = grid - grid[:, None], scale.new_tensor(belief.spreads)
    kind = torch.arange(scale.shape[1], device=scale.device).clamp(max=KINDS - 1)
    return Tiers(
        _log_normal(grid - spreads[0].log(), belief.overall).log(),
        _log_normal(gap - (spreads / spreads[0]).log()[:, None, None], belief.between_kinds),
        _log_normal(gap, belief.between_groups),
        (kind == torch.arange(KINDS, device=scale.device)[:, None]).to(scale.dtype),
        (scale[:, None, :, None] * grid.exp()).square(),
        (scale * spreads[kind]).square()[:, None],
    )


class Shrinkage:
    """The Gaussian priors under which ``(B, T, K)`` coefficients have their full posterior means.

    A loss is ``b H b / 2 - pull b``. H is ``(B, S, n, n)``: its S blocks cover the T terms, and
    terms in different blocks share no row.

    Args:
        noise: ``(B, T)`` how much noisier each term's rows are than the likelihood assumes.
        ends_with_everyone: The last term's curve is fitted already, so it says nothing of groups.
    """

    rounds = 4  # of estimating the prior, for each Newton step

    def __init__(self, tiers: Tiers, noise: Tensor, ends_with_everyone: bool) -> None:
        self.tiers, self.noise = tiers, noise[..., None]
        self.precision = (self.noise / tiers.typical).contiguous()
        self._identity: Tensor | None = None
        self.half_by_kind = (tiers.of_kind / 2).repeat(noise.shape[1], 1, 1)
        if ends_with_everyone:
            self.half_by_kind[-1].zero_()

    def penalty(self, point: Tensor) -> Tensor:
        return torch.linalg.vecdot(point.square(), self.precision.flatten(1)) / 2

    def solve(
        self, hessian: Tensor, pull: Tensor, taken: Tensor, root: Tensor | None = None
    ) -> Tensor:
        """The posterior means, after updating the priors of the problems that are ``taken``.

        ``root`` is the :meth:`covariance_root` under the present priors, if that is known.
        """
        precision = self.precision
        root = self.covariance_root(hessian, precision) if root is None else root
        for _ in range(self.rounds):
            mean = (root.mT @ (root @ pull)).view_as(precision)
            variance = torch.linalg.vecdot(root, root, dim=-2).view_as(precision)
            precision = self.reconsidered(precision, mean, variance)
            root = self.covariance_root(hessian, precision)
        torch.where(taken[:, None, None], precision, self.precision, out=self.precision)
        return (root.mT @ (root @ pull)).flatten(1)

    def covariance_root(self, hessian: Tensor, precision: Tensor) -> Tensor:
        """R, for which the posterior covariance is ``R' R``."""
        if self._identity is None:
            self._identity = torch.ones_like(hessian[0, 0, 0]).diag()
        total = torch.addcmul(hessian, self._identity, precision.view(*hessian.shape[:3], 1))
        factor = torch.linalg.cholesky_ex(total).L
        return torch.linalg.solve_triangular(factor, self._identity, upper=False)

    def reconsidered(self, precision: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Prior precisions, from each coefficient's posterior mean and variance under the last.

        With its own prior taken away, the data give a coefficient information i and pull h. A
        prior variance v then has log evidence ``(h**2 v / (1 + v i) - log(1 + v i)) / 2`` and
        posterior mean ``h v / (1 + v i)``. The evidence goes up the tiers, and the chance of each
        v comes back down. The one variance with that mixture's mean is
        ``E[v / (1 + v i)] / E[1 / (1 + v i)]``.
        """
        tiers = self.tiers
        information = (variance.reciprocal() - precision).clamp_(min=0).div_(self.noise)
        pull = (mean / variance).div_(self.noise)
        inflation = (tiers.candidates * information[..., None]).add_(1)
        reach = tiers.candidates / inflation
        against = torch.addcmul(inflation.log(), reach, pull.square_()[..., None], value=-1)
        group = (self.half_by_kind @ against).neg_().softmax(-1)
        chance = tiers.of_kind.T @ self._given_all_groups(group)
        best = (chance / inflation).sum(-1) / torch.linalg.vecdot(chance, reach) * self.noise
        return best.div_(precision).pow_(_DAMPING).mul_(precision)

    def _given_all_groups(self, own: Tensor) -> Tensor:
        """``(B, T, KINDS, M)`` chances of each spread, from each group's ``own`` likelihood of it.

        The tiers are a tree, so this is sum-product message passing (Pearl, 1988). On the way down,
        a node's belief is divided by what the child sent up.
        """
        tiers = self.tiers
        up_from_group = own @ tiers.group_given_kind.T
        kind = up_from_group.log().sum(1).softmax(-1)
        up_from_kind = torch.linalg.vecdot(tiers.kind_given_top, kind[:, :, None])
        top = up_from_kind.log().sum(1, keepdim=True).add_(tiers.log_top).softmax(-1)
        kind = kind[:, :, None] * ((top / up_from_kind)[:, :, None] @ tiers.kind_given_top)
        return own * ((kind.transpose(1, 2) / up_from_group) @ tiers.group_given_kind)
