"""Fit a head, or select one of several, and score rows with it."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchmc._audit.auditing import audit
from torchmc._audit.results import Audit
from torchmc._inputs.arguments import with_everyone
from torchmc._inputs.slips import check_logits
from torchmc._integrations.lightning.table import Table
from torchmc._workflow.judging import audit_head
from torchmc._workflow.sweeping import sweep
from torchmc.functional import ece, smooth_ece
from torchmc.heads import GroupSplines, Head, TopLabel


class Fit(NamedTuple):
    """A fitted head, its errors on its own rows by kind and metric, and the selection table."""

    head: Head
    rows: int
    errors: dict[str, dict[str, Tensor]]
    selection: Any


def fit(heads: Sequence[Head], rows: Table, validation: Table | None) -> Fit:
    """Fit copies of ``heads`` (none: the default) and keep the best on ``validation``."""
    default = TopLabel(GroupSplines()) if rows.many_classes else GroupSplines()
    candidates = [copy.deepcopy(head) for head in heads or [default]]
    if len(candidates) == 1:
        head, selection = candidates[0].fit(*rows[:3], **rows.keywords()), None
    else:
        assert validation is not None
        swept = sweep(candidates, rows, validation.to(rows.logits.device))
        head, selection = swept.best, swept.to_frame()
    errors = {}
    for kind, applied in (("raw", None), ("calibrated", head)):
        probs, target, groups, weight = rows.scored(head.multiclass, applied)
        groups = with_everyone(groups)
        errors[kind] = {
            "smece": smooth_ece(probs, target, groups, weight=weight),
            "ece": ece(probs, target, groups, weight=weight),
        }
    return Fit(head.cpu(), len(rows.target), errors, selection)


def audit_rows(
    rows: Table, head: Head | None, top: bool, settings: dict[str, Any]
) -> dict[str, Audit]:
    """Audit the raw model and, if there is a head, the calibrated one."""
    top = top or rows.many_classes
    raw, target, groups, weight = rows.scored(top)
    check_logits(rows.logits, target, weight)
    options = {**settings, **rows.keywords(), "predicted": rows.logits.argmax(1) if top else None}
    if head is None:
        return {"raw": audit(raw, target, groups, **options)}
    probs = head.confidence(rows.logits, groups)
    before, after = audit_head(head, raw, probs, target, groups, **options)
    return {"raw": before, "calibrated": after}
