"""How far to trust each feature of the additive model, estimated as it is for groups."""

from itertools import pairwise

import torch
from torch import Tensor

from torchmc._ops.policy import HOST, moved
from torchmc._solvers.features.terms import MOST_IN_A_SET
from torchmc._solvers.splines.shrinkage import Belief, Shrinkage, Tiers, on_a_grid

_TERM_BELIEF = Belief((0.03, 0.03, 0.03), overall=1.5, between_kinds=0.3, between_groups=0.7)
_LEVEL_BELIEF = Belief((0.05, 0.05, 0.05), overall=1.5, between_kinds=0.5, between_groups=0.3)
# Prior spreads, as multiples of a ramp's: of a straight term; of the score's trend beside those,
# which repeat much of it; and of the intercept.
_STRAIGHT_SCALE, _SCORE_SCALE, _INTERCEPT_SCALE = 12.0, 40.0, 4.0
_ROUNDS = 2  # of estimating the prior, for each Newton step


def _shrinkage(belief: Belief, sets: int, size: int, device: torch.device) -> Shrinkage:
    ones = torch.ones(1, size, dtype=torch.float64, device=HOST)
    tiers = Tiers(*moved(device, *on_a_grid(belief, ones)))
    return Shrinkage(tiers, tiers.log_top.new_ones(1, sets), ends_with_everyone=False)


class RareLevels:
    """Those of one column that have rows and no term; ``cell`` is each row's, or one past them."""

    def __init__(self, column: Tensor, has_term: Tensor) -> None:
        level = column.long()
        is_rare = torch.zeros_like(has_term).index_fill_(0, level, True) & ~has_term
        self.numbers = is_rare.nonzero()[:, 0]
        self.cell = (is_rare.cumsum(0) - 1).where(is_rare, len(self.numbers)).int()[level]
        self.effect = torch.zeros_like(self.numbers, dtype=torch.float64)
        self.prior = _shrinkage(_LEVEL_BELIEF, len(self.numbers), 1, column.device)

    def reconsidered(self, pull: Tensor, curvature: Tensor) -> Tensor:
        """Each level's prior precision, given its rows' slope at no effect, and curvature."""
        prior = self.prior
        for _ in range(2 * _ROUNDS):
            variance = 1 / (curvature.view_as(prior.precision) + prior.precision)
            mean = pull[:, None] * variance
            prior.precision = prior.reconsidered(prior.precision, mean, variance)
        return prior.precision.flatten()


class TermPrior:
    """Each set of terms is turned to its principal directions, which are then to :class:`Shrinkage`
    what a group's level, slope and bends are. A long set is cut into several.
    """

    def __init__(self, gram: Tensor, sizes: list[int], straight: int, of_score: int) -> None:
        device, gram = gram.device, gram.to(HOST)
        ends = torch.tensor([0, *sizes], device=HOST).cumsum(0).tolist()
        turns = [
            torch.linalg.eigh(gram[first:last, first:last]).eigenvectors.flip(1)
            for first, last in pairwise(ends)
        ]
        parts = [
            part
            for size in (*sizes, 1)
            for part in torch.arange(size, device=HOST).split(MOST_IN_A_SET)
        ]
        slot = torch.cat([n * MOST_IN_A_SET + part % MOST_IN_A_SET for n, part in enumerate(parts)])
        turn = torch.block_diag(*turns, gram.new_full((1, 1), _INTERCEPT_SCALE))
        turn[:straight] *= _STRAIGHT_SCALE
        if straight and of_score:
            turn[straight : straight + of_score, straight] *= _SCORE_SCALE
        self.turn, self.back, self.slot = moved(
            device, turn, turn.T / turn.square().sum(0)[:, None], slot
        )
        self.shrinkage = _shrinkage(_TERM_BELIEF, len(parts), MOST_IN_A_SET, device)

    def _precision(self) -> Tensor:
        return self.shrinkage.precision.flatten()[self.slot]

    def best(self, hessian: Tensor, pull: Tensor) -> Tensor:
        """The posterior mean, after reconsidering the prior."""
        hessian, pull, prior = self.turn.T @ hessian @ self.turn, pull @ self.turn, self.shrinkage
        for _ in range(_ROUNDS):
            factor = torch.linalg.cholesky_ex(hessian + self._precision().diag()).L
            covariance = torch.cholesky_inverse(factor)
            mean, variance = torch.zeros_like(prior.precision), 1 / prior.precision
            mean.view(-1)[self.slot] = covariance @ pull
            variance.view(-1)[self.slot] = covariance.diagonal()
            prior.precision = prior.reconsidered(prior.precision, mean, variance)
        return self.turn @ self._turned_solution(hessian, pull)

    def solved(self, hessians: Tensor, pulls: Tensor) -> Tensor:
        """``(B, P + 1)`` under the prior as it is."""
        penalty = self.back.T * self._precision() @ self.back
        factor = torch.linalg.cholesky_ex(hessians + penalty).L
        return torch.cholesky_solve(pulls[..., None], factor)[..., 0]

    def _turned_solution(self, hessian: Tensor, pull: Tensor) -> Tensor:
        factor = torch.linalg.cholesky_ex(hessian + self._precision().diag()).L
        return torch.cholesky_solve(pull[..., None], factor)[..., 0]

    def along(self, point: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
        """The penalty's slope and second derivative."""
        point, move = self.back @ point, self.back @ move
        return (self._precision() * move) @ point, (self._precision() * move) @ move
