"""Integer sums of residuals, the same under any batching, row order or number of ranks."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from torchmc.functional.cells import group_cell_sums, row_blocks
from torchmc.functional.inputs import Rows

# A sum is three fixed-point digits in this base, worth 1, 1 / BASE and 1 / BASE^2,
# so that neither survey weights overflow nor normalised ones round to nothing.
DIGITS = 3
_BASE = 2.0**30

# Shares each row's residual among cells: (probs, residual) -> (cell of each share, shares).
Spread = Callable[[Tensor, Tensor], tuple[list[Tensor], list[Tensor]]]


def _tally_block(rows: Rows, spread: Spread, cells: int) -> Tensor:
    probs, target, groups, weight = rows.in_float64()
    places, shares = spread(probs, rows.weighted(probs - target))
    cell = torch.stack([*places, torch.full_like(places[0], cells)])
    value = torch.stack([*shares, torch.ones_like(probs) if weight is None else weight])
    if weight is None:  # values are within [-1, 1]: the middle digit holds them to 5e-10
        middle = group_cell_sums(groups, cell, value.mul_(_BASE).round_().long(), cells + 1)
        return torch.nn.functional.pad(middle[None], (0, 0, 0, 0, 1, 1))
    digits = []
    for _ in range(DIGITS):
        digit = value.round()
        digits.append(group_cell_sums(groups, cell, digit.long(), cells + 1))
        value = (value - digit) * _BASE
    return torch.stack(digits)


def tally(rows: Rows, spread: Spread, cells: int) -> Tensor:
    """``(DIGITS, G, cells + 1)`` int64 sums of residuals by cell, then of weight. Tallies add."""
    count, num_groups = rows.groups.shape
    # Blocks grow with the table, which each of them has to fold.
    blocks = row_blocks(count, 4 if num_groups < 64 else 1, rows.score.device)
    return reduce(Tensor.add_, (_tally_block(rows.take(block), spread, cells) for block in blocks))


def mean_residuals(sums: Tensor) -> Tensor:
    """``(G, cells)`` float64 residual sums over the group's weight; NaN for an empty group."""
    whole, middle, low = sums.double()
    total = whole + (middle + low / _BASE) / _BASE
    return total[..., :-1] / total[..., -1:]


def worst(errors: Tensor) -> Tensor:
    """The largest error along the last axis, skipping empty groups; NaN if all are empty."""
    largest = errors.nan_to_num(-1).amax(-1)
    return largest.masked_fill(largest < 0, torch.nan)
