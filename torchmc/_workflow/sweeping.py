"""Fit many heads at once and choose among them on validation rows."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchmc._errors.binned import binned_error, bins
from torchmc._errors.loss import mean_log_loss, task_log_loss
from torchmc._errors.smooth import MESH, NODES, smooth_error
from torchmc._errors.tally import over_groups, over_outputs, residuals_by_cell, tallied
from torchmc._inputs.arguments import ArrayLike, as_tensor, with_everyone
from torchmc._inputs.batch import Batch, is_labelled, read_labelled
from torchmc._inputs.checking import checked_logits, float64_rows, mass_of, scored_rows, with_count
from torchmc._inputs.positions import is_dense, sampled
from torchmc._inputs.rows import LogitRows
from torchmc._inputs.tasks import Task, TaskName, task_named
from torchmc._ops.policy import at_a_time, working_device
from torchmc._solvers.hjz import ADVERSARIES, LEARNERS
from torchmc.groups.encoding import as_matrix_of
from torchmc.groups.frames import is_table
from torchmc.groups.reading import members_by, read_groups
from torchmc.groups.table import Table
from torchmc.heads import (
    HJZ,
    HKRR,
    Head,
    IsotonicRegression,
    PlattScaling,
    TemperatureScaling,
)
from torchmc.heads.base import fit_together
from torchmc.heads.batches import predict_together, scored_by

if TYPE_CHECKING:
    import pandas as pd

# (logits, target, groups), and perhaps weight, count, cluster and features.
Split = Sequence[ArrayLike]


def paper_grid(include_all: bool = False) -> list[Head]:
    """The paper's 47 heads: 4 HKRR, 20 HJZ, Platt, isotonic and 21 temperatures.

    Args:
        include_all: Give HKRR and HJZ the whole population as a group, which the paper does not.

    >>> len(paper_grid())
    47
    """
    games = [(learner, "best_response", 0.9) for learner in LEARNERS]
    games += [(both, both, rate) for both, rate in product(ADVERSARIES[1:], (0.9, 0.95, 0.98))]
    return [
        *(HKRR(alpha, include_all=include_all) for alpha in (0.1, 0.05, 0.025, 0.0125)),
        *(
            HJZ(learner, adversary, decay, adversary_decay, include_all=include_all)
            for (learner, adversary, adversary_decay), decay in product(games, (0.9, 0.95))
        ),
        PlattScaling(),
        IsotonicRegression(),
        TemperatureScaling(),
        *(TemperatureScaling(k / 5) for k in range(1, 21)),
    ]


def _unpack(split: Split) -> Batch:
    if not 3 <= len(split) <= len(Batch._fields):
        raise ValueError(
            "a split is (logits, target, groups), and then perhaps weight, count, cluster and "
            "features"
        )
    batch = Batch(as_tensor(split[0], "logits"), *split[1:])
    if batch.features is None or isinstance(batch.features, Table):
        return batch
    read = Table if is_table(batch.features) else as_matrix_of
    return batch._replace(features=read(batch.features))


def _score(heads: Sequence[Head], task: Task, split: Split) -> dict[str, Tensor]:
    batch = _unpack(split)._replace(cluster=None)
    definition = next((head.groups for head in heads if head.groups), None)
    groups = (
        members_by(definition, batch.groups) if definition else read_groups(batch.groups).members
    )
    batch = batch._replace(groups=groups)
    batch = batch._replace(logits=batch.logits.to(working_device(batch.logits.device)))
    batch = sampled(batch)[0] if is_dense(batch.logits) else batch
    scored = _of_many_outputs if task.output else _of_one_outcome
    ece, smece, accuracy, log_loss = read_labelled(partial(scored, heads, task), batch)
    return {
        "ece": ece[:, -1],
        "max_ece": over_groups(ece, "max"),
        "smece": smece[:, -1],
        "max_smece": over_groups(smece, "max"),
        "accuracy": accuracy,
        "log_loss": log_loss,
    }


def _of_many_outputs(heads: Sequence[Head], task: Task, batch: Batch) -> list[Tensor]:
    """``(H, G + 1)`` ECE and smECE of each group's worst output; ``(H,)`` accuracy and log loss."""
    logits, target, groups, weight, count, _, features = batch.as_tensors()
    outcome, mass = task.outcome(logits, target), mass_of(weight, count)
    members = checked_logits(logits, torch.zeros_like(logits[:, 0]), groups, mass).groups.bool()
    known = is_labelled(outcome) * (1.0 if mass is None else mass[:, None])

    def summary(head: Head) -> tuple[Tensor, ...]:
        probs = scored_by(task, head, logits, members, features)
        given = scored_rows(probs, outcome, with_everyone(members), mass, many=True)
        says_yes = task.says_yes(probs)
        right = says_yes * outcome + (0 if task.sums_to_one else ~says_yes * (1 - outcome.double()))
        return (
            over_outputs(binned_error(tallied(given, bins()))),
            over_outputs(smooth_error(tallied(given, MESH), tolerance=1e-3)),
            (right * known).sum() / (known[:, 0] if task.sums_to_one else known).double().sum(),
            task_log_loss(task, probs, outcome, mass),
        )

    return [torch.stack(scores) for scores in zip(*map(summary, heads), strict=True)]


def _of_one_outcome(heads: Sequence[Head], task: Task, batch: Batch) -> list[Tensor]:
    """``(H, G + 1)`` ECE and smECE; ``(H,)`` accuracy and log loss."""
    logits, target, groups, weight, count, _, features = batch
    target = task.outcome(logits, target)
    given = checked_logits(task.logits(logits), target, groups, weight)
    rows = with_count(float64_rows(LogitRows, given), count).with_everyone()
    probs = predict_together(heads, logits, given.groups.bool(), features)
    mass = rows.weight_or_ones() / rows.weight_or_ones().sum()
    positive, negative = mass * rows.target, mass * (1 - rows.target)

    def summary(probs: Tensor) -> tuple[Tensor, ...]:
        scored = rows.with_probs(probs)
        says_yes = task.says_yes(probs).double()
        return (
            binned_error(residuals_by_cell(scored, bins())),
            smooth_error(residuals_by_cell(scored, MESH).float(), tolerance=1e-3).double(),
            says_yes @ (positive - negative) + negative.sum(),
            mean_log_loss(probs, rows.target, rows.weight),
        )

    size = probs.shape[1] + NODES * rows.groups.num_groups
    batches = probs.split(at_a_time(size, probs.device))
    return [torch.cat(scores) for scores in zip(*map(summary, batches), strict=True)]


@dataclass(frozen=True)
class Sweep:
    """Fitted ``heads``, and their validation ``scores`` as :meth:`score` gives them."""

    heads: list[Head]
    scores: dict[str, Tensor]
    task: Task

    @property
    def best(self) -> Head:
        """The head with the lowest validation log loss."""
        return self.best_by("log_loss")

    def best_by(self, score: str) -> Head:
        """The best head by any of the ``scores``. The paper uses ``"max_smece"``.

        A calibration error alone can prefer a head that gives everyone the same probability.
        """
        if score not in self.scores:
            raise ValueError(f"score must be one of {list(self.scores)}, not {score!r}")
        errors = -self.scores[score] if score == "accuracy" else self.scores[score]
        if errors.isnan().all():
            raise ValueError(f"there are no validation rows for {score}, so no head can be chosen")
        return self.heads[int(errors.argmin())]

    def score(self, split: Split) -> dict[str, Tensor]:
        """``(H,)`` ece, max_ece, smece, max_smece, accuracy and log_loss on other rows.

        The log loss clips probabilities at 1e-7, so that a hard mistake has a finite cost. Of
        many classes or labels, each error is that of the worst.
        """
        return _score(self.heads, self.task, split)

    def to_frame(self) -> "pd.DataFrame":
        """One row for each head, with its validation scores."""
        import pandas as pd

        scores = {name: values.cpu().numpy() for name, values in self.scores.items()}
        return pd.DataFrame({"head": [repr(head) for head in self.heads], **scores})


def sweep(
    heads: Sequence[Head], calibration: Split, validation: Split, *, task: TaskName | None = None
) -> Sweep:
    """Fit copies of ``heads`` on ``calibration``, as batches, and score them on ``validation``.

    Each split is ``(logits, target, groups)``, and then perhaps ``weight``, ``count``,
    ``cluster`` and ``features``, any of which may be None. Without a ``task``, they are scored on
    their own.

    >>> rows = torch.tensor([4.0, 4.0, 4.0, 4.0]), torch.tensor([1, 1, 1, 0]), None
    >>> sweep([TemperatureScaling(1.0), TemperatureScaling(3.6)], rows, rows).best
    TemperatureScaling(temperature=3.6)
    """
    fitted = [copy.deepcopy(head) for head in heads]
    named = task_named(task)
    shared = (
        each
        for each in ([named] if named else [head.task for head in fitted])
        if all(each is head.task or each in head.other_tasks for head in fitted)
    )
    if not fitted or (scored_as := next(shared, None)) is None:
        raise ValueError(
            "heads must hold at least one head, all binary or all multiclass or all multilabel, "
            "as the task is"
        )
    fit_together(fitted, **_unpack(calibration)._asdict())
    return Sweep(fitted, _score(fitted, scored_as, validation), scored_as)
