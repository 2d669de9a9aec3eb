"""Numbers as they are typed around the world: 0.5, 0,5, 50 %, 1,234.5 and 1.234,5."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchmc.groups.columns import NO_NUMBER
from torchmc.tables.table import Table

_GAPS = r" '’\x{a0}\x{202f}"  # noqa: RUF001
# As programs write numbers, which needs no respelling. 1.234 and 50e-2 do not qualify.
_PLAIN = r"^-?((0|[1-9]\d{3,})(\.\d+)?|[1-9]\d*(\.(\d\d?|\d{4,}))?)$"
_OTHER_MARK = {".": ",", ",": "."}


def _pattern(mark: str) -> str:
    """Leading zeros make a code, such as 007, so they are not allowed."""
    gap = f"[{_OTHER_MARK[mark]}{_GAPS}]"
    whole = rf"(0|[1-9]\d*|[1-9]\d{{0,2}}({gap}\d\d)*({gap}\d{{3}})+)"
    digits = rf"({whole}([{mark}]\d*)?|[{mark}]\d+)"
    return rf"^[-+\x{{2212}}]?({digits}([eE][-+]?\d+|[{_GAPS}]?%)?|(?i:inf|infinity))$"


def as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """A column of text, trimmed and with null for empty cells; None if it has another type."""
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    if kind not in (pa.string(), pa.large_string(), pa.string_view()):
        return None
    trimmed = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)


def holds_numbers(text: pa.ChunkedArray, *, but: tuple[str, ...] = NO_NUMBER) -> bool:
    """Whether each cell is a number, empty or one of ``but``."""
    either = f"{_pattern('.')}|{_pattern(',')}"
    return all(
        pc.all(
            pc.or_(
                pc.match_substring_regex(part, either), pc.is_in(part, pa.array(but, part.type))
            ),
            min_count=0,
        ).as_py()
        for part in (text[:100], text)  # most text shows itself at once
    )


def plain(table: Table, name: str, text: pa.ChunkedArray) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Respell the numbers in ``text`` as Python does, and say which cells are numbers."""
    is_number = _matches(text, _PLAIN)
    if is_number.sum() + text.null_count == len(text):
        return text, is_number
    point, comma = _fits(text, "."), _fits(text, ",")
    is_number, decimal_comma = point | comma, comma & ~point
    doubtful = point & comma & _matches(text, "[.,]")
    if doubtful.any() and _settle(table, name, text, doubtful) == ",":
        decimal_comma = comma
    respelled = pc.replace_substring_regex(text, f"[,{_GAPS}]|^[+]", "")
    if decimal_comma.any():
        ungrouped = pc.replace_substring_regex(text, f"[.{_GAPS}]|^[+]", "")
        respelled = pc.if_else(decimal_comma, ungrouped, respelled)
    for old, new in ((",", "."), ("%", "e-2"), ("\u2212", "-")):
        respelled = pc.replace_substring(respelled, old, new)
    # 50e-2 and .5 are the level 0.5. Other spellings stay, so that no long key loses digits.
    unusual = pc.and_(is_number, pc.match_substring_regex(respelled, r"[eE]|^-?[.]|[.]$"))
    usual = pc.if_else(unusual, respelled, None).cast(pa.float64()).cast(text.type)
    return pc.if_else(is_number, pc.coalesce(usual, respelled), text), is_number


def numbers(table: Table, name: str) -> np.ndarray:
    """A column as floats, with NaN for each cell that is not a number."""
    cells = table.cells[name]
    if (text := as_text(cells)) is not None:
        respelled, is_number = plain(table, name, text)
        cells = pc.if_else(is_number, respelled, None)
    elif pa.types.is_temporal(cells.type) or pa.types.is_nested(cells.type):
        return np.full(len(cells), np.nan)
    if cells.type != pa.float32():  # widening would turn a score of 0.7 into 0.69999999
        cells = cells.cast(pa.float64(), safe=False)
    return np.require(cells.to_numpy(), requirements="W")


def file_mark(table: Table) -> str | None:
    """The decimal mark that the user stated, or that the columns read agree on."""
    if table.decimal:
        return table.decimal
    columns = (as_text(cells) for cells in table.cells.values())
    shown = {mark for text in columns if text is not None for mark in _shown_marks(text)}
    return shown.pop() if len(shown) == 1 else None


def _shown_marks(text: pa.ChunkedArray) -> list[str]:
    """The decimal marks of the cells that can be read only one way, such as 0,5 or 1,234.5."""
    point, comma = _fits(text, "."), _fits(text, ",")
    return [mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()]


def _settle(table: Table, name: str, text: pa.ChunkedArray, doubtful: np.ndarray) -> str:
    """The decimal mark for cells such as 1,234: as stated, as the column shows, or as the file."""
    shown = [table.decimal] if table.decimal else _shown_marks(text)
    if len(shown) == 1:
        return shown[0]
    if not shown and (mark := file_mark(table)):
        return mark
    if not shown and not table.semicolons:  # nothing here speaks against a decimal point
        doubtful = doubtful & _matches(text, ",")
    table.require(name, ~doubtful, "--decimal . or --decimal , to say if that mark is a decimal")
    return "."


def _fits(text: pa.ChunkedArray, mark: str) -> np.ndarray:
    return _matches(text, _pattern(mark))


def _matches(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy()
