"""The HKRR multicalibration head."""

from collections.abc import Sequence
from typing import Self

from torch import Tensor

from torchmc._inputs.rows import MAX_BINS, Rows, check_count, with_everyone
from torchmc._ops.cells import bin_index
from torchmc._solvers.hkrr import apply_hkrr, bin_means, fit_hkrr
from torchmc.heads.base import Head, Tables


def audited_rows(head: Head, rows: Rows) -> Rows:
    """The rows with the groups that a head with ``include_all`` works on."""
    if head.settings["include_all"]:
        return rows._replace(groups=with_everyone(rows.groups))
    if rows.groups.shape[1] == 0:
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
    def _solve_batch(cls, heads: Sequence[Self], rows: Rows) -> list[Tables]:
        rows = audited_rows(heads[0], rows)._replace(score=rows.score.sigmoid())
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
        probs = apply_hkrr(logits.sigmoid(), with_everyone(groups), self.group, self.shift)
        n_levels = self.levels.shape[0]
        return self.levels[bin_index(probs, n_levels)] if n_levels else probs
