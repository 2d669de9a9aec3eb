"""Turn the typed cells of a file into columns."""

import datetime
from collections.abc import Sequence
from typing import Any

import pyarrow as pa


def as_text(value: Any) -> str:
    """Spell a typed cell as a CSV file would, so that one parser serves every format."""
    if isinstance(value, float):
        if value.is_integer():
            return str(int(value))
        # With three decimals, 1.234 could be taken for a thousand.
        return f"{value}0" if abs(value) > 1 and repr(value)[-4:-3] == "." else repr(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def as_column(values: Sequence[Any]) -> pa.ChunkedArray:
    """Typed cells as a column: of floats if there is a fraction and no text, otherwise of text."""
    present = [None if value == "" else value for value in values]
    if all(value is None or type(value) in (int, float) for value in present) and any(
        isinstance(value, float) and not value.is_integer() for value in present
    ):
        return pa.chunked_array([[v and float(v) for v in present]], pa.float64())
    return pa.chunked_array([[as_text(value) for value in values]], pa.string())


def encoded(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text as a dictionary, which marks it as the file's own type and not a number in disguise."""
    is_category = pa.types.is_dictionary(cells.type)
    kind = cells.type.value_type if is_category else cells.type
    if kind not in (pa.string(), pa.large_string(), pa.string_view()):
        return cells
    if is_category:
        return cells.cast(pa.dictionary(pa.int32(), pa.large_string(), cells.type.ordered))
    return cells.cast(pa.large_string()).dictionary_encode()
