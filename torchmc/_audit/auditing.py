"""Does this model need calibrating, multicalibrating, or neither?"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchmc._audit.by_output import audit_outputs
from torchmc._audit.examining import Examination, prepare
from torchmc._audit.null import MAX_SIMULATIONS
from torchmc._audit.presenting import Audit
from torchmc._audit.significance import Settings
from torchmc._inputs.arguments import (
    MAX_GROUPS,
    ArrayLike,
    as_column,
    as_tensor,
    check_count,
    check_pairs,
    name_groups,
    name_outputs,
)
from torchmc._inputs.batch import IGNORED, Batch, has_a_label, read_labelled
from torchmc._inputs.checking import Given, counted_rows, scored_rows
from torchmc._inputs.positions import is_dense, sampled, sampled_share
from torchmc._inputs.rows import ProbRows
from torchmc._inputs.scoring import as_scored, in_standard_form
from torchmc._inputs.tasks import TOP_LABEL, Task, TaskName, task_named, task_of
from torchmc._ops.policy import working_device
from torchmc.groups.reading import read_groups

_MOST_CLASSES = 1000  # the most often predicted


def check_settings(alpha: float, tolerance: float | None, simulations: int) -> None:
    if not (0 < alpha < 1 and 0 <= (tolerance or 0) < 1):
        raise ValueError("alpha must lie in (0, 1) and tolerance in [0, 1)")
    if (check_count("simulations", simulations, MAX_SIMULATIONS) + 1) * alpha < 1:
        raise ValueError(f"alpha={alpha} needs simulations={math.ceil(1 / alpha)} or more")


def audit(
    probs: ArrayLike,
    target: ArrayLike,
    groups: ArrayLike = None,
    *,
    task: TaskName | None = None,
    group_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    weight: ArrayLike = None,
    count: ArrayLike = None,
    cluster: ArrayLike = None,
    alpha: float = 0.05,
    tolerance: float | None = None,
    seed: int = 0,
    simulations: int = 1000,
    top_label: bool = False,
    predicted: ArrayLike = None,
    ignore_index: int = IGNORED,
) -> Audit:
    """Compare each group's calibration error with what sampling noise alone would give.

    If some group, or the whole population, is both significant and off by more than
    ``tolerance``, the verdict is ``"recalibrate"`` when a cross-fitted global recalibration mends
    every group, and otherwise ``"multicalibrate"``. If none is, it is ``"leave"``; or
    ``"undecided"`` when even ten times the tolerance, over all rows, could have gone unseen.

    Args:
        probs: ``(N,)`` probabilities of label 1, or ``(N, K)`` of classes or labels, on rows that
            the model was not fitted to. Of dense ones, ``(N, C, d1, ...)``, a bounded sample of
            positions is audited, with each example as a cluster.
        target: ``(N,)`` labels, 0/1 or soft; class numbers; or ``(N, K)`` for many labels.
        groups: ``(N, G)`` membership; a table of raw columns, which brings its names; or, with
            ``group_names``, ``(N,)`` ids.
        task: ``"multiclass"`` and ``"multilabel"`` test every pair of an output and a group.
            The default is ``"binary"`` or, for K > 2, ``"top_label"``.
        group_names: G names.
        output_names: K names of classes or labels.
        weight: ``(N,)`` how much each row counts in every mean. It may depend on the label.
        count: ``(N,)`` how many independent observations each row stands for. Its label is then
            their rate.
        cluster: ``(N,)`` ids of any type. Rows that share one are not taken as independent.
        alpha: The chance that a calibrated model is said to need correcting.
        tolerance: The error that is too small to act on. The default is 0.01, or a tenth of the
            rarer outcome's rate if that is less.
        seed: Seeds the simulated labels, and the sample of positions.
        simulations: How many sets of labels to simulate.
        top_label: Say that ``probs`` is the confidence in the predicted one of many classes.
        predicted: ``(N,)`` the number of that class. Each is then tested as a group too.
        ignore_index: A label that is left out, as -100 always is.

    >>> rural = torch.arange(2000) < 400
    >>> target = torch.arange(2000) % 10 < torch.where(rural, 8, 5)
    >>> result = audit(torch.full((2000,), 0.5), target, rural[:, None], group_names=["rural"])
    >>> result.verdict, result.culprits[0].name
    ('multicalibrate', 'rural')
    """
    check_settings(alpha, tolerance, simulations)
    named, probs = task_named(task), as_tensor(probs, "probs")
    groups, group_names, _ = read_groups(groups, group_names)
    if top_label or predicted is not None:
        if named not in (None, TOP_LABEL):
            raise ValueError(f"top_label and predicted do not go with task={task!r}")
        named = TOP_LABEL
    batch = Batch(probs.to(working_device(probs.device)), target, groups, weight, count, cluster)
    batch, share = in_standard_form(batch, named, ignore_index), 1.0
    if is_dense(batch.logits):
        batch, keys = sampled(batch, seed)
        share = sampled_share(keys, batch.logits)
    judged_as = task_of(batch.logits, named)
    settings = Settings(alpha, tolerance, simulations, seed)

    def audited(rows: Batch) -> Audit:
        classes = judged_as.predicted(rows.logits) if predicted is None else predicted
        if rows is not batch and predicted is not None:
            has_label = has_a_label(batch.target)
            classes = as_column(predicted, "predicted", len(has_label), has_label.device)[has_label]
        scored = as_scored(rows, judged_as, check=True)
        return audit_scored(judged_as, scored, classes, settings, group_names, output_names)

    return replace(read_labelled(audited, batch), sampled=share)


def audit_scored(
    task: Task,
    batch: Batch,
    predicted: ArrayLike,
    settings: Settings,
    group_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> Audit:
    """For rows of the probabilities that the task scores, and their outcomes."""
    ids, many = ids_among(batch.groups, group_names), bool(task.output)
    given = scored_rows(*batch[:4], ids, strict=True, many=many)
    given = given if batch.groups is not None else given._replace(groups=given.groups[:, :0])
    names = name_groups(group_names, given.groups.shape[1])
    given, class_names = _with_predicted(given, predicted)
    if many:
        check_pairs(given.score.shape[1], len(names) + 1)
    rows = counted_rows(ProbRows, given, batch.count, batch.cluster)
    heaviest: Tensor | None = None
    if batch.weight is not None:
        heaviest = as_column(batch.weight, "weight", device=given.score.device).max()
    if many:
        outputs = name_outputs(output_names, task.output, given.score.shape[1])
        return audit_outputs(task, rows, settings, heaviest, names, outputs)
    prepared = prepare(rows)
    return Examination(prepared, settings, heaviest).judge(
        task, lambda: prepared, names, class_names
    )


def ids_among(groups: ArrayLike, names: Sequence[str] | None) -> int | None:
    """How many groups ``(N,)`` ids stand for."""
    if groups is None or names is None or np.ndim(groups) != 1:
        return None
    return check_count("len(group_names)", len(names), MAX_GROUPS)


def _with_predicted(given: Given, predicted: ArrayLike) -> tuple[Given, list[str]]:
    """One more group for each predicted class, since errors of two classes can cancel."""
    if predicted is None:
        return given, []
    predicted = as_column(predicted, "predicted", given.score.shape[0], given.score.device)
    if predicted.is_floating_point():
        raise ValueError("predicted must hold class numbers, such as logits.argmax(1)")
    classes, sizes = predicted.long().unique(return_counts=True)
    classes = classes[sizes.argsort(descending=True, stable=True)[:_MOST_CLASSES].sort().values]
    groups = torch.cat([given.groups.bool(), predicted[:, None] == classes], 1)
    return given._replace(groups=groups), [f"predicted class {k}" for k in classes.tolist()]
