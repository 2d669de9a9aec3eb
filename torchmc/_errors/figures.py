"""A validator's figures for every group at once, each with every row's influence on it.

An estimate's error is about the sum of its rows' influences. So their sums by cluster give its
variance, under any weights, and two models' influences give that of their difference.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._errors.loss import CLIP, row_log_loss
from torchmc._ops.cells import add_cell_sums


class Entries(NamedTuple):
    """``(E,)`` columns with an entry for each member of each of B groups, a group at a time."""

    group: Tensor
    weight: Tensor
    target: Tensor
    probs: Tensor
    rank: Tensor  # of the score among all rows'; equal ones share it
    groups: int

    def sums(self, values: Tensor) -> Tensor:
        """``(..., B)`` weighted, of ``(..., E)`` values."""
        sums = self.weight.new_zeros(*values.shape[:-1], self.groups)
        return add_cell_sums(sums, self.group, values * self.weight)

    def each(self, of_groups: Tensor) -> Tensor:
        return of_groups.index_select(-1, self.group)


class Figure(NamedTuple):
    """``(B,)`` values and ``(E,)`` influences.

    ``base`` is each entry's part in the denominator. Where no influence is seen, as with no event,
    it says how many rows that rests on.
    """

    value: Tensor
    influence: Tensor
    base: Tensor
    event: Tensor | None = None  # what a label of 1 adds to a ratio of means


def ratio_of_means(entries: Entries, above: Tensor, below: Tensor) -> Figure:
    """``sum(w a) / sum(w b)``, on which a row has the influence ``w (a - value b) / sum(w b)``."""
    top, bottom = entries.sums(torch.stack([above, below]))
    value, share = top / bottom, entries.weight / entries.each(bottom)
    return Figure(value, (above - entries.each(value) * below) * share, below * share, share)


def means(entries: Entries, threshold: float | None) -> Iterator[tuple[str, Figure]]:
    probs, target = entries.probs, entries.target
    ones = torch.ones_like(probs)
    yield "ratio", ratio_of_means(entries, target, probs)
    yield "log_loss", ratio_of_means(entries, row_log_loss(probs, target), ones)
    yield "brier", ratio_of_means(entries, (probs - target).square(), ones)
    if threshold is not None:
        yes = (probs >= threshold).double()
        yield "selected", ratio_of_means(entries, yes, ones)
        yield "fpr", ratio_of_means(entries, yes * (1 - target), 1 - target)
        yield "fnr", ratio_of_means(entries, (1 - yes) * target, target)


def area_under_curve(entries: Entries, ranks: int) -> Figure:
    """The chance that a positive outranks a negative, with ties as half.

    A positive's influence is by how much the share of negatives below it exceeds that chance, and
    likewise a negative's for the positives above it (DeLong and others, 1988).
    """
    keys, tie = (entries.group * ranks + entries.rank).unique(return_inverse=True)
    sides, group = torch.stack([1 - entries.target, entries.target]), keys // ranks
    totals = entries.sums(sides)
    shares = sides * entries.weight / entries.each(totals).clamp(min=1e-300)
    at_score = add_cell_sums(shares.new_zeros(2, len(keys)), tie, shares)
    before = pad((totals > 0).double().cumsum(1), (1, 0))[:, group]
    negatives, positives = (at_score.cumsum(1) - at_score / 2 - before)[:, tie]
    value = add_cell_sums(torch.zeros_like(totals[0]), entries.group, shares[1] * negatives)
    value = value.clamp(0, 1).masked_fill((totals == 0).any(0), torch.nan)
    each = entries.each(value)
    influence = shares[1] * (negatives - each) + shares[0] * (1 - positives - each)
    return Figure(value, influence, shares.sum(0))


def clipped_logits(entries: Entries) -> Tensor:
    return entries.probs.clamp(CLIP, 1 - CLIP).logit()
