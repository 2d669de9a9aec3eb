"""The log loss that every comparison reports."""

import torch
from torch import Tensor

from torchmc._inputs.batch import is_labelled
from torchmc._inputs.tasks import Task
from torchmc._ops.policy import in_blocks

_CLIP = 1e-7


def mean_log_loss(probs: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """``(...)`` weighted means for ``(..., N)`` probabilities.

    They are clipped at 1e-7, so that a hard mistake has a finite cost, of 16.1.

    >>> round(mean_log_loss(torch.tensor([0.0, 1.0]), torch.tensor([1, 1])).item(), 2)
    8.06
    """
    safe, target = probs.double().clamp(_CLIP, 1 - _CLIP), target.double()
    mass = torch.ones_like(target) if weight is None else weight.double()
    return -(safe.log() @ (mass * target) + (1 - safe).log_() @ (mass * (1 - target))) / mass.sum()


def task_log_loss(task: Task, probs: Tensor, outcome: Tensor, weight: Tensor | None) -> Tensor:
    """Of what the task scores: that of a row's class, or else the mean over its known labels."""
    if not task.output:
        return mean_log_loss(probs, outcome, weight)

    def sums(probs: Tensor, outcome: Tensor) -> Tensor:
        safe, known = probs.double().clamp(_CLIP, 1 - _CLIP), is_labelled(outcome)
        loss = -outcome.double() * safe.log()
        if task.sums_to_one:
            return torch.stack([loss.sum(1), known.any(1).double()], 1)
        loss = (loss - (1 - outcome.double()) * (1 - safe).log()).masked_fill(~known, 0)
        return torch.stack([loss.sum(1), known.double().sum(1)], 1)

    by_row = in_blocks(sums, probs, outcome, width=4 * probs.shape[1])
    loss, labels = by_row.sum(0) if weight is None else weight.double() @ by_row
    return loss / labels
