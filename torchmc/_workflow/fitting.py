"""Fit a head, or select one of several, and judge rows without and with it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from torchmc import heads
from torchmc._audit.auditing import audit
from torchmc._audit.presenting import Audit
from torchmc._audit.results import Gain
from torchmc._errors.binned import ece
from torchmc._errors.loss import mean_log_loss
from torchmc._errors.smooth import smooth_ece
from torchmc._inputs.arguments import with_everyone
from torchmc._inputs.slips import check_logits
from torchmc._inputs.tasks import Task, task_of
from torchmc._workflow.outputs import Outputs
from torchmc._workflow.sweeping import sweep
from torchmc.heads import GroupSplines, Head


class Fit(NamedTuple):
    """A fitted head and, if it was one of several, a data frame of their validation scores."""

    head: Head
    selection: Any


def adapted(head: Head, task: Task) -> Head:
    """A binary head, wrapped if the task needs that."""
    return head if head.task is task or not task.wrapper else getattr(heads, task.wrapper)(head)


def fit(candidates: Sequence[Head], rows: Outputs, validation: Outputs | None = None) -> Fit:
    """Fit copies of ``candidates`` (none: the default), and keep the best on ``validation``."""
    if len(candidates) > 1:
        assert validation is not None
        swept = sweep(candidates, rows.split(), validation.to(rows.logits.device).split())
        return Fit(swept.best, swept.to_frame())
    head = (
        copy.deepcopy(candidates[0])
        if candidates
        else adapted(GroupSplines(), task_of(rows.logits))
    )
    return Fit(head.fit(rows.logits, rows.target, rows.groups, **rows.keywords()), None)


def errors(rows: Outputs, head: Head) -> dict[str, dict[str, Tensor]]:
    """smECE and ECE, raw and calibrated: each ``(G + 1,)``, with the whole population last."""
    raw, outcome = rows.scored(head.task)
    columns = outcome, with_everyone(rows.groups)
    return {
        kind: {
            "smece": smooth_ece(probs, *columns, weight=rows.mass()),
            "ece": ece(probs, *columns, weight=rows.mass()),
        }
        for kind, probs in (("raw", raw), ("calibrated", head.confidence(rows.logits, rows.groups)))
    }


def audits(rows: Outputs, task: Task, head: Head | None, **settings: Any) -> dict[str, Audit]:
    """That of the ``"raw"`` model and, given a head, a ``"calibrated"`` one that knows its gain."""
    raw, outcome = rows.scored(task)
    if rows.confidence is None:
        check_logits(rows.logits, outcome, rows.mass())
    options = {**settings, **rows.keywords(), "predicted": task.predicted(rows.logits)}
    before = audit(raw, outcome, rows.groups, **options)
    if head is None:
        return {"raw": before}
    probs = head.confidence(rows.logits, rows.groups)
    losses = [mean_log_loss(each, outcome, rows.mass()).item() for each in (raw, probs)]
    after = audit(probs, outcome, rows.groups, **options)
    # A head turns backwards scores into a constant, which is calibrated and of no use.
    gain = Gain(losses[0], losses[1], head.uses_groups)
    return {"raw": before, "calibrated": replace(after, gain=gain, backwards=before.backwards)}
