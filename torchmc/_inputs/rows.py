"""Checked rows: what was observed, and with it a model's probabilities or its logits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from torchmc._inputs.batch import is_labelled
from torchmc._inputs.features import Features
from torchmc._ops.membership import Membership
from torchmc._ops.policy import in_blocks


@dataclass(frozen=True)
class Rows:
    """Checked rows on one device: ``(N,)`` float64 columns, and their groups.

    With many outputs, labels and scores are ``(N, K)``, in the dtype that they were given in.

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
    features: Features | None = field(default=None, kw_only=True)

    def take(self, index: Tensor | slice) -> Self:
        def taken(column: Any) -> Any:
            if isinstance(column, Membership | Features):
                return column.take(index)
            if column is None or isinstance(index, slice):
                return column if column is None else column[index]
            return in_blocks(lambda some: column.index_select(0, some), index)

        return type(self)(**{name: taken(column) for name, column in vars(self).items()})

    def renumbered(self) -> Self:
        """With clusters from 0 to less than N again."""
        if self.cluster is None:
            return self
        return replace(self, cluster=self.cluster.unique(return_inverse=True)[1])

    def output(self, index: int) -> Self:
        """Of many outputs, the rows that have a label for this one. It waits for the device."""
        rows = self._with_outputs(lambda column: column[:, index].double())
        known = is_labelled(rows.target)
        return rows if known.all() else rows.take(known.nonzero()[:, 0]).renumbered()

    def entries(self) -> tuple[Self, Tensor]:
        """Of many outputs, a row for each label that is known, and which output that is of.

        An output's entries share no cluster with another's. It waits for the device.
        """
        row, output = is_labelled(self.target).nonzero().T
        shared = self._with_outputs(lambda column: column[:, 0]).take(row)
        entries = self._with_outputs(lambda column: column[row, output].double(), shared)
        if entries.cluster is not None:
            entries = replace(entries, cluster=entries.cluster * self.target.shape[1] + output)
        return entries.renumbered(), output

    def outputs(self, some: slice) -> Self:
        return self._with_outputs(lambda column: column[:, some])

    def _with_outputs(self, change: Callable[[Tensor], Tensor], into: Self | None = None) -> Self:
        wide = (name for name in ("target", "probs", "logits") if hasattr(self, name))
        return replace(into or self, **{name: change(getattr(self, name)) for name in wide})  # type: ignore[arg-type]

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
        shared = self.target, self.groups, self.weight, self.count, self.cluster
        return ProbRows(*shared, probs, features=self.features)

    def with_logits(self, logits: Tensor) -> "LogitRows":
        shared = self.target, self.groups, self.weight, self.count, self.cluster
        return LogitRows(*shared, logits, features=self.features)


@dataclass(frozen=True)
class ProbRows(Rows):
    """What errors are measured on."""

    probs: Tensor


@dataclass(frozen=True)
class LogitRows(Rows):
    """What heads are fitted to. With K classes, the target is ``(N, 1)`` numbers or shares."""

    logits: Tensor

    def labels_first(self) -> "LogitRows":
        """``(N, L)`` rows with all columns ``(L, N)`` in float64. An unknown label weighs 0."""
        known = is_labelled(self.target).T.contiguous()
        target, logits = (
            x.T.where(known, 0).double().contiguous() for x in (self.target, self.logits)
        )
        weight, count = known * self.weight_or_ones(), known * self.count_or_ones()
        return LogitRows(target, self.groups, weight, count, None, logits)
