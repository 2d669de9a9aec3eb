"""Beta calibration (Kull, Silva Filho and Flach, 2017)."""

import torch
from torch import Tensor

from torchmc._inputs.rows import LogitRows
from torchmc._solvers.logistic import binary_stand_in, by_row, finite, fit_logistic
from torchmc.heads.base import Head, Tables
from torchmc.heads.platt import smoothed_target


def _features(logits: Tensor) -> Tensor:
    """``(3, N)``: log p, -log(1 - p) and 1, exact for large logits."""
    log_p = logits.clamp(max=0) - (1 + (-logits.abs()).exp()).log()
    return torch.stack([log_p, logits - log_p, torch.ones_like(logits)])


class BetaCalibration(Head):
    """``sigmoid(a * log p - b * log(1 - p) + c)`` with a, b >= 0, on Platt's smoothed targets.

    >>> logits = torch.linspace(-3, 3, 10_000)
    >>> head = BetaCalibration().fit(logits, (logits / 2).sigmoid())
    >>> head.coefficients.round(decimals=2).abs().tolist()
    [0.5, 0.5, 0.0]
    """

    smooth = True
    table_names = ("coefficients", "infinity")
    coefficients: Tensor
    infinity: Tensor

    def __init__(self) -> None:
        super().__init__()

    def _solve(self, rows: LogitRows) -> Tables:
        target = smoothed_target(rows)
        infinity = binary_stand_in(rows.logits, target, rows.weight_or_ones(), with_level=True)
        features = by_row(lambda logits: _features(finite(logits, infinity)), rows.logits)
        coefficients = fit_logistic(features, target, rows.weight_or_ones())
        while True:  # a negative term would fold the ranking: refit without
            least = coefficients[..., :2].min(-1, keepdim=True)
            if not (is_negative := least.values < 0).any():
                return {"coefficients": coefficients.movedim(-1, 0), "infinity": infinity}
            is_dropped = is_negative & (least.indices == torch.arange(3, device=target.device))
            features.masked_fill_(is_dropped[..., None], 0)
            coefficients = fit_logistic(features, target, rows.weight_or_ones()) * features.any(-1)

    def _solve_labels(self, rows: LogitRows) -> Tables:
        return self._solve(rows.labels_first())

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        features = _features(finite(logits, self.infinity))
        return (self.coefficients[:, None] * features).sum(0).sigmoid()
