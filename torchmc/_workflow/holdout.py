"""Which observations are kept out of a fit, to judge the head on."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmc._workflow.outputs import Outputs


class Part(NamedTuple):
    """Some rows, and their positions among all."""

    rows: Outputs
    positions: np.ndarray

    def among(self, groups: Tensor) -> Outputs:
        """The rows in their groups, given the membership of all."""
        return self.rows._replace(groups=groups[self.positions])


def part_of(rows: Outputs, chosen: np.ndarray) -> Part:
    positions = np.flatnonzero(chosen)
    return Part(rows.take(positions), positions)


def random_holdout(rows: int, holdout: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the rows to fit on, and of those held out."""
    held = round(rows * holdout)
    if not 0 < held < rows:
        raise ValueError(f"{rows} rows are too few for --holdout {holdout}; 0 fits on all of them")
    order = np.random.default_rng(seed).permutation(rows)
    return np.sort(order[held:]), np.sort(order[:held])


def split(rows: Outputs, share: float, seed: int, when: np.ndarray | None) -> tuple[Part, Part]:
    """The rows to fit on and those held out: the latest by ``when``, or else a random share.

    A cluster stays whole, and is as late as its first row.
    """
    if when is None and rows.cluster is None:
        # Of many labels' rates, it is not known which observations go together.
        if rows.count is not None and rows.target.ndim == 1:
            return _split_observations(rows, share, seed)
        fitted_on, held_out = random_holdout(len(rows.target), share, seed)
        return Part(rows.take(fitted_on), fitted_on), Part(rows.take(held_out), held_out)
    if rows.cluster is not None:
        clusters, cluster = np.unique(rows.cluster.numpy(), return_inverse=True)
        if when is None:
            when = np.random.default_rng(seed).permutation(len(clusters))[cluster]
        else:
            first = np.full(len(clusters), when.max())
            np.minimum.at(first, cluster, when)
            when = first[cluster]
    assert when is not None
    times, time = np.unique(when, return_inverse=True)
    if len(times) < 2:
        raise ValueError(
            "nothing can be held out: there is one cluster, or all rows or clusters start at the "
            "same time; use --holdout-file, or --holdout 0"
        )
    earlier = np.bincount(time, None if rows.count is None else rows.count.numpy()).cumsum()
    is_held = time > np.abs(1 - earlier[:-1] / earlier[-1] - share).argmin()
    return part_of(rows, ~is_held), part_of(rows, is_held)


def _split_observations(rows: Outputs, share: float, seed: int) -> tuple[Part, Part]:
    """Each row in both parts, with some of its observations in each."""
    assert rows.count is not None
    count, target = rows.count.numpy().astype(np.int64), rows.target.numpy()
    is_rate = (count > 1) & (target % 1 > 0)
    positives = np.where(is_rate, np.rint(count * target), 0).astype(np.int64)
    whole = np.stack([positives, count - positives])
    held = np.random.default_rng(seed).binomial(whole, share)
    if not 0 < held.sum() < count.sum():
        raise ValueError(f"the rows are too few for --holdout {share}; 0 fits on all of them")

    def part(counts: np.ndarray) -> Part:
        size = counts.sum(0)
        label = np.where(is_rate, counts[0] / size.clip(1), target).astype(target.dtype)
        divided = rows._replace(target=torch.from_numpy(label), count=torch.from_numpy(size))
        return part_of(divided, size)

    return part(whole - held), part(held)
