"""Audits as tables of plain text."""

import textwrap

from torchmc._audit.lines import (
    Line,
    cells,
    columns_of,
    decimals_of,
    hidden,
    lines_of,
    worst_groups,
)
from torchmc._audit.results import Judged
from torchmc._audit.summary import summary

_MOST_COMPARED = 20


def _wrapped(audit: Judged) -> str:
    return textwrap.fill(summary(audit), 100, break_on_hyphens=False)


def _name(group: Line) -> str:
    return group.name if group.name.isprintable() else repr(group.name)


def _aligned(table: list[list[str]]) -> list[str]:
    """Lines with a name on the left, figures in columns, and a remark at the end."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), remark]).rstrip()
        for name, *figures, remark in table
    ]


def report(audit: Judged) -> str:
    """A table of the groups, or of the worst pairs of output and group; then the summary."""
    columns, decimals, found = columns_of(audit), decimals_of(audit), lines_of(audit)
    if audit.task.output:
        found = [found[index] for index in (*worst_groups([audit], _MOST_COMPARED), -1)]
    table = [[_heading(audit), *columns.values(), ""]]
    for row in found:
        remark = "off" if row.flagged else "off if recalibrated" * bool(row.concern)
        table.append([_name(row), *cells(row, columns, decimals), remark])
    return "\n".join([*_aligned(table), *_rest(audit, len(found) - 1), "", _wrapped(audit)])


def _heading(audit: Judged) -> str:
    return f"{audit.task.output}: group" if audit.task.output else "group"


def _rest(audit: Judged, shown: int) -> list[str]:
    return [f"({note})"] if (note := hidden(audit, shown)) else []


def comparison(before: Judged, after: Judged) -> str:
    """The worst groups and everyone, in two audits of the same rows; then both verdicts."""
    headings = ["mean before", "after", "observed", "smECE before", "after", "noise floor"]
    table, shown = (
        [[_heading(before), "rows", *headings, ""]],
        worst_groups([before, after], _MOST_COMPARED),
    )
    pairs, decimals = list(zip(lines_of(before), lines_of(after), strict=True)), decimals_of(after)
    remarks = {(1, 0): "was off", (1, 1): "still off", (0, 1): "now off"}
    for old, new in (pairs[index] for index in [*shown, -1]):
        rows, mean, observed, smece = cells(
            old, ["rows", "mean_score", "observed_rate", "smece"], decimals
        )
        new_mean, *errors = cells(new, ["mean_score", "smece", "noise_floor"], decimals)
        remark = remarks.get((old.flagged, new.flagged), "")
        table.append([_name(old), rows, mean, new_mean, observed, smece, *errors, remark])
    lines = _aligned(table) + _rest(before, len(shown))
    lines.append("The noise floor is the smECE that a calibrated model would show on these rows.")
    for when, audit in (("before", before), ("after", after)):
        lines += ["", f"Verdict {when}: {audit.verdict}", _wrapped(audit)]
    return "\n".join(lines)
