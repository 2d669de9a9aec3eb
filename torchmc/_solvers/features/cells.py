"""Each feature cut into cells: ranges of an amount, or levels, after one cell for its gaps."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from torchmc._inputs.features import Feature
from torchmc._ops.cells import add_cell_sums
from torchmc._ops.policy import HOST, moved, row_blocks


class Cells:
    """The cells of all C features, numbered in one run.

    Args:
        edges: ``(C, E)`` rising, at which amounts are cut. A value at an edge is above it.

    Attributes:
        first: Where each feature's cells start, and last how many there are.
    """

    def __init__(self, columns: Sequence[Feature], edges: Tensor) -> None:
        sizes = [len(x.levels) + 1 if x.has_levels else edges.shape[1] + 2 for x in columns]
        self.edges, self.first = edges.contiguous(), [0, *accumulate(sizes)]
        self.has_levels = [column.has_levels for column in columns]
        flags = torch.tensor(self.has_levels, device=HOST)
        self._starts, self._has_levels = moved(
            edges.device, torch.tensor(self.first, device=HOST), flags
        )

    def of(self, values: Tensor) -> Tensor:
        """``(C, N)`` cells for ``(N, C)`` float64 values."""
        values = values.T.contiguous()
        place = torch.searchsorted(self.edges, values, right=True)
        place = torch.where(self._has_levels[:, None], values.nan_to_num().long(), place)
        return place.add_(1).masked_fill_(values.isnan(), 0).add_(self._starts[:-1, None])

    def sums(self, cell: Tensor, amounts: Tensor) -> Tensor:
        """``(V, cells)`` sums of ``(V, N)`` amounts, by each row's ``(C, N)`` cells."""
        sums = amounts.new_zeros(len(amounts), self.first[-1])
        for block in row_blocks(cell.shape[1], len(cell) * len(amounts), cell.device):
            add_cell_sums(sums, cell[:, block].flatten(), amounts[:, block].repeat(1, len(cell)))
        return sums

    def by_feature(self, amounts: Tensor) -> Tensor:
        """``(..., C)`` totals of ``(..., cells)``."""
        return torch.nn.functional.pad(amounts.cumsum(-1), (1, 0))[..., self._starts].diff()


def quantiles(values: Tensor, count: int) -> Tensor:
    """``(C, count - 1)`` values that cut ``(N, C)`` into equal parts, not counting gaps.

    Each is the next larger value after the quantile, so that a tie lies below it.
    """
    ordered, present = values.T.sort().values, (~values.isnan()).sum(0)[:, None]
    place = present * torch.arange(1, count, device=values.device) // count
    ordered = ordered.nan_to_num(torch.inf, torch.inf, -torch.inf).contiguous()
    above = torch.searchsorted(ordered, ordered.gather(1, place), right=True)
    return ordered.gather(1, above.minimum(present - 1).clamp(min=0))
