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

_MANY_PATTERNS = 200


def _hashed(columns: Tensor, seed: int) -> Tensor:
    """``(N,)`` for ``(N, C)`` float64."""
    salts = mixed(torch.arange(columns.shape[1], device=columns.device) + (seed % 2**31 << 16))
    bits = (columns.nan_to_num(torch.inf) + 0.0).view(torch.int64)  # one NaN, and one zero
    return mixed(bits + salts).sum(1)


def _patterns(rows: LogitRows, seed: int) -> Tensor:
    """``(N,)`` hashes of all that a head sees: the score, the features and the groups."""
    assert rows.features is not None
    values, groups = rows.features.values, rows.groups

    def of_block(row: Tensor, score: Tensor) -> Tensor:
        return _hashed(torch.cat([values.index_select(0, row).double(), score[:, None]], 1), seed)

    key = in_blocks(of_block, rows.features.row, rows.logits, width=4 * values.shape[1])
    return key + groups.sum_over_groups(mixed(~torch.arange(groups.num_groups, device=key.device)))


def shuffled(rows: LogitRows, seed: int = 0) -> LogitRows:
    """One row for each set of equal ones, with their count, in the order of a hash.

    So the first n are a random sample; and neither the order in which rows were given, nor whether
    equal ones came with a count, changes anything. It waits for the device.
    """
    rows = as_outcomes(rows)
    weight = rows.weight_of_each()
    own = torch.stack([rows.target, (weight / weight.max()).float().double()], 1)
    key = _patterns(rows, seed) + in_blocks(lambda some: _hashed(some, seed + 1), own)
    key, order = mixed(key if rows.cluster is None else key + mixed(rows.cluster)).sort()
    _, same, repeats = key.unique_consecutive(return_inverse=True, return_counts=True)
    if len(repeats) == len(key):
        is_plain = rows.count is None or bool((rows.count == 1).all())
        return (replace(rows, count=None) if is_plain else rows).take(order)
    amounts = torch.stack([rows.weight_or_ones(), rows.count_or_ones()])[:, order]
    weight, count = add_cell_sums(amounts.new_zeros(2, len(repeats)), same, amounts)
    return replace(rows.take(order[repeats.cumsum(0) - 1]), weight=weight, count=count)


def in_random_folds(rows: LogitRows, folds: int, seed: int = 0) -> tuple[LogitRows, Tensor]:
    """Shuffled rows and their ``(N,)`` folds. A cluster stays whole.

    Each observation of a counted row goes to a fold by chance. Dealt evenly, they would give every
    fold the same rates, and one fold could not test what another had fitted.
    """
    if rows.count is None or rows.cluster is not None:
        return in_folds(rows, folds)
    count = rows.count.to(HOST).numpy()
    whole = np.rint(count).clip(1)  # a rate that was rounded leaves a fraction
    dealt = np.random.default_rng(seed).multinomial(whole.astype(int), np.full(folds, 1 / folds))
    dealt = dealt * np.where(np.isclose(count, whole), 1, count / whole)[:, None]
    return divided(rows, torch.from_numpy(dealt.T).to(rows.count.device))


def in_training_folds(rows: LogitRows, folds: int) -> tuple[LogitRows, Tensor]:
    """As :func:`in_random_folds`, but rows that look alike stay together if there are many kinds.

    They may be copies, as after a join, and a network would be rewarded for learning them by heart.
    """
    if rows.count is not None and rows.cluster is None:
        distinct, pattern = _patterns(rows, 0).unique(return_inverse=True)
        if len(distinct) >= _MANY_PATTERNS:
            return rows, pattern % folds
    return in_random_folds(rows, folds)
