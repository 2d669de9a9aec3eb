"""An audit in words that someone who is no statistician can act on."""

from torchmc._audit.lines import Line, lines_of, rounded
from torchmc._audit.results import Culprit, Judged
from torchmc._inputs.slips import BACKWARDS


def summary(audit: Judged) -> str:
    advise = {
        "leave": _leave,
        "undecided": _undecided,
        "recalibrate": _recalibrate,
        "multicalibrate": _multicalibrate,
    }
    sentences = [advise[audit.verdict](audit, lines_of(audit))]
    if audit.backwards:
        whose = "The scores" if audit.gain is None else "The scores that the head is given"
        sentences.insert(0, BACKWARDS.replace("the scores", whose, 1) + ".")
    if empty := int((audit.count == 0).sum()):
        sentences.append(f"Nothing is known of the groups without rows ({empty}).")
    return " ".join([*sentences, audit.task.note]).rstrip()


def _points(error: float) -> str:
    return f"{rounded(100 * abs(error), 1)} percentage points"


def _counts(audit: Judged, group: Line) -> str:
    """For a rare outcome, how often it happened against how often it should have."""
    if not audit.rare:
        return ""
    noun, seen, due = "events", group.events, group.expected
    if audit.overall.observed_rate > 0.5:
        total = (seen + due) / max(group.observed_rate + group.mean_score, 1e-300)
        noun, seen, due = audit.task.failures, total - seen, total - due
    shown = f"{seen:,.0f}" if abs(seen - round(seen)) < 1e-6 else rounded(seen, 0)
    return f", with {shown} {noun} against {rounded(due, 0)} expected"


def _fault(audit: Judged, group: Line) -> str:
    bias = group.mean_score - group.observed_rate
    if not group.flagged:
        how = "not clearly off"
    elif abs(bias) < group.error / 2:
        how = f"too high at some scores and too low at others, by {_points(group.error)}"
    else:
        how = f"too {'high' if bias > 0 else 'low'} by {_points(bias)}"
    return how + _counts(audit, group)


def _for_everyone(audit: Judged, found: list[Line]) -> str:
    return f"for everyone together, the probabilities are {_fault(audit, found[-1])}."


def _culprit(audit: Judged, group: Line, culprit: Culprit) -> str:
    turns = group.flagged and culprit.bias * (group.mean_score - group.observed_rate) < 0
    way = " the other way" if turns and abs(culprit.bias) > culprit.error / 2 else ""
    return (
        f'"{group.name}" ({_fault(audit, group)}; one correction for everyone would leave it off '
        f"by {_points(culprit.error)}{way})"
    )


def _multicalibrate(audit: Judged, found: list[Line]) -> str:
    by_name = {group.name: group for group in found[:-1]}
    named = [culprit for culprit in audit.culprits if culprit.named]
    faults = ". So does ".join(_culprit(audit, by_name[culprit.name], culprit) for culprit in named)
    text = f"Multicalibrate: {_for_everyone(audit, found)} What stands out is {faults}."
    if others := len(audit.culprits) - len(named):
        text += f" The table marks {others:,} more, which may only overlap with these."
    of_classes = any(culprit.name in audit.class_names for culprit in named)
    head = "GroupSoftmax" if of_classes else "GroupSplines"
    advice = f"Fit {head} with these groups on held-out rows."
    if audit.gain is not None:
        advice = _after_head(audit) + " GroupSoftmax is the head that mends classes." * of_classes
    return f"{text} {advice}"


def _recalibrate(audit: Judged, found: list[Line]) -> str:
    text = f"Recalibrate: {_for_everyone(audit, found)}"
    if not found[-1].flagged:
        worst = max((group for group in found if group.flagged), key=lambda group: group.error)
        text += f' For "{worst.name}" they are {_fault(audit, worst)}.'
    if audit.backwards:
        return text
    if len(found) > 1:
        text += " No group stands out once one correction is made for everyone."
    if audit.gain is not None:
        return f"{text} {_after_head(audit)}"
    return f"{text} Fit GroupSplines, or a global head such as PlattScaling, on held-out rows."


def _after_head(audit: Judged) -> str:
    assert audit.gain is not None
    before, after = (rounded(loss, 4, digits=4) for loss in audit.gain[:2])
    if audit.gain.log_loss_after < audit.gain.log_loss_before:
        text = f"This is after the head, which lowered the log loss from {before} to {after}."
    else:
        text = f"This is after the head, which left the log loss at {after}, from {before}."
    if audit.verdict == "multicalibrate" and not audit.gain.reads_groups:
        return f"{text} It ignores groups; GroupSplines reads them."
    return f"{text} More calibration rows, like these, would help it mend the rest."


def _unseen(audit: Judged, found: list[Line]) -> str:
    unseen = f"{_points(found[-1].detectable)} overall"
    if groups := [group for group in found[:-1] if group.rows]:
        weakest = max(groups, key=lambda group: group.detectable)
        unseen += (
            f', or {_points(weakest.detectable)} for "{weakest.name}" ({weakest.rows:,} rows),'
        )
    return f"With these rows, an error of up to {unseen} could have gone unseen."


def _leave(audit: Judged, found: list[Line]) -> str:
    return (
        "Leave the model as it is: no error is both beyond sampling noise and clearly larger than "
        f"{_points(audit.tolerance)}{_counts(audit, found[-1])}. {_unseen(audit, found)}"
    )


def _undecided(audit: Judged, found: list[Line]) -> str:
    everyone = found[-1]
    text = (
        f"Undecided: {everyone.rows:,} rows are too few to judge by{_counts(audit, everyone)}. An "
        f"error of up to {_points(everyone.detectable)} over all of them could have gone unseen. "
        f"About {audit.rows_needed:,} rows like these would do."
    )
    if audit.weighted:
        text += (
            " If a weight is the number of observations that its row stands for, pass it as count "
            "(--count) instead."
        )
    return text
