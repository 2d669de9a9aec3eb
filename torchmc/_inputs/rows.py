"""Arguments as checked rows. All their values are checked together, for one wait."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.arguments import ArrayLike, as_column, as_matrix, shaped_groups
from torchmc._inputs.faults import check_values
from torchmc._ops.membership import Membership, packed
from torchmc._ops.policy import in_blocks, working_device


class Given(NamedTuple):
    """Arguments of the right shapes on one device. ``groups`` is ``(N, G)``, or ``(N,)`` ids."""

    score: Tensor
    target: Tensor
    groups: Tensor
    weight: Tensor | None


class Rows(NamedTuple):
    """Checked float64 rows on one device: ``(N,)`` score, target and weight, and their groups."""

    score: Tensor
    target: Tensor
    groups: Membership
    weight: Tensor | None

    def take(self, index: Tensor | slice) -> "Rows":
        score, target, groups, weight = self

        def taken(column: Tensor) -> Tensor:
            if isinstance(index, slice):
                return column[index]
            return in_blocks(lambda some: column.index_select(0, some), index)

        weight = weight if weight is None else taken(weight)
        return Rows(taken(score), taken(target), groups.take(index), weight)

    def weight_or_ones(self) -> Tensor:
        return (
            self.target.new_ones(1).expand_as(self.target) if self.weight is None else self.weight
        )

    def group_weights(self) -> Tensor:
        """``(G,)`` each group's total weight."""
        if self.weight is None:
            return self.groups.sizes().double()
        return self.groups.totals(self.weight.__getitem__)

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weight is None else values * self.weight


def given_rows(
    probs: ArrayLike,
    target: ArrayLike,
    groups: ArrayLike,
    weight: ArrayLike,
    num_groups: int | None = None,
) -> Given:
    """Shapes are checked, and no value is read. Without groups, everyone is the one group."""
    probs = as_column(probs, "probs")
    if groups is None and num_groups in (None, 1):
        groups = probs.new_ones((probs.shape[0], 1), dtype=torch.bool)
    return _aligned(probs, target, groups, weight, num_groups)


def _aligned(
    score: Tensor, target: ArrayLike, groups: ArrayLike, weight: ArrayLike, num_groups: int | None
) -> Given:
    rows, device = score.shape[0], working_device(score.device)
    return Given(
        score if device == score.device else score.to(device),
        as_column(target, "target", rows, device),
        shaped_groups(groups, rows, num_groups, device),
        None if weight is None else as_column(weight, "weight", rows, device),
    )


def scored_rows(
    probs: ArrayLike,
    target: ArrayLike,
    groups: ArrayLike,
    weight: ArrayLike,
    ids: int | None = None,
) -> Given:
    """Checked arguments whose score is a probability; weights are scaled to a maximum of 1.

    With a number of ``ids``, groups may be ``(N,)`` ids, and become membership.
    """
    given = given_rows(probs, target, groups, weight, ids)
    check_values(*given, num_groups=ids or 0)
    given = given._replace(groups=as_matrix(given.groups, ids)) if ids else given
    if given.weight is None or given.weight.numel() == 0:
        return given
    weight = given.weight.double()
    return given._replace(weight=weight / weight.max().clamp(min=torch.finfo(torch.float64).tiny))


def float64_rows(given: Given) -> Rows:
    """Checked arguments as rows. Class logits keep their dtype, since they are large."""
    score, target, groups, weight = given
    return Rows(
        _in_float64(score) if score.ndim == 1 else score,
        _in_float64(target),
        packed(groups.bool()),
        None if weight is None else _in_float64(weight),
    )


def counted_rows(given: Given) -> Rows:
    """The rows whose weight is above 0."""
    rows = float64_rows(given)
    if rows.weight is not None and not rows.weight.all():
        rows = rows.take(rows.weight.nonzero()[:, 0])
    if rows.target.shape[0] == 0:
        raise ValueError("there are no rows, or none with a weight above 0")
    return rows


def _in_float64(column: Tensor) -> Tensor:
    return column if column.dtype == torch.float64 else in_blocks(Tensor.double, column)


def checked_logits(
    logits: Tensor, target: ArrayLike, groups: ArrayLike, weight: ArrayLike
) -> Given:
    """Checked arguments whose score is ``logits``."""
    given = _aligned(logits, target, groups, weight, None)
    check_values(None, *given[1:], logits=given.score)
    return given
