"""What the score columns of a file mean."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchmc._inputs.tasks import BINARY, Task, task_of
from torchmc.tables import FileColumns, TableError
from torchmc.tables.numbers import numbers


def read_scores(
    table: FileColumns, names: Sequence[str], are_logits: bool, task: Task | None
) -> tuple[Tensor, Tensor | None]:
    """Read one column of scores, or one for each output. Of two, the second is the positive.

    Returns the logits and, if the file holds probabilities, those of them that are scored.
    """
    values = _values(table, names, are_logits)
    task = task_of(values, task)
    if len(names) > 1 and (task.sums_to_one or not task.output):
        _check_sums(table, values.softmax(1) if are_logits else values)
    if task is BINARY and len(names) == 2:
        values = values[:, 1] - values[:, 0] if are_logits else values[:, 1]
    elif task is BINARY:
        values = values.squeeze(1)
    task.logits(values[:1])  # refuses a number of columns that the task cannot have
    return (values, None) if are_logits else task.from_probs(values)


def _values(table: FileColumns, names: Sequence[str], are_logits: bool) -> Tensor:
    columns = [numbers(table, name) for name in names]
    for name, column in zip(names, columns, strict=True):
        table.require(name, ~np.isnan(column), "a score")
        if not are_logits:
            expected = "a probability from 0 to 1, or a percentage with its % sign (or --logits)"
            table.require(name, (column >= 0) & (column <= 1), expected)
    return torch.from_numpy(columns[0][:, None] if len(names) == 1 else np.stack(columns, axis=1))


def _check_sums(table: FileColumns, probs: Tensor) -> None:
    totals = probs.sum(1)
    wrong = ~((totals - 1).abs() <= min(0.1, 0.005 * probs.shape[1] + 1e-6))  # each may be rounded
    if wrong.any():
        position = int(wrong.byte().argmax())
        problem = (
            f"the probabilities of the classes add up to {totals[position]:.4g}, not 1; for labels "
            "that do not exclude each other, use --task multilabel"
        )
        raise TableError(table.path, problem, row=int(table.rows[position]))
