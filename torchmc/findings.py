"""An audit as plain rows, which the plots, the page and the TensorBoard table all show."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torchmc.auditing import Audit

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

    @property
    def concern(self) -> tuple[bool, float]:
        """Sorts flagged groups last and, among equals, by the error that noise can't explain."""
        noise = 0.0 if math.isnan(self.noise_ceiling) else self.noise_ceiling
        return self.flagged, -math.inf if math.isnan(self.smece) else self.smece - noise


def findings(audit: "Audit") -> list[Finding]:
    """G + 1 findings, with the whole population last."""
    return [
        Finding(name, record["count"], *(record[field] for field in Finding._fields[2:]))
        for name, record in zip([*audit.names, EVERYONE], audit.records(), strict=True)
    ]


def worst_groups(audits: Sequence["Audit"], limit: int | None = None) -> list[int]:
    """Indices of the groups that have rows, by their concern in any of the audits, worst first."""
    by_group = list(zip(*(findings(audit)[:-1] for audit in audits), strict=True))
    concern = {
        index: max(finding.concern for finding in group)
        for index, group in enumerate(by_group)
        if not all(math.isnan(finding.smece) for finding in group)
    }
    return sorted(concern, key=concern.__getitem__, reverse=True)[:limit]


def axis_labels(audit: "Audit") -> tuple[str, str]:
    """What a reliability diagram has across and up."""
    if audit.top_label:
        return "Top-label confidence", "Accuracy"
    return "Predicted probability", "Observed rate"
