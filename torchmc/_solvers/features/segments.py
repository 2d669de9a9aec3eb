"""Search for a few short conjunctions of conditions within which the residuals are not noise.

A beam search adds one condition at a time, for as long as that explains more than trying so many
would by chance. What it finds is corrected before it looks again, so no error is found twice.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._errors.noise.model import traits_of
from torchmc._errors.noise.weights import label_tilt
from torchmc._inputs.rows import LogitRows
from torchmc._ops.policy import HOST
from torchmc._solvers.features.cells import Cells
from torchmc._solvers.logistic import fit_logistic
from torchmc._solvers.splines.overall import fit_global_curves, global_logits, squash
from torchmc._solvers.splines.reweighting import reweighted

MOST_SEGMENTS = 10
_BEAMS = 10, 3, 1  # how many are kept with one, two and three conditions
_MOST_LEVELS = 4  # in one condition
_MOST_ROWS = 2**16
_MOST_ALIKE = 0.5  # the correlation of two segments' members
_SLOPE_BY_CHANCE = 3.0

Segment = dict[int, np.ndarray]  # by feature, which of its cells are in


class Found(NamedTuple):
    score: float  # less the price of its conditions
    segment: Segment


def moments(rows: LogitRows) -> Tensor:
    """``(5, N)`` each row's slope of the log likelihood in a shift of the logit and in a stretch;
    then its curvature in the shift, in both, and in the stretch.
    """
    probs, logits = rows.logits.sigmoid(), squash(rows.logits)
    residual, curvature = rows.weighted(torch.stack([rows.target - probs, probs * (1 - probs)]))
    return torch.stack([residual, residual * logits, *(curvature * logits**n for n in range(3))])


def surprise(sums: Tensor) -> Tensor:
    """About twice the log likelihood that the best shift and stretch gain, from summed moments.

    For a slope g and a curvature h that is ``g**2 / h``. Adding ``|g| / 3`` to h, as in Bernstein's
    inequality, keeps a few unlikely events from counting as many.
    """
    shift, stretch, level, both, spread = sums
    mean = both / level.clamp(min=1e-9)
    slopes = torch.stack([shift, stretch - mean * shift])
    curvatures = torch.stack([level, spread - mean * both]).clamp(min=0)
    of_shift, of_stretch = slopes.square() / (curvatures + slopes.abs() / 3 + 1)
    return of_shift + (of_stretch - _SLOPE_BY_CHANCE).clamp(min=0)


def search_rows(rows: LogitRows) -> tuple[LogitRows, Tensor]:
    """Shuffled rows, globally recalibrated and thinned to a bounded number; and their raw logits.

    A row stays with a chance that grows with its residual, so rare events all do. Weights that
    depend on the label are traded for a shift of the logit, as in a case-control study, which has
    less noise.
    """
    if traits_of(rows).weighted:
        tilt = label_tilt(rows.with_probs(rows.logits.sigmoid()))
        weight = rows.weight_or_ones() * (-tilt * rows.target).exp()
        rows = replace(rows, weight=weight, logits=rows.logits - tilt)
    rows, _ = reweighted(rows, traits_of(rows))
    (knots,), (values,) = fit_global_curves(rows)
    raw, rows = rows.logits, rows.with_logits(global_logits(rows.logits, knots, values))
    if len(raw) <= _MOST_ROWS:
        return rows, raw
    residual = rows.weighted(rows.target - rows.logits.sigmoid()).abs()
    chance = (_MOST_ROWS / 2 * (residual / residual.sum() + 1 / len(raw))).clamp(max=1)
    kept = pad(chance.cumsum(0).floor(), (1, 0)).diff().nonzero()[:, 0]
    noise = (residual.square() / chance).sum() / residual.square().sum()
    return replace(rows, weight=rows.weight_or_ones() / chance / noise).take(kept), raw[kept]


class Search:
    """On the rows of :func:`search_rows`, which are in the ``(C, N)`` cells ``cell``."""

    def __init__(self, rows: LogitRows, raw: Tensor, cells: Cells, cell: Tensor) -> None:
        self.rows, self.cells, self.cell = rows, cells, cell
        self.amounts, self.raw_amounts = moments(rows), moments(rows.with_logits(raw))
        self.price = 2 * math.log(10 * len(cell))  # of one condition

    def segments(self) -> list[Segment]:
        """At least one, which may be no more than noise."""
        found: list[Segment] = []
        for _ in range(MOST_SEGMENTS):
            score, segment = self._best()
            if segment and (score > 0 or not found):
                found.append(segment)
            if score <= 0:
                break
            parts = self._corrections(found)
            # The earlier ones were shaped by the error that has just been found.
            for place, earlier in enumerate(found[:-1]):
                if len(earlier) > 1:
                    self._take(parts.sum(0) - parts[place])
                    found[place] = self._refined(Found(self._score(earlier), earlier)).segment
                    parts = parts if found[place] is earlier else self._corrections(found)
            self._take(parts.sum(0))
        return self._distinct([self._wrong_side(segment) for segment in found])

    def _best(self) -> Found:
        beam, best = [Found(0.0, {})], Found(-math.inf, {})
        for width in _BEAMS:
            longer = (each for parent in beam for each in self._extended(parent.segment))
            beam = sorted(longer, key=lambda each: -each.score)[:width]
            best = max([best, *beam[:1]], key=lambda each: each.score)
        return self._refined(best)

    def _refined(self, best: Found) -> Found:
        """A condition was chosen before the later ones were known. It may do better now, or go."""
        for feature in list(best.segment):
            if rest := {other: mask for other, mask in best.segment.items() if other != feature}:
                without = Found(self._score(rest), rest)
                best = max(
                    [best, without, *self._extended(rest)], key=lambda each: round(each.score, 6)
                )
        return best

    def _distinct(self, segments: list[Segment]) -> list[Segment]:
        if len(segments) < 2:
            return segments
        members = torch.stack([self._members(segment) for segment in segments]).double()
        is_alike, kept = (members.corrcoef().abs() > _MOST_ALIKE).tolist(), []  # type: ignore[var-annotated]
        for place in range(len(segments)):
            kept += [place] * (not any(is_alike[place][earlier] for earlier in kept))
        return [segments[place] for place in kept]

    def _members(self, segment: Segment) -> Tensor:
        member = torch.ones_like(self.cell[0], dtype=torch.bool)
        for feature, mask in segment.items():
            is_in = torch.from_numpy(mask).to(member.device)
            member &= is_in[self.cell[feature] - self.cells.first[feature]]
        return member

    def _score(self, segment: Segment) -> float:
        sums = self.amounts @ self._members(segment).double()
        return float(surprise(sums)) - self._cost(segment)

    def _cost(self, segment: Segment) -> float:
        """A range with two ends is two conditions, and each further level half of one or more."""
        cost = 0.0
        for feature, mask in segment.items():
            if self.cells.has_levels[feature]:
                levels = min(mask.sum(), len(mask) - mask.sum())
                cost += self.price + 2 * math.log(max(len(mask) / 10, 1))
                cost += (levels - 1) * 2 * math.log(len(mask))
            else:
                cost += self.price * (1 if mask[0] or mask[1] or mask[-1] else 2)
        return cost

    def _extended(self, segment: Segment) -> list[Found]:
        """With the best further condition on each of the most promising features."""
        own = self._members(segment).nonzero()[:, 0]
        sums = self.cells.sums(self.cell[:, own], self.amounts[:, own]).to(HOST)
        tried = _best_ranges(sums, self.cells) + _best_levels(sums, self.cells)
        found = []
        for score, feature, mask in sorted(tried, key=lambda each: -each[0])[: _BEAMS[0]]:
            longer = {**segment, feature: mask & segment.get(feature, True)}
            if score > 0 and longer[feature].any():
                found.append(Found(score - self._cost(longer), longer))
        return found

    def _wrong_side(self, segment: Segment) -> Segment:
        """Recalibrating everyone makes both sides of a single cut wrong. Take the one that was."""
        (feature, mask), *others = segment.items()
        rest = ~mask
        if not self.cells.has_levels[feature]:
            rest[0] = False
        if others or not (self.cells.has_levels[feature] or mask[0] or mask[1] or mask[-1]):
            return segment
        sides = torch.stack([self._members({feature: side}) for side in (mask, rest)])
        sums = self.raw_amounts @ sides.T.double()
        here, there = (sums[0].abs() / (sums[2] + 1)).tolist()
        return {feature: rest} if 2 * here < there else segment

    def _corrections(self, segments: list[Segment]) -> Tensor:
        """``(S + 1, N)`` the best shift and stretch of each segment's logits, and last of all."""
        rows, members = self.rows, torch.stack([*map(self._members, [*segments, {}])]).double()
        terms = torch.stack([members, members * squash(rows.logits)], 1).flatten(0, 1)
        given = terms, rows.target, rows.weight_or_ones(), rows.logits
        coefficients = fit_logistic(*(each[None] for each in given))
        return (coefficients.T * terms).unflatten(0, (-1, 2)).sum(1)

    def _take(self, correction: Tensor) -> None:
        self.amounts = moments(self.rows.with_logits(squash(self.rows.logits + correction)))


Tried = list[tuple[float, int, np.ndarray]]


def _best_ranges(sums: Tensor, cells: Cells) -> Tried:
    """For each amount, the best of: missing, under an edge, and from an edge up."""
    amounts = [feature for feature, has_levels in enumerate(cells.has_levels) if not has_levels]
    place = np.arange(cells.edges.shape[1] + 2)
    under = (place > 0) & (place <= place[1:-1, None])
    masks = np.concatenate([[place == 0], under, (place > 0) & ~under])
    own = sums[:, torch.from_numpy(np.array(cells.first)[amounts, None] + place)]
    candidates = own @ torch.from_numpy(masks).T.double()
    scores, best = _if_a_part(candidates, own.sum(2, keepdim=True)).max(1)
    return list(zip(scores.tolist(), amounts, masks[best.numpy()], strict=True))


def _best_levels(sums: Tensor, cells: Cells) -> Tried:
    """For each category, the best of: a level, all others, and a few that are off one way."""
    tried = []
    for feature in (feature for feature, has_levels in enumerate(cells.has_levels) if has_levels):
        whole = sums[:, cells.first[feature] : cells.first[feature + 1]]
        total, own = whole.sum(1, keepdim=True), whole[:, 1:]  # unknown levels have no name
        order = (own[0] / (own[2] + own[0].abs() / 3 + 1).sqrt()).argsort()
        ends = order[:_MOST_LEVELS], order.flip(0)[:_MOST_LEVELS]
        sets = [end[: n + 1] for end in ends for n in range(len(end))]
        several = torch.cat([own[:, end].cumsum(1) for end in ends], 1)
        scores = _if_a_part(torch.cat([own, total - own, several], 1), total)
        further = torch.tensor([len(each) - 1 for each in sets], device=HOST)
        price = pad(further * 2 * math.log(whole.shape[1]), (2 * len(order), 0))
        best = int((scores - price).argmax())
        kind, mask = best // len(order), np.zeros(whole.shape[1], bool)
        mask[1 + (best % len(order) if kind < 2 else sets[best - 2 * len(order)].numpy())] = True
        tried.append((float(scores[best]), feature, ~mask if kind == 1 else mask))
    return tried


def _if_a_part(sums: Tensor, total: Tensor) -> Tensor:
    """The surprise, or 0 for a condition that leaves no row out."""
    return surprise(sums) * (sums[2] < total[2] * (1 - 1e-9))
