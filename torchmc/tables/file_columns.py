"""The columns read from one file, with enough of their origin to point at a bad cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa

STANDARD_INPUT = Path("-")
FOOTER_HINT = " (if this is a total or a note under the table, delete its row)"


def place(path: Path) -> str:
    """A file as a message names it."""
    return "standard input (read as delimited text)" if path == STANDARD_INPUT else str(path)


class TableError(ValueError):
    """A file cannot be used. The message names it and, where they are known, column and row."""

    def __init__(
        self, path: Path, problem: str, *, column: str | None = None, row: int | None = None
    ) -> None:
        where = [place(path)]
        where += [] if column is None else [f"column {column!r}"]
        where += [] if row is None else [f"row {row}"]
        super().__init__(f"{', '.join(where)}: {problem}")


@dataclass
class FileColumns:
    """Some columns of a file, under the names by which they were asked for."""

    path: Path
    header: list[str]  # every column of the file, as it spells them
    cells: dict[str, pa.ChunkedArray]  # text, unless the format has types
    rows: Sequence[int] | np.ndarray  # the number of each row, as a spreadsheet shows it
    write_copy: Callable[[Path, list[str], np.ndarray], None]  # as `write_with`, for (N, K) values
    semicolons: bool = False  # the delimiter where the comma is the decimal mark
    decimal: str | None = None  # the decimal mark, if the user has stated it

    def write_with(self, target: Path, names: str | list[str], values: np.ndarray) -> None:
        """Write a copy of the file with one more column, or several."""
        names = [names] if isinstance(names, str) else names
        self.write_copy(target, names, values.astype(float).reshape(-1, len(names)))

    def refuse(self, column: str, position: int, problem: str) -> NoReturn:
        """Raise a ``TableError`` about the cell at ``position`` among the rows that were read."""
        raise TableError(self.path, problem, column=column, row=int(self.rows[position]))

    def require(self, column: str, valid: np.ndarray, expected: str) -> None:
        """Refuse the first cell of ``column`` that is not ``valid``."""
        if not valid.all():
            position, others = int(valid.argmin()), int((~valid).sum()) - 1
            value = self.cells[column][position].as_py()
            found = "an empty cell" if value in (None, "") else f"{value!r:.60}"
            more = f" (and {others:,} more)" if others else ""
            at_end = position > others and not valid[position:].any()
            hint = FOOTER_HINT * at_end
            self.refuse(column, position, f"found {found}{more}; expected {expected}{hint}")
