"""The HKRR multicalibration head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from torchmc._inputs.arguments import MAX_BINS, check_count, with_everyone
from torchmc._inputs.rows import LogitRows
from torchmc._ops.cells import bin_index
from torchmc._ops.policy import can_look
from torchmc._solvers.hkrr import PATCHES_AT_A_TIME, apply_hkrr, bin_means, fit_hkrr
from torchmc.heads.base import Head, Tables


def audited_rows(head: Head, rows: LogitRows) -> LogitRows:
    """The rows with the groups that a head with ``include_all`` works on."""
    if head.settings["include_all"]:
        return replace(rows, groups=rows.groups.with_everyone())
    if rows.groups.num_groups == 0:
        raise ValueError(f"{head!r} has nothing to calibrate without groups")
    return rows


class HKRR(Head):
    """Patch miscalibrated cells until none is left (Hébert-Johnson et al., arXiv 1711.08513).

    A cell is a group and a bin of the current score. One that holds at least ``alpha / n_bins``
    of its group, and whose mean label and mean score differ by ``alpha / 2`` or more, has the
    difference added to its scores.

    Args:
        alpha: The tolerance, from 0.001 to 1.
        n_bins: The number of equal-width bins.
        discretize: End by mapping each bin to its mean calibration score.
        include_all: Treat the whole population as one more group.

    >>> import torch
    >>> logits, groups = torch.zeros(4), torch.tensor([[True], [True], [False], [False]])
    >>> HKRR(alpha=0.1).fit(logits, [0.75, 0.75, 0.5, 0.5], groups)(logits, groups)
    tensor([0.7500, 0.7500, 0.5000, 0.5000])
    """

    uses_groups = True
    table_names = ("group", "shift", "levels")
    group: Tensor
    shift: Tensor
    levels: Tensor  # empty unless the head discretizes

    def __init__(
        self, alpha: float, n_bins: int = 10, discretize: bool = True, include_all: bool = True
    ) -> None:
        if not 0.001 <= alpha <= 1:
            raise ValueError(f"alpha must lie between 0.001 and 1, not {alpha!r}")
        super().__init__(
            alpha=float(alpha),
            n_bins=check_count("n_bins", n_bins, MAX_BINS),
            discretize=bool(discretize),
            include_all=bool(include_all),
        )

    def _batch_key(self) -> tuple[object, ...]:
        return self.settings["n_bins"], self.settings["include_all"]

    @classmethod
    def _solve_batch(cls, heads: Sequence[Self], rows: LogitRows) -> list[Tables]:
        rows = audited_rows(heads[0], rows)
        n_bins, weight = heads[0].settings["n_bins"], rows.weight_or_ones()
        fits = fit_hkrr(rows, [head.settings["alpha"] for head in heads], n_bins)
        return [
            {
                "group": group,
                "shift": shift,
                "levels": bin_means(probs, probs, weight, n_bins)
                if head.settings["discretize"]
                else probs[:0],
            }
            for head, (group, shift, probs) in zip(heads, fits, strict=True)
        ]

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        return self._predict_batch([self], logits, groups)[0]

    @classmethod
    def _predict_batch(cls, heads: Sequence[Self], logits: Tensor, groups: Tensor) -> Tensor:
        group, shift = [head.group for head in heads], [head.shift for head in heads]
        probs = apply_hkrr(logits.sigmoid(), with_everyone(groups), group, shift)
        levels = torch.stack([head.levels for head in heads])
        return levels.gather(1, bin_index(probs, levels.shape[1])) if levels.shape[1] else probs

    def _serving_key(self) -> tuple[object, ...]:
        return self.shift.shape[1], self.levels.shape[0]

    def _numbers_a_row(self, logits: Tensor) -> int:
        return 2 if can_look(logits) else PATCHES_AT_A_TIME
