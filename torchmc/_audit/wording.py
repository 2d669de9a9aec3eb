"""An audit in words that someone who is no statistician can act on."""

import math
import textwrap
from typing import TYPE_CHECKING, NamedTuple

from torchmc._audit.findings import Finding, findings, worst_groups

if TYPE_CHECKING:
    from torchmc._audit.auditing import Audit

_MOST_NAMED = 5
_MOST_COMPARED = 20


class Culprit(NamedTuple):
    """A group's smECE, and its mean score minus outcome, after a global recalibration."""

    name: str
    smece: float
    bias: float


def _points(error: float) -> str:
    return f"{100 * abs(error):.1f} percentage points"


def _fault(culprit: Culprit) -> str:
    if abs(culprit.bias) < culprit.smece / 2:
        how = f"too high at some scores and too low at others, by {_points(culprit.smece)}"
    else:
        how = f"too {'high' if culprit.bias > 0 else 'low'} by {_points(culprit.bias)}"
    return f'"{culprit.name}" ({how})'


def _multicalibrate(audit: "Audit") -> str:
    faults = [_fault(culprit) for culprit in audit.culprits[:_MOST_NAMED]]
    if len(audit.culprits) > _MOST_NAMED:
        faults.append(f"and {len(audit.culprits) - _MOST_NAMED} more")
    return (
        "Multicalibrate: even after one correction for everyone, the probabilities are wrong for "
        f"{', '.join(faults)}. Fit GroupSplines with these groups on held-out rows."
    )


def _recalibrate(audit: "Audit") -> str:
    where, error = "overall", audit.overall.smece.item()
    if not audit.overall.flagged:
        worst = int(audit.smece.where(audit.flagged, 0).argmax())
        where, error = f'for "{audit.names[worst]}"', audit.smece[worst].item()
    return (
        f"Recalibrate: the probabilities are off by {_points(error)} {where}, but no group stands "
        "out once one correction is made for everyone. Fit GroupSplines, or a global head such as "
        "IsotonicRegression, on held-out rows."
    )


def _leave(audit: "Audit") -> str:
    unseen = f"{_points(audit.overall.detectable.item())} overall"
    if audit.count.any():
        weakest = int(audit.detectable.nan_to_num(-1).argmax())
        unseen += (
            f', or {_points(audit.detectable[weakest].item())} for "{audit.names[weakest]}" '
            f"({audit.count[weakest].item():,} rows),"
        )
    return (
        "Leave the model as it is: no error is both beyond sampling noise and clearly larger than "
        f"{_points(audit.tolerance)}. With these rows, an error of up to {unseen} could have gone "
        "unseen."
    )


def summary(audit: "Audit") -> str:
    advise = {"leave": _leave, "recalibrate": _recalibrate, "multicalibrate": _multicalibrate}
    sentences = [advise[audit.verdict](audit)]
    if empty := int((audit.count == 0).sum()):
        sentences.append(f"Nothing is known of the groups without rows ({empty}).")
    if audit.soft_labels:
        sentences.append(
            "Soft labels get no p-value; the verdict and the noise floor assume the noise of 0/1 "
            "labels, which is larger."
        )
    if audit.top_label:
        sentences.append("All figures are for top-label confidence: is the predicted class right?")
    return " ".join(sentences)


def _wrapped(audit: "Audit") -> str:
    return textwrap.fill(summary(audit), 100, break_on_hyphens=False)


def _cells(group: Finding, *figures: float) -> list[str]:
    name = group.name if group.name.isprintable() else repr(group.name)
    return [name, f"{group.rows:,}", *("-" if math.isnan(x) else f"{x:.3f}" for x in figures)]


def _aligned(table: list[list[str]]) -> list[str]:
    """Lines with a name on the left, figures in columns, and a remark at the end."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), remark]).rstrip()
        for name, *cells, remark in table
    ]


def report(audit: "Audit") -> str:
    """A table of the groups, then the summary."""
    headings = ["mean score", "observed", "ECE", "smECE", "noise floor", "p-value"]
    table, culprits = [["group", "rows", *headings, ""]], {c.name for c in audit.culprits}
    for row in findings(audit):
        figures = (
            row.mean_score,
            row.observed_rate,
            row.ece,
            row.smece,
            row.noise_floor,
            row.p_value,
        )
        remark = "off" if row.flagged else "off once recalibrated" * (row.name in culprits)
        table.append([*_cells(row, *figures), remark])
    return "\n".join([*_aligned(table), "", _wrapped(audit)])


def comparison(before: "Audit", after: "Audit") -> str:
    """The worst groups and everyone, in two audits of the same rows; then both verdicts."""
    headings = ["mean before", "after", "observed", "smECE before", "after", "noise floor"]
    table, shown = [["group", "rows", *headings, ""]], worst_groups([before, after], _MOST_COMPARED)
    pairs = list(zip(findings(before), findings(after), strict=True))
    for old, new in (pairs[index] for index in [*shown, -1]):
        means = old.mean_score, new.mean_score, old.observed_rate
        remark = {(1, 0): "was off", (1, 1): "still off", (0, 1): "now off"}
        cells = _cells(old, *means, old.smece, new.smece, new.noise_floor)
        table.append([*cells, remark.get((old.flagged, new.flagged), "")])
    lines = _aligned(table)
    if hidden := len(before.names) - len(shown):
        lines.append(f"({hidden:,} more groups have smaller errors or no rows.)")
    lines.append("The noise floor is the smECE that a calibrated model would show on these rows.")
    for when, audit in (("before", before), ("after", after)):
        lines += ["", f"Verdict {when}: {audit.verdict}", _wrapped(audit)]
    return "\n".join(lines)
