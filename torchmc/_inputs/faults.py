"""Values that no argument may hold, and the ways to look for them."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torchmc._ops.policy import in_blocks, read_numbers

MAX_WEIGHT = 1e12

# Two to an argument: NaN, then a value out of range. The tally's kernel counts them in this order.
FAULTS = (
    "probs contains NaN",
    "probs must lie in [0, 1], and those of classes sum to 1; if these are logits, pass "
    "torch.sigmoid(logits) or logits.softmax(1)",
    "target contains NaN; -100 marks a label that is not known",
    "target must lie in [0, 1]; class numbers go with (N, K) probabilities, and must be under K",
    "groups contains NaN",
    "groups must be 0/1 membership of shape (N, G), or ids from 0 to G - 1 of shape (N,)",
    "weight contains NaN",
    f"weight must lie between 0 and {MAX_WEIGHT:g}",
)
_NAN_LOGITS = "logits contains NaN (or a row whose classes are all infinite alike)"


def _off_zero_and_one(groups: Tensor) -> Tensor:
    """``(N,)`` 0 for a row of 0/1 membership, NaN for one with NaN, and otherwise more than 0."""
    entries = groups if groups.dtype.is_signed else groups.long()
    return (entries != groups.bool()).any(1) + entries.amax(1).clamp(0, 0).float()


def _bounded(
    probs: Tensor | None,
    target: Tensor | None,
    groups: Tensor | None,
    weight: Tensor | None,
    num_groups: int,
) -> tuple[list[tuple[int, float]], list[Tensor]]:
    """For each argument that can be wrong, its place in FAULTS and its bound; and its two ends."""
    top_group, bounds = num_groups - 1, []
    ends: list[Tensor] = []
    if groups is not None and groups.dtype != torch.bool and groups.ndim == 2 and groups.numel():
        groups, top_group = in_blocks(_off_zero_and_one, groups, width=groups.shape[1]), 0
    arguments = (0, probs, 1), (2, target, 1), (4, groups, top_group), (6, weight, MAX_WEIGHT)
    for place, values, top in arguments:
        if values is not None and values.dtype != torch.bool and values.numel():
            bounds.append((place, top))
            ends += torch.aminmax(values if values.dtype.is_signed else values.long())
    return bounds, ends


def check_values(
    probs: Tensor | None = None,
    target: Tensor | None = None,
    groups: Tensor | None = None,
    weight: Tensor | None = None,
    *,
    num_groups: int = 0,
    logits: Tensor | None = None,
    also: Sequence[Tensor] = (),
) -> list[float]:
    """Raise for the first fault of these arguments. It waits for the device at most once.

    Returns the ends of those that it read, ``probs`` first, and last the scalars in ``also``.
    """
    bounds, ends = _bounded(probs, target, groups, weight, num_groups)
    if has_logits := logits is not None and logits.numel():
        ends.append(logits.max())  # type: ignore[union-attr]
    numbers = read_numbers([*ends, *also])
    if has_logits and math.isnan(numbers[len(ends) - 1]):
        raise ValueError(_NAN_LOGITS)
    for index, (place, top) in enumerate(bounds):
        if not 0 <= numbers[2 * index] <= numbers[2 * index + 1] <= top:
            raise ValueError(FAULTS[place if math.isnan(numbers[2 * index]) else place + 1])
    return numbers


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
    bounds, ends = _bounded(probs, target, groups, weight, num_groups)
    for (place, top), low, high in zip(bounds, ends[::2], ends[1::2], strict=True):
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
