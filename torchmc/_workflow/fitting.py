"""Fit a head, or select one of several, and judge rows without and with it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc import heads
from torchmc._audit.auditing import audit_scored
from torchmc._audit.comparing import Comparison, compared
from torchmc._audit.discovering import Discovery, discover_in
from torchmc._audit.presenting import Audit
from torchmc._audit.results import Gain
from torchmc._audit.significance import Settings
from torchmc._errors.binned import binned_error, bins
from torchmc._errors.loss import loss_sums, task_log_loss
from torchmc._errors.smooth import MESH, smooth_error
from torchmc._errors.tally import tallied
from torchmc._inputs.arguments import with_everyone
from torchmc._inputs.batch import Batch
from torchmc._inputs.checking import scored_rows
from torchmc._inputs.slips import check_outputs
from torchmc._inputs.tasks import BINARY, Task
from torchmc._workflow.outputs import Outputs
from torchmc._workflow.sweeping import sweep
from torchmc.heads import Head
from torchmc.heads.batches import scored_by

_MOST_COMPARED_OUTPUTS = 30  # more would take several times as long as their audits


class Fit(NamedTuple):
    """A fitted head and, if it was one of several, a data frame of their validation scores."""

    head: Head
    selection: Any


def adapted(head: Head, task: Task) -> Head:
    """The head, wrapped if it is binary and the task needs that."""
    if task is head.task or task in head.other_tasks:
        return head
    if head.task is BINARY and task.wrapper:
        return getattr(heads, task.wrapper)(head)
    raise ValueError(f'{head!r} is no head for task="{task.name}"; {task.default_head} is')


def default_head(task: Task) -> Head:
    return adapted(getattr(heads, task.method)(), task)


def fit(
    candidates: Sequence[Head], task: Task, rows: Outputs, validation: Outputs | None = None
) -> Fit:
    """Fit copies of ``candidates`` (none: the default), and keep the best on ``validation``."""
    if len(candidates) > 1:
        assert validation is not None
        splits = rows.split(), validation.to(rows.logits.device).split()
        swept = sweep(candidates, *splits, task=task.name)  # type: ignore[arg-type]
        return Fit(swept.best, swept.to_frame())
    head = copy.deepcopy(candidates[0]) if candidates else default_head(task)
    return Fit(head.fit(rows.logits, rows.target, rows.groups, **rows.keywords()), None)


def errors(rows: Outputs, task: Task, head: Head | None) -> dict[str, dict[str, Tensor]]:
    """smECE, ECE and log loss, raw and calibrated: each ``(..., G + 1)``, with everyone last."""
    raw, outcome = rows.scored(task)

    def of(probs: Tensor) -> dict[str, Tensor]:
        columns = probs, outcome, with_everyone(rows.groups), rows.mass()
        given = scored_rows(*columns, many=bool(task.output))
        return {
            "smece": smooth_error(tallied(given, MESH)).float(),
            "ece": binned_error(tallied(given, bins())).float(),
            "log_loss": torch.div(*loss_sums(task, *columns)).float(),
        }

    if head is None:
        return {"raw": of(raw)}
    calibrated = scored_by(task, head, rows.logits, rows.groups, rows.features)
    return {"raw": of(raw), "calibrated": of(calibrated)}


def discovery(rows: Outputs, task: Task, keep: Sequence[str], settings: Settings) -> Discovery:
    """Where the raw model is wrong, by the rows' features."""
    raw, outcome = rows.scored(task)
    if rows.confidence is None:
        check_outputs(task, rows.logits, outcome, rows.mass())
    batch = rows.split()._replace(logits=raw, target=outcome, groups=None)
    return discover_in(task, batch, keep, settings)


def audits(
    rows: Outputs,
    task: Task,
    head: Head | None,
    settings: Settings,
    group_names: Sequence[str] | None,
    output_names: Sequence[str] | None = None,
) -> dict[str, Audit]:
    """That of the ``"raw"`` model and, given a head, a ``"calibrated"`` one that knows its gain."""
    return _audited(rows, task, head, settings, group_names, output_names)[1]


def comparison(
    rows: Outputs, task: Task, head: Head | None, threshold: float | None, *how: Any
) -> Comparison:
    """The :func:`audits`, whose other arguments are ``how``, with a validator's figures."""
    return compared(task, *_audited(rows, task, head, *how), threshold, _MOST_COMPARED_OUTPUTS)


def _audited(
    rows: Outputs,
    task: Task,
    head: Head | None,
    settings: Settings,
    group_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> tuple[dict[str, Batch], dict[str, Audit]]:
    raw, outcome = rows.scored(task)
    if rows.confidence is None:
        check_outputs(task, rows.logits, outcome, rows.mass())
    predicted, share = task.predicted(rows.logits), rows.sampled_share()
    batches = {"raw": rows.split()._replace(logits=raw, target=outcome)}

    def audited(batch: Batch) -> Audit:
        found = audit_scored(task, batch, predicted, settings, group_names, output_names)
        return replace(found, sampled=share)

    before = audited(batches["raw"])
    if head is None:
        return batches, {"raw": before}
    probs = scored_by(task, head, rows.logits, rows.groups, rows.features)
    batches["calibrated"] = batches["raw"]._replace(logits=probs)
    losses = [task_log_loss(task, each, outcome, rows.mass()).item() for each in (raw, probs)]
    # A head turns backwards scores into a constant, which is calibrated and of no use.
    gain = Gain(losses[0], losses[1], head.uses_groups)
    after = replace(audited(batches["calibrated"]), gain=gain, backwards=before.backwards)
    return batches, {"raw": before, "calibrated": after}
