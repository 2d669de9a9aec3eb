"""Fit a head, or select one of several, and score rows with it."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchmc._audit.auditing import Audit, audit
from torchmc._inputs.arguments import with_everyone
from torchmc._integrations.lightning.table import Table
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
        head, selection = candidates[0].fit(*rows[:3], weight=rows.weight), None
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
    rows: Table, head: Head | None, group_names: Sequence[str], top: bool
) -> dict[str, Audit]:
    """Audit the raw model and, if there is a head, the calibrated one."""
    heads: dict[str, Head | None] = {"raw": None}
    if head is not None:
        heads["calibrated"] = head
    top = top or rows.many_classes
    audits = {}
    for kind, applied in heads.items():
        probs, target, groups, weight = rows.scored(top, applied)
        audits[kind] = audit(
            probs, target, groups, group_names=list(group_names), weight=weight, top_label=top
        )
    return audits
