"""Turn a column of labels into class numbers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from torchmc._inputs.batch import IGNORED
from torchmc.groups.columns import Level, as_level
from torchmc.tables.file_columns import FileColumns, TableError
from torchmc.tables.formats import open_table, read_table
from torchmc.tables.header import column_positions, loose
from torchmc.tables.numbers import numbers

_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n"), 0.0),
}


def class_name(label: object) -> Level:
    """One spelling for a label, whatever its case and type.

    >>> [class_name(label) for label in ("Yes", " 1 ", 1.0, "")]
    ['yes', 1, 1, None]
    """
    level = as_level(label)
    return level.casefold() if isinstance(level, str) else level


def distinct_labels(
    path: Path, column: str, cells: pa.Array | pa.ChunkedArray
) -> tuple[list[Level], np.ndarray]:
    """A label column's distinct values, and the index among them of each row's."""
    if pa.types.is_nested(cells.type):
        raise TableError(path, "a label is a single value, not a list", column=column)
    codes, values = cells.to_pandas(strings_to_categorical=True).factorize(use_na_sentinel=False)
    return [as_level(value) for value in values], codes


def numbers_or_words(table: FileColumns, name: str) -> np.ndarray:
    """A column's numbers, with 1 and 0 for words such as yes and no, and NaN for the rest."""
    found = numbers(table, name)
    if not np.isnan(found).any():
        return found
    levels, codes = distinct_labels(table.path, name, table.cells[name])
    words = np.array([_WORDS.get(str(level).lower(), np.nan) for level in levels])
    return np.where(np.isnan(found), words[codes], found)


def class_numbers(labels: Sequence[Level], classes: Sequence[Any]) -> np.ndarray:
    """The place of each label among ``classes``, or -1."""
    places = {class_name(name): place for place, name in enumerate(classes)}
    return np.array([places.get(class_name(label), -1) for label in labels])


class LabelledRows(NamedTuple):
    """A file's rows, whose label column holds each row's place among ``classes``."""

    path: Path
    frame: pd.DataFrame
    classes: list[Any]

    def require(self, column: str, valid: np.ndarray, expected: str) -> None:
        """Refuse the first cell of ``column`` that is not ``valid``, by its row in the file."""
        if not valid.all():
            open_table(self.path, [column]).require(column, valid, expected)


def read_labelled(
    path: str | os.PathLike[str],
    label: str | Sequence[str],
    columns: Sequence[str] = (),
    *,
    others: bool = False,
    classes: Sequence[Any] | None = None,
) -> LabelledRows:
    """Read a table as ``read_table`` does, with class numbers in the column ``label``.

    Args:
        path: The file.
        label: A column of whole numbers or words, in which case does not matter. Or a list of
            columns of 0/1 or yes/no, which become 0, 1 and, where they hold -100, not known.
        columns: The features and group columns to read.
        others: Also read every other column that has a name, and keep the file's order.
        classes: The label's values, in the order of their numbers. Sorted by default.
    """
    path = Path(path)
    targets = [label] if isinstance(label, str) else list(label)
    for name in targets:
        if loose(name) in map(loose, columns):
            raise ValueError(
                f"The label {name!r} cannot be one of the features, and cannot define a group: "
                "the model or a head would see it."
            )
    if not targets or len(set(map(loose, targets))) < len(targets):
        raise ValueError(f"label must name one column, or several different ones, not {label!r}.")
    names = [*columns, *targets]
    if others:
        names = _header_spelled_as(path, targets[0], names) + names
    frame = read_table(path, list(dict.fromkeys(names)))
    if not isinstance(label, str):
        if classes is not None:
            raise ValueError("classes goes with one label column; each of several is 0 or 1.")
        return LabelledRows(path, frame.assign(**_yes_or_no(path, targets)), targets)
    labels, codes = distinct_labels(path, label, pa.array(frame[label]))
    found = {name for name in map(class_name, labels) if isinstance(name, int | str)}
    classes = list(classes or sorted(found, key=lambda name: (isinstance(name, str), name)))
    target = class_numbers(labels, classes)[codes]
    rows = LabelledRows(path, frame.assign(**{label: target}), classes)
    examples = ", ".join(map(repr, classes[:5])) or "0 or 1"
    rows.require(label, target >= 0, f"a class, such as {examples}")
    if not 2 <= len(found) <= len(frame) / 2:
        problem = f"a label cannot have {len(found):,} classes in {len(frame):,} rows"
        raise TableError(path, problem, column=label)
    return rows


def _yes_or_no(path: Path, names: list[str]) -> dict[str, np.ndarray]:
    table = open_table(path, names)
    found = {name: numbers_or_words(table, name) for name in names}
    expected = f"0/1, TRUE/FALSE, yes/no, or {IGNORED} for a label that is not known"
    for name, values in found.items():
        table.require(name, np.isin(values, (0, 1, IGNORED)), expected)
    return {name: values.astype(np.int64) for name, values in found.items()}


def _header_spelled_as(path: Path, label: str, names: list[str]) -> list[str]:
    """The columns of the header that holds ``label``, with ``names`` for those that they mean."""
    spelling = {loose(name): name for name in names}
    header = column_positions(path, open_table(path, [label]).header, ())
    # A column without a name is the row numbers that pandas wrote.
    return [spelling.get(loose(name), name) for name in header if not name.startswith("Unnamed: ")]
