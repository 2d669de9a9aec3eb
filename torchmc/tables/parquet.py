"""Parquet: one file, or a folder as Spark, Dask, DuckDB and pandas write it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from torchmc.tables.arrow_columns import encoded
from torchmc.tables.file_columns import FileColumns, TableError
from torchmc.tables.header import column_positions

# Spark's dates, such as 9999-12-31, overflow in the default of nanoseconds.
_DATES = {"coerce_int96_timestamp_unit": "us"}
_WHOLE_OR_NULL = r"0|-?[1-9]\d{0,17}|__HIVE_DEFAULT_PARTITION__"


def read(path: Path, wanted: Sequence[str]) -> FileColumns:
    """Read only the wanted columns. A subfolder such as ``year=2024`` gives a column."""
    folder = _open_folder(path) if path.is_dir() else None
    header = (folder.schema if folder else pq.read_schema(path)).names
    stored = {name: header[at] for name, at in column_positions(path, header, wanted).items()}
    names = list(dict.fromkeys(stored.values()))
    if folder:
        columns = folder.to_table(names)
        cells = {name: encoded(columns[field]) for name, field in stored.items()}
    else:  # text stays dictionary-encoded, at four bytes a row
        with pq.ParquetFile(path, read_dictionary=names if wanted else None, **_DATES) as file:
            columns = file.read(names)
        cells = {name: columns[field] for name, field in stored.items()}

    def write_copy(target: Path, names: list[str], values: np.ndarray) -> None:
        if folder:
            return _write(target, folder.schema, folder.to_batches(), "snappy", names, values)
        with pq.ParquetFile(path, **_DATES) as file:
            codec = file.metadata.row_group(0).column(0).compression.replace("UNCOMPRESSED", "NONE")
            row_groups = map(file.read_row_group, range(file.num_row_groups))
            _write(target, file.schema_arrow, row_groups, codec, names, values)

    return FileColumns(path, header, cells, range(1, len(columns) + 1), write_copy)


def _write(
    target: Path,
    schema: pa.Schema,
    parts: Iterable,
    codec: str,
    names: list[str],
    values: np.ndarray,
) -> None:
    for name in names:
        schema = schema.append(pa.field(name, pa.float64()))
    with pq.ParquetWriter(target, schema, compression=codec) as writer:
        for part in parts:
            columns = [*part.columns, *map(pa.array, values[: len(part)].T)]
            writer.write(pa.Table.from_arrays(columns, schema=schema))
            values = values[len(part) :]


def _open_folder(path: Path) -> ds.Dataset:
    if (path / "_delta_log").exists() or (path / ".hoodie").exists():
        problem = "a Delta or Hudi table keeps old rows among its files; export it as Parquet"
        raise TableError(path, problem)
    parquet = ds.ParquetFileFormat(**_DATES)
    try:
        parts = list(ds.dataset(path, pa.schema([]), parquet).get_fragments())
        schemas = [part.physical_schema for part in parts]
    except pa.ArrowInvalid as error:
        problem = f"a folder must hold only Parquet files; name one file instead ({error})"
        raise TableError(path, problem) from None
    if not parts:
        raise TableError(path, "this folder holds no Parquet file")
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    keys = _partition_keys(path, [Path(part.path) for part in parts])
    keys = [key for key in keys if key.name not in schema.names]
    return ds.dataset(
        path,
        pa.schema([*schema, *keys], schema.metadata),
        parquet,
        partitioning=ds.partitioning(pa.schema(keys), flavor="hive"),
    )


def _partition_keys(path: Path, files: list[Path]) -> list[pa.Field]:
    """The columns that subfolders name. Arrow would type them too, but takes 007 for 7."""
    is_whole: dict[str, bool] = {}
    for file in files:
        for folder in file.absolute().relative_to(path.absolute()).parent.parts:
            key, equals, value = unquote(folder).partition("=")
            if equals:
                whole = bool(re.fullmatch(_WHOLE_OR_NULL, value))
                is_whole[key] = is_whole.get(key, True) and whole
    return [pa.field(key, pa.int64() if whole else pa.string()) for key, whole in is_whole.items()]
