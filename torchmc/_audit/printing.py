"""Audits as tables of plain text."""

import textwrap
from collections.abc import Mapping
from html import escape

from torchmc._audit.changes import Records, label, worst_records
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

_MOST_COMPARED, MOST_IN_A_NOTEBOOK = 20, 40
_FIGURES = {
    **{"ratio": "events/expected", "slope": "slope", "log_loss": "log loss", "auc": "AUC"},
    **{"selected": "selected", "fpr": "FPR", "fnr": "FNR"},
}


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


def audit_table(audit: Judged, most: int | None) -> list[list[str]]:
    """Of every group in order or, if there are more than ``most``, of the worst."""
    columns, decimals, found = columns_of(audit), decimals_of(audit), lines_of(audit)
    if audit.task.output or (most and len(found) > most + 1):
        found = [found[index] for index in (*worst_groups([audit], _MOST_COMPARED), -1)]
    table = [[_heading(audit), *columns.values(), ""]]
    for row in found:
        remark = "off" if row.flagged else "off if recalibrated" * bool(row.concern)
        table.append([_name(row), *cells(row, columns, decimals), remark])
    return table


def report(audit: Judged) -> str:
    """A table of the groups, or of the worst pairs of output and group; then the summary."""
    table = audit_table(audit, None)
    return "\n".join([*_aligned(table), *_rest(audit, len(table) - 2), "", _wrapped(audit)])


def figures_table(audits: Mapping[str, Judged], figures: Mapping[str, Records]) -> list[list[str]]:
    """The groups that are worst under any model, and everyone, with a line for each model."""
    first = next(iter(figures.values()))
    shown = [name for name in _FIGURES if name in first[0]]
    table = [
        [_heading(next(iter(audits.values()))), "model", "rows", *map(_FIGURES.get, shown), ""]
    ]
    for index in worst_records(figures)[: _MOST_COMPARED + 1]:
        for place, (model, own) in enumerate(figures.items()):
            record, name = own[index], label(own[index])
            numbers = ("-" if record[x] != record[x] else f"{record[x]:.3f}" for x in shown)
            name = "" if place else name if name.isprintable() else repr(name)
            table.append([name, model, f"{record['count']:,}", *numbers, "off" * record["flagged"]])
    return table  # type: ignore[return-value]


def side_by_side(audits: Mapping[str, Judged], figures: Mapping[str, Records], text: str) -> str:
    table = figures_table(audits, figures)
    left = len(next(iter(figures.values()))) - (len(table) - 1) // len(figures)
    rest = [f"({left:,} more have smaller errors.)"] * (left > 0)
    return "\n".join(
        [*_aligned(table), *rest, "", textwrap.fill(text, 100, break_on_hyphens=False)]
    )


def as_html(table: list[list[str]], text: str) -> str:
    """For a notebook, which gives it its own style."""

    def row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row("td", cells) for cells in table[1:])
    whole = f"<table><thead>{row('th', table[0])}</thead><tbody>{body}</tbody></table>"
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(text)}</p>{whole}</div>'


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
