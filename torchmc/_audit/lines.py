"""An audit as plain rows, which the plots, the page and the TensorBoard table all show."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torchmc._audit.results import EVERYONE, Judged, JudgedByOutput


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
    concern: int  # 1 for a culprit, and 2 for one that the summary may name
    tolerance: float

    @property
    def direction(self) -> int:
        """1 if the scores are mostly too high, -1 if too low, and 0 if about as much of each."""
        bias = self.mean_score - self.observed_rate
        return 0 if not abs(bias) >= self.error / 2 else 1 if bias > 0 else -1


_lines: WeakKeyDictionary[Judged, list[Line]] = WeakKeyDictionary()


def lines_of(audit: Judged) -> list[Line]:
    """Those of the groups, of the predicted classes and, last, of the whole population.

    With many outputs: those of each in turn, and last the mean over them for everyone.
    """
    if audit not in _lines:
        _lines[audit] = _of_outputs(audit) if isinstance(audit, JudgedByOutput) else _of_one(audit)
    return _lines[audit]


def _of_one(audit: Judged) -> list[Line]:
    concern = {culprit.name: 1 + culprit.named for culprit in audit.culprits}
    return [
        Line(
            *(record[key] for key in ("group", "count", *Line._fields[2:-2])),
            concern=concern.get(record["group"], 0),
            tolerance=audit.tolerance,
        )  # type: ignore[misc]
        for record in audit.records()
    ]


def _of_outputs(audit: JudgedByOutput) -> list[Line]:
    found = {output: lines_of(each) for output, each in audit.outputs.items()}
    overall = dict(
        zip(Line._fields, zip(*(x[-1] for x in found.values()), strict=True), strict=True)
    )
    mean = {key: statistics.fmean(values) for key, values in overall.items() if key != "name"}
    mean |= {"name": f"{EVERYONE}, mean over {audit.task.outputs}", "concern": 0}  # type: ignore[dict-item]
    mean |= {key: max(overall[key]) for key in ("rows", "flagged")} | {"p_value": math.nan}
    pairs = (x._replace(name=f"{output}: {x.name}") for output, own in found.items() for x in own)
    return [*pairs, Line._make(mean[key] for key in Line._fields)]


def located(audit: Judged, index: int) -> tuple[Judged, int]:
    """The audit of one outcome that a line comes from, and its index there. For the last line of
    many outputs, that is the worst one's whole population."""
    if not isinstance(audit, JudgedByOutput):
        return audit, index
    if index == -1:
        return audit.outputs[audit.worst[0]], index
    output, group = divmod(index, len(audit.names) + 1)
    return list(audit.outputs.values())[output], group


def hidden(audit: Judged, shown: int) -> str:
    """What is to be said of the lines that a table of the worst leaves out."""
    if (left := len(lines_of(audit)) - 1 - shown) <= 0:
        return ""
    return f"{left:,} more {kind_of_line(audit)} have smaller errors or no rows."


def kind_of_line(audit: Judged) -> str:
    return f"pairs of {audit.task.output} and group" if audit.task.output else "groups"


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
    if audit.rare and lines_of(audit)[-1].observed_rate < 0.5:
        columns |= {"expected": "expected", "events": "events"}
    columns |= {"error": "error"} if audit.rare else {"ece": "ECE"}
    columns |= {"smece": "smECE", "noise_floor": "noise floor", "p_value": "p-value"}
    if audit.culprits and not audit.task.output:
        columns["recalibrated_score"] = "mean if recalibrated"
    return columns


def decimals_of(audit: Judged) -> int:
    """Enough to show two digits of the tolerance, and of each group's rarer outcome."""
    pairs = ((group.mean_score, group.observed_rate) for group in lines_of(audit) if group.rows)
    rates = [min(max(pair), 1 - min(pair)) for pair in pairs]
    if audit.task.output:  # of many, one that is hardly ever seen must not set the digits for all
        rates = [statistics.median(rates)]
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
    That is counted in tolerances, which puts each of many outputs on its own scale; and an
    output's two worst pairs come before any output's others, which mostly repeat them.
    """
    concerns: dict[int, list[tuple[int, bool, float]]] = {}
    for audit in audits:
        for index, line in enumerate(lines_of(audit)[:-1]):
            if line.rows:
                unit = line.tolerance if audit.task.output and line.flagged else 0
                excess = (line.smece - line.noise_ceiling) / (unit or 1)
                concerns.setdefault(index, []).append((line.concern, line.flagged, excess))
    worst = sorted(concerns, key=lambda index: max(concerns[index]), reverse=True)
    if audits[0].task.output:
        counts = defaultdict[int, Iterator[int]](itertools.count)
        repeats = {i: next(counts[i // (len(audits[0].names) + 1)]) >= 2 for i in worst}
        worst.sort(key=lambda index: (not any(max(concerns[index])[:2]), repeats[index]))
    return worst[:limit]


def sparse_density(audit: Judged) -> float:
    """Where the scores' density is lower, a curve rests on next to none of the rarer outcome."""
    rate = audit.overall.observed_rate.item()
    return 0.02 * min(1, 10 * rate, 10 * (1 - rate))
