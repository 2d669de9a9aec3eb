"""Feather, which is Arrow's own file format, and Arrow's stream format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import feather

from torchmc.tables.arrow_columns import encoded
from torchmc.tables.file_columns import FileColumns
from torchmc.tables.header import column_positions


def read(path: Path, wanted: Sequence[str]) -> FileColumns:
    """Read the wanted columns, with their types."""
    with path.open("rb") as file:  # Hugging Face's datasets are streams that are named .arrow
        is_stream = file.read(4) == b"\xff\xff\xff\xff"
    whole = pa.ipc.open_stream(path).read_all() if is_stream else feather.read_table(path)
    positions = column_positions(path, whole.column_names, wanted)
    cells = {name: encoded(whole[position]) for name, position in positions.items()}

    def write_copy(target: Path, names: list[str], values: np.ndarray) -> None:
        extended = whole
        for name, column in zip(names, values.T, strict=True):
            extended = extended.append_column(name, [column])
        if is_stream:
            with pa.ipc.new_stream(target, extended.schema) as writer:
                writer.write_table(extended)
        else:
            feather.write_feather(extended, target)

    return FileColumns(path, whole.column_names, cells, range(1, len(whole) + 1), write_copy)
