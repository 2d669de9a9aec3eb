"""What the score columns of a file mean."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchmc.functional import top_label
from torchmc.tables import Table, TableError
from torchmc.tables.numbers import numbers


@dataclass
class Scores:
    """Scores as the file gave them: ``values`` is ``(N,)``, or ``(N, K)`` for K > 2 classes."""

    values: Tensor
    are_logits: bool

    @property
    def multiclass(self) -> bool:
        return self.values.ndim == 2

    def logits(self) -> Tensor:
        """What heads take."""
        if self.are_logits:
            return self.values
        return self.values.double().log() if self.multiclass else self.values.double().logit()

    def confidence(self) -> Tensor:
        """What metrics take, ``(N,)``: the probability of label 1, or of the top class."""
        if self.multiclass:
            return (self.values.softmax(1) if self.are_logits else self.values).amax(1)
        return self.values.sigmoid() if self.are_logits else self.values

    def outcomes(self, target: Tensor) -> Tensor:
        """What ``confidence`` predicts: the label, or whether the top class is right."""
        correct = top_label(self.logits(), target)[1] if self.multiclass else None
        return target if correct is None else correct


def read_scores(table: Table, names: Sequence[str], are_logits: bool) -> Scores:
    """Read one column of scores, or one for each class. Of two, the second is the positive."""
    columns = [numbers(table, name) for name in names]
    for name, column in zip(names, columns, strict=True):
        table.require(name, ~np.isnan(column), "a score")
        if not are_logits:
            expected = "a probability from 0 to 1, or a percentage with its % sign (or --logits)"
            table.require(name, (column >= 0) & (column <= 1), expected)
    if len(columns) == 1:
        return Scores(torch.from_numpy(columns[0]), are_logits)
    values = torch.from_numpy(np.stack(columns, axis=1))
    totals = (values.softmax(1) if are_logits else values).sum(1)
    wrong = ~((totals - 1).abs() <= min(0.1, 0.005 * len(names) + 1e-6))  # each may be rounded
    if wrong.any():
        position = int(wrong.byte().argmax())
        problem = f"the probabilities of the classes add up to {totals[position]:.4g}, not 1"
        raise TableError(table.path, problem, row=int(table.rows[position]))
    if len(names) == 2:
        values = values[:, 1] - values[:, 0] if are_logits else values[:, 1]
    return Scores(values, are_logits)
