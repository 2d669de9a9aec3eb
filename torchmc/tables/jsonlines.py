"""JSON Lines: one object on each line."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchmc.tables.cells import as_column
from torchmc.tables.header import locate
from torchmc.tables.table import Table, TableError
from torchmc.tables.text import TextFile


def read(path: Path, wanted: Sequence[str]) -> Table:
    """Read the wanted keys. A key that a line lacks is a missing value."""
    file = TextFile(path)
    records: dict[int, dict[str, Any]] = {}
    for number, line in enumerate(file.lines(), start=1):
        if line.strip():
            try:
                records[number] = json.loads(line)
            except json.JSONDecodeError as error:
                problem = f"expected one JSON object on each line ({error.msg})"
                raise TableError(path, problem, row=number) from None
            if not isinstance(records[number], dict):
                raise TableError(path, "expected one JSON object on each line", row=number)
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    cells = {
        name: as_column([record.get(header[position]) for record in records.values()])
        for name, position in locate(path, header, wanted).items()
    }
    rows = list(records)

    def extended(name: str, values: np.ndarray) -> Iterator[str]:
        added = dict(zip(rows, values.tolist(), strict=True))
        for number, line in enumerate(file.lines(), start=1):
            body, brace, ending = line.rpartition("}")
            yield f"{body}, {json.dumps(name)}: {added[number]}}}{ending}" if brace else line

    def write_with(target: Path, name: str, values: np.ndarray) -> None:
        file.write(target, extended(name, values))

    return Table(path, header, cells, rows, write_with)
