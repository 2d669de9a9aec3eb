"""``torchmc fit``."""

import json
from argparse import Namespace
from contextlib import suppress
from inspect import signature
from typing import Any

import numpy as np
from torch import Tensor

from torchmc import heads
from torchmc._audit.auditing import audit
from torchmc._audit.printing import comparison
from torchmc._errors.loss import mean_log_loss
from torchmc.command.grouping import assign, declare, fit_groups
from torchmc.command.outputs import refuse_overwriting, writing
from torchmc.command.scores import read_labelled


def run(options: Namespace) -> int:
    """Fit and save a head. The held-out rows play no part in it, nor in its groups."""
    refuse_overwriting([options.output], [options.file, options.conditions])
    if not 0 <= options.holdout < 1:
        raise ValueError(f"--holdout is a share from 0 up to 1, not {options.holdout}")
    head = _build_head(options.method, options.set, classes=len(options.score))
    groups = declare(options)
    table, scores, target, weight = read_labelled(options, groups)
    fitted_on, held_out = split_rows(len(target), options.holdout, options.seed)
    if groups:
        fit_groups(groups, table, fitted_on)
    members, logits = assign(groups, table), scores.logits()
    head.fit(
        logits[fitted_on],
        target[fitted_on],
        _rows(members, fitted_on),
        weight=_rows(weight, fitted_on),
    )
    head.metadata.update(score_columns=json.dumps(options.score), logits=json.dumps(options.logits))

    stages = {}
    if len(held_out):
        members, weight = _rows(members, held_out), _rows(weight, held_out)
        outcomes = scores.outcomes(target)[held_out]
        for stage, probs in (
            ("before", scores.confidence()[held_out]),
            ("after", head.confidence(logits[held_out], members)),
        ):
            result = audit(
                probs,
                outcomes,
                members,
                group_names=groups.names if groups else None,
                weight=weight,
                seed=options.seed,
                top_label=scores.multiclass,
            )
            stages[stage] = result, mean_log_loss(probs, outcomes, weight).item()
    with writing(options.output):
        head.save(options.output, groups=groups)

    if options.json:
        report: dict[str, Any] = {"head": repr(head), "file": str(options.output)}
        report |= {"fitted_rows": len(fitted_on), "held_out_rows": len(held_out)}
        report |= {stage: {**a.to_dict(), "log_loss": loss} for stage, (a, loss) in stages.items()}
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        print(f"Fitted {head!r} on {len(fitted_on):,} rows and saved it as {options.output}.")
        if stages:
            (before, loss_before), (after, loss_after) = stages.values()
            print(f"\nOn {len(held_out):,} held-out rows:\n\n{comparison(before, after)}")
            print(f"\nLog loss: {loss_before:.4f} before, {loss_after:.4f} after.")
            if loss_after > loss_before:
                print("On these rows the head did not lower the log loss.")
    return 0


def split_rows(rows: int, holdout: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the rows to fit on, and of those held out."""
    held = round(rows * holdout)
    if holdout and not 0 < held < rows:
        raise ValueError(f"{rows} rows are too few for --holdout {holdout}; 0 fits on all of them")
    order = np.random.default_rng(seed).permutation(rows)
    return np.sort(order[held:]), np.sort(order[:held])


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


def _rows(values: Tensor | None, positions: np.ndarray) -> Tensor | None:
    return None if values is None else values[positions]
