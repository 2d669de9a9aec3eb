"""A comparison's figures as the page's tables."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchmc._audit.changes import Records, label, sure_change, worst_records
from torchmc._audit.lines import rounded

_MOST_PAIRS = 200  # of an output and a group
_QUALITY = {
    **{"events": "Happened", "expected": "Expected", "ratio": "Happened / expected"},
    **{"slope": "Slope", "intercept": "Intercept"},
    **{"log_loss": "Log loss", "brier": "Brier score", "auc": "AUC"},
}
_DECISIONS = {"selected": "Selected", "fnr": "True cases missed", "fpr": "Others wrongly selected"}
_BETTER_IF = {"log_loss": -1, "brier": -1, "fpr": -1, "fnr": -1, "auc": 1}
_QUALITY_NOTE = (
    "Right probabilities have a ratio of 1, a slope of 1 and an intercept of 0. A ratio over 1 "
    "means that the scores are too low, and a slope under 1 that they are too extreme. Log loss "
    "and Brier score are better if lower. AUC is how often a true case is ranked over another."
)
_DECISIONS_NOTE = (
    "Right probabilities do not make these equal across groups: where the outcome is less common, "
    "fewer reach the threshold, and more true cases are missed."
)


class Cell(NamedTuple):
    value: str
    interval: str = ""
    mark: str = ""  # how it differs from the first model's


def validation_tables(
    figures: Mapping[str, Records], threshold: float | None, decimals: int
) -> list[dict[str, Any]]:
    first = next(iter(figures.values()))
    order = worst_records(figures)[: _MOST_PAIRS if "output" in first[0] else None]

    def table(title: str, note: str, columns: dict[str, str]) -> dict[str, Any]:
        groups = [
            {
                "name": label(first[index]),
                "rows": f"{first[index]['count']:,}",
                "lines": [
                    (name, [_cell(own[index], column, decimals) for column in columns])
                    for name, own in figures.items()
                ],
            }
            for index in order
            if first[index]["count"]
        ]
        return {"title": title, "note": note, "headings": columns.values(), "groups": groups}

    quality = table("How good the probabilities are", _QUALITY_NOTE, _QUALITY)
    if threshold is None:
        return [quality]
    return [
        table(f"Decisions at the threshold {threshold:g}", _DECISIONS_NOTE, _DECISIONS),
        quality,
    ]


def _cell(record: dict[str, Any], column: str, decimals: int) -> Cell:
    def spelled(value: float) -> str:
        if column in _DECISIONS:
            return f"{rounded(100 * value, 1, digits=1)}%"
        digits = {"log_loss": decimals, "brier": decimals, "auc": 3}.get(column, 2)
        return f"{value:z.{digits}f}"

    if math.isnan(value := record[column]):
        return Cell("-")
    if column in ("events", "expected"):
        return Cell(f"{value:,.0f}" if abs(value - round(value)) < 1e-6 else rounded(value, 0))
    ends = record[f"{column}_low"], record[f"{column}_high"]
    interval = " to ".join(map(spelled, ends)) if all(map(math.isfinite, ends)) else ""
    gain = (change := sure_change(record, column)) * _BETTER_IF.get(column, 0)
    return Cell(
        spelled(value),
        interval,
        "better" if gain > 0 else "worse" if gain else "other" * bool(change),
    )
