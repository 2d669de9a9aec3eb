"""Parquet."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from torchmc.tables.header import locate
from torchmc.tables.table import Table


def read(path: Path, wanted: Sequence[str]) -> Table:
    """Read only the wanted columns. Text stays dictionary-encoded, at four bytes a row."""
    schema = pq.read_schema(path)
    stored = {name: schema.names[at] for name, at in locate(path, schema.names, wanted).items()}
    names = list(dict.fromkeys(stored.values()))
    with _open(path, read_dictionary=names if wanted else None) as file:
        columns = file.read(names)
    cells = {name: columns[field] for name, field in stored.items()}
    rows = range(1, columns.num_rows + 1)
    return Table(path, schema.names, cells, rows, partial(_write_with, path))


def _open(path: Path, read_dictionary: list[str] | None = None) -> pq.ParquetFile:
    # Spark's dates, such as 9999-12-31, overflow in the default of nanoseconds.
    return pq.ParquetFile(path, read_dictionary=read_dictionary, coerce_int96_timestamp_unit="us")


def _write_with(path: Path, target: Path, name: str, values: np.ndarray) -> None:
    with _open(path) as file:
        field = pa.field(name, pa.float64())
        codec = file.metadata.row_group(0).column(0).compression.replace("UNCOMPRESSED", "NONE")
        with pq.ParquetWriter(target, file.schema_arrow.append(field), compression=codec) as writer:
            for index in range(file.num_row_groups):
                rows = file.read_row_group(index)
                writer.write_table(rows.append_column(field, [values[: len(rows)]]))
                values = values[len(rows) :]
