"""Whole vectors of class probabilities, by group, with nothing to tune."""

from dataclasses import replace

from torch import Tensor

from torchmc._errors.noise.model import measured_noise, traits_of
from torchmc._inputs.classes import as_class_logits
from torchmc._inputs.rows import LogitRows
from torchmc._inputs.splitting import as_outcomes
from torchmc._inputs.tasks import MULTICLASS, TOP_LABEL
from torchmc._ops.policy import in_blocks
from torchmc._solvers.softmax.curve import Curve, curved, fit_curve
from torchmc._solvers.softmax.linear import Linear, corrected, fit_linear
from torchmc._solvers.splines.unknown_levels import (
    Partitions,
    find_partitions,
    with_unknown_as_average,
)
from torchmc.heads.base import Tables
from torchmc.heads.class_vector import ClassVector

MAX_GROUPS = 256


class GroupSoftmax(ClassVector):
    """``(N, K)`` logits to ``(N, K)`` probabilities, corrected as far as the labels justify.

    From one temperature it grows through a bend, a bias and a scale for each class, and terms
    between classes, to a shift of each class and a temperature for each group. It may change
    which class is the likeliest.

    >>> import torch
    >>> rural = (torch.arange(3000) < 1500)[:, None]
    >>> target = torch.where(rural[:, 0], torch.arange(3000) % 2, torch.arange(3000) % 3)
    >>> head = GroupSoftmax().fit(torch.zeros(3000, 3), target, rural)
    >>> head(torch.zeros(2, 3), torch.tensor([[True], [False]])).round(decimals=1)
    tensor([[0.5000, 0.5000, 0.0000],
            [0.3000, 0.3000, 0.3000]])
    """

    task = MULTICLASS
    uses_groups = smooth = True
    table_names = (*Curve._fields, *Linear._fields, *Partitions._fields)
    scales: Tensor

    def __init__(self) -> None:
        super().__init__()

    @property
    def num_classes(self) -> int:
        return self.scales.shape[0]

    def _read_logits(self, logits: Tensor) -> Tensor:
        if (classes := as_class_logits(logits).shape[1]) != self.num_classes:
            raise ValueError(f"logits has {classes} classes, but the fit had {self.num_classes}")
        return logits

    def _solve(self, rows: LogitRows) -> Tables:
        if rows.groups.num_groups > MAX_GROUPS:
            raise ValueError(f"GroupSoftmax takes up to {MAX_GROUPS} groups")
        partitions, (rows, noise) = find_partitions(rows), _reweighted(rows)
        curve = fit_curve(rows)
        log_probs = in_blocks(
            lambda logits: curved(logits.double(), curve).float(),
            rows.logits,
            width=4 * rows.logits.shape[1],
        )
        linear = fit_linear(rows.with_logits(log_probs), noise)
        return {**curve._asdict(), **linear._asdict(), **partitions._asdict()}

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        member = with_unknown_as_average(groups, self._tables(Partitions))
        return corrected(curved(logits, self._tables(Curve)), member, self._tables(Linear)).softmax(
            1
        )

    def _numbers_a_row(self, logits: Tensor) -> int:
        return 8 * logits.shape[1] + self.num_groups


def _reweighted(rows: LogitRows) -> tuple[LogitRows, Tensor]:
    """Rows whose weights count observations, and ``(G,)`` how much noisier each group is.

    Both are judged by one outcome, whether the likeliest class is the label, against its mean.
    """
    right = TOP_LABEL.outcome(rows.logits, rows.target)
    mean = rows.weight_or_ones() @ right / rows.weight_or_ones().sum()
    scored = replace(rows, target=right).with_probs(mean.clamp(0.01, 0.99).expand_as(right))
    scored = as_outcomes(scored).with_everyone()
    if not any(traits := traits_of(scored)):
        return replace(rows, weight=rows.count), right.new_ones(rows.groups.num_groups)
    noise = measured_noise(scored, traits)
    ratio = noise.variance / (noise.total * scored.probs[0] * (1 - scored.probs[0]))
    weight = rows.weight_or_ones() / ratio[-1]
    return replace(rows, weight=weight), (ratio / ratio[-1])[:-1].nan_to_num(1)
