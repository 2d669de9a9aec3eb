"""Arguments as checked rows. All their values are checked together, for one wait."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.arguments import ArrayLike, as_column, as_matrix, shaped_groups
from torchmc._inputs.clusters import cluster_keys
from torchmc._inputs.faults import MAX_WEIGHT, check_values
from torchmc._inputs.slips import (
    BACKWARDS,
    BEYOND_DOUBT,
    check_logits,
    check_order,
    rise_with_score,
    say,
)
from torchmc._ops.membership import Membership, packed
from torchmc._ops.policy import in_blocks, working_device


class Columns(NamedTuple):
    """What a fit is given beside the logits, as the user gave it."""

    target: ArrayLike
    groups: ArrayLike = None
    weight: ArrayLike = None
    count: ArrayLike = None  # type: ignore[assignment]
    cluster: ArrayLike = None


class Given(NamedTuple):
    """Arguments of the right shapes on one device. ``groups`` is ``(N, G)``, or ``(N,)`` ids."""

    score: Tensor
    target: Tensor
    groups: Tensor
    weight: Tensor | None


class Rows(NamedTuple):
    """Checked rows on one device: ``(N,)`` float64 columns, and their groups.

    Attributes:
        weight: Of all of a row's observations together, so that no mean needs ``count``.
        count: How many observations the row stands for.
        cluster: Integers from 0 to less than N.
    """

    score: Tensor
    target: Tensor
    groups: Membership
    weight: Tensor | None
    count: Tensor | None = None  # type: ignore[assignment]
    cluster: Tensor | None = None

    def take(self, index: Tensor | slice) -> "Rows":
        def taken(column: Any) -> Any:
            if column is None or isinstance(index, slice):
                return column if column is None else column[index]
            return in_blocks(lambda some: column.index_select(0, some), index)

        score, target, groups, *others = self
        return Rows(taken(score), taken(target), groups.take(index), *map(taken, others))

    def with_everyone(self) -> "Rows":
        return self._replace(groups=self.groups.with_everyone())

    def weight_or_ones(self) -> Tensor:
        return self._or_ones(self.weight)

    def count_or_ones(self) -> Tensor:
        return self._or_ones(self.count)

    def weight_of_each(self) -> Tensor:
        """``(N,)`` the weight of one of the row's observations."""
        return self.weight_or_ones() if self.count is None else self.weight_or_ones() / self.count

    def _or_ones(self, column: Tensor | None) -> Tensor:
        return self.target.new_ones(1).expand(len(self.target)) if column is None else column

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


def check_scored(given: Given, num_groups: int, strict: bool) -> None:
    """Labels and scores that look swapped can be an error if ``strict``, or else a warning."""
    ends = check_values(*given, num_groups=num_groups)[:2]
    if ends == [0, 1] or given.score.dtype == torch.bool:
        check_order(given.score, given.target, strict=strict)


def scored_rows(
    probs: ArrayLike,
    target: ArrayLike,
    groups: ArrayLike,
    weight: ArrayLike,
    ids: int | None = None,
    *,
    strict: bool = False,
) -> Given:
    """Checked arguments whose score is a probability; weights are scaled to a maximum of 1.

    With a number of ``ids``, groups may be ``(N,)`` ids, and become membership.
    """
    given = given_rows(probs, target, groups, weight, ids)
    check_scored(given, ids or 0, strict)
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


def with_count(rows: Rows, count: ArrayLike) -> Rows:
    if count is None:
        return rows
    count = as_column(count, "count", rows.target.shape[0], rows.target.device).double()
    if not ((count == count.round()) & (count >= 0) & (count <= MAX_WEIGHT)).all():
        raise ValueError(
            f"count must hold whole numbers from 0 to {MAX_WEIGHT:g}; for how much a row "
            "matters, rather than how many observations it stands for, use weight"
        )
    return rows._replace(weight=mass_of(rows.weight, count), count=count)


def counted_rows(given: Given, count: ArrayLike = None, cluster: ArrayLike = None) -> Rows:
    """The rows whose weight and count are above 0."""
    rows = with_count(float64_rows(given), count)
    size, device = given.target.shape[0], given.target.device
    if cluster is not None:
        rows = rows._replace(cluster=as_column(cluster_keys(cluster), "cluster", size, device))
    if rows.weight is not None and not rows.weight.all():
        rows = rows.take(rows.weight.nonzero()[:, 0])
    if rows.target.shape[0] == 0:
        raise ValueError("there are no rows, or none with a weight above 0")
    if rows.cluster is not None:
        rows = rows._replace(cluster=rows.cluster.unique(return_inverse=True)[1])
    return rows


def mass_of(weight: Tensor | None, count: Tensor | None) -> Tensor | None:
    """The weight of all of each row's observations, which is all that a mean needs."""
    if weight is None or count is None:
        return count if weight is None else weight
    return weight.double() * count


def _in_float64(column: Tensor) -> Tensor:
    return column if column.dtype == torch.float64 else in_blocks(Tensor.double, column)


def checked_logits(
    logits: Tensor, target: ArrayLike, groups: ArrayLike, weight: ArrayLike
) -> Given:
    """Checked arguments whose score is ``logits``."""
    given = _aligned(logits, target, groups, weight, None)
    check_values(None, *given[1:], logits=given.score)
    return given


def rows_to_fit(outputs: Tensor, logits: Tensor, columns: Columns) -> Rows:
    """Checked rows whose score is the ``(N,)`` ``logits`` that a model's ``outputs`` give."""
    given = _aligned(logits, columns.target, columns.groups, columns.weight, None)
    rows = counted_rows(given, columns.count, columns.cluster)
    signs = [*outputs.aminmax(), rise_with_score(rows.score, rows.target, *rows[3:])]
    *ends, rise = check_values(None, *given[1:], logits=given.score, also=signs)[-3:]
    is_column = outputs.shape.numel() == logits.shape[0]
    check_logits(rows.score if is_column else outputs, rows.target, rows.weight, ends)
    if rise < -BEYOND_DOUBT:
        say(BACKWARDS, sure=False)
    return rows
