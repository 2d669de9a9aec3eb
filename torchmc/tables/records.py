"""Split delimited text into records, and those into cells.

Arrow's parser wants rows of one width, and does not say where they were. So the records are
found first, as views of the text, which numbers them and lets a copy keep their bytes.
"""

import codecs
import re
from bisect import bisect
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from torchmc.tables.arrow_columns import cut_text, matches

IN_QUOTES = '[^"]*(?:""[^"]*)*'
_IS_ALPHANUMERIC = np.array([bytes([code]).isalnum() for code in range(256)])
_BLOCK_BYTES = 2**18  # stays in the processor's cache


def split_records(text: bytes, delimiter: str) -> tuple[pa.Array, np.ndarray]:
    """The records of UTF-8 ``text``, with their endings, and which span lines within quotes."""
    bounds = _line_bounds(text)
    is_bound = np.ones(len(bounds), dtype=bool)
    if b'"' in text:
        cell = rf' *(?:"{IN_QUOTES}"?)?[^{delimiter}\r\n]*'
        record = re.compile(f"{cell}(?:[{delimiter}]{cell})*".encode())
        may_span = matches(cut_text(text, bounds), f'(^|[{delimiter}]) *"{IN_QUOTES}$')
        starts = bounds[:-1].data  # which gives Python's integers, far quicker than NumPy's
        for line in np.flatnonzero(may_span).tolist():
            if is_bound[line] and (found := record.match(text, starts[line])):
                is_bound[line + 1 : bisect(starts, found.end(), line)] = False
    return cut_text(text, bounds[is_bound]), ~is_bound[1:][is_bound[:-1]]


def are_blank(records: pa.Array, delimiter: str) -> np.ndarray:
    """Which records have nothing but white space in their cells."""
    space = r"[\s\v\x1c-\x1f\x85\pZ]*"
    cell = f' *("{space}("|$))?{space}'
    _, bounds, text = records.buffers()
    # A letter or a digit at the start, or after a first quote, settles most records.
    starts, codes = np.frombuffer(bounds, np.int64)[:-1], np.frombuffer(text, np.uint8)
    blank = ~_IS_ALPHANUMERIC[codes.take(starts + (codes[starts] == ord('"')), mode="clip")]
    blank[blank] = matches(pc.filter(records, blank), f"^{cell}([{delimiter}]{cell})*$")
    return blank


def parse_rows(records: pa.Array, delimiter: str) -> list[list[str]]:
    """The cells of a few records, as lists."""
    rows: list[list[str]] = [[""] if line.strip("\r\n") else [] for line in records.to_pylist()]
    filled = matches(records, r"[^ \r\n]")
    if filled.any():
        table, widths = parse_columns(pc.filter(records, filled), delimiter, 1)
        for at, row, width in zip(np.flatnonzero(filled), table.to_pylist(), widths, strict=True):
            rows[at] = [row[str(position)] for position in range(width)]
    return rows


def parse_columns(
    records: pa.Array, delimiter: str, likely_width: int, skip: Collection[int] = ()
) -> tuple[pa.Table, np.ndarray]:
    """Columns named by their positions, with null past a record's end, and each record's width."""
    records, needs_trim = _without_padding(records, delimiter)
    widths = np.full(len(records), likely_width)

    def put_off(row: csv.InvalidRow) -> str:
        widths[row.number - 1] = row.actual_columns  # rows have numbers only without threads
        return "skip"

    def parse(some: pa.Array, width: int) -> pa.Table:
        # Arrow drops one byte-order mark, which must not be a cell's own.
        text = pa.py_buffer(b"".join([codecs.BOM_UTF8, _joined(some)]))
        names = list(map(str, range(width)))
        kept = {name: pa.string() for name in names if int(name) not in skip} or {"0": pa.string()}
        table = csv.read_csv(
            text,
            csv.ReadOptions(
                column_names=names, block_size=min(len(text), 2**30), use_threads=False
            ),
            csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=put_off
            ),
            csv.ConvertOptions(check_utf8=False, column_types=kept, include_columns=list(kept)),
        )
        return pa.table({n: pc.ascii_ltrim(table[n], " ") for n in kept}) if needs_trim else table

    table = parse(records, likely_width)
    if len(table) == len(records):
        return table, widths
    parts = [
        table if width == likely_width else parse(pc.filter(records, widths == width), width)
        for width in np.unique(widths)
    ]
    by_width = pa.concat_tables(parts, promote_options="default")
    return by_width.take(widths.argsort(kind="stable").argsort()), widths


def _line_bounds(text: bytes) -> np.ndarray:
    """Where each line starts, and the last ends. A line ends in LF, CRLF or CR."""
    codes, bounds = np.frombuffer(text, np.uint8), [np.array([0])]
    for start in range(0, len(text), _BLOCK_BYTES):
        block = codes[start : start + _BLOCK_BYTES + 1]
        is_end = block[:-1] == ord("\n")
        if text.find(b"\r", start, start + _BLOCK_BYTES) >= 0:
            is_end |= (block[:-1] == ord("\r")) & (block[1:] != ord("\n"))
        bounds.append(np.flatnonzero(is_end) + start + 1)
    return np.concatenate([*bounds, [len(text)]])


def _without_padding(records: pa.Array, delimiter: str) -> tuple[pa.Array, bool]:
    """Remove spaces that start a cell, or say that trimming the cells will do, which is quicker."""
    codes = np.frombuffer(_joined(records), np.uint8)
    spaces = np.flatnonzero(codes == ord(" "))
    before, after = (codes.take(spaces + step, mode="clip").tobytes() for step in (-1, 1))
    is_padded = any(code in before for code in f"{delimiter}\r\n ".encode())
    # Arrow sees a quote only at the very start of a cell, and a trim would reach inside quotes.
    if is_padded and (delimiter == " " or b'"' in before + after):
        cell = f'(?:"{IN_QUOTES}"?)?[^{delimiter}]*[{delimiter}]?'
        return pc.replace_substring_regex(records, f" *({cell})", r"\1"), False
    return records, is_padded


def _joined(records: pa.Array) -> pa.Buffer:
    """The text of ``records``, which must be a fresh array and not a slice."""
    _, bounds, text = records.buffers()
    return text[: np.frombuffer(bounds, np.int64)[len(records)]]
