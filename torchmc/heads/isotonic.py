"""Isotonic regression (Zadrozny and Elkan, 2002)."""

from torch import Tensor

from torchmc._inputs.rows import LogitRows
from torchmc._solvers.isotonic import fit_isotonic, interpolate
from torchmc.heads.base import Head, Tables


class IsotonicRegression(Head):
    """The exact least-squares non-decreasing fit, equal to scikit-learn's.

    It is linear between fitted points on the probability scale, and level beyond them.

    >>> import torch
    >>> logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).logit()
    >>> IsotonicRegression().fit(logits, [0, 1, 0, 1])(logits)
    tensor([0.0000, 0.5000, 0.5000, 1.0000])
    """

    table_names = ("knots", "values")
    knots: Tensor
    values: Tensor

    def __init__(self) -> None:
        super().__init__()

    def _solve(self, rows: LogitRows) -> Tables:
        knots, values = fit_isotonic(rows)
        return {"knots": knots, "values": values}

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        return interpolate(logits.sigmoid(), self.knots, self.values)
