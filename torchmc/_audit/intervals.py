"""Each model's figures by group, with intervals, and its paired differences from the first.

Variances are sums of squared influences by cluster, so nothing is resampled.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist

import torch
from torch import Tensor

from torchmc._errors.figures import Entries, Figure, area_under_curve, means
from torchmc._inputs.rows import ProbRows
from torchmc._ops.cells import add_cell_sums
from torchmc._solvers.calibration_line import calibration_line

FIGURES = "ratio", "slope", "intercept", "log_loss", "brier", "auc"
AT_A_THRESHOLD = "selected", "fpr", "fnr"
_SHARES, _OF_ANY_SIGN = ("auc", *AT_A_THRESHOLD), ("slope", "intercept")


def figures_by_group(
    models: Sequence[ProbRows], threshold: float | None, alpha: float
) -> list[dict[str, Tensor]]:
    """For each model ``(G,)`` columns. All have the same rows, and no rates for labels."""
    first, normal = models[0], NormalDist().inv_cdf(1 - alpha / 2)
    ranks = [rows.probs.unique(return_inverse=True)[1] for rows in models]
    batches: list[list[dict[str, Tensor]]] = []
    for row, group, some in first.groups.entries(16):
        size, spread = len(some), _Spread(first, row, group - some.start, len(some), normal)
        weight, found = first.weight_or_ones()[row], []
        for rows, rank in zip(models, ranks, strict=True):
            entries = Entries(
                spread.group, weight, rows.target[row], rows.probs[row], rank[row], size
            )
            figures = dict(means(entries, threshold)) | calibration_line(entries)
            found.append(figures | {"auc": area_under_curve(entries, len(rank))})
        batches.append([dict(spread.columns(own, found[0])) for own in found])
    return [
        {name: torch.cat([batch[name] for batch in own]) for name in own[0]}
        for own in zip(*batches, strict=True)
    ]


class _Spread:
    """From the influences of a batch's entries to intervals."""

    def __init__(
        self, rows: ProbRows, row: Tensor, group: Tensor, size: int, normal: float
    ) -> None:
        self.group, self.size, self.normal = group, size, normal
        self.unit, self.unit_group, self.copies = None, group, rows.count_or_ones()[row]
        if rows.cluster is not None:
            span = len(rows.cluster)
            keys, self.unit = (group * span + rows.cluster[row]).unique(return_inverse=True)
            self.unit_group, self.copies = keys // span, torch.ones_like(keys, dtype=torch.float64)
        self.units = self._by_group(self.copies)

    def _by_group(self, values: Tensor) -> Tensor:
        return add_cell_sums(
            values.new_zeros(*values.shape[:-1], self.size), self.unit_group, values
        )

    def variance(self, influence: Tensor) -> tuple[Tensor, Tensor]:
        """``(B,)`` variances, and how many units of equal influence would give them."""
        if self.unit is not None:
            influence = add_cell_sums(torch.zeros_like(self.copies), self.unit, influence)
        square = influence.square() / self.copies
        second, fourth = self._by_group(torch.stack([square, square.square() / self.copies]))
        return second * self.units / (self.units - 1), (second.square() / fourth).nan_to_num(
            math.inf
        )

    def quantile(self, freedom: Tensor) -> Tensor:
        """Student's, by inverting the normal approximation of Wallace (1959)."""
        freedom = freedom.minimum(self.units - 1).clamp(min=1)
        normal = self.normal * (8 * freedom + 3) / (8 * freedom + 1)
        return (freedom * (normal.square() / freedom).expm1()).sqrt()

    def symmetric(self, value: Tensor, influence: Tensor) -> tuple[Tensor, Tensor]:
        variance, units = self.variance(influence)
        margin = self.quantile(2 * units) * variance.sqrt()
        return value - margin, value + margin

    def interval(self, name: str, figure: Figure) -> tuple[Tensor, Tensor]:
        """A share gets Wilson's interval, and another positive figure that of a Poisson count, each
        for as many observations as would have its variance (Kish, 1965).
        """
        value = figure.value
        if name in _OF_ANY_SIGN:
            return self.symmetric(value, figure.influence)
        variance, _ = self.variance(figure.influence)
        per_row, rows = self.variance(figure.base)
        bar, is_seen = self.quantile(rows - 1), variance > 1e-20 * value.square()
        if name in _SHARES:
            step = bar.square() * torch.where(is_seen, variance / (value * (1 - value)), per_row)
            margin = (step * value * (1 - value) + step.square() / 4).sqrt()
            return tuple(
                ((value + step / 2 + x) / (1 + step)).clamp(0, 1) for x in (-margin, margin)
            )  # type: ignore[return-value]
        unseen = self._one_event(figure) if name == "ratio" else per_row
        step = bar.square() * torch.where(is_seen, variance / value, unseen)
        margin = (step * value + step.square() / 4).sqrt()
        return (value + step / 2 - margin).clamp(min=0), value + step / 2 + margin

    def _one_event(self, figure: Figure) -> Tensor:
        """What one would add to the ratio of a group that had none."""
        assert figure.event is not None
        return self.variance((figure.base * figure.event).sqrt())[0]

    def columns(
        self, own: dict[str, Figure], first: dict[str, Figure]
    ) -> Iterator[tuple[str, Tensor]]:
        for name in (name for name in (*FIGURES, *AT_A_THRESHOLD) if name in own):
            figure, ends = own[name], (f"{name}_low", f"{name}_high")
            yield name, figure.value
            yield from zip(ends, self.interval(name, figure), strict=True)
            change, ends = (
                figure.value - first[name].value,
                (f"{name}_diff_low", f"{name}_diff_high"),
            )
            yield f"{name}_diff", change
            margins = (change, change)
            if own is not first:
                margins = self.symmetric(change, figure.influence - first[name].influence)
            yield from zip(ends, margins, strict=True)
