"""The first stage of ``GroupSplines``: one rising curve for everyone."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._inputs.rows import LogitRows
from torchmc._ops.cells import add_cell_sums, empty_sums
from torchmc._ops.policy import HOST, in_blocks, moved, row_blocks
from torchmc._solvers.isotonic import interpolate
from torchmc._solvers.logistic import fit_logistic
from torchmc._solvers.newton import minimise
from torchmc._solvers.splines.knots import (
    equal_cells,
    histogram,
    knot_count,
    locate,
    place_knots,
    smooth_basis,
)
from torchmc._solvers.splines.likelihood import Apart, Placed, on_intervals
from torchmc._solvers.splines.posterior import Posterior
from torchmc._solvers.splines.shrinkage import Belief, Shrinkage, on_a_grid

BELIEF = Belief((0.1, 0.1, 0.05), overall=1.5, between_kinds=0.7, between_groups=0.1)
_STRAIGHT, _FARTHEST = 10.0, 3000.0
_LEAST_SLOPE = 1e-3
_POOLS = 2048  # shared among the folds


def squash(logits: Tensor) -> Tensor:
    """The identity within +-10, then logarithmic up to +-18 for infinite logits."""
    straight = logits.clamp(-_STRAIGHT, _STRAIGHT)
    beyond = (logits - straight).clamp(-_FARTHEST, _FARTHEST)
    return straight + beyond.sign() * (1 + beyond.abs()).log()


def global_logits(logits: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    return in_blocks(lambda some: interpolate(squash(some), knots, values), logits)


def fit_global_curves(
    rows: LogitRows, fold: Tensor | None = None, folds: int = 1
) -> tuple[Tensor, ...]:
    """``(folds, K)`` knots and strictly rising values of the calibrated logit on the squashed one.

    A weight of 1 is one observation's worth. Given each row's ``fold``, each fold's curve is fitted
    to the others. Only the pools leave the device: the rest is work the size of the parameters.
    """
    pools = _pool_by_score(rows, fold, folds).to(HOST)
    if folds > 1:
        # Where one fold has every row, its own rows give it knots, and no evidence.
        pools = (1 - (1 - 1e-12) * torch.eye(folds, dtype=pools.dtype, device=HOST)) @ pools
    return moved(rows.logits.device, *fit_to_pools(pools))


def _pool_by_score(rows: LogitRows, fold: Tensor | None, folds: int) -> Tensor:
    """``(3, folds, cells)`` sums over rows this close in score: all that a curve needs."""
    low, high = squash(torch.stack(rows.logits.aminmax()))
    cells = _POOLS // folds
    sums = empty_sums(rows.logits, 3, folds * cells)
    for block in row_blocks(rows.logits.shape[0], 16, sums.device):
        part = rows.take(block)
        position = squash(part.logits)
        cell = equal_cells(position, low, high, cells)
        if fold is not None:
            cell.add_(fold[block], alpha=cells)
        values = torch.stack([torch.ones_like(position), position, part.target])
        add_cell_sums(sums, cell, part.weighted(values))
    return sums.unflatten(1, (folds, cells))


def fit_to_pools(
    pools: Tensor,
    centre: Callable[[Tensor], Tensor] | None = None,
    belief: Belief = BELIEF,
    shrinkage: type[Shrinkage] = Shrinkage,
) -> tuple[Tensor, Tensor]:
    """``(B, K)`` knots and values for ``(3, B, cells)`` pools on the host.

    The prior is centred on changing nothing, or on the curve ``centre``.
    """
    weight, position, target = pools[..., pools[0].any(0)]
    position, target = position / weight, target / weight

    count = knot_count(weight.sum(1).mean(), 12, 0.2, most=40)
    knots, _ = mesh = place_knots(*histogram(position, weight), count)
    basis, scale = smooth_basis(mesh)
    interval, reach = locate(position, knots)
    cell = interval + (count - 1) * torch.arange(len(knots), device=HOST)[:, None]

    def at_pools(values: Tensor) -> Tensor:
        return values.gather(1, interval) + values.diff().gather(1, interval) * reach

    usual = knots if centre is None else centre(knots)
    offset = position if centre is None else at_pools(usual)
    placed = Placed(*(column.flatten() for column in (cell, reach, offset, target, weight)))
    likelihood = Apart(placed, on_intervals(basis))
    prior = shrinkage(
        on_a_grid(belief, scale), torch.ones_like(knots[:, :1]), ends_with_everyone=False
    )
    base_rate = (((weight * target).sum(1) + 0.5) / (weight.sum(1) + 1)).logit()
    flat = torch.linalg.solve(basis, (base_rate[:, None] - usual)[..., None])[..., 0]
    point = minimise(Posterior(likelihood, prior), flat)

    free = usual + (basis @ point[..., None])[..., 0]
    precision = likelihood(point)[2][:, 0] + prior.precision[:, 0].diag_embed()
    values = _made_rising(free, basis @ precision.inverse() @ basis.mT, _LEAST_SLOPE * knots.diff())
    # Flattening a dip must not move the mean probability.
    before, after = at_pools(free), at_pools(values)
    values = values + fit_logistic(
        torch.ones_like(weight)[:, None], before.sigmoid(), weight, after
    )
    return _extended(knots, values)


def _made_rising(values: Tensor, covariance: Tensor, least_rise: Tensor) -> Tensor:
    """Hold the worst dip at its least rise until none is left, moving the least certain knots."""
    covariance = covariance + torch.full_like(values[0], 1e-8).diag()
    curve = torch.arange(len(values), device=HOST)
    for _ in range(least_rise.shape[1]):
        shortfall, k = (least_rise - values.diff()).max(1)
        if not (dips := shortfall >= 1e-9).any():
            break
        response = (covariance[curve, k + 1] - covariance[curve, k]) * dips[:, None]
        variance = (response[curve, k + 1] - response[curve, k]).clamp(min=1e-9)[:, None]
        values = values + response * (shortfall[:, None] / variance)
        covariance = covariance - (response / variance)[:, :, None] * response[:, None]
    return values[:, :1] + pad(values.diff().maximum(least_rise).cumsum(1), (1, 0))


def _extended(knots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Past the calibration scores, carry on at the mean slope, and no faster than the model."""
    outer_knots, outer_values = knots[:, [0, -1]], values[:, [0, -1]]
    slope = (outer_values.diff() / outer_knots.diff()).clamp(max=1)
    ends = (squash(knots.new_tensor([-torch.inf, torch.inf])) * 1.01).expand_as(outer_knots)
    beyond = outer_values + slope * (ends - outer_knots)
    return (
        torch.cat([ends[:, :1], knots, ends[:, 1:]], 1),
        torch.cat([beyond[:, :1], values, beyond[:, 1:]], 1),
    )
