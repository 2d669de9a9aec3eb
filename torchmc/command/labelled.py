"""The labelled rows of a file, for an audit or a fit."""

import warnings
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from torchmc._inputs.clusters import cluster_keys
from torchmc._workflow.outputs import Outputs
from torchmc.command.labels import missing_labels, read_target
from torchmc.command.scores import read_scores
from torchmc.groups import Groups
from torchmc.tables import FileColumns, TableError, open_table
from torchmc.tables.header import loose
from torchmc.tables.numbers import holds_numbers, numbers, trimmed_text


def audit_settings(options: Namespace, groups: Groups | None) -> dict[str, Any]:
    settings = {name: vars(options)[name] for name in ("alpha", "tolerance", "seed", "simulations")}
    return {**settings, "group_names": groups.names if groups else None}


def read_labelled(
    path: Path, options: Namespace, groups: Groups | None, *others: str | None
) -> tuple[FileColumns, Outputs]:
    """The file, with the columns of ``groups`` and any ``others``; and its rows, ungrouped."""
    grouped = groups.columns if groups else []
    if loose(options.label) in map(loose, options.score + grouped):
        raise ValueError(f"{options.label!r} is the label, so it cannot be a score or a group too")
    named = filter(None, [options.weight, options.count, options.cluster, *others])
    wanted = [*options.score, options.label, *named, *grouped]
    table = open_table(path, wanted, sheet=options.sheet, decimal=options.decimal)
    table = _with_labels(table, options)
    logits, confidence = read_scores(table, options.score, options.logits)
    return table, Outputs(
        logits,
        read_target(table, options),
        logits.new_zeros((len(logits), 0), dtype=torch.bool),
        _read_amounts(table, options.weight, "weight"),
        _read_amounts(table, options.count, "count"),
        _read_cluster(table, options.cluster),
        confidence,
    )


def _with_labels(table: FileColumns, options: Namespace) -> FileColumns:
    is_missing = missing_labels(table, options)
    if not is_missing.any():
        return table
    if is_missing.all():
        raise TableError(table.path, "every label is missing", column=options.label)
    if not options.drop_missing:
        expected = "a label, or --drop-missing to leave out rows whose outcome is not known"
        table.require(options.label, ~is_missing, expected)
    problem = f"{table.path}: left out {is_missing.sum():,} rows without a label"
    warnings.warn(problem, stacklevel=2)
    cells = {name: column.filter(~is_missing) for name, column in table.cells.items()}
    return replace(table, cells=cells, rows=np.asarray(table.rows)[~is_missing])


def _read_amounts(table: FileColumns, name: str | None, kind: str) -> Tensor | None:
    if name is None:
        return None
    amounts = numbers(table, name)
    table.require(name, np.isfinite(amounts) & (amounts >= 0), f"a {kind} of 0 or more")
    if kind == "count":
        table.require(name, amounts % 1 == 0, "a whole number; fractions go in --weight")
    if not amounts.any():
        raise TableError(table.path, f"every {kind} is 0", column=name)
    return torch.from_numpy(amounts)


def _read_cluster(table: FileColumns, name: str | None) -> Tensor | None:
    """Ids are read as text, so that two files agree whatever their formats."""
    if name is None:
        return None
    if pa.types.is_nested(table.cells[name].type):
        raise TableError(table.path, "a cluster is a single value, not a list", column=name)
    text: Any = trimmed_text(table.cells[name].cast(pa.large_string()))
    is_known = pc.not_equal(text, "nan").fill_null(False).to_numpy()
    table.require(name, is_known, "an id; give a row that shares nothing one of its own")
    encoded = text.combine_chunks().dictionary_encode()
    return cluster_keys(encoded.dictionary.to_pylist())[encoded.indices.to_numpy().astype(np.int64)]


def read_times(table: FileColumns, name: str) -> np.ndarray:
    """A column of dates or numbers, as values that sort."""
    cells, text = table.cells[name], trimmed_text(table.cells[name])
    times = numbers(table, name)
    if np.isnan(times).all() or (text is not None and not holds_numbers(text)):
        values = (cells if text is None else text).to_pandas().astype("string")
        times = pd.to_datetime(values, format="ISO8601", errors="coerce", utc=True).to_numpy(
            "M8[us]"
        )
    table.require(name, ~np.isnan(times), "a number, or a date such as 2027-01-31")
    return times
