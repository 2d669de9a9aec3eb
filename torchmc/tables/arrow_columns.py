"""Make Arrow columns from a file's cells, and ask what they hold."""

import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def spell_cell(value: Any) -> str:
    """Spell a typed cell as a CSV file would, so that one parser serves every format."""
    if isinstance(value, float):
        if value.is_integer():
            return str(int(value))
        # With three decimals, 1.234 could be taken for a thousand.
        return f"{value}0" if abs(value) > 1 and repr(value)[-4:-3] == "." else repr(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def column_from_cells(values: Sequence[Any]) -> pa.ChunkedArray:
    """Typed cells as a column: of floats if there is a fraction and no text, otherwise of text."""
    present = [None if value == "" else value for value in values]
    if all(value is None or type(value) in (int, float) for value in present) and any(
        isinstance(value, float) and not value.is_integer() for value in present
    ):
        return pa.chunked_array([[v and float(v) for v in present]], pa.float64())
    return pa.chunked_array([[spell_cell(value) for value in values]], pa.string())


def cut_text(text: bytes, bounds: np.ndarray) -> pa.Array:
    """The pieces of UTF-8 ``text`` between ``bounds``, without a copy."""
    return pa.LargeStringArray.from_buffers(len(bounds) - 1, *map(pa.py_buffer, (bounds, text)))


def is_text(cells: pa.ChunkedArray) -> bool:
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def matches(text: pa.Array | pa.ChunkedArray, pattern: str) -> np.ndarray:
    """Which cells hold ``pattern``. A null does not."""
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def all_match(text: pa.ChunkedArray, pattern: str) -> bool:
    """Whether every cell but the nulls holds ``pattern``. Most that fail do so at once."""
    parts = (pc.match_substring_regex(part, pattern) for part in (text[:100], text))
    return all(pc.all(part, min_count=0).as_py() for part in parts)


def encoded(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text as a dictionary, which marks it as the file's own type and not a number in disguise."""
    if not is_text(cells):
        return cells
    if pa.types.is_dictionary(cells.type):
        return cells.cast(pa.dictionary(pa.int32(), pa.large_string(), cells.type.ordered))
    return cells.cast(pa.large_string()).dictionary_encode()
