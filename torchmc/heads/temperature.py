"""Temperature scaling (Guo et al., 2017), for two classes and for many."""

import math
import warnings

import torch
from torch import Tensor

from torchmc._inputs.classes import as_class_logits, at_label
from torchmc._inputs.rows import ArrayLike, Rows, fitting_rows, refuse_nan_logits
from torchmc._solvers.logistic import finite, fit_logistic, fit_softmax_scale, infinity_stand_in
from torchmc.heads.base import Head, Tables


class TemperatureScaling(Head):
    """``sigmoid(logits / T)``, with the T > 0 of least log loss.

    Args:
        temperature: A fixed T instead; the head then needs no fit.

    >>> head = TemperatureScaling().fit([4.0, 4.0, 4.0, 4.0], [1, 1, 1, 0])
    >>> round(head.temperature, 3), head(torch.tensor([4.0]))
    (3.641, tensor([0.7500]))
    """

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
        return {"divisor": like.new_tensor(divisor), "infinity": like.new_tensor(1e30)}

    def _best_factor(self, rows: Rows, infinity: Tensor) -> Tensor:
        return fit_logistic(finite(rows.score, infinity)[None], rows.target, rows.weight_or_ones())

    def _solve(self, rows: Rows) -> Tables:
        if self.settings["temperature"] is not None:
            return self._fixed_tables(rows.score)
        infinity = infinity_stand_in(rows.score)
        factor = self._best_factor(rows, infinity)[0]
        if factor < 0:
            warnings.warn(
                "the scores rank the labels backwards, so the best temperature ignores them; "
                "check which class is the positive one",
                stacklevel=5,
            )
        return {"divisor": 1 / factor.maximum(1e-4 / infinity), "infinity": infinity}

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        return (finite(logits, self.infinity) / self.divisor).sigmoid()


class MulticlassTemperatureScaling(TemperatureScaling):
    """``softmax(logits / T)``: ``(N, K)`` logits to ``(N, K)`` probabilities.

    Args:
        temperature: A fixed T instead; the head then needs no fit.

    >>> logits = torch.tensor([[9.0, 0.0, 0.0]]).repeat(4, 1)
    >>> MulticlassTemperatureScaling().fit(logits, [0, 0, 1, 2])(logits[:1])
    tensor([[0.5000, 0.2500, 0.2500]])
    """

    multiclass = True

    def confidence(self, logits: Tensor, groups: Tensor | None = None) -> Tensor:
        return self(logits).amax(1)

    def _read_logits(self, logits: Tensor) -> Tensor:
        return refuse_nan_logits(as_class_logits(logits))

    def _read_rows(
        self, logits: Tensor, target: ArrayLike, groups: ArrayLike, weight: ArrayLike
    ) -> Rows:
        logits = self._read_logits(logits).double()
        # The loss needs only the label's logit: it rides as one more column of the score.
        labelled = at_label(logits.clamp(-1e300, 1e300), target)
        score = torch.cat([logits, labelled[:, None]], 1)
        score = torch.where(score.abs() > 1e38, score * math.inf, score)
        return fitting_rows(score, torch.zeros_like(labelled), None, weight)

    def _best_factor(self, rows: Rows, infinity: Tensor) -> Tensor:
        score = finite(rows.score, infinity)
        return fit_softmax_scale(score[:, :-1], score[:, -1], rows.weight_or_ones())

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        return (finite(logits, self.infinity) / self.divisor).softmax(1)
