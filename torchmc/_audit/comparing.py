"""Models side by side on the same rows: each one's audit, and a validator's figures by group."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchmc._audit import printing
from torchmc._audit.auditing import audit_scored, check_settings, ids_among
from torchmc._audit.changes import VERDICTS, changes
from torchmc._audit.intervals import figures_by_group
from torchmc._audit.presenting import Audit, AuditByOutput, as_json
from torchmc._audit.significance import Settings
from torchmc._errors.loss import losses_by_row
from torchmc._inputs.arguments import ArrayLike, as_tensor
from torchmc._inputs.batch import IGNORED, Batch, labelled
from torchmc._inputs.checking import counted_rows, scored_rows
from torchmc._inputs.positions import is_dense, sampled, sampled_share
from torchmc._inputs.rows import ProbRows
from torchmc._inputs.scoring import as_scored, in_standard_form
from torchmc._inputs.splitting import as_outcomes
from torchmc._inputs.tasks import Task, TaskName, task_named, task_of
from torchmc._ops.policy import working_device
from torchmc.groups.reading import read_groups

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of :func:`torchmc.compare`.

    Attributes:
        audits: Each model's, by name.
        figures: Each model's records, in the order of its audit's: see :meth:`to_frame`.
        log_loss: Each model's ``(G + 1,)``, everyone last: of many outputs, that of them all.
    """

    audits: dict[str, Audit]
    figures: dict[str, list[dict[str, Any]]]
    log_loss: dict[str, Tensor]
    threshold: float | None

    @property
    def summary(self) -> str:
        """The verdicts, and how each later model differs from the first, in plain words."""
        verdicts = (
            f'For "{x}", {VERDICTS[own.verdict].lower()}.' for x, own in self.audits.items()
        )
        return " ".join([*verdicts, *changes(self.figures, self.threshold)])

    def to_frame(self) -> "pd.DataFrame":
        """A row for each model and group, and for each class or label if there are many.

        It has the audit's columns; ``ratio`` of events to expected; the calibration ``slope`` and
        ``intercept``; ``log_loss``, ``brier`` and ``auc``; and with a threshold ``selected``,
        ``fpr`` and ``fnr``. Each of those has ``_low`` and ``_high``, and the paired difference
        from the first model ``_diff``, ``_diff_low`` and ``_diff_high``.
        """
        import pandas as pd

        return pd.DataFrame([{"model": x, **row} for x, own in self.figures.items() for row in own])

    def to_dict(self) -> dict[str, Any]:
        """The verdicts and the figures, ready for JSON: NaN becomes None."""
        models = {
            name: {
                "verdict": audit.verdict,
                "summary": audit.summary,
                "figures": as_json(self.figures[name]),
            }
            for name, audit in self.audits.items()
        }
        return {"summary": self.summary, "threshold": self.threshold, "models": models}

    def to_html(self, path: str | os.PathLike[str], about: Mapping[str, str] | None = None) -> None:
        """Write one self-contained page. ``about`` says what it describes, such as which file."""
        from torchmc._audit.report import write_html

        write_html(self.audits, path, about, self.figures, self.threshold)

    def __repr__(self) -> str:
        return printing.side_by_side(self.audits, self.figures, self.summary)

    def _repr_html_(self) -> str:
        return printing.as_html(printing.figures_table(self.audits, self.figures), self.summary)


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise ValueError(f"threshold is a probability from 0 to 1, not {threshold!r}")


def compare(
    models: Mapping[str, ArrayLike],
    target: ArrayLike,
    groups: Any = None,
    *,
    threshold: float | None = None,
    task: TaskName | None = None,
    group_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    weight: ArrayLike = None,
    count: ArrayLike = None,
    cluster: ArrayLike = None,
    alpha: float = 0.05,
    tolerance: float | None = None,
    seed: int = 0,
    simulations: int = 1000,
    ignore_index: int = IGNORED,
) -> Comparison:
    """Audit one or more models on the same rows, and give each group's figures with intervals.

    Args:
        models: Probabilities by name. Differences are from the first.
        threshold: Also give the share selected and both error rates. A score at it is a yes.
        alpha: Each interval misses with this chance. They are not adjusted across groups.
        target, groups, and the rest: As in :func:`torchmc.audit`.

    >>> target, people = [0, 0, 1, 1] * 50, {"sex": ["F", "M"] * 100}
    >>> scores = {"old": [0.4, 0.6, 0.4, 0.6] * 50, "new": [0.2, 0.3, 0.7, 0.8] * 50}
    >>> result = compare(scores, target, people, threshold=0.5)
    >>> result.to_frame().query("group == 'sex=F'").fnr.tolist()
    [1.0, 0.0]
    """
    check_settings(alpha, tolerance, simulations)
    check_threshold(threshold)
    if not (hasattr(models, "keys") and len(models.keys())):
        raise TypeError('models maps names to probabilities, as in {"before": p, "after": q}')
    groups, group_names, _ = read_groups(groups, group_names)
    named, batches, audits, share = task_named(task), {}, {}, 1.0
    settings, tasks = Settings(alpha, tolerance, simulations, seed), []
    for name in models:
        probs = as_tensor(models[name], f"the probabilities of {name!r}")
        batch = Batch(
            probs.to(working_device(probs.device)), target, groups, weight, count, cluster
        )
        batch = in_standard_form(batch, named, ignore_index)
        if is_dense(batch.logits):
            batch, keys = sampled(batch, seed)
            share = sampled_share(keys, batch.logits)
        tasks.append(task_of(batch.logits, named))
        if tasks[-1] is not tasks[0]:
            raise ValueError(f"{name!r} has other outputs than the first model; name their task")
        try:
            batches[str(name)] = as_scored(labelled(batch), tasks[0], check=True)
            own = audit_scored(
                tasks[0], batches[str(name)], None, settings, group_names, output_names
            )
        except ValueError as error:
            raise ValueError(f"model {name!r}: {error}") from error
        audits[str(name)] = replace(own, sampled=share)
    return compared(tasks[0], batches, audits, threshold)


def compared(
    task: Task,
    batches: Mapping[str, Batch],
    audits: dict[str, Audit],
    threshold: float | None,
    most_outputs: int | None = None,
) -> Comparison:
    """For each model's labelled rows of what the task scores, and its audit of them.

    Of many outputs, only the ``most_outputs`` that are worst under the first model get figures.
    """
    first = next(iter(audits.values()))
    figures: dict[str, list[dict[str, Any]]] = {name: [] for name in audits}
    device = first.smece.device
    outputs: dict[str | None, int | None] = {None: None}
    if isinstance(first, AuditByOutput):
        worst = set(first.worst[:most_outputs])
        outputs = {name: n for n, name in enumerate(first.output_names) if name in worst}
    with torch.inference_mode():
        models = [_rows(task, batch, first.names, device) for batch in batches.values()]
        losses = {name: _log_loss(task, rows) for name, rows in zip(audits, models, strict=True)}
        for outcome in _outcomes(models, outputs.values()):
            # A float32 score of 0.7 is a little under that number, and is still at the threshold.
            cut = None if threshold is None else threshold * (1 - 2.0**-24)
            for own, columns in zip(
                figures.values(), figures_by_group(outcome, cut, first.alpha), strict=True
            ):
                rows = torch.stack(list(columns.values()), 1).tolist()
                own += (dict(zip(columns, row, strict=True)) for row in rows)
    for name, audit in audits.items():
        records = [
            x
            for x in audit.records()
            if x["group"] not in audit.class_names and x.get("output") in outputs
        ]
        figures[name] = [a | b for a, b in zip(records, figures[name], strict=True)]
    return Comparison(audits, figures, losses, threshold)


def _rows(task: Task, batch: Batch, names: list[str], device: torch.device) -> ProbRows:
    ids = ids_among(batch.groups, names)
    given = scored_rows(batch.logits.to(device), *batch[1:4], ids, many=bool(task.output))
    given = given if batch.groups is not None else given._replace(groups=given.groups[:, :0])
    return counted_rows(ProbRows, given, batch.count, batch.cluster).with_everyone()


def _log_loss(task: Task, rows: ProbRows) -> Tensor:
    by_row = rows.weighted(losses_by_row(task, rows.probs, rows.target).T)
    return torch.div(*rows.groups.totals(lambda block: by_row[:, block]))


def _outcomes(models: list[ProbRows], outputs: Iterable[int | None]) -> Iterator[list[ProbRows]]:
    for output in outputs:
        rows = [as_outcomes(x if output is None else x.output(output)) for x in models]
        if len({len(each.probs) for each in rows}) > 1:
            raise ValueError("counted rows must have the same outcomes under every model")
        yield rows
