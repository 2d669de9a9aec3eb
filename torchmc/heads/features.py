"""Give rows their features: encoded, and without the columns that no head should read."""

import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchmc._inputs.batch import Batch, read_labelled
from torchmc._inputs.features import Features
from torchmc._inputs.positions import is_dense
from torchmc._inputs.rows import LogitRows
from torchmc._ops.policy import HOST
from torchmc._solvers.features.leaks import find_leaks
from torchmc.groups.columns import all_columns
from torchmc.groups.encoding import Encoding, as_matrix_of
from torchmc.groups.frames import is_table

WIDEST_PLAIN_TENSOR = 64  # past which it is surely an embedding


class LeftOut(UserWarning):
    """A column of the features is not read."""


def as_names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(map(str, names))


def refuse_dense(logits: Tensor) -> None:
    if is_dense(logits):
        raise ValueError(
            f"with features, logits must have shape (N,) or (N, K), not {tuple(logits.shape)}; "
            "give each position a row of its own, and its example as its cluster"
        )


def with_features(
    read: Callable[[Batch], LogitRows], batch: Batch, keep: Collection[str]
) -> tuple[LogitRows, Encoding]:
    """The rows that ``read`` keeps of the batch. Only they have a say in the encoding."""
    refuse_dense(batch.logits)
    features, size = batch.features, batch.logits.shape[:1].numel()
    place = torch.arange(size, device=batch.logits.device)
    rows = read_labelled(read, batch._replace(features=place))
    assert rows.features is not None
    row, device = rows.features.row, rows.logits.device
    if is_table(features):
        columns = all_columns(features)
        _check_rows(next((len(column.data) for column in columns.values()), size), size)
        times = np.bincount(row.to(HOST).numpy(), rows.count_or_ones().to(HOST).numpy(), size)
        encoding = Encoding.of_columns(columns, times, keep)
        _check_any(encoding)
        values = encoding.encoded(columns).values
    else:
        _check_rows(len(values := as_matrix_of(features)), size)
        encoding = Encoding.of_tensor(values)
    if unknown := set(keep) - set(columns if is_table(features) else encoding.columns):
        raise ValueError(f"keep names {min(unknown)!r}, which is not among the features")

    values = values.to(device)
    leaks: dict[str, str] = {}
    rows = replace(rows, features=Features(values, encoding.features, row))
    if (encoding.width or 0) <= WIDEST_PLAIN_TENSOR:
        outputs = range(rows.logits.shape[1]) if rows.logits.ndim == 2 else None
        for outcome in map(rows.output, outputs) if outputs else [rows]:
            found = find_leaks(outcome) if len(outcome.target) else {}
            leaks |= {encoding.features[place].name: why for place, why in found.items()}
    if leaks := {name: why for name, why in leaks.items() if name not in keep}:
        kept = [n for n, each in enumerate(encoding.features) if each.name not in leaks]
        values = values.index_select(
            1, torch.tensor(kept, dtype=torch.int64, device=HOST).to(device)
        )
        _check_any(encoding := encoding.without(leaks))
    if encoding.left_out:
        problem = f"left out {_listed(encoding)}. To read one anyway, name it in keep (--keep)."
        warnings.warn(problem, LeftOut, stacklevel=5)
    return replace(rows, features=Features(values, encoding.features, row)), encoding


def _check_rows(rows: int, size: int) -> None:
    if rows != size:
        raise ValueError(f"features has {rows:,} rows, and the scores have {size:,}")


def _check_any(encoding: Encoding) -> None:
    if not encoding.features:
        why = f"left out {_listed(encoding)}" if encoding.left_out else "each has one value only"
        raise ValueError(f"no column of the features can be used: {why}")


def _listed(encoding: Encoding) -> str:
    return "; ".join(f"{name!r}, since {why}" for name, why in encoding.left_out.items())
