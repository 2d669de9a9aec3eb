"""The multicalibration algorithm of Hébert-Johnson, Kim, Reingold and Rothblum (2018).

Scores are held as positions, counted in bins, so that a position's whole part is its bin.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchmc._inputs.rows import LogitRows
from torchmc._ops.cells import EDGE_SLACK, add_cell_sums, bin_index, empty_sums
from torchmc._ops.membership import as_numbers, packed
from torchmc._ops.policy import (
    HOST,
    allocate,
    at_a_time,
    can_look,
    in_blocks,
    moved,
    row_blocks,
    surely_none,
)
from torchmc._ops.replay import repeatable

MAX_PATCHES = 100_000
_TIE = 1 - 1e-9  # a cell exactly on a threshold passes it, in whatever order it was summed
PATCHES_AT_A_TIME = 128
_CACHED_PIECES = 4  # of a larger cohort, rows are gathered again sooner than kept
_LIST_ROWS = 4096  # from this many rows it pays to find each group's own


class Patches(NamedTuple):
    """Patch r adds ``shift[r, bin]`` to the rows of ``group[r]``; ``probs`` is the final fit."""

    group: Tensor
    shift: Tensor
    probs: Tensor


class _Piece(NamedTuple):
    """A block of the rows of a cohort. ``first`` is the first cell of each row's group."""

    row: Tensor
    target: Tensor
    weight: Tensor | None
    first: Tensor | None

    def part(self, block: slice) -> "_Piece":
        weight, first = (x if x is None else x[block] for x in (self.weight, self.first))
        return _Piece(self.row[block], self.target[block], weight, first)


class _Cohort(NamedTuple):
    """Neighbouring groups that share no row: patching them at once equals doing so in turn."""

    cells: slice
    pieces: list[_Piece]


def bin_means(probs: Tensor, values: Tensor, weight: Tensor, n_bins: int) -> Tensor:
    """The weighted mean of ``values`` in each bin of ``probs``; an empty bin's is its middle."""
    mass, sums = both = empty_sums(probs, 2, n_bins)
    for block in row_blocks(probs.shape[0], 4, probs.device):
        amounts = torch.stack([weight[block], values[block] * weight[block]])
        add_cell_sums(both, bin_index(probs[block], n_bins), amounts)
    middle = (torch.arange(n_bins, dtype=probs.dtype, device=probs.device) + 0.5) / n_bins
    return torch.where(mass > 0, sums / mass, middle).clamp(0, 1)


def _cohorts(rows: LogitRows, n_bins: int) -> list[_Cohort]:
    lists, cohorts = rows.groups.member_lists(), []
    for run in rows.groups.disjoint_runs():
        row, first = lists[run.start], None
        if len(run) > 1:
            row = torch.cat([lists[group] for group in run])
            firsts = (torch.full_like(lists[group], i * n_bins) for i, group in enumerate(run))
            first = torch.cat(list(firsts))
        labels = in_blocks(lambda some: rows.target.take(some).mul_(n_bins * EDGE_SLACK), row)
        weight = None if rows.weight is None else in_blocks(rows.weight.take, row)
        whole = _Piece(row, labels, weight, first)
        # Threads only slow down rows that one core has in its cache, so those get short pieces.
        blocks = row_blocks(row.shape[0], 16, row.device)
        blocks = blocks if len(blocks) <= _CACHED_PIECES else row_blocks(len(row), 4, row.device)
        pieces = [whole.part(block) for block in blocks]
        if row.shape[0]:
            cohorts.append(_Cohort(slice(run.start * n_bins, run.stop * n_bins), pieces))
    return cohorts


class _Sweep:
    """One pass over the groups for ``(S, N)`` positions, as a step. It leaves ``shifts``.

    A row's weight and residual are one complex number, so that one pass sums both. ``bars`` is
    ``(S, cells, 2)``: a cell is violated if its weight and the size of its gap both reach theirs.
    """

    def __init__(self, position: Tensor, bars: Tensor, cohorts: list[_Cohort], n_bins: int) -> None:
        self.position, self.n_bins, self.clean = position, n_bins, 0
        self.sums = empty_sums(torch.view_as_complex(bars), *bars.shape[:2])
        self.shifts, self.zero = torch.zeros_like(bars[..., 0]), position.new_zeros(())
        longest = max((len(piece.row) for _, pieces in cohorts for piece in pieces), default=0)
        self.amounts = torch.view_as_complex(position.new_ones(position.shape[0], longest, 2))
        # Views are made here, once, since on small groups they cost as much as the arithmetic.
        self.cohorts: list[Any] = []
        for cells, pieces in cohorts:
            sums = self.sums[:, cells]
            views = sums, torch.view_as_real(sums), sums.real, sums.imag, bars[:, cells]
            self.cohorts.append((*views, self.shifts[:, cells], [*map(self._views, pieces)]))

    def _views(self, piece: _Piece) -> tuple[_Piece, Tensor, Tensor]:
        amounts = self.amounts[:, : piece.row.shape[0]]
        return piece._replace(row=piece.row.expand_as(amounts)), amounts, amounts.imag

    def _placed(self, piece: _Piece) -> tuple[Tensor, Tensor]:
        position = self.position.gather(1, piece.row)
        cell = position.long().clamp_max_(self.n_bins - 1)
        return position, cell if piece.first is None else cell.add_(piece.first)

    def __call__(self) -> None:
        self.sums.zero_()
        for sums, both, size, gap, bars, shift, pieces in self.cohorts:
            kept = []
            for piece, amounts, residual in pieces:
                position, cell = placed = self._placed(piece)
                kept.append(placed if len(pieces) <= _CACHED_PIECES else None)
                torch.sub(piece.target, position, out=residual)
                if piece.weight is not None:
                    residual.mul_(amounts.real.copy_(piece.weight))
                add_cell_sums(sums, cell, amounts)
            gap.div_(size)
            violated = (both.abs() >= bars).all(2)
            torch.where(violated, gap, self.zero, out=shift)
            self.clean = self.clean + 1 if surely_none(violated) else 0
            if self.clean >= len(self.cohorts):  # the rest have not changed since they passed
                return
            if self.clean:
                continue
            for (piece, _, _), known in zip(pieces, kept, strict=True):
                position, cell = known or self._placed(piece)
                position.add_(shift.gather(1, cell)).clamp_(0, self.n_bins * EDGE_SLACK)
                self.position.scatter_(1, piece.row, position)


def fit_hkrr(rows: LogitRows, alphas: list[float], n_bins: int) -> list[Patches]:
    """Patches for each alpha, fitted side by side on rows whose score is a logit."""
    device, top, cohorts = rows.logits.device, n_bins * EDGE_SLACK, _cohorts(rows, n_bins)
    mass = rows.group_weights().repeat_interleave(n_bins)
    unit_bars = torch.stack([mass / n_bins, torch.full_like(mass, top / 2)], 1) * _TIE
    start = in_blocks(lambda logits: logits.sigmoid().mul_(top), rows.logits)
    together = at_a_time(start.shape[0], device)
    batches = (alphas[first : first + together] for first in range(0, len(alphas), together))
    return [fit for some in batches for fit in _settled(start, some, unit_bars, cohorts, n_bins)]


def _settled(
    start: Tensor, alphas: list[float], unit_bars: Tensor, cohorts: list[_Cohort], n_bins: int
) -> list[Patches]:
    """Sweep until a sweep changes nothing. Its one wait fetches the shifts."""
    top = n_bins * EDGE_SLACK
    none = start.new_zeros(0, n_bins, device=HOST)
    found = [[none[:, 0].long(), none] for _ in alphas]
    positions, running = [start] * len(alphas), list(range(len(alphas)))
    while running:
        position = allocate(start, len(running), start.shape[0])
        torch.stack([positions[setting] for setting in running], out=position)
        bars = torch.stack([unit_bars * alphas[setting] for setting in running])
        sweep = _Sweep(position, bars, cohorts, n_bins)
        run, changed = repeatable(sweep, start.device), running
        while changed == running:  # a setting that has settled then leaves the batch
            run()
            changed = []
            for slot, shifts in enumerate(sweep.shifts.to(HOST).view(len(running), -1, n_bins)):
                setting, group = running[slot], shifts.any(1).nonzero()[:, 0]
                positions[setting] = position[slot]
                new = group, shifts[group] / top
                found[setting] = [torch.cat(both) for both in zip(found[setting], new, strict=True)]
                changed += [setting] if len(group) else []
                if len(found[setting][0]) > MAX_PATCHES:
                    raise ValueError(
                        f"HKRR has not settled after {MAX_PATCHES:,} patches at alpha="
                        f"{alphas[setting]}; raise alpha or use GroupSplines"
                    )
        running = changed
    tables = moved(start.device, *(table for own in found for table in own))
    return list(map(Patches, tables[::2], tables[1::2], (own.div_(top) for own in positions)))


def apply_hkrr(
    probs: Tensor, groups: Tensor, group: Sequence[Tensor], shift: Sequence[Tensor]
) -> Tensor:
    """``(S, N)``: the patches of each of S heads, replayed on ``(N,)`` float64 probabilities."""
    top = shift[0].shape[1] * EDGE_SLACK
    position = (probs * top).repeat(len(group), 1)
    tables = [torch.cat([own, own[:, -1:]], 1) * top for own in shift]  # 1 is in the last bin

    def patched(position: Tensor, table: Tensor, member: Tensor) -> Tensor:
        return torch.addcmul(position, table.gather(-1, position.long()), member).clamp_(0, top)

    if can_look(probs) and probs.shape[0] >= _LIST_ROWS:
        lists, one = packed(groups).member_lists(), probs.new_ones(())
        for setting, (numbers, own) in enumerate(zip(group, tables, strict=True)):
            state = position[setting]
            for number, table in zip(numbers.tolist(), own.unbind(), strict=True):
                row = lists[number]
                state.scatter_(0, row, patched(state.index_select(0, row), table, one))
        return position / top

    numbers, own = _side_by_side(group), _side_by_side(tables)
    columns = groups.T.contiguous()
    for first in range(0, numbers.shape[0], PATCHES_AT_A_TIME):
        some = slice(first, first + PATCHES_AT_A_TIME)
        members = as_numbers(columns[numbers[some]], probs.dtype)
        for table, member in zip(own[some].unbind(), members.unbind(), strict=True):
            position = patched(position, table, member)
    return position / top


def _side_by_side(tables: Sequence[Tensor]) -> Tensor:
    """``(P, S, ...)`` from S tables of up to P patches. A patch of zeros changes nothing."""
    return tables[0][:, None] if len(tables) == 1 else pad_sequence(list(tables))
