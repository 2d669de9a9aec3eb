"""The noise of each row and each group, which the audit's test and the head's shrinkage share.

It starts from independent 0/1 labels. Weights that depend on the label, soft labels and clusters
each change it by a factor that is estimated from the rows. Every such factor is a ratio of sums
that a true error inflates alike, so that an error does not hide itself.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._errors.noise.clusters import HALF_TRUSTED, design_effects, leaning_on
from torchmc._errors.noise.weights import both_weights, label_tilt, variance_by_own_weights
from torchmc._inputs.rows import ProbRows, Rows
from torchmc._ops.policy import in_blocks, read_numbers


class Noise(NamedTuple):
    """Of sums of weighted residuals, if the scores are calibrated.

    Attributes:
        of_rows: ``(N,)`` each row's part of the variance.
        lean: ``(N,)`` its third moment over that.
        total: ``(G,)`` each group's weight.
        variance: ``(G,)`` of the group's sum.
        jump: ``(G,)`` how far one event typically moves that sum.
        doubt: ``(G,)`` one over the variance's degrees of freedom; 0 if it is known.
    """

    of_rows: Tensor
    lean: Tensor
    total: Tensor
    variance: Tensor
    jump: Tensor
    doubt: Tensor

    @property
    def standard_error(self) -> Tensor:
        return self.variance.sqrt() / self.total

    def inflated(self, of_rows: Tensor, of_groups: Tensor) -> "Noise":
        """As if events came that many at a time."""
        return self._replace(
            of_rows=self.of_rows * of_rows,
            lean=self.lean * of_rows,
            variance=self.variance * of_groups,
            jump=self.jump * of_groups,
        )


class Traits(NamedTuple):
    """How rows differ from independent observations of 0 or 1 that weigh alike."""

    weighted: bool
    soft: bool
    clustered: bool


def traits_of(rows: Rows) -> Traits:
    lightest, heaviest = rows.weight_of_each().aminmax()
    is_soft = in_blocks(lambda target: target.frac() > 0, rows.target).any()
    weighted, soft = read_numbers([heaviest > lightest * (1 + 1e-9), is_soft])
    return Traits(bool(weighted), bool(soft), rows.cluster is not None)


def independent_noise(rows: ProbRows, tilt: Tensor | None = None) -> Noise:
    """Of independent 0/1 labels, whose log weight is higher by ``tilt`` if they are 1."""
    probs = rows.probs
    variance = in_blocks(lambda p: torch.addcmul(p, p, p, value=-1), probs)
    if rows.weight is None:
        lean, total = in_blocks(lambda p: 1 - 2 * p, probs), rows.group_weights()
        of_groups, jump = rows.groups.totals(variance.__getitem__), torch.ones_like(total)
    else:
        if_0, if_1 = both_weights(rows, probs.new_zeros(()) if tilt is None else tilt)
        variance *= if_0 * if_1 * rows.count_or_ones()
        lean, jump = (1 - probs) * if_1 - probs * if_0, torch.lerp(if_1, if_0, probs) * rows.weight
        total, of_groups, jump = rows.groups.totals(
            lambda block: torch.stack([rows.weight_or_ones()[block], variance[block], jump[block]])
        )
        jump = jump / total
    return Noise(variance, lean, total, of_groups, jump, torch.zeros_like(total))


def measured_noise(rows: ProbRows, traits: Traits) -> Noise:
    """For rows with these ``traits``, whose last group is everyone, and no rates for labels."""
    noise = independent_noise(rows, label_tilt(rows) if traits.weighted else None)
    if traits.weighted:
        noise = _with_own_weights(noise, rows)
    if not (traits.soft or traits.clustered):
        return noise

    def terms(block: slice) -> Tensor:
        part = rows.take(block)
        both = torch.stack([(part.target - part.probs).square(), part.target * (1 - part.target)])
        return part.weighted(both * part.weight_of_each())

    (squares, softness), if_independent = rows.groups.totals(terms), noise.of_rows
    if traits.soft:
        noise = _with_soft_labels(noise, squares, squares + softness)
    if traits.clustered:
        effects = design_effects(rows, if_independent, squares, squares / noise.jump.square())
        noise = noise.inflated(effects.of_rows, effects.of_groups)
        noise = noise._replace(doubt=noise.doubt + effects.doubt)
    return noise


def _with_own_weights(noise: Noise, rows: ProbRows) -> Noise:
    """Rows may have been sampled at other rates in one group than in another."""
    own, seen = variance_by_own_weights(rows)
    variance = leaning_on(noise.variance, own, seen / (seen + HALF_TRUSTED))
    estimated = (
        1 - variance.minimum(noise.variance) / variance.maximum(noise.variance)
    ).nan_to_num()
    return noise._replace(variance=variance, doubt=estimated.square() / (2 * seen).clamp(min=2))


def _with_soft_labels(noise: Noise, squares: Tensor, if_hard: Tensor) -> Noise:
    """Scale by the squared residuals over what 0/1 labels with those means would have given."""
    one_event = noise.jump.square()
    pooled = (squares[-1] + one_event[-1]) / (if_hard[-1] + one_event[-1])
    own = (squares / if_hard).nan_to_num(1)
    return noise.inflated(pooled, leaning_on(pooled, own, if_hard / (if_hard + one_event)))
