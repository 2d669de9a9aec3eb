"""Platt scaling (Platt, 1999)."""

import torch
from torch import Tensor

from torchmc._inputs.rows import LogitRows
from torchmc._ops.policy import allocate
from torchmc._solvers.logistic import binary_stand_in, by_row, finite, fit_logistic
from torchmc.heads.base import Head, Tables


def smoothed_target(rows: LogitRows) -> Tensor:
    """Platt's targets, which keep a fit finite on separable rows."""
    positives = rows.weighted(rows.target).sum(-1, keepdim=True)
    count = torch.full_like(positives, rows.target.shape[-1])
    if rows.weight is not None:  # normalised weights must not count as no data
        total, observations = (x.sum(-1, keepdim=True) for x in (rows.weight, rows.count_or_ones()))
        scale = (total / observations).clamp(max=1)
        count, positives = total / scale, positives / scale
    low, high = 1 / (count - positives + 2), (positives + 1) / (positives + 2)
    return torch.lerp(low, high, rows.target, out=allocate(rows.target, *rows.target.shape))


class PlattScaling(Head):
    """``sigmoid(a * logit + b)``, fitted to Platt's smoothed targets as in scikit-learn.

    Args:
        on_probabilities: Use the probability in place of the logit, as the paper does.

    >>> head = PlattScaling().fit([-2.0, -2.0, 2.0, 2.0], [0, 0, 1, 1])
    >>> head(torch.tensor([-2.0, 2.0]))
    tensor([0.2500, 0.7500])
    """

    smooth = True
    table_names = ("coefficients", "infinity")
    coefficients: Tensor
    infinity: Tensor  # empty when the feature is the probability

    def __init__(self, on_probabilities: bool = False) -> None:
        super().__init__(on_probabilities=bool(on_probabilities))

    @staticmethod
    def _feature(logits: Tensor, infinity: Tensor) -> Tensor:
        return finite(logits, infinity) if infinity.shape[0] else logits.sigmoid()

    def _solve(self, rows: LogitRows) -> Tables:
        labels, infinity = (smoothed_target(rows), rows.weight_or_ones()), rows.target.new_empty(0)
        if not self.settings["on_probabilities"]:
            infinity = binary_stand_in(rows.logits, *labels, with_level=True)[None]
        features = by_row(
            lambda logits: torch.stack([self._feature(logits, infinity), torch.ones_like(logits)]),
            rows.logits,
        )
        coefficients = fit_logistic(features, *labels).movedim(-1, 0)
        return {"coefficients": coefficients, "infinity": infinity}

    def _solve_labels(self, rows: LogitRows) -> Tables:
        return self._solve(rows.labels_first())

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        slope, level = self.coefficients.unbind()
        return (slope * self._feature(logits, self.infinity) + level).sigmoid()
