"""Arguments as checked rows. All their values are checked together, for one wait."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from torchmc._inputs.arguments import ArrayLike, as_column, as_matrix, as_tensor, shaped_groups
from torchmc._inputs.batch import Batch, is_labelled, labelled, read_labelled
from torchmc._inputs.classes import as_class_logits, class_target
from torchmc._inputs.clusters import cluster_keys
from torchmc._inputs.faults import MAX_WEIGHT, check_values
from torchmc._inputs.features import Features
from torchmc._inputs.rows import LogitRows, ProbRows
from torchmc._inputs.slips import (
    BACKWARDS,
    BEYOND_DOUBT,
    check_logits,
    check_order,
    check_outputs,
    rise_with_score,
    say,
)
from torchmc._inputs.tasks import MULTILABEL
from torchmc._ops.membership import packed
from torchmc._ops.policy import in_blocks, working_device

_ENOUGH_ENTRIES = 2**15  # to see that scores run backwards

Scored = TypeVar("Scored", ProbRows, LogitRows)


class Given(NamedTuple):
    """Arguments of the right shapes on one device. ``groups`` is ``(N, G)``, or ``(N,)`` ids.

    With many outputs, ``score`` and ``target`` are ``(N, K)``, and some labels may be ``IGNORED``.
    """

    score: Tensor
    target: Tensor
    groups: Tensor
    weight: Tensor | None


def given_rows(
    probs: ArrayLike,
    target: ArrayLike,
    groups: ArrayLike,
    weight: ArrayLike,
    num_groups: int | None = None,
    *,
    many: bool = False,
) -> Given:
    """Shapes are checked, and no value is read. Without groups, everyone is the one group."""
    probs = probs if many else as_column(probs, "probs")
    if groups is None and num_groups in (None, 1):
        groups = probs.new_ones((probs.shape[0], 1), dtype=torch.bool)
    return _aligned(probs, target, groups, weight, num_groups, many)


def _aligned(
    score: Tensor,
    target: ArrayLike,
    groups: ArrayLike,
    weight: ArrayLike,
    num_groups: int | None,
    many: bool = False,
) -> Given:
    rows, device = score.shape[0], working_device(score.device)
    return Given(
        score if device == score.device else score.to(device),
        as_tensor(target, "target", device) if many else as_column(target, "target", rows, device),
        shaped_groups(groups, rows, num_groups, device),
        None if weight is None else as_column(weight, "weight", rows, device),
    )


def without_ignored(given: Given) -> tuple[Given, Tensor]:
    """With 0 for an ignored label and for its score; and which labels are not ignored."""
    known = is_labelled(given.target)
    score, target = (values.masked_fill(~known, 0) for values in given[:2])
    return given._replace(score=score, target=target), known


def check_scored(given: Given, num_groups: int, strict: bool) -> None:
    """Labels and scores that look swapped can be an error if ``strict``, or else a warning."""
    if given.score.ndim == 2:
        check_values(*without_ignored(given)[0], num_groups=num_groups)
        return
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
    many: bool = False,
) -> Given:
    """Checked arguments whose score is a probability; weights are scaled to a maximum of 1.

    With a number of ``ids``, groups may be ``(N,)`` ids, and become membership.
    """
    given = given_rows(probs, target, groups, weight, ids, many=many)
    check_scored(given, ids or 0, strict)
    given = given._replace(groups=as_matrix(given.groups, ids)) if ids else given
    if given.weight is None or given.weight.numel() == 0:
        return given
    weight = given.weight.double()
    return given._replace(weight=weight / weight.max().clamp(min=torch.finfo(torch.float64).tiny))


def labelled_rows(
    probs: ArrayLike, target: ArrayLike, groups: ArrayLike, weight: ArrayLike
) -> Given:
    """:func:`scored_rows` of those that have a label."""
    batch = Batch(as_tensor(probs, "probs"), target, groups, weight)
    return read_labelled(lambda some: scored_rows(*some[:4]), batch)


def float64_rows(kind: type[Scored], given: Given) -> Scored:
    """Checked arguments as rows. Class logits keep their dtype, since they are large."""
    score, target, groups, weight = given
    return kind(
        _in_float64(target) if score.ndim == 1 else target,
        packed(groups.bool()),
        None if weight is None else _in_float64(weight),
        None,
        None,
        _in_float64(score) if score.ndim == 1 else score,
    )


def with_count(rows: Scored, count: ArrayLike) -> Scored:
    if count is None:
        return rows
    count = as_column(count, "count", rows.target.shape[0], rows.target.device).double()
    if not ((count == count.round()) & (count >= 0) & (count <= MAX_WEIGHT)).all():
        raise ValueError(
            f"count must hold whole numbers from 0 to {MAX_WEIGHT:g}; for how much a row "
            "matters, rather than how many observations it stands for, use weight"
        )
    return replace(rows, weight=mass_of(rows.weight, count), count=count)


def counted_rows(
    kind: type[Scored],
    given: Given,
    count: ArrayLike = None,
    cluster: ArrayLike = None,
    place: Tensor | None = None,
) -> Scored:
    """The rows whose weight and count are above 0. ``place`` is each one's among the features."""
    rows = with_count(float64_rows(kind, given), count)
    if place is not None:
        rows = replace(rows, features=Features(place[:0], (), place))
    size, device = given.target.shape[0], given.target.device
    if cluster is not None:
        rows = replace(rows, cluster=as_column(cluster_keys(cluster), "cluster", size, device))
    if rows.weight is not None and not rows.weight.all():
        rows = rows.take(rows.weight.nonzero()[:, 0])
    if rows.target.shape[0] == 0:
        raise ValueError("there are no rows, or none with a weight above 0")
    if rows.cluster is not None:
        rows = rows.renumbered()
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


def rows_to_fit(batch: Batch, logits: Tensor) -> LogitRows:
    """Checked rows with the ``(N,)`` ``logits`` that the batch's own come to."""
    outputs = batch.logits
    given = _aligned(logits, batch.target, batch.groups, batch.weight, None)
    rows = counted_rows(LogitRows, given, batch.count, batch.cluster, batch.features)
    signs = [*outputs.aminmax(), rise_with_score(rows, rows.logits)]
    *ends, rise = check_values(None, *given[1:], logits=given.score, also=signs)[-3:]
    is_column = outputs.shape.numel() == logits.shape[0]
    check_logits(rows.logits if is_column else outputs, rows.target, rows.weight, ends)
    if rise < -BEYOND_DOUBT:
        say(BACKWARDS, sure=False)
    return rows


def class_rows(batch: Batch) -> LogitRows:
    """Checked rows of ``(N, K)`` logits, with ``(N, 1)`` class numbers or ``(N, K)`` shares."""
    target = class_target(batch.target, logits := as_class_logits(batch.logits))
    given = checked_logits(logits, torch.zeros_like(logits[:, 0]), batch.groups, batch.weight)
    check_logits(logits)
    return counted_rows(LogitRows, given._replace(target=target), batch.count, batch.cluster)


def label_rows(batch: Batch) -> LogitRows:
    """Checked rows of ``(N, L)`` logits and labels, some of which may be ``IGNORED``."""
    batch = labelled(batch._replace(target=MULTILABEL.outcome(batch.logits, batch.target)))
    given = _aligned(batch.logits, batch.target, batch.groups, batch.weight, None, many=True)
    logits, target, groups, weight = without_ignored(given)[0]
    check_values(None, target, groups, weight, logits=logits)
    rows = counted_rows(LogitRows, given, batch.count, batch.cluster, batch.features)
    check_outputs(MULTILABEL, rows.logits, rows.target, rows.weight)
    some = rows.take(slice(None, None, rows.logits.numel() // _ENOUGH_ENTRIES + 1)).entries()[0]
    if rise_with_score(some, some.logits) < -BEYOND_DOUBT:
        say(BACKWARDS, sure=False)
    return rows
