"""One view of a column, whether it came as a list, an array, a tensor or a pandas series."""

import re
import unicodedata
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np
import torch

Level = str | int | float | None

# Levels like any other, except in a column of amounts, where they say that one is missing.
# Stored groups list the first of these for "is missing".
FIRST_MARKS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None")
NO_NUMBER = (*FIRST_MARKS, ".", "..", "\\N", "?", "-", "--", "na", "NAN", "none", "missing")

DIGITS = "0|[1-9][0-9]*"  # of a number: leading zeros make a code, such as 007

_PLAIN_NUMBER = re.compile(rf"-?({DIGITS})(?P<fraction>\.[0-9]+)?")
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
        value = _as_array(value)[()]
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
            cells = _as_array(cells)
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


def read_columns(table: Any, names: list[str]) -> dict[str, Column]:
    """Read the named columns of a data frame or mapping, which must be of one length."""
    columns = {name: Column(table, name) for name in names}
    lengths = {name: len(column.data) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns differ in length: {lengths}")
    return columns


def _find(table: Any, name: str) -> Any:
    if not hasattr(table, "keys"):
        raise TypeError(
            f"expected a data frame or a mapping of columns, not {type(table).__name__}"
        )
    present = {str(key): key for key in table}
    if name not in present:
        near = get_close_matches(name, present, n=5, cutoff=0)
        raise ValueError(f"there is no column {name!r}; the nearest names are {near}")
    return table[present[name]]


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
