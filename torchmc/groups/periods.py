"""Split a column of dates into periods, or by the day of the week or the hour."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchmc._inputs.arguments import MAX_GROUPS
from torchmc._inputs.features import CALENDAR, calendar
from torchmc.groups.columns import FIRST_MARKS, Column
from torchmc.groups.naming import WEEKDAYS, name_level, spell_date
from torchmc.groups.partition import Partition

# NumPy's unit for each, the finest first, and how many of those it is.
PERIODS = {"day": ("D", 1), "month": ("M", 1), "quarter": ("M", 3), "year": ("Y", 1)}
CYCLES = "weekday", "hour"
_MOST_UNASKED = 24


def by_dates(column: Column, kind: str | None) -> Partition:
    """One part for each period that has rows. Without a ``kind``, the finest that makes few."""
    seconds = column.as_seconds()
    is_known = ~np.isnan(seconds)
    parts: Sequence[tuple[str, dict[str, Any]]]
    if kind in CYCLES:
        values = calendar(torch.from_numpy(seconds[is_known]))[CALENDAR.index(kind)].long().numpy()
        found, codes = np.unique(values, return_inverse=True)
        names = [WEEKDAYS[n] if kind == "weekday" else n for n in found.tolist()]
        parts = [
            (f"{column.name}:{kind}={x}", {kind: [n]})
            for x, n in zip(names, found.tolist(), strict=True)
        ]
    else:
        dates = np.floor(seconds[is_known]).astype("M8[s]")
        for period in [kind] if kind else PERIODS:
            unit, length = PERIODS[period]
            found, codes = np.unique(
                dates.astype(f"M8[{unit}]").astype(int) // length, return_inverse=True
            )
            if len(found) <= _MOST_UNASKED:
                break
        if len(found) > MAX_GROUPS:
            raise ValueError(
                f"column {column.name!r} has {len(found):,} {period}s; the limit is {MAX_GROUPS:,}"
            )
        parts = [_period(column.name, n * length, period) for n in found.tolist()]
    every = np.full(len(seconds), len(parts), np.int16)
    every[is_known] = codes
    missing = name_level(column.name, None), {"in": [None, *FIRST_MARKS]}
    return Partition(column.name, [*parts, missing], every)


def _period(column: str, first: int, period: str) -> tuple[str, dict[str, Any]]:
    unit, length = PERIODS[period]
    start, stop = (np.array(n, f"M8[{unit}]") for n in (first, first + length))
    name = f"{first // 12 + 1970}-Q{first % 12 // 3 + 1}" if period == "quarter" else str(start)
    low, high = (spell_date(end.astype("M8[s]").astype(int).item()) for end in (start, stop))
    return f"{column}={name}", {">=": low, "<": high}
