"""Is a group's error more than noise? One test, adjusted across groups by their joint maximum."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._audit.null import CalibratedLabels
from torchmc._inputs.rows import Rows
from torchmc._ops.cells import nearest_node
from torchmc._ops.policy import allocate, in_blocks
from torchmc._solvers.splines.overall import fit_global_curves, global_logits

_FOLDS = 5
_NODES = 65


class Comparison(NamedTuple):
    """``(G,)`` results. ``detectable`` is the shift in rate that four tests in five would find."""

    p_value: Tensor
    standard_error: Tensor
    detectable: Tensor


def residual_range(residuals: Tensor) -> Tensor:
    """The largest residual sum over any interval of scores (Kuiper's statistic).

    Residuals are ``(G, nodes, S)``. They are summed by mesh node first, so the order of tied rows
    cannot matter.
    """
    running = residuals.cumsum_(1)
    return running.amax(1).clamp(min=0) - running.amin(1).clamp(max=0)


def compare_with_noise(
    rows: Rows, null: CalibratedLabels, alpha: float, simulations: int
) -> Comparison:
    """Test each group's residuals against those that ``null`` draws for the same rows."""
    # One more row's worth of spread keeps a single event in a tiny group from setting the bar.
    unit = (null.variance + null.typical_weight.square()).sqrt() / null.total
    draws = null.residuals(simulations, _NODES, list(range(unit.shape[0])))
    maxima = torch.cat([(residual_range(r) / unit[:, None]).nan_to_num().amax(0) for r in draws])

    def residuals(block: slice) -> tuple[Tensor, Tensor]:
        part = rows.take(block)
        return nearest_node(part.score, _NODES), part.weighted(part.score - part.target)

    sums = rows.groups.add_sums(unit.new_zeros(unit.shape[0], _NODES), residuals)
    observed = residual_range(sums[..., None])[:, 0] / null.total / unit
    as_large = (maxima[:, None] >= observed * (1 - 1e-4) - 1e-7).sum(0)  # ties count against
    p_value = ((as_large.double() + 1) / (simulations + 1)).masked_fill(observed.isnan(), torch.nan)
    detectable = maxima.quantile(1 - alpha) * unit + 0.84 * null.standard_error
    return Comparison(p_value, null.standard_error, detectable)


def cross_fitted_probs(rows: Rows) -> Tensor:
    """Each row's probability after a global recalibration that never saw its label."""
    count = rows.score.shape[0]
    if count < 2:
        return rows.score
    logits, folds = in_blocks(torch.logit, rows.score), min(_FOLDS, count)
    curves, probs = fit_global_curves(rows._replace(score=logits), folds), allocate(logits, count)
    for fold, curve in enumerate(zip(*curves, strict=True)):
        probs[fold::folds] = global_logits(logits[fold::folds], *curve).sigmoid_()
    return probs
