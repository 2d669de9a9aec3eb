"""Many classes or labels: an audit of each, and one test over them all.

The bar is the largest statistic of any group of any output, with the outputs simulated
independently. They are not independent, but for statistics that are normal and two-sided,
independence is the worst case (Šidák, 1967; Royen, 2014), so false alarms stay within alpha.
"""

import math
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._audit.examining import Examination, prepare
from torchmc._audit.presenting import Audit, AuditByOutput
from torchmc._audit.results import Findings, Verdict
from torchmc._audit.significance import Settings
from torchmc._errors.reliability import Reliability
from torchmc._inputs.batch import is_labelled
from torchmc._inputs.rows import ProbRows
from torchmc._inputs.tasks import Task

_GRAVITY: list[Verdict] = ["leave", "undecided", "recalibrate", "multicalibrate"]
_SEED_STEP = 0x9E3779B97F4A7C15  # so that no output of one seed has the draws of another seed's


def audit_outputs(
    task: Task,
    rows: ProbRows,
    settings: Settings,
    heaviest: Tensor | None,
    names: list[str],
    output_names: list[str],
) -> AuditByOutput:
    """For ``(N, K)`` probabilities and outcomes. An output at a time is in memory."""
    labelled = is_labelled(rows.target).any(0).nonzero()[:, 0].tolist()
    if not labelled:
        raise ValueError("there are no rows with a label")

    def rows_of(output: int) -> ProbRows:
        return prepare(rows.output(output))

    def examine(output: int) -> Examination:
        own = settings._replace(seed=settings.seed + output * _SEED_STEP, outputs=len(labelled))
        return Examination(rows_of(output), own, heaviest)

    examined = [examine(output) for output in labelled]
    maxima = torch.stack([each.test.maxima for each in examined])
    (first, second), holder = pad(maxima, (0, 0, 0, 1)).topk(2, 0)
    audits = {
        output_names[output]: each.judge(
            task, partial(rows_of, output), names, [], second.where(holder[0] == place, first)
        )
        for place, (output, each) in enumerate(zip(labelled, examined, strict=True))
    }
    return _combined(audits, output_names)


def _combined(audits: dict[str, Audit], output_names: list[str]) -> AuditByOutput:
    worst = sorted(audits, key=lambda name: _concern(audits[name]), reverse=True)
    each, like = list(audits.values()), audits[worst[0]]
    verdict, rows_needed = like.verdict, None
    if verdict == "undecided":
        # A few outputs that are too rare to judge are like a few small groups, and decide nothing.
        rows_needed = sorted(audit.rows_needed or 0 for audit in each)[(len(each) - 1) // 2] or None
        verdict = "undecided" if rows_needed else "leave"
    in_order = [audits.get(name) for name in output_names]

    def stacked(part: str | None, keys: Sequence[str]) -> dict[str, Any]:
        owners = [getattr(audit, part) if part and audit else audit for audit in in_order]
        return {key: _stacked([x and getattr(x, key) for x in owners]) for key in keys}

    findings = [field.name for field in fields(Findings)]
    return AuditByOutput(
        **{
            **vars(like),
            **stacked(None, findings),
            "overall": Findings(**stacked("overall", findings)),
            "reliability": Reliability(**stacked("reliability", Reliability._fields)),
            "verdict": verdict,
            "culprits": [c._replace(output=name) for name in worst for c in audits[name].culprits],
            "rows_needed": rows_needed,
            "tolerance": max(audit.tolerance for audit in each),
            **{
                key: any(getattr(audit, key) for audit in each)
                for key in ("soft_labels", "weighted", "rare", "backwards")
            },
        },
        output_names=output_names,
        outputs=audits,
        worst=worst,
    )


def _concern(audit: Audit) -> tuple[int, float]:
    """The verdict's gravity; then the error in tolerances, which puts it on the output's scale."""
    errors, flagged = (
        [*getattr(audit, key).tolist(), getattr(audit.overall, key).item()]
        for key in ("error", "flagged")
    )
    faults = [culprit.error for culprit in audit.culprits]
    faults = faults or [error for error, is_off in zip(errors, flagged, strict=True) if is_off]
    return _GRAVITY.index(audit.verdict), max(faults or errors[-1:]) / (audit.tolerance or 1)


def _stacked(values: list[Any]) -> Tensor:
    like = next(each for each in values if each is not None)
    blank = torch.full_like(like, math.nan if like.is_floating_point() else 0)
    return torch.stack([blank if each is None else each for each in values])
