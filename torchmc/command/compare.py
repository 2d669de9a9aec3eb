"""``torchmc compare``."""

from argparse import Namespace

from torchmc._audit.comparing import check_threshold, compare
from torchmc._inputs.slips import check_outputs
from torchmc._inputs.tasks import BINARY, task_named
from torchmc.command.grouping import assign, declare, fit_groups
from torchmc.command.labelled import audit_settings, read_labelled, refuse_label_among
from torchmc.command.reporting import check_report, report
from torchmc.command.scores import read_scores


def run(options: Namespace) -> int:
    """Compare the models whose scores a file holds."""
    check_report(options)
    check_threshold(options.threshold)
    models, groups = _models(options), declare(options)
    first, *others = models.values()
    given = Namespace(**vars(options) | {"score": first})
    columns = [name for own in others for name in own]
    refuse_label_among(columns, options)
    table, rows, task, outputs = read_labelled(
        options.file, given, task_named(options.task), groups, *columns
    )
    probs = {}
    for name, own in models.items():
        logits, _ = scores = read_scores(table, own, options.logits, task)
        if options.logits:
            check_outputs(task, logits)
        is_plain = task is BINARY or task.output
        probs[name] = (
            rows._replace(logits=logits, confidence=scores[1]).scored(task)[0]
            if is_plain
            else logits.softmax(1)
        )
    if groups:
        fit_groups(groups, table, None, rows.count)
    result = compare(
        probs,
        rows.target,
        assign(groups, table),
        threshold=options.threshold,
        task=task.name,  # type: ignore[arg-type]
        group_names=groups.names if groups else None,
        output_names=outputs,
        **rows.keywords(),
        **{
            key: value
            for key, value in audit_settings(options)._asdict().items()
            if key != "outputs"
        },
    )
    report(result, options)
    return 0


def _models(options: Namespace) -> dict[str, list[str]]:
    """Each one's score columns, by name."""
    if options.against:
        if any(len(own) != len(options.score) for own in options.against):
            raise ValueError("--against needs as many columns as --score, in the same order")
        models = [options.score, *options.against]
    elif options.task not in (None, "binary"):
        raise ValueError("give one model's columns to --score, and each other's to --against")
    else:
        models = [[name] for name in options.score]
    named = {own[0] if len(own) == 1 else f"{own[0]} to {own[-1]}": own for own in models}
    if len(named) < len(models):
        raise ValueError("two of the models have the same columns")
    return named
