"""Choose the reader for a file, and give what it read to pandas."""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchmc.tables.numbers import as_text, holds_numbers, plain
from torchmc.tables.table import Table, TableError

_COMPRESSED = (".gz", ".bz2", ".zst")
_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonlines"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), "workbook"),
}


def format_of(path: Path) -> str:
    """The suffix that names the format, before any that names a compression."""
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower()


def open_table(
    path: str | os.PathLike[str],
    columns: Sequence[str] = (),
    *,
    sheet: str | None = None,
    decimal: str | None = None,
) -> Table:
    """Read ``columns``, or all, without interpreting their cells. Arguments as ``read_table``."""
    path = Path(path)
    reader = _READERS.get(format_of(path), "delimited")
    if not path.is_file():
        raise TableError(path, "this is not a file" if path.exists() else "there is no such file")
    if sheet is not None and reader != "workbook":
        raise TableError(path, "only a workbook has sheets")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    options = {} if sheet is None else {"sheet": sheet}
    try:
        table: Table = import_module(f"torchmc.tables.{reader}").read(path, columns, **options)
    except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise TableError(path, f"this file cannot be read ({error})") from None
    if len(table.rows) == 0:
        raise TableError(path, "there are no rows of data")
    table.decimal = decimal
    return table


def read_table(
    path: str | os.PathLike[str],
    columns: Sequence[str] = (),
    *,
    sheet: str | None = None,
    decimal: str | None = None,
) -> pd.DataFrame:
    """Read CSV, TSV, Parquet, JSON Lines or a workbook, as people save them.

    A column of numbers or of TRUE and FALSE gets that type. Only an empty cell is missing, so
    ``NA`` and ``007`` stay text. What is ambiguous or invalid raises ``TableError``.

    Args:
        path: The suffix names the format; an unknown one means delimited text.
        columns: Read only these, found without regard to case or spaces, and named as given here.
        sheet: Needed only if several sheets of a workbook could be meant.
        decimal: ``"."`` or ``","``. Needed only if the file leaves ``1,234`` in doubt.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "scores.csv")
    ...     _ = file.write_text("March\\n\\nAgent;Score\\n007;12,5 %\\nNA;0,5\\n")
    ...     read_table(file, ["agent", "score"]).to_dict("list")
    {'agent': ['007', 'NA'], 'score': [0.125, 0.5]}
    """
    table = open_table(path, columns, sheet=sheet, decimal=decimal)
    return pa.table({name: _typed(table, name) for name in table.cells}).to_pandas()


def _typed(table: Table, name: str) -> Any:
    cells = table.cells[name]
    if (text := as_text(cells)) is None:
        return cells
    if _READERS.get(format_of(table.path)) == "parquet":
        return cells.cast(pa.large_string())  # the file says that this is text
    if holds_numbers(text, but=()):
        respelled, _ = plain(table, name, text)
        if not pc.all(pc.match_substring_regex(respelled, r"^-?\d+$")).as_py():
            return respelled.cast(pa.float64())
        with suppress(pa.ArrowInvalid):  # a key too long for 64 bits stays text
            return respelled.cast(pa.int64())
    elif pc.all(pc.match_substring_regex(text, "^(?i:true|false)$")).as_py():
        return pc.equal(pc.utf8_lower(text), "true")
    return text
