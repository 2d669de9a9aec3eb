"""Weights that may depend on the label, as after down-sampling.

Say that a row weighs w1 if its label is 1, and w0 if it is 0. Among such rows with a calibrated
score p, label 1 has the chance ``q = p w0 / j``, where ``j = (1 - p) w1 + p w0``. The weighted
residual is ``j (y - q)``: its variance is ``p (1 - p) w0 w1``, and its third moment is that times
``(1 - p) w1 - p w0``. Only one of the two weights is seen, so their ratio is estimated.
"""

import torch
from torch import Tensor

from torchmc._errors.scale import logit_cell
from torchmc._inputs.rows import ProbRows
from torchmc._ops.cells import add_cell_sums, empty_sums
from torchmc._ops.policy import row_blocks

_STRATA = 80  # of half a logit
_UNSEEN, _PLAIN = 2.0, 4.0  # standard errors: the ratio counts not at all, and in full


def label_tilt(rows: ProbRows) -> Tensor:
    """``log(w1 / w0)``: the regression of log weight on label, among rows of like score."""
    sums = empty_sums(rows.probs, 6, _STRATA)
    for block in row_blocks(rows.probs.shape[0], 16, sums.device):
        part = rows.take(block)
        y, log = part.target, part.weight_of_each().log()
        terms = torch.stack([torch.ones_like(y), y, log, y * y, y * log, log * log])
        add_cell_sums(sums, logit_cell(part.probs, _STRATA), terms.mul_(part.count_or_ones()))
    size, y, log = sums[:3]
    of_means = (torch.stack([y * y, y * log, log * log]) / size).nan_to_num_()
    spread, joint, scatter = (sums[3:] - of_means).sum(1)
    spread = spread.clamp(min=1e-6)
    tilt, freedom = joint / spread, size.sum() - (size > 0).sum() - 1
    unexplained = (scatter - tilt * joint).clamp(min=1e-9) / freedom.clamp(min=1e-30)
    surprise = tilt.abs() / (unexplained / spread).sqrt()
    return tilt * ((surprise - _UNSEEN) / (_PLAIN - _UNSEEN)).clamp(0, 1)


def both_weights(rows: ProbRows, tilt: Tensor) -> tuple[Tensor, Tensor]:
    """``(N,)`` w0 and w1 of each of a row's observations."""
    if_negative = rows.weight_of_each() * (-tilt * rows.target).exp()
    return if_negative, if_negative * tilt.exp()


def variance_by_own_weights(rows: ProbRows) -> tuple[Tensor, Tensor]:
    """``(G,)`` variances with no ratio assumed, and how many observations each rests on.

    Positives add ``w1 p (1 - p)**2`` for each unit of weight, and negatives ``w0 (1 - p) p**2``.
    Here w1 and w0 are the mean weights of the group's own positives and negatives.
    """

    def terms(block: slice) -> Tensor:
        part = rows.take(block)
        squares = torch.stack([part.probs, 1 - part.probs]).square_()
        seen = torch.stack([1 - part.target, part.target]).mul_(squares)
        due = torch.stack([1 - part.probs, part.probs]).mul_(squares)
        each = seen * part.weight_of_each()
        return part.weighted(torch.cat([due, seen, each, each * seen]))

    due, seen, weighed, squared = rows.groups.totals(terms).unflatten(0, (4, 2))
    typical = weighed / seen
    # A label that a group never had weighs what it does elsewhere, at most what the other does.
    typical = typical.where(seen > 0, typical[:, -1:].fmin(typical.flip(0))).nan_to_num_()
    return (due * typical).sum(0), (seen.square() / squared).nan_to_num_().amin(0)
