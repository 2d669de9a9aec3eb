"""Split a column into levels or ranges, and cross the splits of several columns."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from torchmc._inputs.arguments import MAX_GROUPS
from torchmc.groups.columns import FIRST_MARKS, Column, Level, as_level
from torchmc.groups.conditions import Clause
from torchmc.groups.naming import name_level
from torchmc.groups.partition import Partition
from torchmc.groups.periods import by_dates

MOST_NUMERIC_LEVELS = 20  # a number with more values than this is an amount, not a code
IDENTIFIER_ROWS = 200  # from this many rows on, a column with no repeats is an identifier
_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T].*)?")
_AMOUNT = re.compile(r"[-+(]?[$€£¥₹]? ?[-+]?(?!0\d)\d[\d,.' ]*(%|[$€£¥₹]|[kKM])?\)?")
_SAMPLED_VALUES = 2000


def automatically(column: Column, min_rows: int) -> Partition:
    """Split a category into levels, an amount into quartiles, and many dates into periods."""
    if column.is_dates() and len(column.values) > MOST_NUMERIC_LEVELS:
        return by_dates(column, None)
    if not column.is_numeric():
        if problem := unreadable(column):
            raise ValueError(
                f"column {column.name!r} {problem}. Write them as numbers to cut them into ranges, "
                "or ask for its levels."
            )
    elif not column.is_category:
        numbers = column.as_numbers()
        distinct = np.unique(numbers[~np.isnan(numbers)])
        if len(distinct) > MOST_NUMERIC_LEVELS:
            are_whole = bool((distinct == np.floor(distinct)).all())
            if are_whole and is_numbering(distinct):
                _refuse_identifier(column, len(distinct))
            return by_quantiles(column, 4)._replace(may_be_codes=are_whole)
    partition = by_levels(column, min_rows)
    _refuse_other_cases(column)
    return partition


def by_levels(column: Column, min_rows: int) -> Partition:
    """One part for each value that at least ``min_rows`` rows have. Missing is a value."""
    if column.values is None:
        values, counts = np.unique(column.data, return_counts=True)
    else:
        values, counts = column.values, np.bincount(column.data)
    _refuse_identifier(column, len(values))
    # Too many to be a few spellings of each level: refuse before looking at every value.
    _refuse_many(column, int((counts >= min_rows).sum()), 16 * MAX_GROUPS)
    levels = [as_level(value) for value in values]
    _refuse_lookalikes(column.name, values, levels)
    sizes: dict[Level, int] = {}
    for level, size in zip(levels, counts.tolist(), strict=True):
        sizes[level] = sizes.get(level, 0) + size
    kept = [level for level, size in sizes.items() if size >= min_rows]
    _refuse_many(column, len(kept), MAX_GROUPS)
    kept.sort(key=lambda level: (level is None, isinstance(level, str), level))
    place = {level: index for index, level in enumerate(kept)}
    lookup = np.array([place.get(level, len(kept)) for level in levels], dtype=np.int16)
    codes = np.searchsorted(values, column.data) if column.values is None else column.data
    return Partition(column.name, [_level(column.name, level) for level in kept], lookup[codes])


def by_ranges(column: Column, edges: Sequence[Any]) -> Partition:
    """Parts below, between and above ``edges``, closed on the left, and one for missing."""
    name, of_dates = column.name, isinstance(edges[0], str)
    numbers = column.as_seconds() if of_dates else column.as_numbers()
    parts: list[tuple[str, dict[str, Any]]] = [
        (f"{name}<{edges[0]}", {"<": edges[0]}),
        *((f"{low}<={name}<{high}", {">=": low, "<": high}) for low, high in pairwise(edges)),
        (f"{name}>={edges[-1]}", {">=": edges[-1]}),
        (f"{name} is missing", {"in": [None, *FIRST_MARKS]}),
    ]
    codes = np.zeros(len(numbers), dtype=np.int16)
    for edge in Column({name: edges}, name).as_seconds() if of_dates else edges:
        codes += numbers >= edge
    codes[np.isnan(numbers)] = len(parts) - 1
    return Partition(name, parts, codes)


def by_quantiles(column: Column, count: int) -> Partition:
    """Up to ``count`` ranges of about equal size. Ties stay together, so there may be fewer."""
    numbers = column.as_numbers()
    ordered = np.sort(numbers[np.isfinite(numbers)]).astype(float)
    if len(ordered) == 0 or ordered[0] == ordered[-1]:
        return by_levels(column, 1)
    quantiles = ordered[np.ceil(np.arange(1, count) * len(ordered) / count).astype(int) - 1]
    last_start = np.searchsorted(ordered, ordered[-1])
    starts = np.unique(np.minimum(np.searchsorted(ordered, quantiles, "right"), last_start))
    slack = len(ordered) // (100 * count)
    return by_ranges(column, sorted({short_edge(ordered, start, slack) for start in starts}))


def cross(partitions: Sequence[Partition], min_rows: int) -> Iterator[tuple[str, Clause]]:
    """Yield the name and clause of each intersection that has at least ``min_rows`` rows."""
    shape = [len(partition.parts) + 1 for partition in partitions]
    cells = np.ravel_multi_index([partition.codes for partition in partitions], shape)
    if math.prod(shape) <= len(cells):
        found = np.flatnonzero(np.bincount(cells) >= min_rows)
    else:
        found, sizes = np.unique(cells, return_counts=True)
        found = found[sizes >= min_rows]
    for codes in zip(*np.unravel_index(found, shape), strict=True):
        chosen = list(zip(partitions, codes, strict=True))
        if all(code < len(partition.parts) for partition, code in chosen):
            name = " & ".join(partition.parts[code][0] for partition, code in chosen)
            yield name, {partition.column: partition.parts[code][1] for partition, code in chosen}


def _level(column: str, level: Level) -> tuple[str, dict[str, Any]]:
    return name_level(column, level), {"in": [level]}


def short_edge(ordered: np.ndarray, start: int, slack: int) -> Any:
    """The edge with the fewest digits that moves at most ``slack`` rows to the other side."""
    edges = (float(f"{ordered[start]:.{digits}g}") for digits in range(2, 18))
    return as_level(next(e for e in edges if abs(np.searchsorted(ordered, e) - start) <= slack))


def is_numbering(distinct: np.ndarray) -> bool:
    """Whole amounts this close together would repeat by chance (the birthday problem)."""
    return bool(np.ptp(distinct) < len(distinct) ** 2 / 20)


def unreadable(column: Column) -> str | None:
    """Many dates, or amounts that are not plain numbers, must not each become a level unasked."""
    texts = [str(as_level(value)) for value in column.values[:_SAMPLED_VALUES]]
    if len(texts) <= MOST_NUMERIC_LEVELS or any(re.fullmatch(r"0\d+", text) for text in texts):
        return None  # leading zeros show codes
    for kind, pattern in (("dates", _DATE), ("amounts", _AMOUNT)):
        if sum(bool(pattern.fullmatch(text)) for text in texts) >= 0.9 * len(texts):
            odd = next((t for t in texts if not re.fullmatch(r"-?[\d.]+|None", t)), texts[0])
            return f"seems to hold {kind}, but {odd!r} is not a plain number"
    return None


def _refuse_other_cases(column: Column) -> None:
    spellings: dict[str, str] = {}
    for level in () if column.values is None else column.levels:
        if (
            isinstance(level, str)
            and (first := spellings.setdefault(level.casefold(), level)) != level
        ):
            raise ValueError(
                f"column {column.name!r} has both {first!r} and {level!r}. Spell them alike if "
                "they are one group, or ask for its levels if they are two."
            )


def _refuse_many(column: Column, levels: int, most: int) -> None:
    if levels > most:
        raise ValueError(
            f"column {column.name!r} has {levels:,} levels, and the limit is {MAX_GROUPS:,} "
            "groups. Leave it out if it is an identifier, or raise the minimum size."
        )


def _refuse_identifier(column: Column, distinct: int) -> None:
    if distinct == len(column.data) >= IDENTIFIER_ROWS:
        raise ValueError(
            f"column {column.name!r} has a different value in each of its {distinct:,} rows, like "
            "an identifier. Leave it out or, if it is an amount, ask for its ranges or quantiles."
        )


def _refuse_lookalikes(column: str, values: Any, levels: list[Level]) -> None:
    """Codes such as 1.1 and 1.10 are one number, and must not become one group unnoticed."""
    spellings: dict[float, str] = {}
    for value, level in zip(values, levels, strict=True):
        if isinstance(level, float) and isinstance(value, str) and re.search(r"\.\d", value):
            first = spellings.setdefault(level, value.strip())
            if first != value.strip():
                raise ValueError(
                    f"column {column!r} has both {first!r} and {value!r}. Spell them alike if they "
                    "are one number, or put a letter before them if they are different codes."
                )
