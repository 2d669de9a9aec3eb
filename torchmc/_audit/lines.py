"""An audit as plain rows, which the plots, the page and the TensorBoard table all show."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchmc._audit.results import Judged


class Line(NamedTuple):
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
    detectable: float
    events: float
    expected: float
    error: float
    recalibrated_score: float


def lines_of(audit: Judged) -> list[Line]:
    """Those of the groups, of the predicted classes and, last, of the whole population."""
    return [
        Line(record["group"], record["count"], *(record[name] for name in Line._fields[2:]))
        for record in audit.records()
    ]


def rounded(value: float, decimals: int, digits: int = 2) -> str:
    """With at least these decimals, and more where it takes them to show that many digits.

    >>> rounded(1234.56, 0), rounded(0.000123, 1), rounded(0, 1)
    ('1,235', '0.00012', '0.0')
    """
    if 0 < abs(value) < math.inf:
        decimals = min(max(decimals, digits - 1 - math.floor(math.log10(abs(value) * 1.001))), 9)
    return f"{value:,.{decimals}f}"


def columns_of(audit: Judged) -> dict[str, str]:
    """The fields of a line that a table shows, and their headings."""
    columns = {"rows": "rows", "mean_score": "mean score", "observed_rate": "observed"}
    if audit.rare and audit.overall.observed_rate < 0.5:
        columns |= {"expected": "expected", "events": "events"}
    columns |= {"error": "error"} if audit.rare else {"ece": "ECE"}
    columns |= {"smece": "smECE", "noise_floor": "noise floor", "p_value": "p-value"}
    if audit.culprits:
        columns["recalibrated_score"] = "mean if recalibrated"
    return columns


def decimals_of(audit: Judged) -> int:
    """Enough to show two digits of the tolerance, and of each group's rarer outcome."""
    pairs = ((group.mean_score, group.observed_rate) for group in lines_of(audit) if group.rows)
    rates = [min(max(pair), 1 - min(pair)) for pair in pairs]
    rates.append(rates[-1] / 10 if audit.rare else 1)
    return min(len(rounded(min(rate for rate in [*rates, 1] if rate > 1e-12), 3)) - 2, 8)


def cells(group: Line, fields: Iterable[str], decimals: int) -> list[str]:
    def text(field: str) -> str:
        if math.isnan(value := getattr(group, field)):
            return "-"
        if field in ("rows", "events", "expected"):
            return f"{value:,.0f}" if abs(value - round(value)) < 1e-6 else rounded(value, 0)
        if field == "p_value":
            return f"{value:.3f}" if value > 0.0005 else "<0.001"
        return f"{value:.{decimals}f}"

    return [text(field) for field in fields]


def worst_groups(audits: Sequence[Judged], limit: int | None = None) -> list[int]:
    """Indices of the groups that have rows, worst first in any of the audits.

    Those that a verdict names lead, then the flagged ones, each by their error beyond noise.
    """
    concerns: dict[int, list[tuple[int, bool, float]]] = {}
    for audit in audits:
        named = {culprit.name: 1 + culprit.named for culprit in audit.culprits}
        for index, group in enumerate(lines_of(audit)[:-1]):
            if group.rows:
                concern = (
                    named.get(group.name, 0),
                    group.flagged,
                    group.smece - group.noise_ceiling,
                )
                concerns.setdefault(index, []).append(concern)
    return sorted(concerns, key=lambda index: max(concerns[index]), reverse=True)[:limit]


def sparse_density(audit: Judged) -> float:
    """Where the scores' density is lower, a curve rests on next to none of the rarer outcome."""
    rate = audit.overall.observed_rate.item()
    return 0.02 * min(1, 10 * rate, 10 * (1 - rate))
