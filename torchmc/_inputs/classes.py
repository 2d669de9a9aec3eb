"""The one reduction from many classes to two: is the predicted class right?"""

import math

import torch
from torch import Tensor

from torchmc._inputs.arguments import ArrayLike, as_tensor, result_dtype
from torchmc._inputs.faults import check_values
from torchmc._ops.policy import in_blocks, read_numbers


def as_class_logits(logits: Tensor) -> Tensor:
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise ValueError(
            f"logits must have shape (N, K), one column a class, not {tuple(logits.shape)}"
        )
    return logits


def class_target(target: ArrayLike, logits: Tensor) -> Tensor:
    """Checked ``(N, 1)`` class numbers, or ``(N, K)`` shares, for ``(N, K)`` logits."""
    target, (rows, classes) = as_tensor(target, "target", logits.device), logits.shape
    if target.shape == logits.shape:
        problem = "a target of shape (N, K) must hold shares that sum to 1 in each row"
        totals = in_blocks(lambda shares: shares.double().sum(1), target, width=classes)
        unknown, wrong = totals.isnan(), (target.amin(1) < 0) | ((totals - 1).abs() > 0.02)
    elif target.shape in ((rows,), (rows, 1)):
        problem = f"target must hold class numbers from 0 to {classes - 1}"
        given, target = target.reshape(rows, 1), target.reshape(rows, 1).long()
        unknown, wrong = given.isnan(), (target != given) | (target < 0) | (target >= classes)
    else:
        raise ValueError(f"target must have shape ({rows},), not {tuple(target.shape)}")
    has_nan, is_wrong = read_numbers([unknown.any(), wrong.any()])
    if has_nan or is_wrong:
        raise ValueError("target contains NaN" if has_nan else problem)
    return target


def at_label(values: Tensor, target: Tensor) -> Tensor:
    """Each row's entry of ``(N, K)`` values at its class, or the mean under ``(N, K)`` shares."""
    if target.shape[1] == 1:
        return values.gather(1, target)[:, 0]
    shares = target.to(torch.promote_types(values.dtype, target.dtype))
    return (values * shares).sum(1) / shares.sum(1)


def _predicted(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == logits.argmax(1, keepdim=True)


def top_logit(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """``(N,)`` the log odds of the predicted class, computed in ``dtype`` and not checked."""

    def against_the_rest(logits: Tensor) -> Tensor:
        others = logits.masked_fill(_predicted(logits), -math.inf).to(dtype)
        runner_up = others.amax(1, keepdim=True).clamp(-1e30, 1e30)
        rest = (others - runner_up).exp().sum(1).log() + runner_up[:, 0]
        return logits.amax(1).to(dtype) - rest

    return in_blocks(against_the_rest, logits, width=logits.shape[1])


def is_right(logits: Tensor, target: ArrayLike, dtype: torch.dtype) -> Tensor:
    """``(N,)`` whether the predicted class is the label, or that class's share of it."""
    return in_blocks(
        lambda logits, target: at_label(_predicted(logits).to(dtype), target),
        logits,
        class_target(target, logits),
        width=logits.shape[1],
    )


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
    confidence = top_logit(logits, result_dtype(logits))
    if not torch.compiler.is_compiling():
        check_values(logits=confidence)
    return confidence, None if target is None else is_right(logits, target, confidence.dtype)
