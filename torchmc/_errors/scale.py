"""The outcome's own scale: how rare it is, and axes on which scores near 0 and 1 stay apart."""

import math

import torch
from torch import Tensor

from torchmc._inputs.rows import ProbRows
from torchmc._ops.cells import add_cell_sums, empty_sums, nearest_node
from torchmc._ops.policy import in_blocks, row_blocks

RARE = 0.1  # an outcome with a lower rate is judged as if it were magnified to this one
_FARTHEST, _CELLS = 20.0, 4000  # logits are told apart to 0.01
_SURE, _CROWD = 3.9, 2 / 3  # a logit beyond 98%, and the share of such that makes a crowd
_OFF_AXIS = 0.001  # the share of the scores beyond each end of a log-odds axis


def logit_cell(probs: Tensor, cells: int) -> Tensor:
    """Each score's cell among equal ones of log odds."""
    position = probs.logit().add_(_FARTHEST).mul_(cells / (2 * _FARTHEST))
    return position.clamp_(0, cells - 1).long()


class Scale:
    """What some rows' outcomes and probabilities say about the scale to judge them on.

    Attributes:
        rate: The rate of the rarer outcome. If that never happened, the rate that was predicted.
        zoom: 1 for a common outcome, and otherwise its rate over ``RARE``.
        in_log_odds: Diagrams are drawn so: for a rare outcome, or if scores crowd at the ends.
    """

    def __init__(self, rows: ProbRows) -> None:
        sums, totals = empty_sums(rows.probs, 2, _CELLS), rows.probs.new_zeros(2)
        for block in row_blocks(rows.probs.shape[0], 8, sums.device):
            part = rows.take(block)
            mass = part.weight_or_ones()
            amounts = torch.stack([mass, (1 - part.probs).mul_(part.probs).mul_(mass)])
            add_cell_sums(sums, logit_cell(part.probs, _CELLS), amounts)
            totals += torch.stack([part.weighted(x).sum() for x in (part.target, part.probs)])
        # A good model of a rare outcome has nearly all rows at one end, and the events elsewhere.
        share = (sums / sums.sum(1, keepdim=True)).nanmean(0)
        below = share.cumsum(0)
        self._rank = below - share / 2
        ends = torch.stack([(below < _OFF_AXIS).sum(), (below < 1 - _OFF_AXIS).sum() + 1])
        ends = ends.double() * (2 * _FARTHEST / _CELLS) - _FARTHEST
        cut = round((_FARTHEST - _SURE) * _CELLS / (2 * _FARTHEST))
        near, at_ends = sums[0, 1:cut].sum() + sums[0, -cut:-1].sum(), sums[0, 0] + sums[0, -1]
        # Scores that are all exactly 0 or 1 would gain nothing from another axis.
        sure = near + at_ends.minimum(10 * near)
        shares = torch.cat([totals, sure[None]]) / sums[0].sum()
        observed, predicted, crowd, low, high = torch.cat([shares, ends]).tolist()
        rates = (min(rate, 1 - rate) for rate in (observed, predicted))
        self.rate = next((rate for rate in rates if rate > 1e-12), 1 / (rows.probs.shape[0] + 1))
        self.zoom = min(self.rate / RARE, 1)
        self.in_log_odds = self.zoom < 1 or crowd > _CROWD
        room = 5 if self.zoom < 1 else 10
        usual = math.copysign(math.log(1 / self.rate - 1), observed - 0.5)
        self._low, self._high = min(low, usual - 1.5), max(high, usual + 1.5)
        # Scores far beyond the outcome's rate would leave no room for those that matter.
        self._low, self._high = (
            max(self._low, min(usual, 0) - room),
            min(self._high, max(usual, 0) + room),
        )

    @property
    def is_rare(self) -> bool:
        return self.zoom < 1

    def at_rank(self, probs: Tensor, nodes: int) -> Tensor:
        """Each score's nearest node by rank: the mean share of the weight and variance below it."""
        node = nearest_node(self._rank, nodes)
        return in_blocks(lambda some: node.index_select(0, logit_cell(some, _CELLS)), probs)

    def drawn(self, probs: Tensor) -> Tensor:
        """Each score's place in [0, 1] on a diagram."""
        if not self.in_log_odds:
            return probs
        return probs.logit().sub_(self._low).div_(self._high - self._low).clamp_(0, 1)

    def mesh(self, nodes: int) -> Tensor:
        """The scores at equal steps along a diagram."""
        steps = torch.arange(nodes, dtype=torch.float64, device=self._rank.device) / (nodes - 1)
        return (
            (self._low + steps * (self._high - self._low)).sigmoid() if self.in_log_odds else steps
        )


def marked_scores(low: float, high: float, most: int) -> dict[float, str]:
    """Round scores to mark on an axis of log odds, with their labels.

    >>> list(marked_scores(0.0005, 0.2, most=5).values())
    ['0.1%', '1%', '10%']
    """
    marked: list[float] = []
    for leading in ((1,), (1, 3), (1, 2, 5)):
        if len(marked) < 3:
            small = [digit * 10.0**-power for digit in leading for power in range(1, 13)]
            marked = sorted(x for x in {0.5, *small, *(1 - x for x in small)} if low <= x <= high)
    return {
        x: f"{100 * x:.10f}".rstrip("0").rstrip(".") + "%"
        for x in marked[:: (len(marked) - 1) // most + 1]
    }
