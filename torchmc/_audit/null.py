"""What the residuals of a perfectly calibrated model look like: labels drawn from the scores."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchmc._errors.smooth import NODES, smooth_error
from torchmc._inputs.rows import ArrayLike, Rows, check_count, drop_weightless, scored_rows
from torchmc._ops.cells import group_sums, pattern_codes, row_blocks

MAX_SIMULATIONS = 100_000
_DRAWS, _DRAWS_PER_GROUP = 50_000, (250, 2000)
_BATCH = 100


def in_canonical_order(rows: Rows) -> Rows:
    """Float64 rows in an order that only their values decide, so that shuffling changes no draw."""
    device = rows.score.device
    words = -(-rows.groups.shape[1] // 8)
    generator = torch.Generator().manual_seed(0)
    mixers = (torch.randint(2**62, (words + 2,), generator=generator) * 2 + 1).to(device)
    key = torch.empty_like(rows.score, dtype=torch.int64)
    for block in row_blocks(key.shape[0], words + 4, device):
        score, target, groups, weight = rows.take(block)
        mixed = (pattern_codes(groups, 8) * mixers[2:]).sum(1)
        mixed += score.float().view(torch.int32) * mixers[:1]
        if weight is not None:
            mixed += weight.float().view(torch.int32) * mixers[1:2]
        identity = (mixed >> 32) & (2**32 - 1)
        key[block] = (score * 2**18).long() << 44 | identity << 12 | (target * 4095).long()
    return rows.take(key.argsort())


def nearest_node(probs: Tensor, nodes: int) -> Tensor:
    return (probs * (nodes - 1)).round_().long()


class CalibratedLabels:
    """Residuals of labels drawn from the scores of float64 rows, summed by group and mesh node.

    Every row of a small group is drawn. In a large group one row stands in for several, with a
    two-point draw of the same variance and skew as their sum, so the cost does not grow with N.
    """

    def __init__(self, rows: Rows) -> None:
        weight = rows.weight_or_ones()
        variance = rows.score * (1 - rows.score) * weight.square()
        self.total, squares, self.variance = group_sums(
            rows.groups, weight, weight.square(), variance
        )
        self.typical_weight = squares / self.total
        self.standard_error = self.variance.sqrt() / self.total
        chosen, stands_for = self._stand_ins(rows.groups, variance)
        by_score = rows.score[chosen].argsort(stable=True)
        chosen, stands_for = chosen[by_score], stands_for[by_score]
        score, variance = rows.score[chosen], variance[chosen] * stands_for
        skew = (1 - 2 * score) / (stands_for * score * (1 - score)).sqrt()
        root = (4 + skew.square()).sqrt()
        self.chance = (2 / (root * (root + skew.abs()))).float()[:, None]  # of the rarer outcome
        jump = variance.sqrt() * root * torch.where(skew < 0, 1, -1)

        groups = rows.groups[chosen]
        scale = (self.variance / group_sums(groups, variance)[0]).sqrt() / self.total
        self.score = score
        self.group, self.row = groups.T.contiguous().nonzero().T.contiguous()
        self.size = (jump[self.row] * scale[self.group]).float()

    def _stand_ins(self, groups: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Sample rows in proportion to their largest share of any group's variance."""
        draws = min(max(_DRAWS // groups.shape[1], _DRAWS_PER_GROUP[0]), _DRAWS_PER_GROUP[1])
        demand = (draws / self.variance.clamp(min=1e-30)).float()
        blocks = row_blocks(groups.shape[0], groups.shape[1], groups.device)
        chance = torch.cat([(groups[block] * demand).amax(1) for block in blocks]) * variance
        passed = chance.clamp_(max=1).cumsum(0).add_(0.5).floor_()
        chosen = passed.diff(prepend=passed.new_zeros(1)).nonzero()[:, 0]
        return chosen, 1 / chance[chosen]

    def draw(self, simulations: int, seed: int, nodes: int) -> Iterator[Tensor]:
        """Batches of ``(S, G, nodes)`` mean residuals, each row at its nearest node."""
        generator = torch.Generator(self.chance.device).manual_seed(seed)
        empty = torch.where(self.total > 0, 0, math.nan).float()[:, None]
        bags = torch.arange(empty.shape[0] * nodes, device=empty.device)
        place = self.group * nodes + nearest_node(self.score, nodes)[self.row]
        starts = torch.searchsorted(place, bags)
        batch = max(8, min(_BATCH, 2**23 // max(self.chance.shape[0], bags.shape[0])))
        for done in range(0, simulations, batch):
            count = min(batch, simulations - done)
            draws = self.chance.new_empty(self.chance.shape[0], count).uniform_(generator=generator)
            surprise = draws.lt_(self.chance).sub_(self.chance)
            # A sparse product: each bag sums the rows of one group at one node.
            sums = embedding_bag(
                self.row, surprise, starts, mode="sum", per_sample_weights=self.size
            )
            yield sums.T.contiguous().view(count, -1, nodes).add_(empty)

    def smooth_errors(self, simulations: int, seed: int) -> Tensor:
        """``(simulations, G)`` smECE."""
        # The mesh resolves the smallest noise floor, which is a few standard errors wide.
        finest = self.standard_error.nan_to_num(1).clamp(min=1 / NODES).min().item()
        nodes = min(NODES, 2 ** max(6, math.ceil(-math.log2(finest))) + 1)
        batches = self.draw(simulations, seed, nodes)
        return torch.cat([smooth_error(residuals, tolerance=0.05) for residuals in batches])


def noise_floor(
    probs: ArrayLike,
    groups: ArrayLike = None,
    *,
    weight: ArrayLike = None,
    simulations: int = 200,
    seed: int = 0,
) -> Tensor:
    """``(simulations, G)`` smECE of labels drawn from the ``(N,)`` scores themselves.

    The mean over simulations is the error that a perfectly calibrated model shows on these rows.

    >>> round(noise_floor(torch.linspace(0.05, 0.6, 45), simulations=2000).mean().item(), 2)
    0.08
    """
    check_count("simulations", simulations, MAX_SIMULATIONS)
    rows = in_canonical_order(drop_weightless(scored_rows(probs, probs, groups, weight)))
    return CalibratedLabels(rows).smooth_errors(simulations, seed)
