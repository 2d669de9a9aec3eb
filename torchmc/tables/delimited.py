"""CSV, TSV and other delimited text."""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from torchmc.tables.footer import COMPARED_ROWS, is_rule, without_footer
from torchmc.tables.header import SEARCHED_ROWS, find_header, locate
from torchmc.tables.numbers import file_mark
from torchmc.tables.results import inert
from torchmc.tables.row_names import has_row_names
from torchmc.tables.table import FOOTER_HINT, Table, TableError, place
from torchmc.tables.text import TextFile

_BATCH_ROWS = 512  # short batches die young, which spares the garbage collector


def read(path: Path, wanted: Sequence[str]) -> Table:
    """Read the wanted columns as text. Titles, empty rows and a footer are passed over."""
    csv.field_size_limit(2**31 - 1)
    file = TextFile(path)
    delimiter, header_index, row_names = _find_layout(file, wanted)
    reader = _reader(file.lines(), delimiter)
    header: list[str] = next(islice(reader, header_index, None), [])
    header = [""] * row_names + header
    positions = locate(path, header, wanted)
    if row_names and not next(islice(file.lines(), header_index + 1, None)).startswith('"'):
        # Without R's quotes, the name that the header lacks could be another.
        warnings.warn(
            f"{place(path)}: the header is one cell short, so each row's first cell is taken for "
            "its name, as R writes it; if that is wrong, add the missing name to the header",
            stacklevel=2,
        )
    if not wanted:  # a delimiter at the end of each line makes no column
        last = max((index for index, name in enumerate(header) if name.strip()), default=0)
        positions = {name: index for name, index in positions.items() if index <= last}
    needed = max(positions.values(), default=0) + 1
    width = max(needed, len(header))
    if delimiter == " ":  # an empty cell leaves no trace, and shifts those after it
        needed = width

    chunks: dict[str, list[pa.Array]] = {name: [] for name in positions}
    numbers = []

    def keep(batch: list[list[str]], numbered: np.ndarray) -> None:
        numbers.append(numbered)
        if set(map(len, batch)) != {width}:
            _refuse_ragged(path, batch, numbered, needed, width)
        columns = list(zip(*batch, strict=False))
        for name, position in positions.items() if batch else ():
            chunks[name].append(pa.array(columns[position], pa.string()))

    # The last rows are held back, since they may be a footer.
    held: list[list[str]] = []
    held_numbers, seen = np.empty(0, dtype=np.int64), header_index + 1
    while batch := list(islice(reader, _BATCH_ROWS)):
        if seen == header_index + 1 and is_rule(batch[0]):
            batch[0] = []
        filled = np.flatnonzero(list(map(bool, map(str.strip, map("".join, batch)))))
        held += batch if len(filled) == len(batch) else [batch[index] for index in filled]
        held_numbers = np.concatenate([held_numbers, filled + seen + 1])
        seen += len(batch)
        keep(held[:-COMPARED_ROWS], held_numbers[:-COMPARED_ROWS])
        held, held_numbers = held[-COMPARED_ROWS:], held_numbers[-COMPARED_ROWS:]
    if reader.line_num > seen:
        _refuse_open_quote(path, file, delimiter, width)
    end = without_footer(path, held, held_numbers.tolist())
    keep(held[:end], held_numbers[:end])
    rows = np.concatenate(numbers)
    cells = {name: pa.chunked_array(parts, pa.string()) for name, parts in chunks.items()}

    def write_with(target: Path, name: str, values: np.ndarray) -> None:
        mark = "," if file_mark(table) == "," and delimiter != "," else "."
        added = (repr(value).replace(".", mark) for value in map(float, values))
        title = (header_index + 1, _quoted(inert(name), delimiter))
        pending = chain([title], zip(rows, added, strict=True))
        file.write(target, _extended(file, delimiter, width, row_names, pending))

    table = Table(path, header, cells, rows, write_with, semicolons=delimiter == ";")
    return table


def _reader(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_layout(file: TextFile, wanted: Sequence[str]) -> tuple[str, int, bool]:
    """The delimiter that shows the wanted names, their row's index, and if rows have names."""
    top = list(islice(file.lines(), SEARCHED_ROWS))
    quoted = all(line.startswith('"') for line in top[:2])
    layouts = []
    for delimiter in ",;\t| ":
        rows = list(_reader(top, delimiter))
        found, index = find_header(rows, wanted)
        # With no name to go by, a row of data fills more cells than R's header does.
        is_data = not found and rows and any(re.fullmatch(r"-?[\d.,]+", c) for c in rows[index])
        start = 0 if is_data else index
        row_names = len(rows) > 1 and has_row_names(rows[start], rows[start + 1 :], quoted)
        index = start if row_names else index
        width = len(rows[index]) + row_names if rows else 0
        regular = row_names + sum(len(row) >= width and not any(row[width:]) for row in rows)
        likeness = (found, width > 1, regular, width)
        if delimiter == " " and not any(re.match(r'"[^"]*" +[^\s,;|]', line) for line in top[:2]):
            likeness = (found, False, -1, 0)  # short of R's quotes, spaces are a last resort
        layouts.append((likeness, delimiter, index, row_names))
    return max(layouts, key=lambda layout: layout[0])[1:]


def _refuse_ragged(
    path: Path, batch: list[list[str]], numbers: np.ndarray, needed: int, width: int
) -> None:
    for number, row in zip(numbers, batch, strict=True):
        if len(row) < needed or "".join(row[width:]).strip():
            hint = "; put quotes around values that hold the delimiter" * (len(row) > width)
            problem = f"this row has {len(row)} cells, and the header has {width}{hint}"
            raise TableError(path, problem + FOOTER_HINT * (len(row) < width), row=number)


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
    file: TextFile, delimiter: str, width: int, row_names: bool, cells: Iterator[tuple[int, str]]
) -> Iterator[str]:
    """The file's own lines, with one more cell at the end of each numbered row."""
    lines = file.lines()
    reader, consumed = _reader(file.lines(), delimiter), 0
    due, cell = next(cells)
    header_number = due
    for number, row in enumerate(reader, start=1):
        record = "".join(islice(lines, reader.line_num - consumed))
        consumed = reader.line_num
        if number == due:
            body = record.rstrip("\r\n")
            ending = record[len(body) :]
            if len(row) > width:  # empty cells past the header: the new one goes before them
                kept = body.rsplit(delimiter, len(row) - width)[0]
                body, ending = kept, record[len(kept) :]
            lacking = 0 if row_names and number == header_number else width - len(row)
            record = body + delimiter * max(1, lacking + 1) + cell + ending
            due, cell = next(cells, (0, ""))
        yield record


def _quoted(text: str, delimiter: str) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow([text])
    return line.getvalue().removesuffix("\r\n")
