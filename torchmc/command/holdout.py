"""Which observations ``torchmc fit`` keeps out of the fit, to judge the head on."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from torchmc.command.labelled import Labelled
from torchmc.tables import Table
from torchmc.tables.numbers import as_text, holds_numbers, numbers


def split_rows(rows: int, holdout: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the rows to fit on, and of those held out."""
    held = round(rows * holdout)
    if not 0 < held < rows:
        raise ValueError(f"{rows} rows are too few for --holdout {holdout}; 0 fits on all of them")
    order = np.random.default_rng(seed).permutation(rows)
    return np.sort(order[held:]), np.sort(order[:held])


def split(
    rows: Labelled, share: float, seed: int, when: np.ndarray | None
) -> tuple[Labelled, Labelled]:
    """The rows to fit on and those held out: the latest by ``when``, or else a random share.

    A cluster stays whole, and is as late as its first row.
    """
    if when is None and rows.cluster is None:
        if rows.count is not None:
            return _split_observations(rows, share, seed)
        fitted_on, held_out = split_rows(len(rows.target), share, seed)
        return rows.take(fitted_on), rows.take(held_out)
    if rows.cluster is not None:
        clusters, cluster = np.unique(rows.cluster.numpy(), return_inverse=True)
        if when is None:
            when = np.random.default_rng(seed).permutation(len(clusters))[cluster]
        else:
            when = pd.Series(when).groupby(cluster).transform("min").to_numpy()
    assert when is not None
    times, time = np.unique(when, return_inverse=True)
    if len(times) < 2:
        raise ValueError(
            "nothing can be held out: there is one cluster, or all rows or clusters start at the "
            "same time; use --holdout-file, or --holdout 0"
        )
    earlier = np.bincount(time, None if rows.count is None else rows.count.numpy()).cumsum()
    is_held = time > np.abs(1 - earlier[:-1] / earlier[-1] - share).argmin()
    return rows.take(np.flatnonzero(~is_held)), rows.take(np.flatnonzero(is_held))


def _split_observations(rows: Labelled, share: float, seed: int) -> tuple[Labelled, Labelled]:
    """Each row in both parts, with some of its observations in each."""
    assert rows.count is not None
    count, target = rows.count.numpy().astype(np.int64), rows.target.numpy()
    is_rate = (count > 1) & (target % 1 > 0)
    positives = np.where(is_rate, np.rint(count * target), 0).astype(np.int64)
    whole = np.stack([positives, count - positives])
    held = np.random.default_rng(seed).binomial(whole, share)
    if not 0 < held.sum() < count.sum():
        raise ValueError(f"the rows are too few for --holdout {share}; 0 fits on all of them")

    def part(counts: np.ndarray) -> Labelled:
        size = counts.sum(0)
        label = np.where(is_rate, counts[0] / size.clip(1), target).astype(target.dtype)
        divided = replace(rows, target=torch.from_numpy(label), count=torch.from_numpy(size))
        return divided.take(np.flatnonzero(size))

    return part(whole - held), part(held)


def without_shared_clusters(held_out: Labelled, fitted_on: Labelled) -> Labelled:
    """A separate file's rows, less those of clusters that the head has seen."""
    if held_out.cluster is None or fitted_on.cluster is None:
        return held_out
    is_shared = torch.isin(held_out.cluster, fitted_on.cluster).numpy()
    if is_shared.all():
        raise ValueError("every cluster in --holdout-file is also in the file that is fitted on")
    if is_shared.any():
        problem = f"left out {is_shared.sum():,} rows of --holdout-file, whose clusters are in both"
        warnings.warn(problem, stacklevel=2)
    return held_out.take(np.flatnonzero(~is_shared))


def read_times(table: Table, name: str) -> np.ndarray:
    """A column of dates or numbers, as values that sort."""
    cells, text = table.cells[name], as_text(table.cells[name])
    times = numbers(table, name)
    if np.isnan(times).all() or (text is not None and not holds_numbers(text)):
        values = (cells if text is None else text).to_pandas().astype("string")
        times = pd.to_datetime(values, format="ISO8601", errors="coerce", utc=True).to_numpy(
            "M8[us]"
        )
    table.require(name, ~np.isnan(times), "a number, or a date such as 2027-01-31")
    return times
