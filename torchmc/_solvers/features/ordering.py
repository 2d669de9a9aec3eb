"""Rows in a form that only their values decide, so that a fit by batches is repeatable."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchmc._inputs.positions import mixed
from torchmc._inputs.rows import LogitRows
from torchmc._inputs.splitting import as_outcomes, divided, in_folds
from torchmc._ops.cells import add_cell_sums
from torchmc._ops.policy import HOST, in_blocks


def shuffled(rows: LogitRows, seed: int = 0) -> LogitRows:
    """One row for each set of equal ones, with their count, in the order of a hash.

    So the first n are a random sample; and neither the order in which rows were given, nor whether
    equal ones came with a count, changes anything. It waits for the device.
    """
    assert rows.features is not None
    features, score, device = rows.features, rows.logits, rows.logits.device
    salts = mixed(torch.arange(features.values.shape[1] + 3, device=device) + (seed % 2**31 << 16))

    def hashed(columns: Tensor, salts: Tensor) -> Tensor:
        bits = (columns.nan_to_num(torch.inf) + 0.0).view(torch.int64)  # one NaN, and one zero
        return mixed(bits + salts).sum(1)

    def of_features(row: Tensor, score: Tensor) -> Tensor:
        return hashed(torch.cat([features.of(row), score[:, None]], 1), salts[2:])

    place = torch.arange(len(score), device=device)
    key = in_blocks(of_features, place, score, width=4 * len(salts))
    key += rows.groups.sum_over_groups(mixed(~torch.arange(rows.groups.num_groups, device=device)))
    key += 0 if rows.cluster is None else mixed(rows.cluster)
    # Each row's place rides along as its cluster, since a counted row may become two.
    cluster = rows.cluster
    rows = as_outcomes(replace(rows, cluster=place))
    assert rows.cluster is not None
    weight = rows.weight_of_each()
    own = torch.stack([rows.target, (weight / weight.max()).float().double()], 1)
    key = mixed(key[rows.cluster] + in_blocks(lambda some: hashed(some, salts[:2]), own))
    rows = replace(rows, cluster=None if cluster is None else cluster[rows.cluster])

    key, order = key.sort()
    _, same, repeats = key.unique_consecutive(return_inverse=True, return_counts=True)
    if len(repeats) == len(key):
        return rows.take(order)
    amounts = torch.stack([rows.weight_or_ones(), rows.count_or_ones()])[:, order]
    weight, count = add_cell_sums(amounts.new_zeros(2, len(repeats)), same, amounts)
    return replace(rows.take(order[repeats.cumsum(0) - 1]), weight=weight, count=count)


def in_random_folds(rows: LogitRows, folds: int, seed: int = 0) -> tuple[LogitRows, Tensor]:
    """Shuffled rows and their ``(N,)`` folds. A cluster stays whole.

    Each observation of a counted row goes to a fold by chance. Dealt evenly, they would give every
    fold the same rates, and one fold could not test what another had fitted.
    """
    if rows.count is not None and (rows.count == 1).all():
        rows = replace(rows, count=None)
    if rows.count is None or rows.cluster is not None:
        return in_folds(rows, folds)
    count = rows.count.to(HOST).numpy()
    whole = np.rint(count).clip(1)  # a rate that was rounded leaves a fraction
    dealt = np.random.default_rng(seed).multinomial(whole.astype(int), np.full(folds, 1 / folds))
    dealt = dealt * np.where(np.isclose(count, whole), 1, count / whole)[:, None]
    return divided(rows, torch.from_numpy(dealt.T).to(rows.count.device, torch.float64))
