"""Divide rows so that a cluster stays whole, and a counted row acts as its observations would."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._inputs.rows import Rows

AnyRows = TypeVar("AnyRows", bound=Rows)


def as_outcomes(rows: AnyRows) -> AnyRows:
    """Each row of several observations as one of its positives and one of its negatives."""
    if rows.count is None:
        return rows
    is_rate = (rows.count > 1) & (rows.target.frac() > 0)
    shares = torch.stack([1 - rows.target, rows.target]).where(is_rate, 0)
    shares[0].masked_fill_(~is_rate, 1)
    rows, label = divided(rows, shares * rows.count)
    # A count of one and a label between 0 and 1 is a soft label, and stays.
    was_rate = is_rate.expand(2, -1).T[shares.T > 0]
    return replace(rows, target=torch.where(was_rate, label, rows.target))


def in_folds(rows: AnyRows, folds: int) -> tuple[AnyRows, Tensor]:
    """The rows and their ``(N,)`` folds, dealt in turn: by cluster, or else by observation."""
    size, fold = len(rows.target), torch.arange(folds, device=rows.target.device)
    if rows.cluster is not None:
        place = torch.arange(size, device=fold.device)
        first = torch.zeros_like(place).scatter_reduce_(
            0, rows.cluster, place, "amin", include_self=False
        )[rows.cluster]
        return rows, ((first == place).cumsum(0) - 1)[first] % folds
    if rows.count is None:
        return rows, fold.byte().repeat(size // folds + 1)[:size]
    ends = pad(rows.count.cumsum(0), (1, 0))
    dealt = (ends / folds).floor() + (ends % folds - fold[:, None]).clamp(0, 1)
    return divided(rows, dealt.diff())


def divided(rows: AnyRows, counts: Tensor) -> tuple[AnyRows, Tensor]:
    """A row for each entry above 0 of ``(parts, N)`` counts, and the part that it is."""
    row, part = (counts.T > 0).nonzero().T
    rows, count = rows.take(row), counts[part, row]
    return replace(rows, weight=rows.weight_of_each() * count, count=count), part
