"""Is a group's error more than noise? One test, adjusted across groups by their joint maximum."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._audit.null import CalibratedLabels, nearest_node
from torchmc._inputs.rows import Rows
from torchmc._ops.tally import mean_residuals, tally
from torchmc._solvers.splines.corrections import fit_global_curve, global_logits, pool_by_score

_FOLDS = 5
_NODES = 65


class Comparison(NamedTuple):
    """``(G,)`` results. ``detectable`` is the shift in rate that four tests in five would find."""

    p_value: Tensor
    standard_error: Tensor
    detectable: Tensor


def residual_range(residuals: Tensor) -> Tensor:
    """The largest residual sum over any interval of scores (Kuiper's statistic).

    Residuals are summed by mesh node first, so the order of tied rows cannot matter.
    """
    running = residuals.cumsum(-1)
    return running.amax(-1).clamp(min=0) - running.amin(-1).clamp(max=0)


def compare_with_noise(
    rows: Rows, null: CalibratedLabels, alpha: float, simulations: int, seed: int
) -> Comparison:
    """Test each group's residuals against those that ``null`` draws for the same rows."""
    # One more row's worth of spread keeps a single event in a tiny group from setting the bar.
    unit = (null.variance + null.typical_weight.square()).sqrt() / null.total
    draws = null.draw(simulations, seed, _NODES)
    maxima = torch.cat([(residual_range(drawn) / unit).nan_to_num().amax(1) for drawn in draws])
    sums = tally(rows, lambda probs, residual: ([nearest_node(probs, _NODES)], [residual]), _NODES)
    observed = residual_range(mean_residuals(sums)) / unit
    as_large = (maxima[:, None] >= observed * (1 - 1e-4) - 1e-7).sum(0)  # ties count against
    p_value = ((as_large.double() + 1) / (simulations + 1)).masked_fill(observed.isnan(), torch.nan)
    detectable = maxima.quantile(1 - alpha) * unit + 0.84 * null.standard_error
    return Comparison(p_value, null.standard_error, detectable)


def cross_fitted_probs(rows: Rows) -> Tensor:
    """Each row's probability after a global recalibration that never saw its label."""
    logits, probs = rows.score.logit(), rows.score.clone()
    if probs.shape[0] < 2:
        return probs
    pools = pool_by_score(rows._replace(score=logits), _FOLDS)
    for fold in range(min(_FOLDS, probs.shape[0])):
        curve = fit_global_curve(pools[:fold].sum(0) + pools[fold + 1 :].sum(0))
        probs[fold::_FOLDS] = global_logits(logits[fold::_FOLDS].contiguous(), *curve).sigmoid()
    return probs
