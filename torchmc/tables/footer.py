"""Tell totals and notes under a table from its last rows of data."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from torchmc.groups.columns import NO_NUMBER
from torchmc.tables.file_columns import TableError, place

COMPARED_ROWS = 512
_MOST_FOOTER_ROWS = 30

_TOTAL = (
    r"(grand |sub[- ]?)?(totals?|sums?|averages?|avg|means?)|overall|grand count"
    r"|gesamt(ergebnis|summe)?|summe|mittelwert|durchschnitt|total g[eé]n[eé]ral|somme|moyenne"
    r"|totale|totaal|suma|soma|promedio|média|gemiddelde|итого|合計|合计|总计|平均[值値]?"
)
# These are also names and levels, so they take more evidence.
_STATISTIC = r"all|count|n|median|min(imum)?|max(imum)?|sd|std.*|standard dev.*|summary|\d\d%"
_SUMMARY = re.compile(rf"{_STATISTIC}|({_TOTAL})( .*)?|.* ({_TOTAL})")
_ROW_COUNT = re.compile(r"\(\d+ \w+( \w+)?\)|\d+ rows? (selected|in set).*")
_NOTE = re.compile(r"[*†‡©(\[]|#+ |[^:]+:(\s|$)|(source|note)s?$", re.IGNORECASE)
_NUMBER = re.compile(r"[-+$€£]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?%?")

Row = Sequence[str]


def is_rule(row: Row) -> bool:
    """Whether this is a line drawn across a table, as psql draws under the header."""
    line = "".join(row)
    return "---" in line and not line.strip("-+=:| ")


def without_footer(path: Path, rows: Sequence[Row], numbers: Sequence[int]) -> int:
    """How many of a table's last ``rows`` are data. Warns of the others, by their ``numbers``."""
    first, earliest = len(rows), max(1, len(rows) - _MOST_FOOTER_ROWS)
    while first > earliest and _may_be_footer(rows, numbers, first - 1):
        first -= 1
    if first == len(rows):
        return first
    end, labels = len(rows), list(map(_label, rows))
    for index in reversed(range(first, len(rows))):
        row, above = rows[index], rows[:first]
        is_level = bool(labels[index]) and labels[index] in labels[:index]
        if _is_footer(row, above, is_level):
            end = index
        elif is_level or not re.fullmatch(_STATISTIC, labels[index]):
            break
    if end < len(rows):
        _refuse_subtotals(path, rows, numbers, end)
        shown = ", ".join(
            f"row {number} ({_worded(row) or ' '.join(row).strip()!r:.40})"
            for number, row in zip(numbers[end:], rows[end:], strict=True)
        )
        warnings.warn(
            f"{place(path)}: passed over as totals or notes under the table: {shown}; "
            "to have such a row read as data, move it above the others",
            stacklevel=2,
        )
    return end


def _may_be_footer(rows: Sequence[Row], numbers: Sequence[int], index: int) -> bool:
    row, filled = rows[index], _filled(rows[index])
    if is_rule(row) or _SUMMARY.fullmatch(_label(row)):
        return True
    if not _label(row):
        return _is_bare_total(row, rows[:index])
    set_apart = numbers[index] > numbers[index - 1] + 1
    if len(filled) == 1 and (set_apart or " " in filled[0]):
        return True
    return bool(_NOTE.match(filled[0])) and (len(filled) <= 2 or not any(map(_size, filled)))


def _is_footer(row: Row, above: Sequence[Row], is_level: bool) -> bool:
    if is_rule(row) or _ROW_COUNT.fullmatch(" ".join(_filled(row))):
        return True
    words = sum(not _size(cell) for cell in _filled(row))
    if words == 1 and not is_level and re.fullmatch(_TOTAL, _label(row)):
        return True
    pairs = _beside(row, above)
    # With several words and a number, a row that has a gap is data with a missing value.
    is_sparse = words <= 1 or words == len(_filled(row))
    return any(
        _is_of_another_kind(*pair) or (is_sparse and _is_blank_only_here(*pair)) for pair in pairs
    )


def _is_bare_total(row: Row, above: Sequence[Row]) -> bool:
    """A total without a word leaves a gap, and is neither 0 nor 1 under a column of those."""
    pairs = _beside(row, above)
    return any(_is_blank_only_here(*pair) for pair in pairs) and any(
        _size(cell) > 1 and set(column) == {"0", "1"} for cell, column in pairs
    )


def _refuse_subtotals(path: Path, rows: Sequence[Row], numbers: Sequence[int], end: int) -> None:
    """Above a Grand Total, a spreadsheet may have put East Total and West Total among the data."""
    grand = [label[5:] for label in map(_label, rows[end:]) if label.startswith("grand ")]
    for number, row in zip(numbers, rows, strict=True):
        label = _label(row)
        of_group = label.endswith(tuple(grand)) and not label.startswith("grand ")
        if of_group or (number < numbers[end] and re.match("sub[- ]?total", label)):
            problem = f"{_worded(row)!r:.40} is a subtotal; save the table without its subtotals"
            raise TableError(path, problem, row=number)


def _beside(row: Row, above: Sequence[Row]) -> list[tuple[str, list[str]]]:
    """Each cell of ``row``, with the cells above it."""
    width = max(map(len, [row, *above]))
    padded = ([*map(str.strip, other), *[""] * (width - len(other))] for other in [row, *above])
    return [(cell, column) for cell, *column in zip(*padded, strict=True)]


def _is_of_another_kind(cell: str, column: Sequence[str]) -> bool:
    """Such as a word under numbers, a share under 0 and 1, or 150 under shares."""
    sizes = set(map(_size, _filled(column)))
    if not sizes or not _filled([cell]):
        return False
    return _size(cell) > max(sizes) or _size(cell) == 0 < min(sizes)


def _is_blank_only_here(cell: str, column: Sequence[str]) -> bool:
    return not _filled([cell]) and len(_filled(column)) == len(column)


def _size(cell: str) -> int:
    """0 for no number, 1 for 0 or 1, 2 for a share and 3 for any other number."""
    if not _NUMBER.fullmatch(cell):
        return 0
    if re.fullmatch(r"[01]([.,]0*)?", cell):
        return 1
    return 2 if re.match(r"0?[.,]|.*(%|[eE]-)", cell) else 3


def _filled(row: Row) -> list[str]:
    """The cells that hold a value. #DIV/0! is a spreadsheet's average of text."""
    return [cell for cell in map(str.strip, row) if cell not in ("", "#DIV/0!", *NO_NUMBER)]


def _worded(row: Row) -> str:
    """The first cell with a letter, or a quartile's name."""
    filled = _filled(row)
    worded = (cell for cell in filled if re.search(r"[^\W\d]", cell) and not _size(cell))
    return next(worded, filled[0] if filled and filled[0] in ("25%", "50%", "75%") else "")


def _label(row: Row) -> str:
    """What a row calls itself, without case or punctuation."""
    return " ".join(re.findall(r"[^\W_]+%?", _worded(row).casefold()))
