"""Labels and probabilities of many classes, and whether the predicted one is right."""

import math

import torch
from torch import Tensor

from torchmc._inputs.arguments import ArrayLike, as_tensor, result_dtype
from torchmc._inputs.batch import IGNORED, is_labelled
from torchmc._inputs.faults import check_values
from torchmc._ops.policy import in_blocks

_ROUNDING = 0.02  # by which a row's shares may miss a sum of 1
_OUT_OF_RANGE = 2
_MULTILABEL = (
    'for labels that do not exclude each other, use task="multilabel", and for binary outputs at '
    'many positions, task="binary"'
)


def as_class_logits(logits: Tensor, name: str = "logits") -> Tensor:
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise ValueError(
            f"{name} must have shape (N, K), one column a class, not {tuple(logits.shape)}"
        )
    return logits


def _off_one(shares: Tensor) -> Tensor:
    """``(N,)`` whether each row fails to sum to 1. One with NaN does not."""
    totals = in_blocks(lambda some: some.double().sum(1), shares, width=shares.shape[1])
    return (totals - 1).abs() > _ROUNDING


def _shaped_target(target: ArrayLike, logits: Tensor) -> tuple[Tensor, Tensor]:
    """``(N, 1)`` class numbers or ``(N, K)`` shares, and ``(N,)`` which rows cannot be such."""
    target, (rows, classes) = as_tensor(target, "target", logits.device), logits.shape
    if target.shape == logits.shape:
        return target, ~(target.amin(1) >= 0) | _off_one(target)
    if target.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"target must have shape ({rows},), not {tuple(target.shape)}")
    number = (target := target.reshape(rows, 1)).long()
    return target, ((number != target) | (number < 0) | (number >= classes))[:, 0]


def class_target(target: ArrayLike, logits: Tensor) -> Tensor:
    """Checked ``(N, 1)`` class numbers, or ``(N, K)`` shares, for ``(N, K)`` logits."""
    target, wrong = _shaped_target(target, logits)
    if not wrong.any():
        return target.long() if target.shape[1] == 1 else target
    if target.isnan().any():
        raise ValueError("target contains NaN")
    if target.shape[1] == 1:
        raise ValueError(f"target must hold class numbers from 0 to {logits.shape[1] - 1}")
    raise ValueError(
        f"a target of shape (N, K) must hold shares that sum to 1 in each row; {_MULTILABEL}"
    )


def class_shares(target: ArrayLike, logits: Tensor, check: bool) -> Tensor:
    """``(N, K)`` each class's share of each row's label.

    Without a ``check``, a row that would fail it is put out of range, unless it is ``IGNORED``.
    """
    target, wrong = (
        (class_target(target, logits), None) if check else _shaped_target(target, logits)
    )
    shares = target
    if target.shape[1] == 1:
        shares = (target == torch.arange(logits.shape[1], device=logits.device)).to(torch.int8)
    if wrong is None:
        return shares
    shares = shares if shares.dtype.is_signed else shares.to(torch.int16)
    shares = shares.masked_fill(wrong[:, None], _OUT_OF_RANGE)
    return shares.masked_fill(~is_labelled(target).any(1, keepdim=True), IGNORED)


def class_probs(probs: Tensor, check: bool) -> Tensor:
    """``(N, K)`` probabilities. Without a ``check``, a row that would fail is put out of range."""
    wrong = _off_one(probs) | (probs.amin(1) < 0)
    if not check:
        return probs.masked_fill(wrong[:, None], _OUT_OF_RANGE)
    if wrong.any():
        raise ValueError(
            "probs of shape (N, K) must sum to 1 in each row, and none be negative. If these are "
            f"logits, pass logits.softmax(1); {_MULTILABEL}"
        )
    return probs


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
