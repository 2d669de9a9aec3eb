"""Integer sums of residuals, the same under any batching, row order or number of ranks."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from torchmc._inputs.rows import Rows
from torchmc._ops.cells import group_cell_sums, row_blocks

# A sum is three fixed-point digits, so that neither survey weights overflow nor normalised ones
# round to nothing. The first is worth 1 / BASE, and is all that unweighted rows need.
DIGITS = 3
_BASE = 2.0**30

# Shares each row's residual among cells: (probs, residual) -> (cell of each share, shares).
Spread = Callable[[Tensor, Tensor], tuple[list[Tensor], list[Tensor]]]


def _tally_block(rows: Rows, spread: Spread, cells: int) -> Tensor:
    scores, target, groups, weight = rows
    probs = scores.double()[None] if scores.ndim == 1 else scores.double().T
    places, shares = spread(probs, rows.weighted(probs - target.double()))
    if (sets := probs.shape[0]) > 1:
        first = torch.arange(sets, device=probs.device)[:, None] * cells
        places, cells = [place + first for place in places], cells * sets
    row = (1, probs.shape[1])
    cell = torch.cat([*places, places[0].new_full(row, cells)])
    value = torch.cat([*shares, probs.new_ones(row) if weight is None else weight.double()[None]])

    def summed(digit: Tensor) -> Tensor:
        return group_cell_sums(groups, cell, digit.long(), cells + 1)

    if weight is None:
        return summed(value.mul_(_BASE).round_())[None]
    whole = value.round()
    fraction = value.sub_(whole).mul_(_BASE)
    middle = fraction.round()
    low = fraction.sub_(middle).mul_(_BASE).round_()
    return torch.stack([summed(middle), summed(whole), summed(low)])


def tally(rows: Rows, spread: Spread, cells: int) -> Tensor:
    """``(1 or DIGITS, G, cells + 1)`` int64 sums of residuals by cell, then of weight.

    Tallies add. An ``(N, H)`` score gives H runs of cells, one after another.
    """
    count, num_groups = rows.groups.shape
    # Blocks grow with the table, which each of them has to fold.
    blocks = list(row_blocks(count, 8 if num_groups < 64 else 1, rows.score.device))
    parts = map(rows.take, blocks) if len(blocks) > 1 else [rows]
    return reduce(Tensor.add_, (_tally_block(part, spread, cells) for part in parts))


def mean_residuals(sums: Tensor) -> Tensor:
    """``(G, cells)`` float64 residual sums over the group's weight; NaN for an empty group."""
    total, *others = sums.double()
    if others:
        total = total + others[0] * _BASE + others[1] / _BASE
    return total[..., :-1] / total[..., -1:]


def worst(errors: Tensor) -> Tensor:
    """The largest error along the last axis, skipping empty groups; NaN if all are empty."""
    largest = errors.nan_to_num(-1).amax(-1)
    return largest.masked_fill(largest < 0, torch.nan)
