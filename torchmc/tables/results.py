"""Write a table of results, in which a group's name is never taken for a formula."""

import io
import os
import re
from pathlib import Path

import pandas as pd

from torchmc.files import replacing

_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")


def inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run on opening a CSV file.

    >>> print(inert("=1+1"), inert("age<30"))
    '=1+1 age<30
    """
    return f"'{text}" if re.match(r"\s*[=+\-@]", text) else text


def result_format(path: str | os.PathLike[str]) -> str:
    """The suffix of ``path``, which must name a format that can be written."""
    suffix = Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(f"{path}: the name must end in one of {', '.join(_SUFFIXES)}")
    return suffix


def write_results(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write ``frame`` atomically, in the format that the suffix of ``path`` names."""
    suffix = result_format(path)
    with replacing(path) as draft:
        if suffix == ".parquet":
            frame.to_parquet(draft, index=False)
        elif suffix == ".jsonl":
            frame.to_json(draft, orient="records", lines=True, double_precision=15)
        elif suffix == ".xlsx":
            draft.write_bytes(_workbook(frame))
        else:
            safe = frame.map(lambda value: inert(value) if isinstance(value, str) else value)
            delimiter = "," if suffix == ".csv" else "\t"
            # Excel needs the byte-order mark to show accents.
            safe.to_csv(draft, sep=delimiter, index=False, encoding="utf-8-sig")


def _workbook(frame: pd.DataFrame) -> bytes:
    stored = io.BytesIO()
    legal = frame.replace(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "\ufffd", regex=True)  # not in XML
    with pd.ExcelWriter(stored, engine="openpyxl") as writer:
        legal.to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():
            for cell in row:
                if cell.data_type in ("f", "e"):  # text that looks like a formula or an error
                    cell.data_type = "s"
    return stored.getvalue()
