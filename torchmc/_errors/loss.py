"""The log loss that every comparison reports."""

import torch
from torch import Tensor

from torchmc._inputs.batch import is_labelled
from torchmc._inputs.tasks import Task
from torchmc._ops.policy import in_blocks, row_blocks

CLIP = 1e-7


def mean_log_loss(probs: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """``(...)`` weighted means for ``(..., N)`` probabilities.

    They are clipped at 1e-7, so that a hard mistake has a finite cost, of 16.1.

    >>> round(mean_log_loss(torch.tensor([0.0, 1.0]), torch.tensor([1, 1])).item(), 2)
    8.06
    """
    safe, target = probs.double().clamp(CLIP, 1 - CLIP), target.double()
    mass = torch.ones_like(target) if weight is None else weight.double()
    return -(safe.log() @ (mass * target) + (1 - safe).log_() @ (mass * (1 - target))) / mass.sum()


def row_log_loss(probs: Tensor, target: Tensor) -> Tensor:
    safe = probs.double().clamp(CLIP, 1 - CLIP)
    return -torch.lerp((1 - safe).log(), safe.log(), target.double())


def losses_by_row(task: Task, probs: Tensor, outcome: Tensor) -> Tensor:
    """``(N, 2)`` the loss of a row's class, or the sum over its known labels; and how many."""

    def sums(probs: Tensor, outcome: Tensor) -> Tensor:
        known = is_labelled(outcome)
        if task.sums_to_one:
            loss = -outcome.double() * probs.double().clamp(CLIP, 1 - CLIP).log()
            return torch.stack([loss.sum(1), known.any(1).double()], 1)
        loss = row_log_loss(probs, outcome).masked_fill(~known, 0)
        return torch.stack([loss.sum(1), known.double().sum(1)], 1)

    columns = (x if x.ndim == 2 else x[:, None] for x in (probs, outcome))
    return in_blocks(sums, *columns, width=4 * probs[:1].numel())


def loss_sums(
    task: Task, probs: Tensor, outcome: Tensor, groups: Tensor, weight: Tensor | None
) -> Tensor:
    """``(2, G)`` each group's weighted loss, and what to divide it by, for ``(N, G)`` booleans."""
    by_row = losses_by_row(task, probs, outcome).T
    by_row = by_row if weight is None else by_row * weight
    blocks = row_blocks(len(groups), groups.shape[1], groups.device)
    return torch.stack([by_row[:, block] @ groups[block].double() for block in blocks]).sum(0)


def task_log_loss(task: Task, probs: Tensor, outcome: Tensor, weight: Tensor | None) -> Tensor:
    """Of what the task scores: that of a row's class, or else the mean over its known labels."""
    by_row = losses_by_row(task, probs, outcome)
    loss, labels = by_row.sum(0) if weight is None else weight.double() @ by_row
    return loss / labels
