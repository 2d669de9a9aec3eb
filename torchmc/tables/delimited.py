"""CSV and TSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from torchmc.tables.header import SEARCHED_ROWS, find_header, locate
from torchmc.tables.numbers import file_mark
from torchmc.tables.results import inert
from torchmc.tables.table import Table, TableError
from torchmc.tables.text import TextFile

_BATCH_ROWS = 512  # short batches die young, which spares the garbage collector


def read(path: Path, wanted: Sequence[str]) -> Table:
    """Read the wanted columns as text. Title rows and empty rows are passed over."""
    csv.field_size_limit(2**31 - 1)
    file = TextFile(path)
    delimiter, header_index = _find_layout(file, wanted)
    reader = _reader(file.lines(), delimiter)
    header: list[str] = next(islice(reader, header_index, None), [])
    positions = locate(path, header, wanted)
    if not wanted:  # a delimiter at the end of each line makes no column
        last = max((index for index, name in enumerate(header) if name.strip()), default=0)
        positions = {name: index for name, index in positions.items() if index <= last}
    needed = max(positions.values(), default=0) + 1
    width = max(needed, len(header))

    chunks: dict[str, list[pa.Array]] = {name: [] for name in positions}
    numbers, seen = [np.empty(0, dtype=np.int64)], header_index + 1
    while batch := list(islice(reader, _BATCH_ROWS)):
        filled = np.flatnonzero(list(map(bool, map(str.strip, map("".join, batch)))))
        numbers.append(filled + seen + 1)
        seen += len(batch)
        if len(filled) < len(batch):
            batch = [batch[index] for index in filled]
        if set(map(len, batch)) != {width}:
            _refuse_ragged(path, batch, numbers[-1], needed, width)
        columns = list(zip(*batch, strict=False))
        for name, position in positions.items() if batch else ():
            chunks[name].append(pa.array(columns[position], pa.string()))
    if reader.line_num > seen:
        _refuse_open_quote(path, file, delimiter, width)
    rows = np.concatenate(numbers)
    cells = {name: pa.chunked_array(parts, pa.string()) for name, parts in chunks.items()}

    def write_with(target: Path, name: str, values: np.ndarray) -> None:
        mark = "," if file_mark(table) == "," and delimiter != "," else "."
        added = (repr(value).replace(".", mark) for value in map(float, values))
        title = (header_index + 1, _quoted(inert(name), delimiter))
        pending = chain([title], zip(rows, added, strict=True))
        file.write(target, _extended(file, delimiter, width, pending))

    table = Table(path, header, cells, rows, write_with, semicolons=delimiter == ";")
    return table


def _reader(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_layout(file: TextFile, wanted: Sequence[str]) -> tuple[str, int]:
    """The delimiter under which the wanted names appear, and the index of their row."""
    top = list(islice(file.lines(), SEARCHED_ROWS))
    layouts = []
    for delimiter in ",;\t|":
        rows = list(_reader(top, delimiter))
        found, index = find_header(rows, wanted)
        width = len(rows[index]) if rows else 0
        regular = sum(len(row) >= width and not any(row[width:]) for row in rows)
        layouts.append(((found, width > 1, regular, width), delimiter, index))
    return max(layouts, key=lambda layout: layout[0])[1:]


def _refuse_ragged(
    path: Path, batch: list[list[str]], numbers: np.ndarray, needed: int, width: int
) -> None:
    for number, row in zip(numbers, batch, strict=True):
        if len(row) < needed or "".join(row[width:]).strip():
            hint = "; put quotes around values that hold the delimiter" * (len(row) > width)
            problem = f"this row has {len(row)} cells, and the header has {width}{hint}"
            raise TableError(path, problem, row=number)


def _refuse_open_quote(path: Path, file: TextFile, delimiter: str, width: int) -> None:
    """A quoted value may span lines, but a stray quote would swallow the rows after it."""
    number, lines, consumed = 0, file.lines(), 0
    reader = _reader(file.lines(), delimiter, strict=True)
    try:
        for _ in reader:
            number += 1
            spanned, consumed = list(islice(lines, reader.line_num - consumed)), reader.line_num
            if len(spanned) > 1 and _are_rows(spanned, delimiter, width):
                problem = (
                    f"a quote opens here and closes {len(spanned) - 1} lines on, but those look "
                    'like rows; put quotes around such values, and write a quote in them as ""'
                )
                raise TableError(path, problem, row=number)
    except csv.Error as error:
        raise TableError(path, f"a quote is not closed ({error})", row=number + 1) from None


def _are_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether each line would be a whole row if quotes meant nothing."""
    rows = [line.rstrip("\r\n").split(delimiter) for line in lines if line.strip()]
    if width < 2 or any(len(row) != width for row in rows):
        return False
    # Prose has as many commas in each line by chance, but not a column of numbers between them.
    return delimiter == "\t" or any(
        all(re.fullmatch(r"[-+\d.,%eE ]*\d[ %]*", cell) for cell in column)
        for column in zip(*rows, strict=True)
    )


def _extended(
    file: TextFile, delimiter: str, width: int, cells: Iterator[tuple[int, str]]
) -> Iterator[str]:
    """The file's own lines, with one more cell at the end of each numbered row."""
    lines = file.lines()
    reader, consumed = _reader(file.lines(), delimiter), 0
    due, cell = next(cells)
    for number, row in enumerate(reader, start=1):
        record = "".join(islice(lines, reader.line_num - consumed))
        consumed = reader.line_num
        if number == due:
            body = record.rstrip("\r\n")
            ending = record[len(body) :]
            if len(row) > width:  # empty cells past the header: the new one goes before them
                kept = body.rsplit(delimiter, len(row) - width)[0]
                body, ending = kept, record[len(kept) :]
            record = body + delimiter * max(1, width - len(row) + 1) + cell + ending
            due, cell = next(cells, (0, ""))
        yield record


def _quoted(text: str, delimiter: str) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow([text])
    return line.getvalue().removesuffix("\r\n")
