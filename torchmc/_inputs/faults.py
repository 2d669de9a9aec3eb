"""Values that no argument may hold, and the ways to look for them."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from torchmc._ops.policy import in_blocks, read_numbers

MAX_WEIGHT = 1e12

# Two to an argument: NaN, then a value out of range. The tally's kernel counts them in this order.
FAULTS = (
    "probs contains NaN",
    "probs must lie in [0, 1]; if these are logits, pass torch.sigmoid(logits)",
    "target contains NaN",
    "target must lie in [0, 1]; for more than two classes see torchmc.functional.top_label",
    "groups contains NaN",
    "groups must be 0/1 membership of shape (N, G), or ids from 0 to G - 1 of shape (N,)",
    "weight contains NaN",
    f"weight must lie between 0 and {MAX_WEIGHT:g}",
)
_NAN_LOGITS = "logits contains NaN (or a row whose classes are all infinite alike)"

# The place in FAULTS of an argument's two faults, its least and largest values, and their bound.
_Extremes = tuple[int, Tensor, Tensor, float]


def _off_zero_and_one(groups: Tensor) -> Tensor:
    """``(N,)`` 0 for a row of 0/1 membership, NaN for one with NaN, and otherwise more than 0."""
    entries = groups if groups.dtype.is_signed else groups.long()
    return (entries != groups.bool()).any(1) + entries.amax(1).clamp(0, 0).float()


def _extremes(
    probs: Tensor | None,
    target: Tensor | None,
    groups: Tensor | None,
    weight: Tensor | None,
    num_groups: int,
) -> list[_Extremes]:
    top_group = num_groups - 1
    if groups is not None and groups.ndim == 2 and groups.dtype != torch.bool and groups.numel():
        groups, top_group = in_blocks(_off_zero_and_one, groups, width=groups.shape[1]), 0
    found = []
    bounded = (probs, 1), (target, 1), (groups, top_group), (weight, MAX_WEIGHT)
    for place, (values, top) in enumerate(bounded):
        if values is not None and values.dtype != torch.bool and values.numel():
            low, high = (values if values.dtype.is_signed else values.long()).aminmax()
            found.append((2 * place, low, high, top))
    return found


def check_values(
    probs: Tensor | None = None,
    target: Tensor | None = None,
    groups: Tensor | None = None,
    weight: Tensor | None = None,
    *,
    num_groups: int = 0,
    logits: Tensor | None = None,
) -> None:
    """Raise for the first fault of these arguments. It waits for the device at most once."""
    extremes = _extremes(probs, target, groups, weight, num_groups)
    ends = [end for _, *both, _ in extremes for end in both]
    largest_logit = [logits.max()] if logits is not None and logits.numel() else []
    numbers = read_numbers([*ends, *largest_logit])
    if largest_logit and math.isnan(numbers.pop()):
        raise ValueError(_NAN_LOGITS)
    for (place, _, _, top), low, high in zip(extremes, numbers[::2], numbers[1::2], strict=True):
        if not 0 <= low <= high <= top:
            raise ValueError(FAULTS[place if math.isnan(high) else place + 1])


def count_faults(
    counts: Tensor,
    probs: Tensor,
    target: Tensor,
    groups: Tensor,
    weight: Tensor | None,
    *,
    num_groups: int,
) -> None:
    """Add to the ``counts`` of the ``FAULTS`` that these arguments have, without waiting."""
    for place, low, high, top in _extremes(probs, target, groups, weight, num_groups):
        counts[place].add_(high.isnan())
        counts[place + 1].add_((low < 0) | (high.double() > top))


def raise_counted(counts: Iterable[int]) -> None:
    for count, message in zip(counts, FAULTS, strict=True):
        if count:
            raise ValueError(message)


def unusable_rows(logits: Tensor, groups: Tensor, num_groups: int) -> Tensor:
    """``(N,)`` whether :func:`check_values` would refuse each row that a head is called on."""
    unusable = logits.isnan() if logits.ndim == 1 else logits.isnan().any(1)
    if groups.ndim == 1:
        return unusable | (groups.long() < 0) | (groups.long() >= num_groups)
    return unusable if groups.dtype == torch.bool else unusable | (groups != groups.bool()).any(1)
