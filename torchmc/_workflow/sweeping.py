"""Fit many heads at once and choose among them on validation rows."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchmc._errors.binned import binned_error, bins
from torchmc._errors.loss import mean_log_loss
from torchmc._errors.smooth import MESH, NODES, smooth_error
from torchmc._errors.tally import over_groups, residuals_by_cell
from torchmc._inputs.arguments import ArrayLike, as_tensor
from torchmc._inputs.checking import Batch, checked_logits, float64_rows, with_count
from torchmc._inputs.rows import LogitRows
from torchmc._ops.policy import at_a_time, working_device
from torchmc._solvers.hjz import ADVERSARIES, LEARNERS
from torchmc.heads import (
    HJZ,
    HKRR,
    Head,
    IsotonicRegression,
    PlattScaling,
    TemperatureScaling,
)
from torchmc.heads.base import fit_together
from torchmc.heads.batches import predict_together

if TYPE_CHECKING:
    import pandas as pd

# (logits, target, groups), and perhaps weight, count and cluster.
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
    if not 3 <= len(split) <= 6:
        raise ValueError(
            "a split is (logits, target, groups), and then perhaps weight, count and cluster"
        )
    return Batch(as_tensor(split[0], "logits"), *split[1:])


def _score(heads: Sequence[Head], split: Split) -> dict[str, Tensor]:
    logits, target, groups, weight, count, _ = _unpack(split)
    logits = logits.to(working_device(logits.device))
    task = heads[0].task
    target = task.outcome(logits, target)
    given = checked_logits(task.logits(logits), target, groups, weight)
    rows = with_count(float64_rows(LogitRows, given), count).with_everyone()
    probs = predict_together(heads, logits, given.groups.bool())
    mass = rows.weight_or_ones() / rows.weight_or_ones().sum()
    positive, negative = mass * rows.target, mass * (1 - rows.target)

    def summary(probs: Tensor) -> tuple[Tensor, ...]:
        scored = rows.with_probs(probs)
        says_yes = torch.gt(probs, task.says_yes_above, out=torch.empty_like(probs))
        return (
            binned_error(residuals_by_cell(scored, bins())),
            smooth_error(residuals_by_cell(scored, MESH).float(), tolerance=1e-3).double(),
            says_yes @ (positive - negative) + negative.sum(),
            mean_log_loss(probs, rows.target, rows.weight),
        )

    size = probs.shape[1] + NODES * rows.groups.num_groups
    batches = probs.split(at_a_time(size, probs.device))
    ece, smece, accuracy, log_loss = map(torch.cat, zip(*map(summary, batches), strict=True))
    return {
        "ece": ece[:, -1],
        "max_ece": over_groups(ece, "max"),
        "smece": smece[:, -1],
        "max_smece": over_groups(smece, "max"),
        "accuracy": accuracy,
        "log_loss": log_loss,
    }


@dataclass(frozen=True)
class Sweep:
    """Fitted ``heads``, and their validation ``scores`` as :meth:`score` gives them."""

    heads: list[Head]
    scores: dict[str, Tensor]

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

        The log loss clips probabilities at 1e-7, so that a hard mistake has a finite cost.
        """
        return _score(self.heads, split)

    def to_frame(self) -> "pd.DataFrame":
        """One row for each head, with its validation scores."""
        import pandas as pd

        scores = {name: values.cpu().numpy() for name, values in self.scores.items()}
        return pd.DataFrame({"head": [repr(head) for head in self.heads], **scores})


def sweep(heads: Sequence[Head], calibration: Split, validation: Split) -> Sweep:
    """Fit copies of ``heads`` on ``calibration``, as batches, and score them on ``validation``.

    Each split is ``(logits, target, groups)``, and then perhaps ``weight``, ``count`` and
    ``cluster``, any of which may be None.

    >>> rows = torch.tensor([4.0, 4.0, 4.0, 4.0]), torch.tensor([1, 1, 1, 0]), None
    >>> sweep([TemperatureScaling(1.0), TemperatureScaling(3.6)], rows, rows).best
    TemperatureScaling(temperature=3.6)
    """
    fitted = [copy.deepcopy(head) for head in heads]
    if len({head.task for head in fitted}) != 1:
        raise ValueError("heads must hold at least one head, all binary or all multiclass")
    fit_together(fitted, **_unpack(calibration)._asdict())
    return Sweep(fitted, _score(fitted, validation))
