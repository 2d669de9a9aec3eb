"""Fit many heads at once and choose among them on validation rows."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchmc._errors.binned import bin_tally, binned_error
from torchmc._errors.smooth import node_tally, smooth_error
from torchmc._inputs.classes import top_label
from torchmc._inputs.rows import ArrayLike, as_groups, as_tensor, scored_rows, with_everyone
from torchmc._ops.tally import mean_residuals, worst
from torchmc._solvers.hjz import ADVERSARIES, LEARNERS
from torchmc.heads import (
    HJZ,
    HKRR,
    Head,
    IsotonicRegression,
    PlattScaling,
    TemperatureScaling,
    fit_together,
)

if TYPE_CHECKING:
    import pandas as pd

# (logits, target, groups), and optionally weight.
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


def _unpack(split: Split) -> tuple[Tensor, ArrayLike, ArrayLike, ArrayLike]:
    if len(split) not in (3, 4):
        raise ValueError("a split is (logits, target, groups) or (logits, target, groups, weight)")
    return as_tensor(split[0], "logits"), split[1], split[2], split[3] if len(split) > 3 else None


def _score(heads: Sequence[Head], split: Split) -> dict[str, Tensor]:
    logits, target, groups, weight = _unpack(split)
    groups = as_groups(groups, logits.shape[0]).to(logits.device)
    if heads[0].multiclass:
        target = top_label(logits, target)[1]
    logits = logits.double()
    probs = torch.stack([head.confidence(logits, groups) for head in heads])
    rows = scored_rows(probs[0], target, with_everyone(groups), weight).in_float64()
    mass = rows.weight_or_ones() / rows.weight_or_ones().sum()
    positive, negative = mass * rows.target, mass * (1 - rows.target)

    def summary(probs: Tensor) -> tuple[Tensor, ...]:
        scored, by_head = rows._replace(score=probs.T), (probs.shape[0], -1)
        bins = mean_residuals(bin_tally(scored, 10)).unflatten(1, by_head)
        nodes = mean_residuals(node_tally(scored)).unflatten(1, by_head)
        # The predicted class of many never changes, whatever its confidence.
        says_yes = (probs > 0.5) | heads[0].multiclass
        safe = probs.clamp(1e-7, 1 - 1e-7)
        return (
            binned_error(bins).T,
            smooth_error(nodes.float(), tolerance=1e-3).double().T,
            torch.where(says_yes, positive, negative).sum(1),
            -(safe.log() @ positive + (1 - safe).log() @ negative),
        )

    # As many heads at a time as the device has room for.
    room = 2**17 if logits.is_cpu else 2**26
    batches = probs.split(max(1, room // (probs.shape[1] + 256 * groups.shape[1])))
    ece, smece, accuracy, log_loss = map(torch.cat, zip(*map(summary, batches), strict=True))
    among = slice(max(groups.shape[1], 1))  # without groups, the worst group is everyone
    return {
        "ece": ece[:, -1],
        "max_ece": worst(ece[:, among]),
        "smece": smece[:, -1],
        "max_smece": worst(smece[:, among]),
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
        """The head with the lowest worst-group validation smECE."""
        errors = self.scores["max_smece"]
        if errors.isnan().all():
            raise ValueError("no group has any validation rows, so no head can be chosen")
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

    Each split is ``(logits, target, groups)``, with an optional fourth element, the weight.

    >>> rows = torch.tensor([4.0, 4.0, 4.0, 4.0]), torch.tensor([1, 1, 1, 0]), None
    >>> sweep([TemperatureScaling(1.0), TemperatureScaling(3.6)], rows, rows).best
    TemperatureScaling(temperature=3.6)
    """
    fitted = [copy.deepcopy(head) for head in heads]
    if len({head.multiclass for head in fitted}) != 1:
        raise ValueError("heads must hold at least one head, all binary or all multiclass")
    logits, target, groups, weight = _unpack(calibration)
    fit_together(fitted, logits, target, groups, weight=weight)
    return Sweep(fitted, _score(fitted, validation))
