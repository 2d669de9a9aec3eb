"""An audit in words that someone who is no statistician can act on."""

import math
import textwrap
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torchmc.auditing import Audit

_MOST_NAMED = 5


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


def report(audit: "Audit") -> str:
    """A table of the groups, then the summary."""
    headings = {
        "mean_score": "mean score",
        "observed_rate": "observed",
        "ece": "ECE",
        "smece": "smECE",
        "noise_floor": "noise floor",
        "p_value": "p-value",
    }
    table = [["group", "rows", *headings.values(), ""]]
    culprits = {culprit.name for culprit in audit.culprits}
    for record in audit.records():
        figures = ("-" if math.isnan(record[key]) else f"{record[key]:.3f}" for key in headings)
        name = record["group"] if record["group"].isprintable() else repr(record["group"])
        mark = "off once recalibrated" if record["group"] in culprits else ""
        table.append([name, f"{record['count']:,}", *figures, "off" if record["flagged"] else mark])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), mark]).rstrip()
        for name, *cells, mark in table
    ]
    return "\n".join([*lines, "", textwrap.fill(summary(audit), 100, break_on_hyphens=False)])
