"""Cut features at short numbers, and say a segment of their cells as a named condition."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmc._inputs.features import CALENDAR, Feature, calendar
from torchmc._ops.policy import HOST
from torchmc._solvers.features.cells import Cells
from torchmc._solvers.features.segments import Segment
from torchmc.groups.column_splitting import short_edge
from torchmc.groups.columns import FIRST_MARKS, as_level
from torchmc.groups.conditions import Clause
from torchmc.groups.naming import MONTHS, WEEKDAYS, name_level, name_range, spell_date

_SHARES = np.array([0.004, *np.arange(1, 100) / 100, 0.996])
_SAMPLE, _DAY = 2**14, 86_400


class Readable:
    """Features, with the calendar of each date as further ones.

    Args:
        values: ``(N, C)`` of shuffled rows.

    Attributes:
        cells, cell: All their cells, and each row's.
    """

    def __init__(self, features: Sequence[Feature], values: Tensor) -> None:
        # The ranges of a number with few values say all that its levels could.
        kept = [
            n for n, x in enumerate(features) if x.kind != "code" or len(x.levels) > len(_SHARES)
        ]
        self.features, parts = [features[n] for n in kept], [values[:, n, None] for n in kept]
        self.of_calendar: dict[int, tuple[str, str]] = {}
        for place, date in enumerate(features):
            if date.kind == "date":
                month, weekday, hour = calendar(values[:, place, None])
                parts += [month - 1, weekday, hour]
                for part, levels in zip(CALENDAR, (MONTHS, WEEKDAYS, ()), strict=True):
                    self.of_calendar[len(self.features)] = date.name, part
                    kind: Any = "category" if levels else "number"
                    self.features.append(Feature(f"{date.name}:{part}", kind, tuple(levels)))
        values = torch.cat(parts, 1)
        sample = values[:_SAMPLE].T.to(HOST).numpy()
        self.edges = np.stack([_edges(*each) for each in zip(self.features, sample, strict=True)])
        self.pairs = [_if_two_whole_values(each) for each in sample]
        self.cells = Cells(self.features, torch.from_numpy(self.edges).to(values.device))
        self.cell = self.cells.of(values)

    def condition(self, segment: Segment) -> tuple[str, Clause]:
        names: list[str] = []
        clause: Clause = {}
        for place, mask in sorted(segment.items()):
            feature = self.features[place]
            column, part = self.of_calendar.get(place, (feature.name, None))
            if feature.has_levels:
                name, tests = _of_levels(feature, mask)
            elif (
                (pair := self.pairs[place])
                and feature.kind == "number"
                and not mask[0]
                and not part
            ):
                level = as_level(pair[0 if mask[1] else 1])
                name, tests = name_level(feature.name, level), {"in": [level]}
            else:
                name, tests = _of_range(feature, mask, self.edges[place])
            if part == "hour" and not mask[0]:
                low, high = tests.get(">=", 0), tests.get("<", 24)
                tests = {part: [hour for hour in range(24) if low <= hour < high]}
            elif part and feature.has_levels:
                tests = {part: (mask[1:].nonzero()[0] + (part == "month")).tolist()}
            names.append(name)
            clause[column] = clause.get(column, {}) | tests
        return " & ".join(names), clause


def _if_two_whole_values(values: np.ndarray) -> list[float]:
    distinct = np.unique(values[np.isfinite(values)])
    return distinct.tolist() if len(distinct) == 2 and not (distinct % 1).any() else []


def _edges(feature: Feature, values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values[np.isfinite(values)])
    if feature.has_levels or not len(ordered):
        return np.zeros(len(_SHARES))
    # Each edge is at the next larger value, so that a tie lies below one.
    starts = np.searchsorted(ordered, ordered[(_SHARES * len(ordered)).astype(int)], "right")
    starts = starts.clip(max=np.searchsorted(ordered, ordered[-1]))
    if len(distinct := np.unique(ordered)[1:]) in range(1, len(_SHARES)):
        return np.pad(distinct, (0, len(_SHARES) - len(distinct)), "edge")
    if feature.kind == "date":
        step = _DAY if np.ptp(ordered) > 20 * _DAY else 1
        return np.floor(ordered[starts] / step) * step
    short = {start: short_edge(ordered, start, len(ordered) // 500) for start in set(starts)}
    return np.sort(np.array([short[start] for start in starts], float))


def _of_levels(feature: Feature, mask: np.ndarray) -> tuple[str, dict[str, Any]]:
    is_others = bool(mask[0])  # which unknown levels are among
    levels = [feature.levels[place] for place in (mask[1:] != is_others).nonzero()[0]]
    name, tests = feature.name, {"not in" if is_others else "in": levels}
    listed = ", ".join(sorted("missing" if level is None else str(level) for level in levels))
    if len(levels) != 1:
        return f"{name} {'not in' if is_others else 'in'} {{{listed}}}", tests
    if is_others:
        return f"{name} is present" if levels == [None] else f"{name}!={listed}", tests
    return name_level(name, levels[0]), tests


def _of_range(feature: Feature, mask: np.ndarray, edges: np.ndarray) -> tuple[str, dict[str, Any]]:
    if mask[0]:
        return name_level(feature.name, None), {"in": [None, *FIRST_MARKS]}
    first, last = mask[1:].nonzero()[0][[0, -1]]
    low, high = np.array([-math.inf, *edges, math.inf])[[first, last + 1]].tolist()
    spell = spell_date if feature.kind == "date" else as_level
    tests = {test: spell(end) for test, end in ((">=", low), ("<", high)) if math.isfinite(end)}
    return name_range(feature.name, low, high, feature.kind == "date"), tests
