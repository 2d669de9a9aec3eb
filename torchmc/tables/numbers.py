"""Numbers as they are typed around the world: 0.5, 0,5, 50 %, 1,234.5 and 1.234,5."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchmc.groups.columns import DIGITS, NO_NUMBER
from torchmc.tables.arrow_columns import all_match, is_text, matches
from torchmc.tables.file_columns import FileColumns

_GAPS = r" '’\x{a0}\x{202f}"  # noqa: RUF001
# At most a decimal mark that cannot be read otherwise. 1.234 and 50e-2 do not qualify.
_PLAIN = r"^-?((0|[1-9]\d{3,})([.,]\d+)?|[1-9]\d*([.,](\d\d?|\d{4,}))?)$"
_OTHER_MARK = {".": ",", ",": "."}


def _pattern(mark: str) -> str:
    gap = f"[{_OTHER_MARK[mark]}{_GAPS}]"
    whole = rf"({DIGITS}|[1-9]\d{{0,2}}({gap}\d\d)*({gap}\d{{3}})+)"
    digits = rf"({whole}([{mark}]\d*)?|[{mark}]\d+)"
    return rf"^[-+\x{{2212}}]?({digits}([eE][-+]?\d+|[{_GAPS}]?%)?|(?i:inf|infinity))$"


def trimmed_text(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """A column of text, trimmed and with null for empty cells; None if it has another type."""
    if not is_text(cells):
        return None
    trimmed = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    is_empty = pc.equal(trimmed, "")
    return pc.if_else(is_empty, None, trimmed) if pc.any(is_empty).as_py() else trimmed


def holds_numbers(text: pa.ChunkedArray, *, but: tuple[str, ...] = NO_NUMBER) -> bool:
    """Whether each cell is a number, empty or one of ``but``."""
    marks = (f"^{re.escape(mark)}$" for mark in but)
    return all_match(text, "|".join([_pattern("."), _pattern(","), *marks]))


def plain(
    table: FileColumns, name: str, text: pa.ChunkedArray
) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Respell the numbers in ``text`` as Python does, and say which cells are numbers."""
    return _plain(table, name, text, matches(text, _PLAIN))


def _plain(
    table: FileColumns, name: str, text: pa.ChunkedArray, is_plain: np.ndarray
) -> tuple[pa.ChunkedArray, np.ndarray]:
    is_number, pointed = is_plain.copy(), pc.replace_substring(text, ",", ".")
    is_odd = ~is_number & np.asarray(text.is_valid())
    if not is_odd.any():
        return pointed, is_number
    # Other spellings are slow to read, so each distinct one is read once.
    odd = pc.filter(text, is_odd).combine_chunks().dictionary_encode()
    spellings, codes = odd.dictionary, odd.indices.to_numpy()
    point, comma = _fits(spellings, "."), _fits(spellings, ",")
    doubtful = np.zeros_like(is_odd)
    doubtful[is_odd] = (point & comma & matches(spellings, "[.,]"))[codes]
    is_number[is_odd] = (point | comma)[codes]
    is_comma = doubtful.any() and _settle(table, name, text, doubtful) == ","
    read = _respell(pc.if_else(point | comma, spellings, None), comma & (is_comma | ~point))
    respelled = pc.coalesce(read, spellings).take(codes)
    return pa.chunked_array(
        [pc.replace_with_mask(pointed.combine_chunks(), is_odd, respelled)]
    ), is_number


def _respell(text: pa.Array, decimal_comma: np.ndarray) -> pa.Array:
    text = pc.if_else(decimal_comma, *(pc.replace_substring(text, mark, "") for mark in ".,"))
    text = pc.replace_substring_regex(text, f"[{_GAPS}]|^[+]", "")
    for old, new in ((",", "."), ("%", "e-2"), ("\u2212", "-")):
        text = pc.replace_substring(text, old, new)
    # 50e-2 and .5 are the level 0.5. Other spellings stay, so that no long key loses digits.
    unusual = pc.if_else(matches(text, r"[eE]|^-?[.]|[.]$"), text, None)
    return pc.coalesce(unusual.cast(pa.float64()).cast(text.type), text)


def typed_numbers(table: FileColumns, name: str, text: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column as integers or floats if every cell is a number or empty, and otherwise as it is."""
    respelled = text
    if not all_match(text, f"^-?({DIGITS})$") or text.null_count == len(text):
        if not holds_numbers(text[:100], but=()):
            return text
        is_plain = matches(text, _PLAIN)
        if not holds_numbers(pc.filter(text, ~is_plain), but=()):
            return text
        respelled, is_number = _plain(table, name, text, is_plain)
        if not is_number.any() or not all_match(respelled, r"^-?\d+$"):
            return respelled.cast(pa.float64())
    with suppress(pa.ArrowInvalid):  # a key too long for 64 bits stays text
        return respelled.cast(pa.int64())
    return text


def numbers(table: FileColumns, name: str) -> np.ndarray:
    """A column as floats, with NaN for each cell that is not a number."""
    cells = table.cells[name]
    if (text := trimmed_text(cells)) is not None:
        respelled, is_number = plain(table, name, text)
        cells = pc.if_else(is_number, respelled, None)
    elif pa.types.is_temporal(cells.type) or pa.types.is_nested(cells.type):
        return np.full(len(cells), np.nan)
    if cells.type != pa.float32():  # widening would turn a score of 0.7 into 0.69999999
        cells = cells.cast(pa.float64(), safe=False)
    return np.require(cells.to_numpy(), requirements="W")


def file_mark(table: FileColumns) -> str | None:
    """The decimal mark that the user stated, or that the columns read agree on."""
    if table.decimal:
        return table.decimal
    columns = (trimmed_text(cells) for cells in table.cells.values())
    shown = {mark for text in columns if text is not None for mark in _shown_marks(text)}
    return shown.pop() if len(shown) == 1 else None


def _shown_marks(text: pa.ChunkedArray) -> list[str]:
    """The decimal marks of the cells that can be read only one way, such as 0,5 or 1,234.5."""
    point, comma = _fits(text, "."), _fits(text, ",")
    return [mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()]


def _settle(table: FileColumns, name: str, text: pa.ChunkedArray, doubtful: np.ndarray) -> str:
    """The decimal mark for cells such as 1,234: as stated, as the column shows, or as the file."""
    shown = [table.decimal] if table.decimal else _shown_marks(text)
    if len(shown) == 1:
        return shown[0]
    if not shown and (mark := file_mark(table)):
        return mark
    if not shown and not table.semicolons:  # nothing here speaks against a decimal point
        doubtful = doubtful & matches(text, ",")
    table.require(name, ~doubtful, "--decimal . or --decimal , to say if that mark is a decimal")
    return "."


def _fits(text: pa.ChunkedArray, mark: str) -> np.ndarray:
    return matches(text, _pattern(mark))
