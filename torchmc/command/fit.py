"""``torchmc fit``."""

import json
import warnings
from argparse import Namespace
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchmc import heads
from torchmc._audit.auditing import check_settings
from torchmc._audit.comparing import Comparison, check_threshold
from torchmc._audit.lines import rounded
from torchmc._audit.presenting import Audit
from torchmc._inputs.tasks import BINARY, Task, task_named
from torchmc._workflow import fitting
from torchmc._workflow.holdout import Part, part_of, split
from torchmc._workflow.outputs import Outputs
from torchmc.command.features import read_encoded
from torchmc.command.grouping import assign, declare, fit_groups, located
from torchmc.command.labelled import about, audit_settings, read_labelled, read_times
from torchmc.command.outputs import refuse_overwriting, writing
from torchmc.groups.encoding import Encoded


def run(options: Namespace) -> int:
    """Fit and save a head. The held-out rows play no part in it, nor in its groups."""
    refuse_overwriting(
        [options.output, options.html], [options.file, options.conditions, options.holdout_file]
    )
    _check_holdout(options)
    check_settings(options.alpha, options.tolerance, options.simulations)
    named = task_named(options.task)
    head, groups = _head(options, named), declare(options)
    if head.task is not BINARY and len(options.score) < (2 if named else 3):
        raise ValueError(f"{head!r} needs a score column for each of three or more classes")
    wanted = named or (None if head.task is BINARY else head.task)
    table, rows, task, outputs = read_labelled(
        options.file, options, wanted, groups, options.holdout_by
    )
    head = fitting.adapted(head, task)
    fitted_on, held_table, held_out = Part(rows, np.arange(len(rows.target))), table, None
    if options.holdout_file:
        held_table, others, *_ = read_labelled(options.holdout_file, options, task, groups)
        held_out = _without_shared_clusters(others, rows)
    elif options.holdout:
        when = read_times(table, options.holdout_by) if options.holdout_by else None
        fitted_on, held_out = split(rows, options.holdout, options.seed, when)
    if groups:
        fit_groups(groups, table, fitted_on.positions, fitted_on.rows.count)
    members = assign(groups, table)
    with located(table, fitted_on.positions, only_cells=True):
        head = fitting.fit([head], task, fitted_on.among(members)).head
    head.metadata.update(score_columns=json.dumps(options.score), logits=json.dumps(options.logits))
    if task.output or task is not head.task:
        head.metadata.update(task=task.name, output_names=json.dumps(outputs))

    result, audits, sizes = None, {}, [fitted_on.rows.observations(), 0]
    if held_out is not None:
        rows = held_out.among(members if held_table is table else assign(groups, held_table))
        if head.encoding is not None:
            rows = rows._replace(
                features=Encoded(read_encoded(held_table, head.encoding).values[held_out.positions])
            )
        how = audit_settings(options), groups.names if groups else None, outputs
        if options.html or options.threshold is not None:
            result = fitting.comparison(rows, task, head, options.threshold, *how)
        audits = result.audits if result else fitting.audits(rows, task, head, *how)
        sizes[1] = rows.observations()
    with writing(options.output):
        head.save(options.output, groups=groups)
    if result and options.html:
        judged = (
            f"{sizes[1]:,} that were held out; the correction was fitted on {sizes[0]:,} others"
        )
        with writing(options.html):
            result.to_html(
                options.html, about(options) | {"Correction": options.output.name, "Rows": judged}
            )
    show = _print_json if options.json else _print_text
    show(
        head,
        options.output,
        sizes,
        result if options.threshold is not None else None,
        *audits.values(),
    )
    return 0


def _without_shared_clusters(held_out: Outputs, fitted_on: Outputs) -> Part:
    is_shared = np.zeros(len(held_out.target), bool)
    if held_out.cluster is not None and fitted_on.cluster is not None:
        is_shared = torch.isin(held_out.cluster, fitted_on.cluster).numpy()
    if is_shared.all():
        raise ValueError("every cluster in --holdout-file is also in the file that is fitted on")
    if is_shared.any():
        problem = f"left out {is_shared.sum():,} rows of --holdout-file, whose clusters are in both"
        warnings.warn(problem, stacklevel=2)
    return part_of(held_out, ~is_shared)


def _check_holdout(options: Namespace) -> None:
    if not 0 <= options.holdout < 1:
        raise ValueError(f"--holdout is a share from 0 up to 1, not {options.holdout}")
    check_threshold(options.threshold)
    if (options.html or options.threshold is not None) and not (
        options.holdout or options.holdout_file
    ):
        raise ValueError("--html and --threshold need held-out rows")
    if options.holdout_by and not options.holdout:
        raise ValueError("--holdout-by needs a --holdout share above 0")
    other, file = options.holdout_file, options.file
    if other and (other == file or (other.exists() and file.exists() and other.samefile(file))):
        raise ValueError("--holdout-file must be another file than the one that is fitted on")


def _print_json(
    head: heads.Head, file: Path, sizes: list[int], decisions: Comparison | None, *audits: Audit
) -> None:
    report: dict[str, Any] = {"head": repr(head), "file": str(file)}
    report |= {"fitted_rows": sizes[0], "held_out_rows": sizes[1]}
    if audits and (gain := audits[1].gain):
        report["before"] = {**audits[0].to_dict(), "log_loss": gain.log_loss_before}
        report["after"] = {**audits[1].to_dict(), "log_loss": gain.log_loss_after}
    if decisions:
        report["comparison"] = decisions.to_dict()
    print(json.dumps(report, indent=2, allow_nan=False))


def _print_text(
    head: heads.Head, file: Path, sizes: list[int], decisions: Comparison | None, *audits: Audit
) -> None:
    print(f"Fitted {head!r} on {sizes[0]:,} rows and saved it as {file}.")
    if (
        isinstance(inner := getattr(head, "head", head), heads.FeatureCorrection)
        and inner.is_fitted
    ):
        print(f"\n{inner.explain()}")
    if audits and (gain := audits[1].gain):
        before, after = (rounded(loss, 4, digits=4) for loss in gain[:2])
        print(f"\nOn {sizes[1]:,} held-out rows:\n\n{audits[0].beside(audits[1])}")
        print(f"\nLog loss: {before} before, {after} after.")
        if gain.log_loss_after > gain.log_loss_before:
            print("On these rows the head did not lower the log loss.")
    if decisions:
        print(f"\n{decisions}")


def _head(options: Namespace, task: Task | None) -> heads.Head:
    if options.features is None:
        if options.method == "FeatureCorrection":
            raise ValueError("FeatureCorrection needs --features")
        return _build_head(options.method or (task or BINARY).method, options.set)
    if options.method not in (None, "FeatureCorrection") or options.set:
        raise ValueError("--features fits FeatureCorrection, which takes no --method and no --set")
    return heads.FeatureCorrection(options.keep)


def _build_head(method: str, assignments: list[str]) -> heads.Head:
    kinds = {kind.__name__: kind for kind in methods()}
    if method not in kinds:
        raise ValueError(f"--method is one of {', '.join(kinds)}, not {method!r}")
    kind, settings = kinds[method], {}
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        settings[key] = value
        with suppress(ValueError):  # what is not a number or a truth value is a word
            settings[key] = json.loads(value.lower())
    try:
        return kind(**settings)
    except TypeError as error:
        takes = ", ".join(signature(kind).parameters) or "no settings"
        raise ValueError(f"{method} takes {takes} in --set KEY=VALUE ({error})") from None


def methods() -> list[type[heads.Head]]:
    """Every head that does not wrap another."""
    kinds = (kind for kind in vars(heads).values() if isinstance(kind, type))
    fitted = (kind for kind in kinds if issubclass(kind, heads.Head) and kind is not heads.Head)
    return [kind for kind in fitted if "head" not in signature(kind).parameters]
