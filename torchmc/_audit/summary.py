"""An audit in words that someone who is no statistician can act on."""

import torch

from torchmc._audit.lines import Line, lines_of, rounded
from torchmc._audit.results import Culprit, Judged, JudgedByOutput
from torchmc._inputs.slips import BACKWARDS

_MOST_LISTED = 3


def summary(audit: Judged, plain: bool = False) -> str:
    """``plain`` is for someone who reads a report, and so names no class or argument."""
    advise = {
        "leave": _leave,
        "undecided": _undecided,
        "recalibrate": _recalibrate,
        "multicalibrate": _multicalibrate,
    }
    if isinstance(audit, JudgedByOutput):
        sentences = _of_many(audit, plain)
    else:
        sentences = [advise[audit.verdict](audit, lines_of(audit), plain)]
        if audit.backwards:
            whose = "The scores" if audit.gain is None else "The scores that the head is given"
            problem = BACKWARDS.partition(";")[0] if plain else BACKWARDS
            sentences.insert(0, problem.replace("the scores", whose, 1) + ".")
    if empty := int((torch.atleast_2d(audit.count) == 0).all(0).sum()):
        sentences.append(f"Nothing is known of the groups without rows ({empty}).")
    if audit.searched:
        sentences.append(
            f"The groups were found on {audit.searched:,} other rows, and only one that is marked "
            "as off is a finding."
        )
    if audit.sampled < 1:
        share = rounded(100 * audit.sampled, 0)
        sentences.append(f"The rows are a random sample of about {share}% of the positions.")
    text = " ".join([*sentences, audit.task.note]).rstrip()
    start = f"{audit.verdict.capitalize()}: "  # which a report's heading says in other words
    if plain and text.startswith(start):
        return text[len(start)].upper() + text[len(start) + 1 :]
    return text


def _of_many(audit: JudgedByOutput, plain: bool) -> list[str]:
    task, outputs = audit.task, audit.outputs
    alike = [name for name in audit.worst if outputs[name].verdict == audit.verdict]
    one, of_all = outputs[alike[0]], f"of the {len(outputs):,} {task.outputs}"
    found, share = lines_of(one), f"{len(alike):,} {of_all}"
    if audit.verdict == "leave":
        sentences = [
            f"Leave the model as it is: for no {task.output} is an error, in any group, both "
            "beyond sampling noise and clearly larger than its tolerance.",
            f'The largest is for "{alike[0]}".',
            _unseen(one, found),
        ]
    elif audit.verdict == "undecided":
        sentences = [
            f"Undecided: for {share}, the rows are too few to judge by. About "
            f"{audit.rows_needed:,} rows like these would do for half."
        ]
    else:
        how = "in some group" if one.culprits else "in ways that a correction for everyone mends"
        milder = sum(each.verdict == "recalibrate" for each in outputs.values())
        how += f", and {milder:,} more for everyone" * bool(one.culprits and milder)
        sentences = [
            f"{audit.verdict.capitalize()}: {share} {'are' if alike[1:] else 'is'} off {how}.",
            f'The worst is "{alike[0]}": {_what_is_off(one, found)}',
            f"Next: {_listed(alike[1:])}." * (len(alike) > 1),
            _advice(audit, task.default_head, plain),
        ]
    unsure = [name for name, each in outputs.items() if each.verdict == "undecided"]
    for names, remark in (
        ([name for name, each in outputs.items() if each.backwards], "The scores run backwards"),
        (unsure if audit.verdict != "undecided" else [], "There are too few rows to judge by"),
        ([name for name in audit.output_names if name not in outputs], "No label is known"),
    ):
        sentences.append(f"{remark} for {_listed(names)}." * bool(names))
    return [sentence for sentence in sentences if sentence]


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
    return ", ".join(f'"{name}"' for name in names[:_MOST_LISTED]) + more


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
    elif not group.direction:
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


def _what_is_off(audit: Judged, found: list[Line]) -> str:
    text = _for_everyone(audit, found)
    if named := [culprit for culprit in audit.culprits if culprit.named]:
        by_name = {group.name: group for group in found[:-1]}
        faults = ". So does ".join(_culprit(audit, by_name[each.name], each) for each in named)
        return f"{text} What stands out is {faults}."
    if found[-1].flagged:
        return text
    worst = max((group for group in found if group.flagged), key=lambda group: group.error)
    return f'{text} For "{worst.name}" they are {_fault(audit, worst)}.'


def _multicalibrate(audit: Judged, found: list[Line], plain: bool) -> str:
    named = [culprit for culprit in audit.culprits if culprit.named]
    text = f"Multicalibrate: {_what_is_off(audit, found)}"
    if others := len(audit.culprits) - len(named):
        text += f" The table marks {others:,} more, which may only overlap with these."
    of_classes = any(culprit.name in audit.class_names for culprit in named)
    head = f"{'GroupSoftmax' if of_classes else audit.task.default_head} with these groups"
    advice = _advice(
        audit, "FeatureCorrection with these features" if audit.searched else head, plain
    )
    if audit.gain is not None and of_classes and not plain:
        advice += " GroupSoftmax is the head that mends classes."
    return f"{text} {advice}"


def _recalibrate(audit: Judged, found: list[Line], plain: bool) -> str:
    text = f"Recalibrate: {_what_is_off(audit, found)}"
    if audit.backwards:
        return text
    if len(found) > 1:
        text += " No group stands out once one correction is made for everyone."
    return f"{text} {_advice(audit, 'GroupSplines, or a global head such as PlattScaling,', plain)}"


def _advice(audit: Judged, head: str, plain: bool) -> str:
    if audit.gain is None:
        return (
            "A correction should be fitted on other rows."
            if plain
            else f"Fit {head} on held-out rows."
        )
    before, after = (rounded(loss, 4, digits=4) for loss in audit.gain[:2])
    text = f"This is after the {'correction' if plain else 'head'}, which "
    if audit.gain.log_loss_after < audit.gain.log_loss_before:
        text += f"lowered the log loss from {before} to {after}."
    else:
        text += f"left the log loss at {after}, from {before}."
    if audit.verdict == "multicalibrate" and not audit.gain.reads_groups:
        return f"{text} It ignores groups" + (
            "." if plain else f"; {audit.task.default_head} reads them."
        )
    return f"{text} More calibration rows, like these, would help it mend the rest."


def _unseen(audit: Judged, found: list[Line]) -> str:
    unseen = f"{_points(found[-1].detectable)} overall"
    if groups := [group for group in found[:-1] if group.rows]:
        weakest = max(groups, key=lambda group: group.detectable)
        unseen += (
            f', or {_points(weakest.detectable)} for "{weakest.name}" ({weakest.rows:,} rows),'
        )
    return f"With these rows, an error of up to {unseen} could have gone unseen."


def _leave(audit: Judged, found: list[Line], plain: bool) -> str:
    return (
        "Leave the model as it is: no error is both beyond sampling noise and clearly larger than "
        f"{_points(audit.tolerance)}{_counts(audit, found[-1])}. {_unseen(audit, found)}"
    )


def _undecided(audit: Judged, found: list[Line], plain: bool) -> str:
    everyone = found[-1]
    text = (
        f"Undecided: {everyone.rows:,} rows are too few to judge by{_counts(audit, everyone)}. An "
        f"error of up to {_points(everyone.detectable)} over all of them could have gone unseen. "
        f"About {audit.rows_needed:,} rows like these would do."
    )
    if audit.weighted and not plain:
        text += (
            " If a weight is the number of observations that its row stands for, pass it as count "
            "(--count) instead."
        )
    return text
