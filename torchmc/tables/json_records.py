"""JSON objects: one on each line, or in an array."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchmc.tables.arrow_columns import column_from_cells
from torchmc.tables.file_columns import FileColumns, TableError
from torchmc.tables.header import column_positions
from torchmc.tables.text import EncodedText

_EXPECTED = "expected one JSON object for each row, each on its own line or all in an array"


def read(path: Path, wanted: Sequence[str]) -> FileColumns:
    """Read the wanted keys. A key that an object lacks is a missing value."""
    file = EncodedText(path)
    records = _records(path, file)
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    cells = {
        name: column_from_cells([record.get(header[position]) for record in records.values()])
        for name, position in column_positions(path, header, wanted).items()
    }

    def write_copy(target: Path, names: list[str], values: np.ndarray) -> None:
        file.write(target, _extended(file.lines().read(), names, values))

    return FileColumns(path, header, cells, list(records), write_copy)


def _records(path: Path, file: EncodedText) -> dict[int, dict[str, Any]]:
    """The objects, by the number of their line or their place in the array."""
    records: dict[int, Any] = {}
    number = None
    try:
        if next(filter(None, map(str.strip, file.lines())), "").startswith("["):
            records.update(enumerate(json.load(file.lines()), start=1))
        else:
            for number, line in enumerate(file.lines(), start=1):
                if line.strip():
                    records[number] = json.loads(line)
    except json.JSONDecodeError as error:
        reason = error.msg if number else error
        raise TableError(path, f"{_EXPECTED} ({reason})", row=number) from None
    for number, record in records.items():
        if not isinstance(record, dict):
            raise TableError(path, _EXPECTED, row=number)
        if len(records) == 1 and all(isinstance(value, dict | list) for value in record.values()):
            raise TableError(path, f'{_EXPECTED}, as from to_json(orient="records") in pandas')
    return records


def _extended(text: str, names: list[str], values: np.ndarray) -> Iterator[str]:
    """The file's own text, with more keys at the end of each object."""
    decoder, copied = json.JSONDecoder(), 0
    keys = [json.dumps(name) for name in names]
    for row in values.tolist():
        record, end = decoder.raw_decode(text, text.index("{", copied))
        body = text[copied : end - 1].rstrip()
        yield f"{body}{', ' * bool(record)}{', '.join(map('{}: {}'.format, keys, row))}"
        copied += len(body)
    yield text[copied:]
