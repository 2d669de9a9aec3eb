"""The first stage: a rising curve for each label, about one that is fitted to them all."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._ops.cells import add_cell_sums, empty_sums
from torchmc._ops.policy import HOST, moved, row_blocks
from torchmc._solvers.labels.borrowing import Borrowing
from torchmc._solvers.splines.knots import along
from torchmc._solvers.splines.overall import BELIEF, fit_to_pools

_CELLS = 64
_NARROWEST = 0.5  # logits that a label's cells span
_LEAST_SPREAD = 0.05
_BELIEF = BELIEF._replace(between_groups=0.5)


class Entries(NamedTuple):
    """``(N, L)`` squashed logits, labels and weights, in the dtype of products.

    A weight of 1 is one observation's worth, and an unknown label has 0.
    """

    position: Tensor
    target: Tensor
    weight: Tensor | None


class LabelCurves(NamedTuple):
    """Each label's calibrated logit, as a broken line of its squashed one.

    Attributes:
        grid: ``(2, L)`` where its first knot is, and the step to each next.
        values: ``(L, K)`` at the knots. The first and last intervals go on for ever.
        standard: ``(2, L)`` the mean and deviation of that logit, weighted by ``p (1 - p)``.
    """

    grid: Tensor
    values: Tensor
    standard: Tensor


def label_logits(position: Tensor, grid: Tensor, values: Tensor) -> Tensor:
    """``(N, L)`` from squashed logits."""
    labels, knots = values.shape
    steps = (position - grid[0]) / grid[1]
    interval = steps.floor().clamp(0, knots - 2)
    place = (interval.long() + torch.arange(labels, device=values.device) * knots).flatten()
    start, stop = (x.index_select(0, place).view_as(steps) for x in _ends(values.flatten()))
    return start + (steps - interval) * (stop - start)


def _ends(values: Tensor) -> tuple[Tensor, Tensor]:
    return values[:-1], values[1:]


def fit_label_curves(entries: Entries) -> LabelCurves:
    """Only the pools leave the device, as for one label."""
    low, high = entries.position.aminmax(dim=0)
    width = (high - low).clamp(min=_NARROWEST) / _CELLS
    pools, low, width = moved(HOST, _pools(entries, low, width), low.double(), width.double())
    middles = low[:, None] + width[:, None] * (torch.arange(_CELLS, device=HOST) + 0.5)
    # An empty pool gets a place and next to no weight, so that a label without rows has knots.
    pools += 1e-12 * torch.stack([torch.ones_like(middles), middles, middles.sigmoid()])

    (common_knots,), (common,) = fit_to_pools(pools.flatten(1)[:, None])
    knots, values = fit_to_pools(
        pools, lambda x: _broken_line(x, common_knots, common), _BELIEF, Borrowing
    )
    grid = torch.stack([low - width, width])
    at = grid[0, :, None] + width[:, None] * torch.arange(_CELLS + 3, device=HOST)
    values = _broken_line(at, knots, values)

    logits = label_logits((pools[1] / pools[0]).T, grid, values).T
    curvature = pools[0] * logits.sigmoid() * (-logits).sigmoid() + 1e-300
    share = curvature / curvature.sum(1, keepdim=True)
    mean = (share * logits).sum(1)
    spread = (share * (logits - mean[:, None]).square()).sum(1).sqrt().clamp(min=_LEAST_SPREAD)
    return LabelCurves(*moved(entries.position.device, grid, values, torch.stack([mean, spread])))


def _broken_line(position: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    return values[..., :1] + (along(position, knots) * values.diff()[..., None, :]).sum(-1)


def _pools(entries: Entries, low: Tensor, width: Tensor) -> Tensor:
    """``(3, L, cells)`` sums of the weight, and of it times the position and the label."""
    rows, labels = entries.position.shape
    sums = empty_sums(low.double(), 3, labels * _CELLS)
    first = torch.arange(labels, device=low.device) * _CELLS
    for block in row_blocks(rows, 4 * labels, low.device):
        position = entries.position[block]
        cell = (position - low).div_(width).clamp_(max=_CELLS - 1).long().add_(first)
        amounts = sums.new_empty(3, *position.shape)
        amounts[0].fill_(1)
        amounts[1], amounts[2] = position, entries.target[block]
        amounts = amounts if entries.weight is None else amounts.mul_(entries.weight[block])
        add_cell_sums(sums, cell.flatten(), amounts.flatten(1))
    return sums.unflatten(1, (labels, _CELLS))
