"""CSV, TSV and other delimited text."""

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchmc.tables.arrow_columns import matches
from torchmc.tables.file_columns import FOOTER_HINT, FileColumns, TableError, place
from torchmc.tables.footer import COMPARED_ROWS, is_rule, without_footer
from torchmc.tables.header import SEARCHED_ROWS, column_positions, find_header
from torchmc.tables.numbers import file_mark
from torchmc.tables.records import IN_QUOTES, are_blank, parse_columns, parse_rows, split_records
from torchmc.tables.results import inert
from torchmc.tables.text import EncodedText

_BATCH_ROWS = 2**14  # a ragged or padded row slows only its own batch


def read(path: Path, wanted: Sequence[str]) -> FileColumns:
    """Read the wanted columns as text. Titles, empty rows and a footer are passed over."""
    file = EncodedText(path)
    top = list(islice(file.lines(), SEARCHED_ROWS))
    delimiter, header_index, row_names = _find_layout(top, wanted)
    records, spans = split_records(file.utf8, delimiter)
    header, *below = parse_rows(records[header_index : header_index + 2], delimiter)
    header = [""] * row_names + header
    positions = column_positions(path, header, wanted)
    if row_names and not top[header_index + 1].startswith('"'):
        # Without R's quotes, the name that the header lacks could be another.
        warnings.warn(
            f"{place(path)}: the header is one cell short, so each row's first cell is taken for "
            "its name, as R writes it; if that is wrong, add the missing name to the header",
            stacklevel=2,
        )
    if not wanted:  # a delimiter at the end of each line makes no column
        last = max((index for index, name in enumerate(header) if name.strip()), default=0)
        positions = {name: index for name, index in positions.items() if index <= last}
    if spans.any():
        _refuse_open_quote(path, records, spans, delimiter, len(header))

    is_data = ~are_blank(records, delimiter)
    is_data[: header_index + 1 + any(map(is_rule, below))] = False
    tail = np.flatnonzero(is_data)[-COMPARED_ROWS:]
    end = without_footer(path, parse_rows(records.take(tail), delimiter), (tail + 1).tolist())
    is_data[tail[end:]] = False
    columns, widths = _read_body(path, records, is_data, delimiter, len(header), positions.values())
    rows = np.flatnonzero(is_data) + 1

    def write_copy(target: Path, names: list[str], values: np.ndarray) -> None:
        mark = "," if file_mark(table) == "," and delimiter != "," else "."
        added = (delimiter.join(map(repr, row.tolist())).replace(".", mark) for row in values)
        title = (header_index + 1, 0, delimiter.join(_quoted(inert(x), delimiter) for x in names))
        surplus = widths[is_data] - len(header)
        pending = chain([title], zip(rows.tolist(), surplus.tolist(), added, strict=True))
        file.write(target, _extended(records, delimiter, pending))

    cells = {name: columns[position] for name, position in positions.items()}
    table = FileColumns(path, header, cells, rows, write_copy, semicolons=delimiter == ";")
    return table


def _find_layout(top: list[str], wanted: Sequence[str]) -> tuple[str, int, bool]:
    """The delimiter that shows the wanted names, their row's index, and if rows have names."""
    quoted = all(line.startswith('"') for line in top[:2])
    layouts = []
    for delimiter in ",;\t| ":
        rows = parse_rows(split_records("".join(top).encode(), delimiter)[0], delimiter)
        found, index = find_header(rows, wanted)
        # With no name to go by, a row of data fills more cells than R's header does.
        is_data = not found and rows and any(re.fullmatch(r"-?[\d.,]+", c) for c in rows[index])
        start = 0 if is_data else index
        row_names = len(rows) > 1 and _has_row_names(rows[start], rows[start + 1 :], quoted)
        index = start if row_names else index
        width = len(rows[index]) + row_names if rows else 0
        regular = row_names + sum(len(row) >= width and not any(row[width:]) for row in rows)
        likeness = (found, width > 1, regular, width)
        if delimiter == " " and not any(re.match(r'"[^"]*" +[^\s,;|]', line) for line in top[:2]):
            likeness = (found, False, -1, 0)  # short of R's quotes, spaces are a last resort
        layouts.append((likeness, delimiter, index, row_names))
    return max(layouts, key=lambda layout: layout[0])[1:]


def _has_row_names(header: Sequence[str], rows: Sequence[Sequence[str]], quoted: bool) -> bool:
    """R's ``write.table`` starts each row with a distinct name, which has no header cell."""
    rows = [row for row in rows if row]
    if not rows or not all(header) or any(len(row) != len(header) + 1 for row in rows):
        return False
    names = {row[0] for row in rows}
    # A delimiter at the end of each line, or a decimal comma, also makes a cell more.
    return (
        any(row[-1].strip() for row in rows)
        and (quoted or len(header) > 1)
        and len(names) == len(rows) > 1
        and not any(re.fullmatch(r"0([.,]\d+)?", name) for name in names)
    )


def _read_body(
    path: Path,
    records: pa.Array,
    is_data: np.ndarray,
    delimiter: str,
    width: int,
    positions: Collection[int],
) -> tuple[dict[int, pa.ChunkedArray], np.ndarray]:
    """The columns at ``positions``, and the number of cells in each record that is data."""
    # Between spaces, an empty cell leaves no trace, and shifts those after it.
    needed = width if delimiter == " " else max(positions, default=0) + 1
    chunks: dict[int, list[pa.Array]] = {position: [] for position in positions}
    skip, usual = set(range(width)) - set(positions), max(width, 1)
    widths = np.zeros(len(records), dtype=np.int32)
    for start in range(0, len(records), _BATCH_ROWS):
        batch = slice(start, start + _BATCH_ROWS)
        if not len(places := start + np.flatnonzero(is_data[batch])):
            continue
        table, found = parse_columns(
            pc.filter(records[batch], is_data[batch]), delimiter, usual, skip
        )
        widths[places], usual, is_ragged = found, found[len(found) // 2], found < needed
        for extra in range(width, found.max()):
            is_ragged |= matches(pc.utf8_trim_whitespace(table[str(extra)]), ".")
        if is_ragged.any():
            count, row = int(found[is_ragged][0]), places[is_ragged][0] + 1
            hint = "; put quotes around values that hold the delimiter" * (count > width)
            problem = f"this row has {count} cells, and the header has {width}{hint}"
            raise TableError(path, problem + FOOTER_HINT * (count < width), row=row)
        for position, kept in chunks.items():
            kept += table[str(position)].chunks
    return {at: pa.chunked_array(kept, pa.string()) for at, kept in chunks.items()}, widths


def _refuse_open_quote(
    path: Path, records: pa.Array, spans: np.ndarray, delimiter: str, width: int
) -> None:
    """A quoted value may span lines, but a stray quote would swallow the rows after it."""
    cell = rf' *(?:"{IN_QUOTES}"|[^" {delimiter}][^{delimiter}]*|)'
    leading = f"^(?:{cell}[{delimiter}])*"
    is_closed = matches(records, rf"{leading}{cell}[\r\n]*$")
    suspects = np.flatnonzero(spans | ~is_closed)
    for index, record in zip(suspects.tolist(), records.take(suspects).to_pylist(), strict=True):
        lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|.+", record)
        if not is_closed[index]:
            to_end = matches(records[index : index + 1], f'{leading} *"{IN_QUOTES}$')[0]
            cause = "unexpected end of data" if to_end else f"'{delimiter}' expected after '\"'"
            raise TableError(path, f"a quote is not closed ({cause})", row=index + 1)
        if _are_rows(lines, delimiter, width):
            problem = (
                f"a quote opens here and closes {len(lines) - 1} lines on, but those look "
                'like rows; put quotes around such values, and write a quote in them as ""'
            )
            raise TableError(path, problem, row=index + 1)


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
    records: pa.Array, delimiter: str, cells: Iterator[tuple[int, int, str]]
) -> Iterator[str]:
    """The records, with ``cells`` added: each a row's number, its surplus of cells, and text."""
    due, surplus, cell = next(cells)
    for number, record in enumerate((record.as_py() for record in records), start=1):
        if number == due:
            # The new cell goes before any empty cells past the header.
            body = record.rstrip("\r\n").rsplit(delimiter, max(0, surplus))[0]
            record = body + delimiter * max(1, 1 - surplus) + cell + record[len(body) :]
            due, surplus, cell = next(cells, (0, 0, ""))
        yield record


def _quoted(text: str, delimiter: str) -> str:
    return '"' + text.replace('"', '""') + '"' if set(text) & set(f'"\r\n{delimiter}') else text
