"""Checked rows: what was observed, and with it a model's probabilities or its logits."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from torchmc._ops.membership import Membership
from torchmc._ops.policy import in_blocks


@dataclass(frozen=True)
class Rows:
    """Checked rows on one device: ``(N,)`` float64 columns, and their groups.

    Attributes:
        weight: Of all of a row's observations together, so that no mean needs ``count``.
        count: How many observations the row stands for.
        cluster: Integers from 0 to less than N.
    """

    target: Tensor
    groups: Membership
    weight: Tensor | None
    count: Tensor | None
    cluster: Tensor | None

    def take(self, index: Tensor | slice) -> Self:
        def taken(column: Any) -> Any:
            if isinstance(column, Membership):
                return column.take(index)
            if column is None or isinstance(index, slice):
                return column if column is None else column[index]
            return in_blocks(lambda some: column.index_select(0, some), index)

        return type(self)(*map(taken, vars(self).values()))

    def with_everyone(self) -> Self:
        """With the whole population as one more group. Wherever it is a group, it is the last."""
        return replace(self, groups=self.groups.with_everyone())

    def weight_or_ones(self) -> Tensor:
        return self._or_ones(self.weight)

    def count_or_ones(self) -> Tensor:
        return self._or_ones(self.count)

    def weight_of_each(self) -> Tensor:
        """``(N,)`` the weight of one of the row's observations."""
        return self.weight_or_ones() if self.count is None else self.weight_or_ones() / self.count

    def _or_ones(self, column: Tensor | None) -> Tensor:
        return (
            column
            if column is not None
            else self.target.new_ones(1, dtype=torch.float64).expand(len(self.target))
        )

    def observations(self) -> Tensor:
        """``(G,)`` how many each group has."""
        if self.count is None:
            return self.groups.sizes()
        return self.groups.totals(self.count.__getitem__).round().long()

    def group_weights(self) -> Tensor:
        """``(G,)`` each group's total weight."""
        if self.weight is None:
            return self.groups.sizes().double()
        return self.groups.totals(self.weight.__getitem__)

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weight is None else values * self.weight

    def with_probs(self, probs: Tensor) -> "ProbRows":
        return ProbRows(self.target, self.groups, self.weight, self.count, self.cluster, probs)

    def with_logits(self, logits: Tensor) -> "LogitRows":
        return LogitRows(self.target, self.groups, self.weight, self.count, self.cluster, logits)


@dataclass(frozen=True)
class ProbRows(Rows):
    """What errors are measured on."""

    probs: Tensor


@dataclass(frozen=True)
class LogitRows(Rows):
    """What heads are fitted to. A head of K classes gets ``(N, K)`` logits and a 2-D target."""

    logits: Tensor
