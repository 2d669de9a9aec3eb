"""The one reduction from many classes to two: is the predicted class right?"""

import math

import torch
from torch import Tensor

from torchmc._inputs.rows import ArrayLike, as_tensor, refuse_nan_logits, result_dtype


def as_class_logits(logits: Tensor) -> Tensor:
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise ValueError(
            f"logits must have shape (N, K), one column a class, not {tuple(logits.shape)}"
        )
    return logits.to(result_dtype(logits))


def at_label(values: Tensor, target: ArrayLike) -> Tensor:
    """Each row's entry of ``(N, K)`` values at its class, or the mean under ``(N, K)`` shares."""
    target = as_tensor(target, "target", values.device)
    rows, classes = values.shape
    if target.is_floating_point() and target.isnan().any():
        raise ValueError("target contains NaN")
    if target.shape == values.shape:
        shares = target.double()
        if (shares < 0).any() or ((shares.sum(1) - 1).abs() > 0.02).any():
            raise ValueError("a target of shape (N, K) must hold shares that sum to 1 in each row")
        return (values * shares).sum(1) / shares.sum(1)
    if target.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"target must have shape ({rows},), not {tuple(target.shape)}")
    label = target.reshape(rows, 1).long()
    if ((label != target.reshape(rows, 1)) | (label < 0) | (label >= classes)).any():
        raise ValueError(f"target must hold class numbers from 0 to {classes - 1}")
    return values.gather(1, label)[:, 0]


def top_label(logits: ArrayLike, target: ArrayLike = None) -> tuple[Tensor, Tensor | None]:
    """The log odds of the predicted class, and whether it is right.

    Args:
        logits: ``(N, K)``; ``torch.log(p)`` works for probabilities.
        target: ``(N,)`` class numbers, or ``(N, K)`` shares.

    Returns:
        ``(N,)`` logits whose sigmoid is the top-label confidence, and the ``(N,)`` binary target.

    >>> confidence, correct = top_label(torch.tensor([[0.7, 0.2, 0.1]]).log(), [0])
    >>> confidence.sigmoid(), correct
    (tensor([0.7000]), tensor([1.]))
    """
    logits = as_class_logits(logits if isinstance(logits, Tensor) else as_tensor(logits, "logits"))
    classes = torch.arange(logits.shape[1], device=logits.device)
    predicted = classes == logits.argmax(1, keepdim=True)
    others = logits.masked_fill(predicted, -math.inf)
    runner_up = others.amax(1, keepdim=True).clamp(-1e30, 1e30)
    rest = (others - runner_up).exp().sum(1).log() + runner_up[:, 0]
    confidence = refuse_nan_logits(logits.amax(1) - rest)
    return confidence, None if target is None else at_label(predicted.to(logits.dtype), target)
