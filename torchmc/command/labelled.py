"""The labelled rows of a file, for an audit or a fit."""

import warnings
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from torchmc._audit.significance import Settings
from torchmc._inputs.batch import IGNORED
from torchmc._inputs.clusters import cluster_keys
from torchmc._inputs.tasks import Task, task_of
from torchmc._workflow.outputs import Outputs
from torchmc.command.features import feature_names, read_features
from torchmc.command.labels import (
    binary_labels,
    ignored_labels,
    in_order_of_scores,
    missing_labels,
    read_target,
)
from torchmc.command.scores import read_scores
from torchmc.groups import Groups
from torchmc.tables import FileColumns, TableError, open_table
from torchmc.tables.header import column_positions, loose
from torchmc.tables.numbers import holds_numbers, numbers, trimmed_text


class Labelled(NamedTuple):
    """A file, and its rows without their groups."""

    table: FileColumns
    rows: Outputs
    task: Task
    output_names: list[str] | None


def audit_settings(options: Namespace) -> Settings:
    return Settings(options.alpha, options.tolerance, options.simulations, options.seed)


def about(options: Namespace) -> dict[str, str]:
    """What a page describes."""
    scores = [
        *options.score,
        *(name for own in getattr(options, "against", None) or () for name in own),
    ]
    said = {
        "File": options.file.name + f", sheet {options.sheet}" * bool(options.sheet),
        "Scores": ", ".join(scores) + " (log odds)" * options.logits,
        "Outcome": ", ".join(options.label) + f" = {options.positive}" * bool(options.positive),
        "Groups": ", ".join(
            [*options.groups, *([options.conditions.name] if options.conditions else [])]
        ),
        "Features": ""
        if options.features is None
        else ", ".join(options.features) or "all other columns",
        **{"Weights": options.weight, "Counts": options.count, "Clusters": options.cluster},
    }
    return {name: text for name, text in said.items() if text}


def read_labelled(
    path: Path, options: Namespace, task: Task | None, groups: Groups | None, *others: str | None
) -> Labelled:
    """The table has the columns of ``groups`` and any ``others`` too."""
    grouped, features = groups.columns if groups else [], feature_names(options)
    refuse_label_among(options.score + grouped, options)
    for label in options.label:
        if loose(label) in map(loose, features or ()):
            raise ValueError(f"{label!r} is the label, so it cannot be a feature too")
    has_label_columns = task is not None and task.output and not task.sums_to_one
    if len(options.label) > 1 and not has_label_columns:
        raise ValueError("several --label columns go with --task multilabel")
    named = filter(None, [options.weight, options.count, options.cluster, *others])
    taken = [*options.score, *options.label, *named]
    wanted = [*taken, *grouped, *(features or ())]
    table = open_table(
        path, () if features == [] else wanted, sheet=options.sheet, decimal=options.decimal
    )
    own = list(table.cells)
    if features == []:
        cells = list(table.cells.values())
        places = column_positions(path, own, wanted)
        table.cells |= {name: cells[place] for name, place in places.items()}
    names: list[str] | None
    if has_label_columns:
        names = in_order_of_scores(options.label, options.score)
        target = torch.stack([_one_of_many(table, name, options) for name in names], 1)
        logits, confidence = read_scores(table, options.score, options.logits, task)
    else:
        table = _only(table, _known(table, options.label[0], options))
        logits, confidence = read_scores(table, options.score, options.logits, task)
        target, names = read_target(table, options)
    rows = Outputs(
        logits,
        target,
        logits.new_zeros((len(logits), 0), dtype=torch.bool),
        _read_amounts(table, options.weight, "weight"),
        _read_amounts(table, options.count, "count"),
        _read_cluster(table, options.cluster),
        None if features is None else read_features(table, options, own, taken),
        confidence,
    )
    return Labelled(table, rows, task_of(logits, task), names)


def refuse_label_among(scores_and_groups: list[str], options: Namespace) -> None:
    for label in options.label:
        if loose(label) in map(loose, scores_and_groups):
            raise ValueError(f"{label!r} is the label, so it cannot be a score or a group too")


def _one_of_many(table: FileColumns, name: str, options: Namespace) -> Tensor:
    known = _known(table, name, options)
    labels = binary_labels(
        _only(replace(table, cells={name: table.cells[name]}), known), name, options
    )
    return labels.new_full(known.shape, IGNORED).masked_scatter_(torch.from_numpy(known), labels)


def _known(table: FileColumns, name: str, options: Namespace) -> np.ndarray:
    """``(N,)`` which rows have a label in this column."""
    is_missing = missing_labels(table, name, options)
    is_known = ~(is_missing | ignored_labels(table, name, options))
    if not is_known.any():
        raise TableError(table.path, "every label is missing", column=name)
    if not options.drop_missing:
        expected = "a label, or --drop-missing to leave out rows whose outcome is not known"
        table.require(name, ~is_missing, expected)
    if left_out := (~is_known).sum():
        where = f" in {name!r}" * (len(options.label) > 1)
        warnings.warn(
            f"{table.path}: left out {left_out:,} rows without a label{where}", stacklevel=2
        )
    return is_known


def _only(table: FileColumns, kept: np.ndarray) -> FileColumns:
    if kept.all():
        return table
    cells = {name: column.filter(kept) for name, column in table.cells.items()}
    return replace(table, cells=cells, rows=np.asarray(table.rows)[kept])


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
