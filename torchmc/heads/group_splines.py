"""The default head: multicalibration with nothing to tune."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchmc._errors.noise.model import traits_of
from torchmc._inputs.arguments import name_groups
from torchmc._inputs.rows import LogitRows
from torchmc._inputs.splitting import as_outcomes
from torchmc._ops.policy import can_look, in_blocks
from torchmc._solvers.labels.corrections import (
    LabelCorrections,
    corrected_label_logits,
    fit_label_corrections,
)
from torchmc._solvers.labels.curves import LabelCurves, fit_label_curves, label_logits
from torchmc._solvers.labels.evidence import calibrated, weighed_entries
from torchmc._solvers.splines.corrections import Corrections, corrected_logits, fit_corrections
from torchmc._solvers.splines.moves import tally_moves
from torchmc._solvers.splines.overall import fit_global_curves, global_logits, squash
from torchmc._solvers.splines.reweighting import reweighted
from torchmc._solvers.splines.unknown_levels import (
    Partitions,
    find_partitions,
    with_unknown_as_average,
)
from torchmc.heads.adjustments import Adjustments
from torchmc.heads.base import Head, Tables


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

    uses_groups = smooth = borrows_across_labels = True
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
        self._check_ready()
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
        evidence, noise = reweighted(rows, traits_of(rows))
        (knots,), (values,) = fit_global_curves(evidence)
        logits = global_logits(rows.logits, knots, values)
        corrections, corrected = fit_corrections(evidence.with_logits(logits), noise)
        return {
            "global_knots": knots,
            "global_values": values,
            **corrections._asdict(),
            **find_partitions(rows)._asdict(),
            **tally_moves(rows.with_probs(in_blocks(torch.sigmoid, logits)), corrected),
        }

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        logits = global_logits(logits, self.global_knots, self.global_values)
        member = with_unknown_as_average(groups, self._tables(Partitions))
        return corrected_logits(logits, member, self._tables(Corrections)).sigmoid()

    def _solve_labels(self, rows: LogitRows) -> Tables:
        entries, noise = weighed_entries(rows)
        curves, shares = (
            fit_label_curves(entries),
            rows.group_weights() / rows.weight_or_ones().sum(),
        )
        entries = calibrated(entries, curves)
        corrections = fit_label_corrections(entries, curves.standard, rows.groups, shares, noise)
        return {**curves._asdict(), **corrections._asdict(), **find_partitions(rows)._asdict()}

    def _predict_labels(self, logits: Tensor, groups: Tensor) -> Tensor:
        grid, values, standard = self._tables(LabelCurves)
        logits = label_logits(squash(logits), grid, values)
        member = with_unknown_as_average(groups, self._tables(Partitions))
        corrections = self._tables(LabelCorrections)
        return corrected_label_logits(logits, member, standard, corrections).sigmoid()

    def _numbers_a_row(self, logits: Tensor) -> int:
        return 32 + self.num_groups // 2 + (0 if can_look(logits) else self.knot_mass.shape[0] ** 2)
