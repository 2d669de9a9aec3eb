"""Residuals summed by group and score cell.

A tally is ``(digits, G, cells + 1)`` int64: each group's residuals by cell, then its weight. Being
integers, it is the same under any batching, row order or number of ranks. With K outputs it is
``(digits, K, G, cells + 1)``.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.batch import IGNORED
from torchmc._inputs.checking import Given, without_ignored
from torchmc._inputs.faults import FAULTS, MAX_WEIGHT, count_faults
from torchmc._inputs.rows import ProbRows
from torchmc._ops.cells import EDGE_SLACK, between_nodes, bin_index
from torchmc._ops.fusing import TRIAL_ROWS, trusted_kernels
from torchmc._ops.membership import ALL_ROWS, Summable, summable
from torchmc._ops.policy import at_a_time, surely_none, wants_kernels

# A sum is three fixed-point digits, so that neither survey weights overflow nor normalised ones
# round to nothing. They are worth 1 / BASE, which is all that unweighted rows need, 1 and BASE**-2.
DIGITS = 3
_BASE = 2.0**30


class Cells(NamedTuple):
    """Equal bins of [0, 1] or, if ``smooth``, nodes: a row is then shared by the two around it."""

    size: int
    smooth: bool

    def spread(self, probs: Tensor, amount: Tensor) -> tuple[Tensor, ...]:
        """Each row's cell and its share of ``amount``, which is overwritten; perhaps the next's."""
        if not self.smooth:
            return bin_index(probs, self.size), amount
        left, share = between_nodes(probs, self.size)
        right = share * amount
        return left, amount.sub_(right), right


def residuals_by_cell(rows: ProbRows, cells: Cells) -> Tensor:
    """``(G, cells)`` mean residuals, in floating point; ``(H, G, cells)`` for ``(H, N)`` scores."""

    def residuals(block: slice) -> tuple[Tensor, ...]:
        probs, residual = rows.probs[..., block], rows.probs[..., block] - rows.target[block]
        return cells.spread(
            probs, residual if rows.weight is None else residual * rows.weight[block]
        )

    sums = rows.probs.new_zeros(*rows.probs.shape[:-1], rows.groups.num_groups, cells.size)
    return rows.groups.add_sums(sums, residuals).div_(rows.group_weights()[:, None])


def _digits(value: Tensor) -> Tensor:
    whole = value.round()
    fraction = (value - whole).mul_(_BASE)
    middle = fraction.round()
    return torch.stack([middle, whole, fraction.sub_(middle).mul_(_BASE).round_()]).long()


def _add_by_torch(sums: Tensor, faults: Tensor | None, given: Given, cells: Cells) -> Tensor:
    """Without ``faults`` the values are checked already, and only one of many can be ignored."""
    num_groups, known = sums.shape[-2], None
    if given.target.dtype.is_signed and (faults is not None or given.score.ndim == 2):
        given, known = without_ignored(given)
    if faults is not None:
        count_faults(faults, *given, num_groups=num_groups)
    score, target, groups, weight = given
    members = summable(groups, num_groups, cells.size)
    if score.ndim == 1:
        _add_residuals(sums, members, cells, score, target, weight, known)
        return sums
    step = at_a_time(sums[0, 0].numel() + score.shape[0], sums.device)
    for some in (slice(first, first + step) for first in range(0, score.shape[1], step)):
        probs, labels = (values[:, some].T.contiguous() for values in (score, target))
        is_known = None if known is None else known[:, some].T.contiguous()
        _add_residuals(sums[:, some], members, cells, probs, labels, weight, is_known)
    return sums


def _add_residuals(
    sums: Tensor,
    members: Summable,
    cells: Cells,
    score: Tensor,
    target: Tensor,
    weight: Tensor | None,
    known: Tensor | None,
) -> None:
    """Scores, labels and which of those are ``known`` are ``(N,)`` or ``(K, N)``."""

    def residuals(block: slice) -> tuple[Tensor, ...]:
        whole = block is ALL_ROWS
        probs, labels = (score, target) if whole else (score[..., block], target[..., block])
        probs = probs.double()
        residual = probs - labels.double()
        if weight is None:
            cell, *shares = cells.spread(probs, residual.mul_(_BASE))
            return cell, *[share.round_().long() for share in shares]
        cell, *shares = cells.spread(probs, residual.mul_(weight[block]))
        return cell, *map(_digits, shares)

    def mass(block: slice) -> Tensor:
        each = int(_BASE) if weight is None else _digits(weight[block].double())
        each = each[:, None] if isinstance(each, Tensor) and score.ndim == 2 else each
        return each if known is None else known[..., block] * each  # type: ignore[return-value]

    totals = members.add_sums(sums[0] if weight is None else sums, residuals).select(-1, -1)
    if weight is None and (known is None or surely_none(~known)):
        members.add_sizes(totals, int(_BASE))
    else:
        totals.add_(members.totals(mass))


def _add_by_kernel(sums: Tensor, faults: Tensor, given: Given, cells: Cells) -> bool:
    settings = cells.smooth, EDGE_SLACK, MAX_WEIGHT, IGNORED

    def agrees(kernels: ModuleType) -> bool:
        few = Given(*(x if x is None else x[:TRIAL_ROWS] for x in given))  # type: ignore[arg-type]
        found, noted, expected = (torch.zeros_like(state) for state in (sums, faults, faults))
        kernels.add_tally(found, noted, few, *settings)
        by_torch = _add_by_torch(torch.zeros_like(sums), expected, few, cells)
        if expected.any():  # then the sums mean nothing
            return bool(noted[expected > 0].all())
        return not noted.any() and found.equal(by_torch)

    shapes = given.score.ndim, given.groups.ndim
    variant = cells.smooth, *shapes, *(x if x is None else x.dtype for x in given)
    if kernels := trusted_kernels(sums.device, variant, agrees):
        kernels.add_tally(sums, faults, given, *settings)
    return kernels is not None


def add_to_tally(sums: Tensor, faults: Tensor, given: Given, cells: Cells, checked: bool) -> None:
    """Add a batch to ``sums`` and, unless it is ``checked``, what is wrong with it to ``faults``.

    Nothing waits for the device, except the trial of a kernel's first use.
    """
    by_kernel = wants_kernels(sums.device) and given.groups.numel() > 0
    if not (by_kernel and _add_by_kernel(sums, faults, given, cells)):
        _add_by_torch(sums, None if checked else faults, given, cells)


def tallied(given: Given, cells: Cells) -> Tensor:
    """``(..., G, cells)`` mean residuals of checked arguments, with the bits that a metric gets."""
    digits = 1 if given.weight is None else DIGITS
    shape = digits, *given.score.shape[1:], given.groups.shape[1], cells.size + 1
    sums = given.score.new_zeros(shape, dtype=torch.int64)
    add_to_tally(sums, sums.new_zeros(len(FAULTS)), given, cells, checked=True)
    return mean_residuals(sums)


def mean_residuals(sums: Tensor) -> Tensor:
    """``(..., G, cells)`` float64 residual sums over the group's weight; NaN for an empty group."""
    total, *others = sums.double()
    if others:
        total = total + others[0] * _BASE + others[1] / _BASE
    return total[..., :-1] / total[..., -1:]


def worst(errors: Tensor) -> Tensor:
    """The largest error along the last axis, skipping empty groups; NaN if all are empty."""
    largest = errors.nan_to_num(-1).amax(-1)
    return largest.masked_fill(largest < 0, torch.nan)


REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "max": worst,
    "mean": partial(torch.nanmean, dim=-1),
    "none": lambda errors: errors,
}


def over_outputs(errors: Tensor) -> Tensor:
    """``(G,)`` errors, or for ``(K, G)`` those of each group's worst output."""
    return errors if errors.ndim == 1 else worst(errors.T)


def over_groups(errors: Tensor, reduction: str) -> Tensor:
    """Reduce errors whose last is everyone's. Without groups, everyone is the one group."""
    return REDUCTIONS[reduction](errors[..., : max(errors.shape[-1] - 1, 1)])
