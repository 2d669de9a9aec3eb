"""The recipe of ``GroupSplines``: a rising global curve, then shrunken curves for the groups."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._inputs.rows import Rows, with_everyone
from torchmc._ops.cells import group_sums, row_blocks
from torchmc._solvers.isotonic import interpolate
from torchmc._solvers.logistic import fit_logistic
from torchmc._solvers.splines.curves import fit_curves
from torchmc._solvers.splines.knots import Mesh, along, equal_cells, place_knots
from torchmc._solvers.splines.shrinkage import Belief

_GLOBAL_BELIEF = Belief((0.1, 0.1, 0.05), overall=1.5, between_kinds=0.7, between_groups=0.1)
_GROUP_BELIEF = Belief((0.1, 0.05, 0.04), overall=1.0, between_kinds=0.5, between_groups=0.5)
_STRAIGHT, _FARTHEST = 10.0, 3000.0
_LEAST_SLOPE = 1e-3
_POOLS = 2048
_JOINT_GROUPS = 64
_MOST_PAIRS = 32
_PAIR_SURPRISE = 4.0  # in standard errors


class Corrections(NamedTuple):
    """For each of a row's terms, a broken line of its globally calibrated logit is added.

    Term t is the rows in both groups ``pairs[t]``; column G of the groups is everyone. ``curves``
    is ``(T, K)``: the value at the first of the ``(K,)`` ``knots``, then the rise to each next.
    """

    pairs: Tensor
    knots: Tensor
    curves: Tensor


def squash(logits: Tensor) -> Tensor:
    """The identity within +-10, then logarithmic up to +-18 for infinite logits."""
    straight = logits.clamp(-_STRAIGHT, _STRAIGHT)
    beyond = (logits - straight).clamp(-_FARTHEST, _FARTHEST)
    return straight + beyond.sign() * (1 + beyond.abs()).log()


def _as_observations(rows: Rows) -> Tensor:
    """Weights that sum to the effective number of rows."""
    weight = rows.weight_or_ones()
    weight = weight / weight.max()
    return weight * (weight.sum() / (weight @ weight))


def _label_variances(probs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's squared residual, and what its label being 0 or 1 would add to that."""
    return (target - probs).square(), target * (1 - target)


def _label_noise(observed: Tensor, softness: Tensor) -> Tensor:
    """The labels' variance over that of 0/1 labels, from the sums of those two."""
    return ((observed + 1) / (observed + 1 + softness)).clamp(min=0.01)


def _noise_of(rows: Rows) -> Tensor:
    variances = _label_variances(rows.score.sigmoid(), rows.target)
    return _label_noise(*(rows.weight_or_ones() @ variance for variance in variances))


def _knot_count(weight: Tensor, typical: int, growth: float, most: int) -> int:
    """``typical`` knots at 5,000 rows, growing as this power of the rows."""
    return min(max(round(typical * (weight.sum().item() / 5000) ** growth), 4), most)


def _made_rising(values: Tensor, covariance: Tensor, least_rise: Tensor) -> Tensor:
    """Hold the worst dip at its least rise until none is left, moving the least certain knots."""
    covariance = covariance + torch.full_like(values, 1e-8).diag()
    for _ in range(least_rise.shape[0]):
        shortfall, k = (least_rise - values.diff()).max(0)
        if shortfall < 1e-9:
            break
        response = covariance[k + 1] - covariance[k]
        variance = (response[k + 1] - response[k]).clamp(min=1e-9)
        values = values + response * (shortfall / variance)
        covariance = covariance - response.outer(response) / variance
    return values[0] + pad(values.diff().maximum(least_rise).cumsum(0), (1, 0))


def pool_by_score(rows: Rows, folds: int = 1) -> Tensor:
    """``(folds, 6, cells)`` sums, which are all that the global curve needs.

    Rows this close in score are pooled. Row i is in fold ``i % folds``.
    """
    low, high = squash(torch.stack(rows.score.aminmax()))
    heaviest = 1 if rows.weight is None else rows.weight.max()
    sums = rows.score.new_zeros(6, folds * _POOLS)
    for block in row_blocks(rows.score.shape[0], 16, sums.device):
        part = rows.take(block)
        position, weight = squash(part.score), part.weight_or_ones() / heaviest
        fold = torch.arange(block.start, block.stop, device=sums.device) % folds
        cell = equal_cells(position, low, high, _POOLS)[0] + fold * _POOLS
        variances = _label_variances(position.sigmoid(), part.target)
        values = torch.stack([torch.ones_like(weight), weight, position, part.target, *variances])
        sums.scatter_add_(1, cell.expand_as(values), values.mul_(weight))
    return sums.view(6, folds, _POOLS).transpose(0, 1)


def fit_global_curve(pools: Tensor) -> tuple[Tensor, Tensor]:
    """Knots and strictly rising values of the calibrated logit against the squashed one."""
    mass, squares, position, target, observed, softness = pools[:, pools[0] > 0]
    observations = mass.sum() / squares.sum()
    noise = _label_noise(observed.sum() * observations, softness.sum() * observations)[None]
    position, target, weight = position / mass, target / mass, mass * observations
    ones = torch.ones_like(position)

    knots, _ = mesh = place_knots(position, weight, _knot_count(weight, 12, 0.2, most=40))
    base_rate = ((weight @ target + 0.5) / (weight.sum() + 1)).logit()
    pooled = Rows(position, target, ones.bool()[:, None], weight)
    flat = (base_rate - knots)[None]
    curve = fit_curves(pooled, position, mesh, _GLOBAL_BELIEF, weight.sum()[None], noise, flat)
    free = knots + curve.values[0]
    values = _made_rising(free, curve.covariance, _LEAST_SLOPE * knots.diff())
    # Flattening a dip must not move the mean probability.
    probs, offset = (
        interpolate(position, knots, free).sigmoid(),
        interpolate(position, knots, values),
    )
    values = values + fit_logistic(ones[None], probs, weight, offset)

    # Past the calibration scores, carry on at the mean slope, and no faster than the model does.
    slope = ((values[-1] - values[0]) / (knots[-1] - knots[0])).clamp(max=1)
    ends = squash(knots.new_tensor([-torch.inf, torch.inf])) * 1.01
    beyond = values[[0, -1]] + slope * (ends - knots[[0, -1]])
    return torch.cat([ends[:1], knots, ends[1:]]), torch.cat([beyond[:1], values, beyond[1:]])


def global_logits(logits: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    return interpolate(squash(logits), knots, values)


def _members(groups: Tensor, pairs: Tensor) -> Tensor:
    """``(N, T)`` membership of the terms, from that of the groups."""
    columns = with_everyone(groups).T.contiguous()
    return (columns.index_select(0, pairs[:, 0]) & columns.index_select(0, pairs[:, 1])).T


def _correction(position: Tensor, member: Tensor, knots: Tensor, curves: Tensor) -> Tensor:
    own = member.to(curves.dtype) @ curves
    return own[:, 0] + (own[:, 1:] * along(position, knots)).sum(1)


def corrected_logits(logits: Tensor, groups: Tensor, corrections: Corrections) -> Tensor:
    pairs, knots, curves = corrections
    return logits + _correction(logits, _members(groups, pairs), knots, curves)


def _fit_terms(
    rows: Rows, position: Tensor, mesh: Mesh, pairs: Tensor, start: Tensor
) -> tuple[Tensor, Tensor]:
    """Values at the knots for terms that end with everyone, and the logits that they lead to."""
    weight = rows.weight_or_ones()
    member = _members(rows.groups, pairs).contiguous()
    mass, squares = group_sums(member, weight, weight.square()).clamp(min=1e-12)
    noise = _noise_of(rows) * squares / mass
    values, _ = fit_curves(
        rows._replace(groups=member), position, mesh, _GROUP_BELIEF, mass, noise, start
    )
    curves = pad(values, (1, 0)).diff()
    blocks = row_blocks(member.shape[0], member.shape[1], member.device)
    moves = [_correction(position[block], member[block], mesh.knots, curves) for block in blocks]
    return values, rows.score + torch.cat(moves)


def _interacting_pairs(rows: Rows, share: Tensor) -> Tensor:
    """``(P, 2)`` pairs of groups whose shared rows are off by more than chance would allow."""
    probs, weight, count = rows.score.sigmoid(), rows.weight_or_ones(), rows.groups.shape[1]
    residual = (rows.target - probs) * weight
    variance = _noise_of(rows) * probs * (1 - probs) * weight.square()
    sums = residual.new_zeros(2, count, count)
    for block in row_blocks(probs.shape[0], 2 * count, probs.device):
        centred = rows.groups[block].view(torch.uint8).to(share.dtype).sub_(share)
        sums[0].addmm_(centred.T, centred * residual[block, None])
        sums[1].addmm_(centred.square_().T, centred * variance[block, None])
    surprise = (sums[0].abs() / (sums[1] + 0.25).sqrt()).triu(1).flatten()
    strongest = surprise.round(decimals=6).sort(descending=True, stable=True)
    found = strongest.indices[strongest.values > _PAIR_SURPRISE][:_MOST_PAIRS]
    return torch.stack([found // count, found % count], 1)


def fit_corrections(rows: Rows) -> tuple[Corrections, Tensor]:
    """Corrections to globally calibrated logits, and the ``(N,)`` logits that result."""
    position, weight = rows.score, _as_observations(rows)
    rows = rows._replace(weight=weight)
    mesh = place_knots(position, weight, _knot_count(weight, 6, 0.15, most=14))
    share = group_sums(rows.groups, weight)[0] / weight.sum()
    usable = ((share > 0) & (share < 1 - 1e-9)).nonzero()[:, 0]
    # With many groups, the largest are fitted together first and the rest on what they leave.
    usable = usable[(share[usable] * 1e9).round().argsort(descending=True, stable=True)]
    batches = usable.tensor_split(-(-len(usable) // _JOINT_GROUPS)) if len(usable) else ()

    terms, curves = [usable.new_full((1, 2), len(share))], [torch.zeros_like(mesh.knots)[None]]
    for number, batch in enumerate(batches):
        own = rows._replace(groups=rows.groups[:, batch])
        pairs = torch.arange(len(batch) + 1, device=batch.device)[:, None].repeat(1, 2)
        start = position.new_zeros(len(pairs), len(mesh.knots))
        values, logits = _fit_terms(own, position, mesh, pairs, start)
        found = (
            pairs[:0] if number else _interacting_pairs(own._replace(score=logits), share[batch])
        )
        if len(found):
            pairs, start = torch.cat([found, pairs]), pad(values, (0, 0, len(found), 0))
            values, logits = _fit_terms(own, position, mesh, pairs, start)
        rows = rows._replace(score=logits)
        terms.append(batch[pairs[:-1]])
        curves[0] = curves[0] + values[-1]
        curves.append(values[:-1])
    rises = pad(torch.cat(curves), (1, 0)).diff()
    return Corrections(torch.cat(terms), mesh.knots, rises), rows.score
