"""Groups as the command line names them, and their columns as a file holds them."""

import json
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from torchmc.groups import CellError, Groups
from torchmc.groups.columns import NO_NUMBER
from torchmc.groups.conditions import tests_dates
from torchmc.groups.definition import Guessed, Unassigned
from torchmc.tables import FileColumns, TableError
from torchmc.tables.numbers import holds_numbers, plain, trimmed_text

_SPLIT = re.compile(r"(?P<column>.+):(?:(?P<levels>levels)|q(?P<count>\d+)|(?P<edges>[-\d.,e]+))")
_MANY_VALUES = 10_000
_MOST_REPEATS = 10_000_000  # past which counts are scaled down to find quantiles and sizes


def declare(options: Namespace) -> Groups | None:
    """The groups that ``--groups`` and ``--conditions`` ask for, not yet fitted."""
    if not options.groups and not options.conditions:
        return None
    columns, levels, quantiles = [], [], {}
    ranges: dict[str, Any] = {}
    for text in options.groups:
        split = _SPLIT.fullmatch(text)
        column = split["column"] if split else text
        if column in columns:
            raise ValueError(f"--groups names {column!r} twice")
        columns.append(column)
        if split and split["levels"]:
            levels.append(column)
        elif split and split["count"]:
            quantiles[column] = int(split["count"])
        elif split:
            ranges[column] = split["edges"].split(",")
    return Groups(
        columns,
        levels=levels,
        ranges=ranges,
        quantiles=quantiles,
        conditions=_conditions(options.conditions) if options.conditions else None,
        depth=options.depth,
        min_size=options.min_size,
    )


def fit_groups(
    groups: Groups, table: FileColumns, positions: np.ndarray | None, count: Tensor | None
) -> None:
    """Fit ``groups`` on the rows at ``positions``, or on all, each ``count`` times."""
    if count is not None:
        times = (count * min(1, _MOST_REPEATS / count.sum().item())).ceil().long().numpy()
        positions = np.repeat(np.arange(len(times)) if positions is None else positions, times)
    columns = {name: raw_column(table, name) for name in groups.columns}
    with located(table, positions), warnings.catch_warnings(action="ignore", category=Guessed):
        groups.fit(columns if positions is None else pd.DataFrame(columns).iloc[positions])
    for name in groups.guessed:
        print(
            f"torchmc: note: {name!r} was taken for an amount and cut into quartiles; if it holds "
            f"codes, ask for {name}:levels",
            file=sys.stderr,
        )


def assign(groups: Groups | None, table: FileColumns) -> Tensor:
    """Every row's membership ``(N, G)`` in fitted groups."""
    if groups is None:
        return torch.zeros(len(table.rows), 0, dtype=torch.bool)
    textual = _columns_tested_as_text(groups)
    columns = {
        name: raw_column(table, name, numeric=name not in textual) for name in groups.columns
    }
    with located(table), warnings.catch_warnings(action="ignore", category=Unassigned):
        return groups(columns)


def mention_unseen(groups: Groups, members: Tensor, table: FileColumns) -> None:
    """Warn of levels that have no group, since a misspelt one looks the same as a new one."""
    for column, outside in groups.unassigned(members).items():
        value = table.cells[column][int(outside[0])].as_py()
        warnings.warn(
            f"{table.path}, column {column!r}: {len(outside):,} of the rows hold a level "
            f"that has no group, such as {value!r:.60} in row {table.rows[outside[0]]}",
            stacklevel=2,
        )


def _columns_tested_as_text(groups: Groups) -> set[str]:
    return {
        column
        for condition in groups.conditions.values()
        for clause in condition
        for column, tests in clause.items()
        for test, operand in tests.items()
        for level in (operand if isinstance(operand, list) else [operand])
        if tests_dates(test, operand) or (isinstance(level, str) and level not in NO_NUMBER)
    }


def raw_column(table: FileColumns, name: str, numeric: bool | None = None) -> pd.Series:
    """A column for groups or features. Unless a fit has settled ``numeric``, its cells do."""
    cells = table.cells[name]
    if pa.types.is_nested(cells.type):
        raise TableError(
            table.path, "a group or a feature needs single values, not lists", column=name
        )
    if pa.types.is_decimal(cells.type):
        return cells.cast(pa.float64()).to_pandas()
    if pa.types.is_dictionary(cells.type):  # Parquet's text, which is not a number in disguise
        # All text is read as a dictionary, so one of numbers was not meant as a category.
        values = pa.chunked_array([cells.chunk(0).dictionary])
        plain_text = len(values) > _MANY_VALUES or (
            (distinct := trimmed_text(values)) is not None and holds_numbers(distinct)
        )
        return (cells.cast(cells.type.value_type) if plain_text else cells).to_pandas()
    text = trimmed_text(cells)
    if text is not None and (holds_numbers(text) if numeric is None else numeric):
        cells, is_number = plain(table, name, text)
        # Amounts are quicker as floats, which would round a long key.
        many = pc.count_distinct(text).as_py() > _MANY_VALUES and holds_numbers(text)
        if many and not pc.any(pc.match_substring_regex(cells, r"^-?\d{16}")).as_py():
            cells = pc.if_else(is_number, cells, None).cast(pa.float64())
    return cells.to_pandas()


@contextmanager
def located(
    table: FileColumns, positions: np.ndarray | None = None, only_cells: bool = False
) -> Iterator[None]:
    """Name the file, and the row as the file counts it, in an error about its columns."""
    try:
        yield
    except CellError as error:
        position = error.row if positions is None else positions[error.row]
        table.refuse(error.column, position, error.problem)
    except ValueError as error:
        if only_cells:
            raise
        raise TableError(table.path, str(error)) from None


def _conditions(path: Path) -> dict[str, Any]:
    try:
        conditions = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: this is not JSON ({error})") from None
    if not isinstance(conditions, dict):
        raise ValueError(f"{path}: expected an object that maps names of groups to conditions")
    return conditions
