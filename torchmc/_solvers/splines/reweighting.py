"""How much each row and group can tell a fit, whatever its weights, labels and clusters.

A weighted log loss has the curvature ``sum(weight * p (1 - p))``, and a true likelihood's slope
has that as its variance too. So weights are scaled until the two agree over all rows, and what
difference is left within a group is that group's noise.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchmc._errors.noise.model import Traits, measured_noise
from torchmc._errors.noise.weights import label_tilt
from torchmc._inputs.rows import LogitRows, ProbRows
from torchmc._ops.policy import in_blocks
from torchmc._solvers.splines.overall import fit_global_curves, global_logits

_MOST_CUTS = 40


def reweighted(rows: LogitRows, traits: Traits) -> tuple[LogitRows, Tensor]:
    """Rows of logits whose weights count observations; and ``(G + 1,)`` noise, everyone last."""
    if not any(traits):
        ones = rows.target.new_ones(rows.groups.num_groups + 1)
        return replace(rows, weight=rows.count), ones
    # The noise depends on the probabilities, which a cautious first fit gives well enough.
    rows = replace(rows, weight=cautious_weights(rows, traits))
    (knots,), (values,) = fit_global_curves(rows)
    noise = noise_ratios(
        rows.with_probs(global_logits(rows.logits, knots, values).sigmoid_()), traits
    )
    return replace(rows, weight=rows.weight_or_ones() / noise[-1]), noise / noise[-1]


def cautious_weights(rows: LogitRows, traits: Traits) -> Tensor:
    """``(N,)`` that sum to the effective number of independent observations."""
    weight = _tamed(rows) if traits.weighted else rows.count_or_ones()
    return weight * (weight.sum() / (weight.square() / rows.count_or_ones()).sum())


def noise_ratios(rows: ProbRows, traits: Traits) -> Tensor:
    """``(G + 1,)`` the variance of the loss's slope over its curvature, everyone last."""
    probs = rows.probs.clamp(1e-12, 1 - 1e-12)
    rows = rows.with_probs(probs).with_everyone()
    curvature = rows.groups.totals(rows.weighted(probs * (1 - probs)).__getitem__)
    return (measured_noise(rows, traits).variance / curvature).nan_to_num(1).clamp(min=0.01)


def _tamed(rows: LogitRows) -> Tensor:
    """Weights of which none is over root N times their mean, apart from what its label explains.

    That is the bound of truncated importance sampling (Ionides, 2008). A heavier row would bend
    the curve to its own label, however little the fit as a whole were trusted.
    """
    count = rows.count_or_ones()
    rows = replace(rows, weight=rows.weight_or_ones() / rows.weight_of_each().max())
    of_label = (
        label_tilt(rows.with_probs(in_blocks(torch.sigmoid, rows.logits))) * rows.target
    ).exp()
    own = rows.weight_of_each() / of_label
    for _ in range(_MOST_CUTS):
        bound = (own * count).sum() / count.sum().sqrt()
        if own.max() <= 1.1 * bound:
            break
        own = own.minimum(bound)
    return own * of_label * count
