"""One view of a column, whether it came as a list, an array, a tensor or a pandas series."""

import re
import unicodedata
from collections import Counter
from difflib import get_close_matches
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch

from torchmc.groups.frames import as_columns

Level = str | int | float | None

# Levels like any other, except in a column of amounts, where they say that one is missing.
# Stored groups list the first of these for "is missing".
FIRST_MARKS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None")
NO_NUMBER = (*FIRST_MARKS, ".", "..", "\\N", "?", "-", "--", "na", "NAN", "none", "missing")

DIGITS = "0|[1-9][0-9]*"  # of a number: leading zeros make a code, such as 007

_PLAIN_NUMBER = re.compile(rf"-?({DIGITS})(?P<fraction>\.[0-9]+)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d.*)?")
_TRUTH = {"true": True, "false": False}


class CellError(ValueError):
    """A value cannot be used. Holds its ``column``, its ``row`` (from 0) and the ``problem``."""

    def __init__(self, column: str, row: int, problem: str) -> None:
        super().__init__(column, row, problem)
        self.column, self.row, self.problem = column, row, problem

    def __str__(self) -> str:
        return f"column {self.column!r}, row {self.row}: {self.problem}"


def as_level(value: Any) -> Level:
    """Give a value one spelling, so that it is the same level however it was stored.

    >>> [as_level(value) for value in (1, 1.0, " 1 ", "007", "NA", "", float("nan"))]
    [1, 1, 1, '007', 'NA', None, None]
    """
    if isinstance(value, torch.Tensor):
        value = as_array(value)[()]
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float | np.floating):
        number = float(str(value))  # through its digits, so that float32's 0.1 is 0.1
        if not np.isfinite(number):
            return None if np.isnan(number) else str(number)
        return int(number) if number.is_integer() else number
    text = value.decode() if isinstance(value, bytes) else str(value)
    if not isinstance(value, str | bytes):
        if text in ("<NA>", "NaT"):  # pandas' and NumPy's missing values
            return None
        text = re.sub(r"[ T]00:00:00(\.0+)?$", "", text)
    text = unicodedata.normalize("NFC", text.strip())
    if plain := _PLAIN_NUMBER.fullmatch(text):
        return as_level(float(text)) if plain["fraction"] else int(text)
    return _TRUTH.get(text.lower(), text or None)


class Column:
    """A column as ``data``: its numbers, or else indices into its distinct ``values``."""

    def __init__(self, table: Any, name: str) -> None:
        self.name = name
        self.values: Any = None
        cells = _find(table, name)
        if isinstance(cells, torch.Tensor):
            cells = as_array(cells)
        try:
            self._store(cells)
        except TypeError:
            raise ValueError(f"column {name!r} must hold one value for each row") from None

    def _store(self, cells: Any) -> None:
        if getattr(cells, "ndim", 1) != 1 or isinstance(cells, str):
            raise TypeError
        dtype = getattr(cells, "dtype", None)
        kind = str(getattr(cells, "type", dtype))
        self.is_category = kind.startswith(("category", "dictionary"))  # pandas' and Arrow's
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            self.data = np.asarray(cells)
        elif getattr(dtype, "kind", None) == "m":  # durations, in days
            self.data = np.asarray(cells, "m8[us]") / np.timedelta64(1, "D")
        elif isinstance(cells, np.ndarray) and cells.dtype.kind == "M":
            self.values, self.data = np.unique(cells, return_inverse=True)
        elif hasattr(cells, "factorize"):  # pandas, which needs no Python object for each row
            codes, distinct = cells.factorize(use_na_sentinel=False)
            self.data, self.values = codes.astype(np.int32), distinct.array
        else:
            cells = cells.to_pylist() if hasattr(cells, "to_pylist") else list(cells)
            index = {value: code for code, value in enumerate(dict.fromkeys(cells))}
            self.data = np.fromiter(map(index.__getitem__, cells), np.int32, len(cells))
            self.values = list(index)

    @cached_property
    def levels(self) -> list[Level]:
        """The level of each of the distinct values."""
        return [as_level(value) for value in self.values]

    @cached_property
    def numbers(self) -> np.ndarray:
        """The number of each of the distinct values; NaN where it is missing."""
        numbers = np.full(len(self.levels), np.nan)
        for code, level in enumerate(self.levels):
            try:
                numbers[code] = np.nan if level in (None, *NO_NUMBER) else float(level)
            except ValueError:
                row = int(np.argmax(self.data == code))
                raise CellError(self.name, row, f"{level!r} is not a number") from None
        return numbers

    def is_numeric(self) -> bool:
        """Whether every value is a number or missing. Codes such as ``"007"`` are not numbers."""
        return self.values is None or not any(
            isinstance(level, str) and not re.fullmatch(r"-?(inf|[\d.]+[eE][-+]\d+)", level)
            for level in map(as_level, self.values)  # lazily: the first word settles it
            if level not in NO_NUMBER
        )

    def as_numbers(self) -> np.ndarray:
        """Every row as a number, ``(N,)``."""
        return self.data if self.values is None else self.numbers[self.data]

    def is_dates(self) -> bool:
        """Whether it has dates, or text such as 2027-01-31, and otherwise only gaps."""
        if self.values is None or self.is_category:
            return False
        if getattr(getattr(self.values, "dtype", None), "kind", None) == "M":
            return True
        present = (
            x for x in map(as_level, islice(self.values, 1000)) if x not in (None, *NO_NUMBER)
        )
        matches = (bool(_ISO_DATE.fullmatch(str(level))) for level in present)
        return next(matches, False) and all(matches)

    def as_seconds(self) -> np.ndarray:
        """Every row's date as seconds since 1970, ``(N,)``: in UTC, if it has a time zone."""
        return self._seconds[self.data] if self.values is not None else self._no_dates()

    def _no_dates(self) -> np.ndarray:
        if (is_number := ~np.isnan(self.data)).any():  # a batch of gaps alone may arrive as NaN
            row = int(is_number.argmax())
            raise CellError(self.name, row, f"{as_level(self.data[row])!r} is not a date")
        return self.data.astype(float)

    @cached_property
    def _seconds(self) -> np.ndarray:
        import pandas as pd

        values = pd.Series(self.values)
        values = values if values.dtype.kind == "M" else values.astype("string").str.strip()
        dates = pd.to_datetime(values, format="ISO8601", errors="coerce", utc=True)
        for code in np.flatnonzero(dates.isna()):
            if (level := as_level(self.values[code])) not in (None, *NO_NUMBER):
                problem = f"{level!r} is not a date such as 2027-01-31"
                raise CellError(self.name, int(np.argmax(self.data == code)), problem)
        return (dates.to_numpy("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def read_columns(table: Any, names: list[str]) -> dict[str, Column]:
    """Read the named columns of a data frame or mapping, which must be of one length."""
    table = as_columns(table, names)
    columns = {name: Column(table, name) for name in names}
    lengths = {name: len(column.data) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns differ in length: {lengths}")
    return columns


def all_columns(table: Any) -> dict[str, Column]:
    table = as_columns(table)
    names = [str(name) for name in table]
    if len(set(names)) < len(names):
        twice = next(name for name, times in Counter(names).items() if times > 1)
        raise ValueError(f"the table has two columns called {twice!r}")
    return read_columns(table, names)


def _find(table: Any, name: str) -> Any:
    present = {name: name} if name in table else {str(key): key for key in table}
    if name not in present:
        near = get_close_matches(name, present, n=5, cutoff=0)
        raise ValueError(f"there is no column {name!r}; the nearest names are {near}")
    return table[present[name]]


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
