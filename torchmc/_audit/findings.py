"""An audit as plain rows, which the plots, the page and the TensorBoard table all show."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torchmc._audit.auditing import Audit

EVERYONE = "Everyone"
SPARSE = 0.02  # where the scores' density is lower, a curve rests on next to no rows


class Finding(NamedTuple):
    """One group of an audit, or the whole population."""

    name: str
    rows: int
    mean_score: float
    observed_rate: float
    ece: float
    smece: float
    noise_floor: float
    noise_ceiling: float
    p_value: float
    flagged: bool


def findings(audit: "Audit") -> list[Finding]:
    """G + 1 findings, with the whole population last."""
    return [
        Finding(record["group"], record["count"], *(record[name] for name in Finding._fields[2:]))
        for record in audit.records()
    ]


def worst_groups(audits: Sequence["Audit"], limit: int | None = None) -> list[int]:
    """Indices of the groups that have rows, worst first in any of the audits.

    Those that a verdict names lead, then the flagged ones, each by their error beyond noise.
    """
    concerns: dict[int, list[tuple[bool, bool, float]]] = {}
    for audit in audits:
        named = {culprit.name for culprit in audit.culprits}
        for index, group in enumerate(findings(audit)[:-1]):
            if group.rows:
                concern = (group.name in named, group.flagged, group.smece - group.noise_ceiling)
                concerns.setdefault(index, []).append(concern)
    return sorted(concerns, key=lambda index: max(concerns[index]), reverse=True)[:limit]


def axis_labels(audit: "Audit") -> tuple[str, str]:
    """What a reliability diagram has across and up."""
    if audit.top_label:
        return "Top-label confidence", "Accuracy"
    return "Predicted probability", "Observed rate"
