"""The log loss that every comparison reports."""

import torch
from torch import Tensor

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
