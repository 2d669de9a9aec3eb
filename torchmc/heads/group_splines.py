"""The default head: multicalibration with nothing to tune."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchmc._errors.noise.model import traits_of
from torchmc._errors.scale import Scale
from torchmc._inputs.arguments import name_groups
from torchmc._inputs.rows import LogitRows, ProbRows
from torchmc._inputs.splitting import as_outcomes
from torchmc._ops.cells import nearest_node
from torchmc._ops.policy import can_look, in_blocks
from torchmc._solvers.splines.corrections import Corrections, corrected_logits, fit_corrections
from torchmc._solvers.splines.evidence import as_evidence
from torchmc._solvers.splines.overall import fit_global_curves, global_logits
from torchmc._solvers.splines.partitions import Partitions, find_partitions, with_unknown_as_average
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
        scores: ``(T,)`` globally calibrated scores: 0, 0.1, ..., 1 or, for a rare outcome, equal
            steps of log odds.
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
    validation set. A higher score never gives a lower probability in the same groups.

    >>> rural = (torch.arange(2000) < 500)[:, None]
    >>> logits, target = torch.zeros(2000), torch.where(rural[:, 0], 0.8, 0.5)
    >>> head = GroupSplines().fit(logits, target, rural)
    >>> head(torch.zeros(2), torch.tensor([[True], [False]])).round(decimals=2)
    tensor([0.8000, 0.5000])
    """

    uses_groups = smooth = True
    table_names = (
        *("global_knots", "global_values", *Corrections._fields, *Partitions._fields),
        *("moved_rows", "moved_by", "moved_at"),
    )
    later_tables = ("knot_mass", *Partitions._fields, "moved_at")
    global_knots: Tensor
    global_values: Tensor
    knot_mass: Tensor
    moved_rows: Tensor
    moved_by: Tensor
    moved_at: Tensor

    def __init__(self) -> None:
        super().__init__()

    def explain(self, group_names: Sequence[str] | None = None) -> Adjustments:
        """How far each group was moved at each score, and on how many rows."""
        self._check_ready(self.moved_by)
        if group_names is None and self.groups is not None:
            group_names = self.groups.names
        counts, scores = self.moved_rows.cpu(), self.moved_at.cpu()
        if not len(scores):
            scores = torch.arange(counts.shape[1], device=counts.device).double() / 10
        names = name_groups(group_names, self.num_groups)
        shift = self.moved_by.cpu().masked_fill(counts == 0, math.nan)
        return Adjustments(names, counts.sum(1), scores, shift, counts)

    def _solve(self, rows: LogitRows) -> Tables:
        rows = as_outcomes(rows)
        evidence, noise = as_evidence(rows, traits_of(rows))
        (knots,), (values,) = fit_global_curves(evidence)
        logits = global_logits(rows.logits, knots, values)
        corrections, corrected = fit_corrections(evidence.with_logits(logits), noise)
        return {
            "global_knots": knots,
            "global_values": values,
            **corrections._asdict(),
            **find_partitions(rows)._asdict(),
            **_moves(rows.with_probs(in_blocks(torch.sigmoid, logits)), corrected),
        }

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        logits = global_logits(logits, self.global_knots, self.global_values)
        corrections, partitions = (
            [getattr(self, name) for name in kind._fields] for kind in (Corrections, Partitions)
        )
        member = with_unknown_as_average(groups, Partitions(*partitions))
        return corrected_logits(logits, member, Corrections(*corrections)).sigmoid()

    def _numbers_a_row(self, logits: Tensor) -> int:
        return 32 + self.num_groups // 2 + (0 if can_look(logits) else self.knot_mass.shape[0] ** 2)


def _moves(rows: ProbRows, corrected: Tensor) -> Tables:
    """What ``explain`` shows, from globally calibrated probabilities and the final logits."""
    scale = Scale(rows)
    scores = scale.mesh(_EXPLAINED_SCORES)

    def spread(block: slice) -> tuple[Tensor, Tensor]:
        part = rows.take(block)
        node, probs = nearest_node(scale.drawn(part.probs), _EXPLAINED_SCORES), part.probs
        moved = corrected[block]
        if scale.is_rare:  # the rows at a node differ severalfold, so each move is taken to it
            probs = scores.take(node)
            moved = moved - part.probs.logit() + probs.logit()
        change = part.weighted(moved.sigmoid() - probs)
        return node, torch.stack([part.count_or_ones(), part.weight_or_ones(), change])

    sums = corrected.new_zeros(3, rows.groups.num_groups, _EXPLAINED_SCORES)
    counts, mass, change = rows.groups.add_sums(sums, spread)
    return {
        "moved_rows": counts.round().long(),
        "moved_by": torch.where(counts > 0, change / mass, 0),
        "moved_at": scores,
    }
