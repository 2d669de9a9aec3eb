"""From a row's score, features and groups to the numbers that the terms are functions of."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.features import CALENDAR, Feature, calendar
from torchmc._inputs.rows import LogitRows
from torchmc._ops.cells import add_cell_sums
from torchmc._ops.policy import HOST, allocate, moved, row_blocks

SCORE = -1  # as the owner of an input; a group's is the number of features plus its own
_MOST_GROUPS = 64
_FEW_LEVELS = 8
_PRIOR_ROWS = 3.0  # of everyone's mean score, in each level's
_CENTRING_ROWS = 2048
_FARTHEST = 1e6  # in units


class Reading(NamedTuple):
    """How inputs are made. They are amounts, then whether some are missing, then levels.

    The amounts are the score, the columns ``read_numbers``, the calendar of ``read_dates``, the
    groups ``read_groups``, and the mean score of the row's level in each of the ``scored_levels``.
    That last puts thousands of levels on a line, by what the model thinks of them, without a label.

    Attributes:
        read_levels: The columns that have levels. All their levels are numbered in one run.
        first_level: Where each of those columns starts in it: with its unknown level.
        origin, unit: Each amount's median, which also fills its gaps, and its spread.
        with_gaps: The amounts that were missing in some row.
    """

    read_numbers: Tensor
    read_dates: Tensor
    read_groups: Tensor
    read_levels: Tensor
    first_level: Tensor
    scored_levels: Tensor
    level_score: Tensor
    origin: Tensor
    unit: Tensor
    with_gaps: Tensor


def levels_of(values: Tensor, reading: Reading) -> Tensor:
    """``(columns, N)`` numbers of levels, for ``(N, C)`` values."""
    codes = values.T.index_select(0, reading.read_levels)
    sizes = reading.first_level.diff()[:, None]
    known = (codes >= 0) & (codes < sizes - 1)
    return torch.where(known, codes + 1, 0).long() + reading.first_level[:-1, None]


def _amounts(
    logits: Tensor, values: Tensor, member: Tensor, levels: Tensor, reading: Reading
) -> Tensor:
    parts = [logits[None], values.T.index_select(0, reading.read_numbers)]
    if reading.read_dates.shape[0]:
        parts += calendar(values.T.index_select(0, reading.read_dates))
    if reading.read_groups.shape[0]:
        parts.append(member.T)
    if reading.scored_levels.shape[0]:
        parts.append(reading.level_score[levels.index_select(0, reading.scored_levels)])
    return torch.cat([part.to(logits.dtype) for part in parts])


def inputs_of(
    logits: Tensor, values: Tensor, member: Tensor, reading: Reading
) -> tuple[Tensor, Tensor]:
    """``(I, N)`` inputs, and their levels as integers. ``member`` is of ``read_groups``."""
    levels = levels_of(values, reading)
    amounts = _amounts(logits, values, member, levels, reading)
    missing = amounts.isnan()
    amounts = ((amounts - reading.origin[:, None]) / reading.unit[:, None]).masked_fill(missing, 0)
    parts = amounts.clamp(-_FARTHEST, _FARTHEST), missing.index_select(0, reading.with_gaps), levels
    return torch.cat([part.to(amounts.dtype) for part in parts]), levels


def owners(reading: Reading, features: int) -> Tensor:
    """``(I,)`` the column that each input comes from."""
    amounts = torch.cat(
        [
            reading.read_numbers.new_full((1,), SCORE),
            reading.read_numbers,
            reading.read_dates.repeat(len(CALENDAR)),
            reading.read_groups + features,
            reading.read_levels[reading.scored_levels],
        ]
    )
    return torch.cat([amounts, amounts[reading.with_gaps], reading.read_levels])


def read_rows(rows: LogitRows) -> tuple[Reading, Tensor]:
    """Settle the reading on :func:`shuffled` rows, and make their ``(I, N)`` float32 inputs."""
    assert rows.features is not None
    features, size, device = rows.features, len(rows.logits), rows.logits.device
    reading = _from_kinds(features.columns, rows)
    blocks = row_blocks(size, 4 * len(features.columns), device)
    sums = rows.logits.new_zeros(2, len(reading.level_score))
    has_gaps = torch.zeros(len(features.columns), dtype=torch.bool, device=device)
    for block in blocks:
        values, part = features.of(block), rows.take(block)
        has_gaps |= values.isnan().any(0)
        amounts = torch.stack([part.logits, torch.ones_like(part.logits)]) * part.count_or_ones()
        levels = levels_of(values, reading)
        add_cell_sums(sums, levels.flatten(), amounts.repeat(1, len(levels)))
    mean = rows.logits @ rows.count_or_ones() / rows.count_or_ones().sum()
    reading = reading._replace(level_score=(sums[0] + _PRIOR_ROWS * mean) / (sums[1] + _PRIOR_ROWS))

    def given(block: slice) -> tuple[Tensor, Tensor, Tensor]:
        member = rows.groups.take(block).columns(reading.read_groups).T
        return rows.logits[block], features.of(block), member

    first = given(slice(_CENTRING_ROWS))
    amounts = _amounts(*first, levels_of(first[1], reading), reading)
    amounts = amounts.where(amounts.isfinite(), torch.nan)
    origin = amounts.sort().values.gather(1, (~amounts.isnan()).sum(1, keepdim=True) // 2 % size)
    origin = origin.nan_to_num()
    unit = (amounts - origin).square().nanmean(1).sqrt().nan_to_num(1)
    reading = reading._replace(
        origin=origin[:, 0],
        unit=unit.where(unit > 0, 1),
        with_gaps=has_gaps[reading.read_numbers].nonzero()[:, 0] + 1,
    )
    width = len(origin) + len(reading.with_gaps) + len(reading.read_levels)
    inputs = allocate(origin, width, size, dtype=torch.float32)
    for block in blocks:
        inputs[:, block] = inputs_of(*given(block), reading)[0]
    return reading, inputs


def _from_kinds(columns: tuple[Feature, ...], rows: LogitRows) -> Reading:
    """With all that needs no pass over the features."""
    with_levels = [place for place, column in enumerate(columns) if column.has_levels]
    sizes = [len(columns[place].levels) + 1 for place in with_levels]
    places = (
        [place for place, column in enumerate(columns) if not column.has_levels],
        [place for place, column in enumerate(columns) if column.kind == "date"],
        with_levels,
        [0, *accumulate(sizes)],
        [place for place, size in enumerate(sizes) if size - 1 > _FEW_LEVELS],
    )
    on_host = (torch.tensor(each, dtype=torch.int64, device=HOST) for each in places)
    numbers, dates, *levels = moved(rows.logits.device, *on_host)
    largest = rows.observations().argsort(descending=True, stable=True)[:_MOST_GROUPS]
    ones = rows.logits.new_ones(sum(sizes))
    return Reading(numbers, dates, largest, *levels, ones, ones[:0], ones[:0], numbers[:0])  # type: ignore[call-arg]
