"""The default head: multicalibration with nothing to tune."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchmc._inputs.arguments import name_groups
from torchmc._inputs.rows import Rows
from torchmc._ops.cells import nearest_node
from torchmc._solvers.splines.corrections import Corrections, corrected_logits, fit_corrections
from torchmc._solvers.splines.overall import fit_global_curves, global_logits
from torchmc.heads.base import Head, Tables

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_EXPLAINED_SCORES = 11


@dataclass(frozen=True)
class Adjustments:
    """How far each group's calibration rows were moved beyond the global curve.

    Attributes:
        names: The groups.
        rows: ``(G,)`` calibration rows in each.
        scores: ``(T,)`` globally calibrated scores: 0, 0.1, ..., 1.
        shift: ``(G, T)`` mean change in probability of the group's rows nearest each score,
            from all the groups that they are in; NaN where it has none.
        counts: ``(G, T)`` how many rows that is.
    """

    names: list[str]
    rows: Tensor
    scores: Tensor
    shift: Tensor
    counts: Tensor

    def to_frame(self) -> "pd.DataFrame":
        """One row for each group and score that has rows: ``group, score, rows, shift``."""
        import pandas as pd

        group, score = self.counts.nonzero().T
        return pd.DataFrame(
            {
                "group": [self.names[index] for index in group.tolist()],
                "score": self.scores[score].numpy(),
                "rows": self.counts[group, score].numpy(),
                "shift": self.shift[group, score].numpy(),
            }
        )

    def plot(self) -> "Figure":
        """Each group's shift against the score."""
        from torchmc.plots import plot_adjustments

        return plot_adjustments(self)


class GroupSplines(Head):
    """A rising curve for everyone, then a smooth correction for each group, as its rows justify.

    How far to trust each group is estimated from the same rows, so there are no settings and no
    validation set. Without groups it keeps the ranking.

    >>> rural = (torch.arange(2000) < 500)[:, None]
    >>> logits, target = torch.zeros(2000), torch.where(rural[:, 0], 0.8, 0.5)
    >>> head = GroupSplines().fit(logits, target, rural)
    >>> head(torch.zeros(2), torch.tensor([[True], [False]])).round(decimals=2)
    tensor([0.8000, 0.5000])
    """

    uses_groups = smooth = True
    table_names = ("global_knots", "global_values", *Corrections._fields, "moved_rows", "moved_by")
    global_knots: Tensor
    global_values: Tensor
    moved_rows: Tensor
    moved_by: Tensor

    def __init__(self) -> None:
        super().__init__()

    def explain(self, group_names: Sequence[str] | None = None) -> Adjustments:
        """How far each group was moved at each score, and on how many rows."""
        self._check_ready(self.moved_by)
        if group_names is None and self.groups is not None:
            group_names = self.groups.names
        counts = self.moved_rows.cpu()
        scores = torch.arange(counts.shape[1], device=counts.device).double() / (
            counts.shape[1] - 1
        )
        names = name_groups(group_names, self.num_groups)
        shift = self.moved_by.cpu().masked_fill(counts == 0, math.nan)
        return Adjustments(names, counts.sum(1), scores, shift, counts)

    def _solve(self, rows: Rows) -> Tables:
        (knots,), (values,) = fit_global_curves(rows)
        logits = global_logits(rows.score, knots, values)
        corrections, corrected = fit_corrections(rows._replace(score=logits))

        def moves(block: slice) -> tuple[Tensor, Tensor]:
            before, weight = logits[block].sigmoid(), rows.weight_or_ones()[block]
            change = (corrected[block].sigmoid() - before) * weight
            amounts = torch.stack([torch.ones_like(before), weight, change])
            return nearest_node(before, _EXPLAINED_SCORES), amounts

        sums = logits.new_zeros(3, rows.groups.num_groups, _EXPLAINED_SCORES)
        counts, mass, change = rows.groups.add_sums(sums, moves)
        return {
            "global_knots": knots,
            "global_values": values,
            **corrections._asdict(),
            "moved_rows": counts.long(),
            "moved_by": torch.where(counts > 0, change / mass, 0),
        }

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        logits = global_logits(logits, self.global_knots, self.global_values)
        corrections = Corrections(*[getattr(self, name) for name in Corrections._fields])
        return corrected_logits(logits, groups, corrections).sigmoid()

    def _numbers_a_row(self, logits: Tensor) -> int:
        return 32 + self.num_groups // 2
