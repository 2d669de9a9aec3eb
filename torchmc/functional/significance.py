"""Is a group's error more than noise? One test, adjusted across groups by their joint maximum."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.functional.inputs import Rows
from torchmc.functional.noise import CalibratedLabels
from torchmc.functional.smooth import smooth_error
from torchmc.functional.splines import fit_global_curve, global_logits

_FOLDS = 5
_FLOOR_SIMULATIONS = 200


class Comparison(NamedTuple):
    """``(G,)`` results. ``detectable`` is the shift in rate that four tests in five would find."""

    p_value: Tensor
    standard_error: Tensor
    detectable: Tensor
    noise_floor: Tensor
    noise_ceiling: Tensor


def residual_range(residuals: Tensor) -> Tensor:
    """The largest residual sum over any interval of scores (Kuiper's statistic).

    Residuals are summed by mesh node first, so the order of tied rows cannot matter.
    """
    running = residuals.cumsum(-1)
    return running.amax(-1).clamp(min=0) - running.amin(-1).clamp(max=0)


def _coarsened(residuals: Tensor, nodes: int) -> Tensor:
    """Linear binning on a mesh of every k-th node, from that on the whole mesh."""
    fine = torch.linspace(0, nodes - 1, residuals.shape[-1], dtype=residuals.dtype)
    shares = (1 - (fine[:, None] - torch.arange(nodes)).abs()).clamp(min=0)
    return residuals @ shares.to(residuals.device)


def compare_with_noise(
    rows: Rows, residuals: Tensor, alpha: float, simulations: int, seed: int, floors: bool = True
) -> Comparison:
    """Test the ``(G, NODES)`` mean residuals of rows that are in canonical order."""
    null = CalibratedLabels(rows)
    # One more row's worth of spread keeps a single event in a tiny group from setting the bar.
    unit = (null.variance + null.typical_weight.square()).sqrt() / null.total
    largest, errors, measured = [], [], 0
    for simulated in null.draw(simulations, seed):
        largest.append((residual_range(simulated) / unit).nan_to_num().amax(1))
        if floors and measured < _FLOOR_SIMULATIONS:
            errors.append(smooth_error(simulated, tolerance=0.01))
            measured += simulated.shape[0]
    maxima = torch.cat(largest)
    observed = residual_range(_coarsened(residuals, null.nodes)) / unit
    as_large = (maxima[:, None] >= observed * (1 - 1e-4) - 1e-7).sum(0)  # ties count against
    p_value = ((as_large.double() + 1) / (simulations + 1)).masked_fill(observed.isnan(), torch.nan)
    detectable = maxima.quantile(1 - alpha) * unit + 0.84 * null.standard_error
    noise = torch.cat(errors).double() if errors else torch.full_like(unit[None], torch.nan)
    return Comparison(
        p_value, null.standard_error, detectable, noise.mean(0), noise.quantile(0.95, 0)
    )


def cross_fitted_probs(rows: Rows) -> Tensor:
    """Each row's probability after a global recalibration that never saw its label."""
    logits = rows._replace(score=rows.score.logit(), groups=rows.groups[:, :0])
    fold = torch.arange(rows.score.shape[0], device=rows.score.device) % _FOLDS
    probs = rows.score.clone()
    for held in range(min(_FOLDS, probs.shape[0]) if probs.shape[0] > 1 else 0):
        curve = fit_global_curve(logits.take((fold != held).nonzero()[:, 0]))
        probs[held::_FOLDS] = global_logits(
            logits.score[held::_FOLDS].contiguous(), *curve
        ).sigmoid()
    return probs
