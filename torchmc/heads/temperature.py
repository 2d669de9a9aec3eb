"""Temperature scaling (Guo et al., 2017), for two classes and for many."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from torchmc._inputs.rows import LogitRows
from torchmc._inputs.slips import BACKWARDS, say
from torchmc._solvers.logistic import (
    binary_stand_in,
    by_row,
    finite,
    fit_logistic,
    fit_softmax,
    softmax_stand_in,
)
from torchmc.heads.base import Head, Tables
from torchmc.heads.class_vector import ClassVector


class TemperatureScaling(Head):
    """``sigmoid(logits / T)``, with the T > 0 of least log loss.

    Args:
        temperature: A fixed T instead; the head then needs no fit.

    >>> head = TemperatureScaling().fit([4.0, 4.0, 4.0, 4.0], [1, 1, 1, 0])
    >>> round(head.temperature, 3), head(torch.tensor([4.0]))
    (3.641, tensor([0.7500]))
    """

    smooth = True
    table_names = ("divisor", "infinity")
    divisor: Tensor
    infinity: Tensor

    def __init__(self, temperature: float | None = None) -> None:
        if temperature is not None and not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, not {temperature!r}")
        super().__init__(temperature=None if temperature is None else float(temperature))
        if temperature is not None:
            self.columns = self.columns.new_zeros(1)
            self.divisor, self.infinity = self._fixed_tables(self.columns).values()

    @property
    def temperature(self) -> float | None:
        """T, or None before fitting."""
        return self.divisor.item() if self.is_fitted else None

    def _fixed_tables(self, like: Tensor) -> Tables:
        divisor = self.settings["temperature"]
        return {"divisor": like.new_full((), divisor), "infinity": like.new_full((), 1e30)}

    def _stand_in(self, rows: LogitRows) -> Tensor:
        return binary_stand_in(rows.logits, rows.target, rows.weight_or_ones(), with_level=False)

    def _best_factor(self, rows: LogitRows, infinity: Tensor) -> Tensor:
        features = by_row(lambda logits: finite(logits, infinity)[None], rows.logits)
        return fit_logistic(features, rows.target, rows.weight_or_ones())

    def _solve(self, rows: LogitRows) -> Tables:
        if self.settings["temperature"] is not None:
            return self._fixed_tables(rows.weight_or_ones())
        infinity = self._stand_in(rows)
        factor = self._best_factor(rows, infinity)[..., 0]
        if factor.min() < 0:
            say(BACKWARDS, sure=False)
        return {"divisor": 1 / factor.maximum(1e-4 / infinity), "infinity": infinity}

    def _solve_labels(self, rows: LogitRows) -> Tables:
        return self._solve(rows.labels_first())

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        return (finite(logits, self.infinity) / self.divisor).sigmoid()

    @classmethod
    def _predict_batch(cls, heads: Sequence[Self], logits: Tensor, groups: Tensor) -> Tensor:
        tables = {name: [getattr(head, name) for head in heads] for name in cls.table_names}
        stacked = heads[0]._with_tables({n: torch.stack(t)[:, None] for n, t in tables.items()})
        return stacked._predict(logits, groups)


class MulticlassTemperatureScaling(ClassVector, TemperatureScaling):
    """``softmax(logits / T)``: ``(N, K)`` logits to ``(N, K)`` probabilities.

    Args:
        temperature: A fixed T instead; the head then needs no fit.

    >>> logits = torch.tensor([[9.0, 0.0, 0.0]]).repeat(4, 1)
    >>> MulticlassTemperatureScaling().fit(logits, [0, 0, 1, 2])(logits[:1])
    tensor([[0.5000, 0.2500, 0.2500]])
    """

    def _stand_in(self, rows: LogitRows) -> Tensor:
        return softmax_stand_in(rows)

    def _best_factor(self, rows: LogitRows, infinity: Tensor) -> Tensor:
        return fit_softmax(lambda logits: finite(logits, infinity)[None], rows)[0]

    def _numbers_a_row(self, logits: Tensor) -> int:
        return 4 * logits.shape[1]

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        return (finite(logits, self.infinity) / self.divisor).softmax(1)
