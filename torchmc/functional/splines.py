"""The recipe of ``GroupSplines``: a rising global curve, then shrunken curves for the groups."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc.functional.cells import group_sums, row_blocks
from torchmc.functional.curves import Terms, along, fit_curves, place_knots
from torchmc.functional.evidence import Belief
from torchmc.functional.inputs import Rows, with_everyone
from torchmc.functional.isotonic import interpolate, monotone_blocks

T = dict(
    g_spread=(0.1, 0.1, 0.05),
    g_overall=1.5,
    g_kinds=0.7,
    g_knots=12,
    spread=(0.1, 0.05, 0.04),
    overall=1.0,
    kinds=0.5,
    groups=0.5,
    size=0.25,
    knots=6,
    boost=1.0,
    rounds=3,
    later=0.2,
    pair_z=4.0,
)
_STRAIGHT, _TAIL = 10.0, 6.0
_LEAST_SLOPE = 1e-3
_JOINT_TERMS = 96


class Rounds(NamedTuple):
    """Round r adds, for each of a row's terms, a broken line of the logit that it starts from.

    Term t is the rows in both groups ``pairs[t]``; column G of the groups is everyone. ``curves``
    is ``(R, T, K)``: the value at the first of ``(R, K)`` ``knots``, then the rise to each next.
    """

    pairs: Tensor
    knots: Tensor
    curves: Tensor


def squash(logits: Tensor) -> Tensor:
    """Strictly increasing: the identity within +-10, and within +-16 for infinite logits."""
    straight = logits.clamp(-_STRAIGHT, _STRAIGHT)
    beyond = logits.clamp(-1e6, 1e6) - straight
    return straight + beyond / (1 + beyond.abs() / _TAIL)


def _as_observations(rows: Rows) -> Tensor:
    """Weights that sum to the effective number of rows."""
    weight = rows.weight_or_ones()
    weight = weight / weight.max()
    return weight * (weight.sum() / weight.square().sum())


def _label_noise(probs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """The labels' variance over that of 0/1 labels: 1 for those, less for soft ones."""
    observed = weight @ (target - probs).square() + 1
    return (observed / (observed + weight @ (target * (1 - target)))).clamp(min=0.01)


def fit_global_curve(rows: Rows) -> tuple[Tensor, Tensor]:
    """Knots and strictly rising values of the calibrated logit against the squashed one."""
    position, weight = squash(rows.score), _as_observations(rows)
    noise = _label_noise(position.sigmoid(), rows.target, weight)[None]
    # Rows this close in score are pooled, which makes the fit's cost independent of N.
    low, high = position.aminmax()
    cell = ((position - low) * (2047.5 / (high - low).clamp(min=1e-6))).long()
    mass, *sums = (
        weight.new_zeros(2048).scatter_add_(0, cell, values)
        for values in (weight, weight * position, weight * rows.target)
    )
    position, target = (total[mass > 0] / mass[mass > 0] for total in sums)
    weight = mass[mass > 0]

    count = round(T["g_knots"] * (weight.sum().item() / 5000) ** 0.2)
    mesh = place_knots(position, weight, min(max(count, 6), 40))
    one = torch.ones_like(noise)
    everyone = Terms(torch.ones_like(position, dtype=torch.bool)[:, None], one, noise, one)
    base_rate = ((weight @ target + 0.5) / (weight.sum() + 1)).logit()
    belief = Belief(T["g_spread"], T["g_overall"], T["g_kinds"], 0.1)
    curve, _ = fit_curves(
        everyone, position, mesh, position, target, weight, belief, (base_rate - mesh.knots)[None]
    )

    knots = mesh.knots
    floor = _LEAST_SLOPE * (knots - mesh.mass @ knots)
    steps = torch.arange(1, knots.shape[0] + 1, device=knots.device)
    bounds, levels = monotone_blocks(knots + curve[0] - floor, mesh.mass + 1e-6, steps)
    values = levels.repeat_interleave(bounds.diff()) + floor
    # Past the calibration scores, carry on at the mean slope, and no faster than the model does.
    slope = ((values[-1] - values[0]) / (knots[-1] - knots[0])).clamp(max=1)
    ends = knots.new_tensor([-1, 1]) * (_STRAIGHT + _TAIL + 1)
    beyond = values[[0, -1]] + slope * (ends - knots[[0, -1]])
    return torch.cat([ends[:1], knots, ends[1:]]), torch.cat([beyond[:1], values, beyond[1:]])


def global_logits(logits: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    return interpolate(squash(logits), knots, values)


def _members(groups: Tensor, pairs: Tensor) -> Tensor:
    columns = groups.T.contiguous()
    return (columns.index_select(0, pairs[:, 0]) & columns.index_select(0, pairs[:, 1])).T


def _interacting_pairs(groups: Tensor, share: Tensor, residual: Tensor, variance: Tensor) -> Tensor:
    """``(P, 2)`` pairs of groups whose shared rows are off by more than chance would allow."""
    sums = residual.new_zeros(2, groups.shape[1], groups.shape[1])
    for block in row_blocks(groups.shape[0], 2 * groups.shape[1], groups.device):
        centred = groups[block].view(torch.uint8).to(share.dtype).sub_(share)
        sums[0].addmm_(centred.T, centred * residual[block, None])
        sums[1].addmm_(centred.square_().T, centred * variance[block, None])
    surprise = (sums[0].abs() / (sums[1] + 0.25).sqrt()).triu(1).flatten()
    strongest = surprise.topk(min(surprise.shape[0], _JOINT_TERMS // 2))
    found = strongest.indices[strongest.values > T["pair_z"]].sort().values
    return torch.stack([found // groups.shape[1], found % groups.shape[1]], 1)


def fit_rounds(rows: Rows, logits: Tensor) -> tuple[Rounds, Tensor]:
    """Corrections to the globally calibrated ``logits``, for groups and for pairs of them."""
    weight, target, groups = _as_observations(rows), rows.target, with_everyone(rows.groups)
    total, everyone = weight.sum(), rows.groups.shape[1]
    share = group_sums(rows.groups, weight)[0] / total
    usable = ((share > 0) & (share < 1 - 1e-9)).nonzero()[:, 0]
    # With many groups, the largest are fitted together first and the rest on what they leave.
    usable = usable[(share[usable] * 1e9).round().argsort(descending=True, stable=True)]
    pairs = usable[:, None].repeat(1, 2)
    whole = pairs.new_full((1, 2), everyone)
    count = min(max(round(T["knots"] * (total.item() / 5000) ** 0.15), 4), 14)

    # A model that is off for everyone is more likely to be off for groups too.
    distortion = weight @ (logits.sigmoid() - rows.score.sigmoid()).abs() / total
    suspicion = (1 + distortion.item() / 0.03) ** T["boost"] if T["boost"] else 1
    suspicion = min(suspicion, T.get("cap", 3))
    fitted: list[tuple[Tensor, Tensor]] = []
    for index in range(T["rounds"] if usable.numel() else 0):
        position, mesh = logits, place_knots(logits, weight, count)
        spreads = tuple(s * (T["later"] if index else suspicion) for s in T["spread"])
        belief = Belief(spreads, T["overall"], T["kinds"], T["groups"])
        noise = _label_noise(logits.sigmoid(), target, weight)
        curves = logits.new_zeros(1 + pairs.shape[0], count)
        slots = torch.arange(1, curves.shape[0], device=curves.device)
        for slot in slots.tensor_split(-(-pairs.shape[0] // _JOINT_TERMS)):
            member = _members(groups, torch.cat([pairs[slot - 1], whole])).contiguous()
            mass, squares = group_sums(member, weight, weight.square()).clamp(min=1e-12)
            size = (mass / total).clamp(0.005, 0.5) / 0.1
            terms = Terms(member, mass / total, noise * squares / mass, size ** -T["size"])
            values, logits = fit_curves(terms, position, mesh, logits, target, weight, belief)
            curves[pad(slot, (0, 1))] += values
        fitted.append((mesh.knots, pad(curves, (1, 0)).diff()))

        probs, main = logits.sigmoid(), usable[:_JOINT_TERMS]
        variance = noise * probs * (1 - probs) * weight.square()
        residual = (target - probs) * weight
        found = main[_interacting_pairs(groups[:, main], share[main], residual, variance)]
        found = found[~(found[:, None] == pairs).all(2).any(1)]
        moved = weight @ (probs - position.sigmoid()).square() / total
        if index + 1 == T["rounds"] or not (found.numel() or moved * total > T.get("again", 100)):
            break
        pairs = torch.cat([pairs, found])

    size = 1 + pairs.shape[0]
    knots, curves = logits.new_zeros(len(fitted), count), logits.new_zeros(len(fitted), size, count)
    for index, (round_knots, round_curves) in enumerate(fitted):
        knots[index], curves[index, : round_curves.shape[0]] = round_knots, round_curves
    return Rounds(torch.cat([whole, pairs]), knots, curves), logits


def apply_rounds(logits: Tensor, groups: Tensor, rounds: Rounds) -> Tensor:
    """The corrected ``(N,)`` logits."""
    if rounds.knots.shape[0] == 0:
        return logits
    member = _members(with_everyone(groups), rounds.pairs).to(logits.dtype)
    for knots, curves in zip(rounds.knots.unbind(), rounds.curves.unbind(), strict=True):
        own = member @ curves
        logits = logits + own[:, 0] + (own[:, 1:] * along(logits, knots)).sum(1)
    return logits
