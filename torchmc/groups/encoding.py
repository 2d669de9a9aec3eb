"""How a table of raw columns, or an embedding, becomes one matrix of features."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchmc._inputs.arguments import as_tensor
from torchmc._inputs.features import MAX_FEATURES, Feature
from torchmc._ops.policy import HOST
from torchmc.groups.column_splitting import IDENTIFIER_ROWS, is_numbering, unreadable
from torchmc.groups.columns import Column, Level, as_level, read_columns
from torchmc.groups.frames import is_table

IS_AN_IDENTIFIER = "it is an identifier or free text"
_MOST_LEVELS = 2**17  # of one column: the most common
_FEWEST_CODES, _ROWS_A_CODE = 32, 5
_NAMED_ID = re.compile(r"(^|[\W_])(?i:id)$|[a-z](Id|ID)$")


class Encoded(NamedTuple):
    """A table's ``(N, C)`` values. A head takes it as ``features``, with no work on the host."""

    values: Tensor

    def to(self, device: torch.device | str) -> "Encoded":
        return Encoded(self.values.to(device))


class Encoding:
    """Turns features into :class:`Encoded` values, the same way on any later rows.

    Attributes:
        features: What each column of the values is. Whole numbers that may be codes have two.
        width: D, if it was fitted to an ``(N, D)`` tensor, whose columns are named by number.
        left_out: Why each column that is not read was left out.
    """

    def __init__(
        self, features: Collection[Feature], width: int | None, left_out: Mapping[str, str]
    ) -> None:
        self.features, self.width, self.left_out = tuple(features), width, dict(left_out)

    @property
    def columns(self) -> list[str]:
        """The columns that a table must have."""
        return list(dict.fromkeys(feature.name for feature in self.features))

    @classmethod
    def of_tensor(cls, tensor: Tensor) -> Self:
        _check_width(width := tensor.shape[1])
        return cls([Feature(str(place), "embedding") for place in range(width)], width, {})

    @classmethod
    def of_columns(
        cls, columns: Mapping[str, Column], times: np.ndarray, keep: Collection[str]
    ) -> Self:
        """``times`` is how many observations each row is. Those in ``keep`` are no identifiers."""
        _check_width(len(columns))
        features, left_out = [], {}
        for name, column in columns.items():
            found = _features_of(column, times, name in keep)
            if isinstance(found, str):
                left_out[name] = found
            else:
                features += found
        return cls(features, None, left_out)

    def without(self, reasons: Mapping[str, str]) -> Self:
        kept = [feature for feature in self.features if feature.name not in reasons]
        return type(self)(kept, self.width, {**self.left_out, **reasons})

    def __call__(self, features: Any) -> Encoded:
        """A table needs the :attr:`columns`, in any order. An unseen level is an unknown one."""
        if isinstance(features, Encoded):
            return Encoded(as_matrix_of(features.values, len(self.features)))
        if self.width is not None:
            values = as_matrix_of(features, self.width)
            if self.left_out:
                values = torch.stack([values[:, int(name)] for name in self.columns], 1)
            return Encoded(values)
        if not is_table(features):
            raise TypeError(
                f"the head was fitted on a table, so features must be one too, with the columns "
                f"{self.columns!s:.200}; or else head.encoding(table)"
            )
        return self.encoded(read_columns(features, self.columns))

    def encoded(self, columns: Mapping[str, Column]) -> Encoded:
        rows = len(next(iter(columns.values())).data)
        values = np.empty((rows, len(self.features)))
        parts = [self._values(feature, columns[feature.name]) for feature in self.features]
        for start in range(0, rows, 4096):  # in tiles, since the columns become rows
            values[start : start + 4096] = np.stack([x[start : start + 4096] for x in parts]).T
        return Encoded(torch.from_numpy(values))

    def _values(self, feature: Feature, column: Column) -> np.ndarray:
        if feature.kind == "date":
            return column.as_seconds()
        if feature.kind == "category":
            codes, levels = _levels(column)
            place = self._places[feature.name]
            return np.array([place.get(level, np.nan) for level in levels], np.float32)[codes]
        numbers = column.as_numbers()
        if feature.kind == "code":
            known = np.array(feature.levels, float)
            at = np.searchsorted(known, numbers).clip(max=len(known) - 1)
            return np.where(known[at] == numbers, at.astype(np.float32), np.float32("nan"))
        return numbers

    @cached_property
    def _places(self) -> dict[str, dict[object, int]]:
        categories = (feature for feature in self.features if feature.kind == "category")
        return {x.name: {level: n for n, level in enumerate(x.levels)} for x in categories}

    def to_json(self) -> str:
        features = [feature._asdict() for feature in self.features]
        return json.dumps({"features": features, "width": self.width, "left_out": self.left_out})

    def as_table(self) -> Tensor:
        """Its JSON as bytes, so that it goes wherever a head's other tables do."""
        return torch.tensor(np.frombuffer(self.to_json().encode(), np.uint8), device=HOST)

    @classmethod
    def from_table(cls, table: Tensor) -> Self:
        stored = json.loads(table.cpu().numpy().tobytes())
        features = [Feature(x["name"], x["kind"], tuple(x["levels"])) for x in stored["features"]]
        return cls(features, stored["width"], stored["left_out"])

    def __repr__(self) -> str:
        return f"Encoding({self.columns if self.width is None else f'(N, {self.width})'})"


def as_matrix_of(features: Any, width: int | None = None) -> Tensor:
    values = as_tensor(features, "features that are not a data frame or a mapping of columns")
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or width not in (None, values.shape[1]):
        raise ValueError(f"features must have shape (N, {width or 'D'}), not {tuple(values.shape)}")
    return values


def _check_width(width: int) -> None:
    if not 0 < width <= MAX_FEATURES:
        raise ValueError(f"features must have 1 to {MAX_FEATURES:,} columns, not {width:,}")


def _levels(column: Column) -> tuple[np.ndarray, list[Level]]:
    """``(N,)`` places in a list of levels, in which one may stand twice."""
    if column.values is not None:
        return column.data, column.levels
    values, codes = np.unique(column.data, return_inverse=True)
    return codes, [as_level(value) for value in values]


def _features_of(column: Column, times: np.ndarray, is_kept: bool) -> list[Feature] | str:
    """What the column is read as, which is nothing if it is constant; or why it is left out."""
    if column.is_dates():
        return [Feature(column.name, "date")]
    if column.is_numeric() and not column.is_category:
        return _amount(column, times, is_kept)
    sizes = np.bincount(column.data, times, len(column.values))
    if not is_kept:
        if times.sum() >= IDENTIFIER_ROWS and (sizes == 1).sum() > 0.9 * times.sum():
            return IS_AN_IDENTIFIER
        if not column.is_category and (problem := unreadable(column)):
            return f"it {problem}"
    by_level: dict[Level, float] = {}
    for level, size in zip(column.levels, sizes.tolist(), strict=True):
        by_level[level] = by_level.get(level, 0) + size
    seen = sorted((level for level, size in by_level.items() if size), key=repr)
    common = sorted(seen, key=lambda level: -by_level[level])[:_MOST_LEVELS]
    levels = tuple(level for level in common if by_level[level] > 1)
    return [Feature(column.name, "category", levels)] if len(seen) > 1 and levels else []


def _amount(column: Column, times: np.ndarray, is_kept: bool) -> list[Feature] | str:
    numbers = column.as_numbers()
    if not times.all():
        numbers, times = numbers[times > 0], times[times > 0]
    if (numbers == numbers[0]).all() or np.isnan(numbers).all():
        return []
    found = [Feature(column.name, "number")]
    if numbers.dtype.kind == "f" and not all(map(_are_whole, (numbers[:100], numbers))):
        return found
    distinct = np.unique(numbers[np.isfinite(numbers)]).astype(float)
    if len(distinct) == times.sum() >= IDENTIFIER_ROWS and not is_kept:
        is_id = is_numbering(distinct) or _NAMED_ID.search(column.name)
        return IS_AN_IDENTIFIER if is_id else found
    if _FEWEST_CODES < len(distinct) <= min(times.sum() / _ROWS_A_CODE, _MOST_LEVELS):
        found.append(Feature(column.name, "code", tuple(map(int, distinct))))
    return found


def _are_whole(numbers: np.ndarray) -> bool:
    return not (np.floor(numbers) < numbers).any()
