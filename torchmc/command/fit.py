"""``torchmc fit``."""

import json
from argparse import Namespace
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import Any

from torch import Tensor

from torchmc import heads
from torchmc._audit.auditing import check_settings
from torchmc._audit.findings import rounded
from torchmc._audit.printing import comparison
from torchmc._audit.results import Audit
from torchmc._workflow.judging import audit_head
from torchmc.command.grouping import assign, declare, fit_groups
from torchmc.command.holdout import read_times, split, without_shared_clusters
from torchmc.command.labelled import Labelled, read_labelled
from torchmc.command.outputs import refuse_overwriting, writing


def run(options: Namespace) -> int:
    """Fit and save a head. The held-out rows play no part in it, nor in its groups."""
    refuse_overwriting([options.output], [options.file, options.conditions, options.holdout_file])
    _check_holdout(options)
    check_settings(options.alpha, options.tolerance, options.simulations)
    head = _build_head(options.method, options.set, classes=len(options.score))
    groups = declare(options)
    table, fitted_on = read_labelled(options.file, options, groups, options.holdout_by)
    held_table, held_out = table, None
    if options.holdout_file:
        held_table, held_out = read_labelled(options.holdout_file, options, groups)
        held_out = without_shared_clusters(held_out, fitted_on)
    elif options.holdout:
        when = read_times(table, options.holdout_by) if options.holdout_by else None
        fitted_on, held_out = split(fitted_on, options.holdout, options.seed, when)
    if groups:
        fit_groups(groups, table, fitted_on.position, fitted_on.count)
    members = assign(groups, table)
    head.fit(
        fitted_on.scores.logits(), fitted_on.target, _of(fitted_on, members), **fitted_on.keywords()
    )
    head.metadata.update(score_columns=json.dumps(options.score), logits=json.dumps(options.logits))

    audits = None
    if held_out is not None:
        members = _of(held_out, members if held_table is table else assign(groups, held_table))
        scores, keywords = held_out.scores, held_out.audit_keywords(options, groups)
        probs = scores.confidence(), head.confidence(scores.logits(), members)
        audits = audit_head(head, *probs, scores.outcomes(held_out.target), members, **keywords)
    with writing(options.output):
        head.save(options.output, groups=groups)
    sizes = fitted_on.observations, 0 if held_out is None else held_out.observations
    (_print_json if options.json else _print_text)(head, options.output, sizes, audits)
    return 0


def _check_holdout(options: Namespace) -> None:
    if not 0 <= options.holdout < 1:
        raise ValueError(f"--holdout is a share from 0 up to 1, not {options.holdout}")
    if options.holdout_by and not options.holdout:
        raise ValueError("--holdout-by needs a --holdout share above 0")
    other, file = options.holdout_file, options.file
    if other and (other == file or (other.exists() and file.exists() and other.samefile(file))):
        raise ValueError("--holdout-file must be another file than the one that is fitted on")


def _print_json(
    head: heads.Head, file: Path, sizes: tuple[int, int], audits: tuple[Audit, Audit] | None
) -> None:
    report: dict[str, Any] = {"head": repr(head), "file": str(file)}
    report |= {"fitted_rows": sizes[0], "held_out_rows": sizes[1]}
    if audits and (gain := audits[1].gain):
        report["before"] = {**audits[0].to_dict(), "log_loss": gain.log_loss_before}
        report["after"] = {**audits[1].to_dict(), "log_loss": gain.log_loss_after}
    print(json.dumps(report, indent=2, allow_nan=False))


def _print_text(
    head: heads.Head, file: Path, sizes: tuple[int, int], audits: tuple[Audit, Audit] | None
) -> None:
    print(f"Fitted {head!r} on {sizes[0]:,} rows and saved it as {file}.")
    if audits and (gain := audits[1].gain):
        before, after = (rounded(loss, 4, digits=4) for loss in gain[:2])
        print(f"\nOn {sizes[1]:,} held-out rows:\n\n{comparison(*audits)}")
        print(f"\nLog loss: {before} before, {after} after.")
        if gain.log_loss_after > gain.log_loss_before:
            print("On these rows the head did not lower the log loss.")


def _build_head(method: str, assignments: list[str], classes: int) -> heads.Head:
    kind, settings = getattr(heads, method), {}
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        settings[key] = value
        with suppress(ValueError):  # what is not a number or a truth value is a word
            settings[key] = json.loads(value.lower())
    try:
        head = kind(**settings)
    except TypeError as error:
        takes = ", ".join(signature(kind).parameters) or "no settings"
        raise ValueError(f"{method} takes {takes} in --set KEY=VALUE ({error})") from None
    if head.multiclass and classes <= 2:
        raise ValueError(f"{method} needs a score column for each of three or more classes")
    return heads.TopLabel(head) if classes > 2 and not head.multiclass else head


def _of(rows: Labelled, members: Tensor | None) -> Tensor | None:
    return None if members is None else members[rows.position]
