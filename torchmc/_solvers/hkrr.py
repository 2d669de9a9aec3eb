"""The multicalibration algorithm of Hébert-Johnson, Kim, Reingold and Rothblum (2018)."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.rows import Rows
from torchmc._ops.cells import EDGE_SLACK, bin_index

MAX_PATCHES = 100_000
_TIE = 1 - 1e-9  # a cell exactly on a threshold passes it, in whatever order it was summed


class Patches(NamedTuple):
    """Patch r adds ``shift[r, bin]`` to the rows of ``group[r]``; ``probs`` is the final fit."""

    group: Tensor
    shift: Tensor
    probs: Tensor


def bin_means(probs: Tensor, values: Tensor, weight: Tensor, n_bins: int) -> Tensor:
    """The weighted mean of ``values`` in each bin of ``probs``; an empty bin's is its middle."""
    bins = bin_index(probs, n_bins)
    mass = probs.new_zeros(n_bins).scatter_add_(0, bins, weight)
    sums = probs.new_zeros(n_bins).scatter_add_(0, bins, values * weight)
    middle = (torch.arange(n_bins, dtype=probs.dtype, device=probs.device) + 0.5) / n_bins
    return torch.where(mass > 0, sums / mass, middle).clamp(0, 1)


def fit_hkrr(rows: Rows, alphas: list[float], n_bins: int) -> list[Patches]:
    """Patches for each alpha, fitted side by side on rows whose score is a probability."""
    weight, device = rows.weight_or_ones(), rows.score.device
    cohorts = []
    for group, column in enumerate(rows.groups.T.contiguous()):
        if (index := column.nonzero()[:, 0]).numel():
            mass = weight[: len(index)] if rows.weight is None else weight.index_select(0, index)
            target = rows.target.index_select(0, index)
            cohorts.append((group, index, target, mass, mass.sum() * _TIE / n_bins))
    running = list(range(len(alphas)))
    probs = rows.score.repeat(len(alphas), 1)
    patches: list[list[tuple[int, Tensor]]] = [[] for _ in alphas]
    fits: dict[int, Patches] = {}
    while running:
        alpha = probs.new_tensor([alphas[setting] for setting in running])[:, None]
        least_gap, changed = alpha * (_TIE / 2), set()
        for group, index, target, mass, share in cohorts:
            index = index.expand(len(running), -1)
            scores = probs.gather(1, index)
            bins = bin_index(scores, n_bins)
            residual = target - scores if rows.weight is None else (target - scores).mul_(mass)
            size, gap = probs.new_zeros(2, len(running), n_bins)
            size.scatter_add_(1, bins, mass.expand_as(bins))
            gap.scatter_add_(1, bins, residual).div_(size)
            violated = (size >= alpha * share).logical_and_(gap.abs() >= least_gap)
            slots = [slot for slot, found in enumerate(violated.tolist()) if any(found)]
            if slots:
                shift = torch.where(violated, gap, 0)
                probs.scatter_(1, index, scores.add_(shift.gather(1, bins)).clamp_(0, 1))
                changed.update(slots)
                for slot in slots:
                    patches[running[slot]].append((group, shift[slot]))
        for slot, setting in enumerate(running):
            if len(patches[setting]) > MAX_PATCHES:
                raise ValueError(
                    f"HKRR has not settled after {MAX_PATCHES:,} patches at alpha="
                    f"{alphas[setting]}; raise alpha or use GroupSplines"
                )
            if slot not in changed:
                groups = [group for group, _ in patches[setting]]
                shifts = [shift for _, shift in patches[setting]]
                fits[setting] = Patches(
                    torch.tensor(groups, dtype=torch.int64, device=device),
                    torch.stack(shifts) if shifts else probs.new_zeros(0, n_bins),
                    probs[slot],
                )
        if len(changed) < len(running):
            probs, running = probs[sorted(changed)], [running[slot] for slot in sorted(changed)]
    return [fits[setting] for setting in range(len(alphas))]


def apply_hkrr(probs: Tensor, groups: Tensor, group: Tensor, shift: Tensor) -> Tensor:
    """Replay the patches on ``(N,)`` float64 probabilities."""
    if group.shape[0] == 0:
        return probs
    # Counted in bins, a score's whole part is its bin. A score of 1 gets a copy of the last.
    top = shift.shape[1] * EDGE_SLACK
    tables, position = torch.cat([shift, shift[:, -1:]], 1) * top, probs * top
    members = groups.T.to(probs.dtype, memory_format=torch.contiguous_format)
    # A traced program cannot read the list of groups, and has to copy a row for each patch.
    traced = torch.compiler.is_compiling()
    columns = (members.index_select(0, group) if traced else members).unbind()
    for index, table in zip(
        range(len(columns)) if traced else group.tolist(), tables.unbind(), strict=True
    ):
        move = table.index_select(0, position.long())
        position = torch.addcmul(position, move, columns[index]).clamp_(0, top)
    return position / top
