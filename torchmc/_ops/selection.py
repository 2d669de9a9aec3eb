"""Work on some entries of a table: on them alone where finding them is free, else on all."""

import torch
from torch import Tensor

from torchmc._ops.membership import Membership
from torchmc._ops.policy import HOST, can_look, true_entries


class Selection:
    """The chosen entries of ``(S, N)`` tables, for S settings of N rows.

    This form keeps every entry and masks what it writes, so its shapes are fixed.
    """

    def __init__(self, chosen: Tensor) -> None:
        self.chosen = chosen

    def of(self, table: Tensor) -> Tensor:
        return table

    def of_rows(self, column: Tensor) -> Tensor:
        """The value of ``(N,)`` for each entry's row."""
        return column

    def of_settings(self, values: Tensor) -> Tensor:
        """The value of ``(S,)`` for each entry's setting."""
        return values[:, None]

    def put(self, table: Tensor, values: Tensor) -> None:
        torch.where(self.chosen, values.to(table.dtype), table, out=table)

    def group_sums(self, groups: Membership, values: Tensor, cell: Tensor, cells: int) -> Tensor:
        """``(V, S, G, cells)`` sums of V stacked values of the entries, by group and cell."""
        return groups.sums(values * self.chosen, cell, cells)


class _Found(Selection):
    """The chosen entries alone, in one run."""

    def __init__(self, chosen: Tensor) -> None:
        self.settings, rows = chosen.shape
        self.entry = self.row = _clustered_entries(chosen)
        self.setting = self.entry.new_zeros(1)
        if self.settings > 1:
            firsts = torch.arange(self.settings + 1, device=HOST) * rows
            self.setting = torch.repeat_interleave(torch.searchsorted(self.entry, firsts).diff())
            self.row = self.entry.sub(self.setting, alpha=rows)

    def of(self, table: Tensor) -> Tensor:
        return table.take(self.entry)

    def of_rows(self, column: Tensor) -> Tensor:
        return column.take(self.row)

    def of_settings(self, values: Tensor) -> Tensor:
        return values.take(self.setting)

    def put(self, table: Tensor, values: Tensor) -> None:
        table.view(-1).scatter_(0, self.entry, values.to(table.dtype).expand_as(self.entry))

    def group_sums(self, groups: Membership, values: Tensor, cell: Tensor, cells: int) -> Tensor:
        place = cell.add(self.setting, alpha=cells)
        sums = groups.take(self.row).sums(values, place, self.settings * cells)
        return sums.unflatten(-1, (self.settings, cells)).transpose(1, 2)


def _clustered_entries(chosen: Tensor) -> Tensor:
    """``true_entries``, passing over eight false ones at a time."""
    if chosen.shape[0] == 1 or chosen.numel() % 8:
        return true_entries(chosen)
    words = chosen.view(-1).view(torch.int64)
    live = true_entries(words.bool())
    among = true_entries(words.take(live).view(torch.bool))
    skipped = (live - torch.arange(live.shape[0], device=HOST)) * 8
    return skipped.take(among >> 3).add_(among)


def select(chosen: Tensor) -> Selection:
    """The entries where ``(S, N)`` booleans are true."""
    return _Found(chosen) if can_look(chosen) else Selection(chosen)
