"""Choose the reader for a file, and give what it read to pandas."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchmc.tables.arrow_columns import all_match
from torchmc.tables.compression import COMPRESSED
from torchmc.tables.file_columns import STANDARD_INPUT, FileColumns, TableError, place
from torchmc.tables.numbers import trimmed_text, typed_numbers

_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json_records"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".feather", ".arrow", ".arrows", ".ipc"), "feather"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), "workbook"),
}
_TEXT = ("delimited", "json_records")
_ARCHIVES = (".zip", ".xz")  # not .gz or .zst, which may name the codec within a Parquet file


def format_of(path: Path) -> str:
    """The suffix that names the format, before any that names a compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def refuse_other_format(copy: Path, source: Path) -> None:
    """Refuse a name for a copy of ``source`` that would misstate what the copy holds."""
    reader = _reader_of(source)
    suffix = ".parquet" if _is_folder(source) else format_of(source)
    # Standard input and scores.zip name no format, so any name for delimited text will do.
    same = format_of(copy) == suffix or (not suffix and _reader_of(copy) == reader)
    if not same or (reader not in _TEXT and copy.suffix.lower() in _ARCHIVES):
        raise ValueError(
            f"{copy}: the copy keeps the format of {place(source)}, "
            f"so its name must end in {suffix or '.csv'!r}"
        )


def _is_folder(path: Path) -> bool:
    return path != STANDARD_INPUT and path.is_dir()


def _reader_of(path: Path) -> str:
    return "parquet" if _is_folder(path) else _READERS.get(format_of(path), "delimited")


def open_table(
    path: str | os.PathLike[str],
    columns: Sequence[str] = (),
    *,
    sheet: str | None = None,
    decimal: str | None = None,
) -> FileColumns:
    """Read ``columns``, or all, without interpreting their cells. Arguments as ``read_table``."""
    path = Path(path)
    reader = _reader_of(path)
    if path != STANDARD_INPUT and not path.exists():
        raise TableError(path, "there is no such file")
    if reader not in _TEXT and path.suffix.lower() in _ARCHIVES:
        raise TableError(path, "only text is read from an archive; unpack this file")
    if sheet is not None and reader != "workbook":
        raise TableError(path, "only a workbook has sheets")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    options = {} if sheet is None else {"sheet": sheet}
    try:
        table: FileColumns = import_module(f"torchmc.tables.{reader}").read(
            path, columns, **options
        )
    except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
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
    """Read CSV, TSV, Parquet, Feather, JSON or a workbook, as people save them.

    A column of numbers or of TRUE and FALSE gets that type. Only an empty cell is missing, so
    ``NA`` and ``007`` stay text. What is ambiguous or invalid raises ``TableError``.
    Totals and notes under the table are passed over with a warning.

    Args:
        path: The suffix names the format; an unknown one means delimited text. A folder is
            read as Parquet, and ``"-"`` is delimited text on standard input.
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


def _typed(table: FileColumns, name: str) -> Any:
    cells = table.cells[name]
    if (text := trimmed_text(cells)) is None:
        return cells
    if _reader_of(table.path) in ("parquet", "feather"):
        return cells.cast(pa.large_string())  # the file says that this is text
    if text.null_count < len(text) and all_match(text, "^(?i:true|false)$"):
        return pc.equal(pc.utf8_lower(text), "true")
    return typed_numbers(table, name, text)
