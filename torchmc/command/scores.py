"""What the score columns of a file mean."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchmc._inputs.tasks import task_of
from torchmc.tables import FileColumns, TableError
from torchmc.tables.numbers import numbers


def read_scores(
    table: FileColumns, names: Sequence[str], are_logits: bool
) -> tuple[Tensor, Tensor | None]:
    """Read one column of scores, or one for each class. Of two, the second is the positive.

    Returns the logits and, if the file holds probabilities, the outcome's ``(N,)`` own.
    """
    values = _values(table, names, are_logits)
    return (values, None) if are_logits else task_of(values).from_probs(values)


def _values(table: FileColumns, names: Sequence[str], are_logits: bool) -> Tensor:
    columns = [numbers(table, name) for name in names]
    for name, column in zip(names, columns, strict=True):
        table.require(name, ~np.isnan(column), "a score")
        if not are_logits:
            expected = "a probability from 0 to 1, or a percentage with its % sign (or --logits)"
            table.require(name, (column >= 0) & (column <= 1), expected)
    if len(columns) == 1:
        return torch.from_numpy(columns[0])
    values = torch.from_numpy(np.stack(columns, axis=1))
    totals = (values.softmax(1) if are_logits else values).sum(1)
    wrong = ~((totals - 1).abs() <= min(0.1, 0.005 * len(names) + 1e-6))  # each may be rounded
    if wrong.any():
        position = int(wrong.byte().argmax())
        problem = f"the probabilities of the classes add up to {totals[position]:.4g}, not 1"
        raise TableError(table.path, problem, row=int(table.rows[position]))
    if len(names) == 2:
        values = values[:, 1] - values[:, 0] if are_logits else values[:, 1]
    return values
