"""A table of any library, a series, texts or records, as what gives a column by its name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor


def is_table(value: Any) -> bool:
    if value is None or isinstance(value, Tensor):
        return False
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "OU"
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping | str)
    if hasattr(value, "keys"):
        return True
    from narwhals.dependencies import is_into_dataframe, is_into_series

    return is_into_dataframe(value) or is_into_series(value)


def as_columns(table: Any, wanted: list[str] | None = None) -> Any:
    """A pandas data frame or a mapping, with at least those of the ``wanted`` columns that it has.

    >>> as_columns({"sex": "F", "age": 30}), as_columns([{"age": 30}, {"sex": "F"}])
    ({'sex': ['F'], 'age': [30]}, {'age': [30, None], 'sex': [None, 'F']})
    """
    if not is_table(table):
        raise TypeError(
            f"expected a data frame or a mapping of columns, not {type(table).__name__}"
        )
    if isinstance(table, np.ndarray) or (
        isinstance(table, list | tuple) and isinstance(table[0], str)
    ):
        return {"group": table}
    if isinstance(table, list | tuple):
        names = dict.fromkeys(name for record in table for name in record)
        return {name: [record.get(name) for record in table] for name in names}
    if isinstance(table, Mapping):
        is_record = all(isinstance(x, str) or not np.iterable(x) for x in table.values())
        return {name: [value] for name, value in table.items()} if is_record else table
    if not hasattr(table, "keys"):
        import narwhals

        frame = narwhals.from_native(table, eager_only=True, allow_series=True)
        if isinstance(frame, narwhals.Series):
            frame = frame.rename(frame.name or "group").to_frame()
        return frame.select(
            wanted if wanted and {*wanted} <= {*frame.columns} else frame.columns
        ).to_pandas()
    if getattr(table, "ndim", 2) == 2:
        return table
    is_row = wanted and table.name not in wanted and wanted[0] in table.index
    return as_columns(table.to_dict()) if is_row else table.to_frame(table.name or "group")
