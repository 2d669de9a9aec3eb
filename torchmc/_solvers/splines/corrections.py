"""The later stages of ``GroupSplines``: shrunken curves for groups, and for pairs of them."""

from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._inputs.rows import LogitRows
from torchmc._ops.cells import add_cell_sums, empty_sums, gram_sums
from torchmc._ops.policy import HOST, allocate, moved, row_blocks
from torchmc._solvers.newton import minimise
from torchmc._solvers.splines.knots import (
    along,
    histogram,
    knot_count,
    locate,
    place_knots,
    smooth_basis,
)
from torchmc._solvers.splines.likelihood import (
    MOST_JOINT,
    Apart,
    Basis,
    Blocks,
    Placed,
    Together,
    find_cells,
    on_intervals,
)
from torchmc._solvers.splines.posterior import Posterior
from torchmc._solvers.splines.rising import could_fall, made_rising
from torchmc._solvers.splines.shrinkage import Belief, Shrinkage, Tiers, on_a_grid

BELIEF = Belief((0.1, 0.05, 0.04), overall=1.0, between_kinds=0.5, between_groups=0.5)
_MOST_PAIRS = 32  # part of the file format: see Corrections
_PAIR_SURPRISE = 4.0  # in standard errors


class Corrections(NamedTuple):
    """For each of a row's terms, a broken line of its globally calibrated logit is added.

    Term t is the rows in both groups ``pairs[t]``; column G of the groups is everyone. Everyone
    comes first, then at most 32 true pairs, then single groups. ``curves`` is ``(T, K)``: the
    value at the first of the ``(K,)`` ``knots``, then the rise to each next.

    ``knot_mass`` is each knot's say when a row's curve is made to rise; if it is empty, none is.
    """

    pairs: Tensor
    knots: Tensor
    curves: Tensor
    knot_mass: Tensor


def corrected_logits(logits: Tensor, member: Tensor, corrections: Corrections) -> Tensor:
    """``member`` is ``(N, G)`` membership as numbers."""
    pairs, knots, curves, knot_mass = corrections
    columns, leading = pad(member, (0, 1), value=1), 1 + _MOST_PAIRS
    one, other = pairs[:leading].unbind(1)
    other = other.masked_fill(other == one, member.shape[1])  # a share is not to be squared
    one, other = (columns.gather(1, each.expand(logits.shape[0], -1)) for each in (one, other))
    own = (one * other) @ curves[:leading]
    if pairs.shape[0] > leading:
        by_group = curves.new_zeros(member.shape[1], curves.shape[1])
        by_group = by_group.index_put((pairs[leading:, 0],), curves[leading:])
        own = own + member @ by_group
    own = made_rising(own, knots, knot_mass) if knot_mass.shape[0] else own
    return logits + own[:, 0] + (own[:, 1:] * along(logits, knots)).sum(1)


def fit_corrections(rows: LogitRows, noise: Tensor) -> tuple[Corrections, Tensor]:
    """Corrections to globally calibrated logits, and their ``(N,)`` sums with those logits.

    The weights and the ``(G + 1,)`` noise are those of :func:`reweighted`.
    """
    weight = rows.weight_or_ones()
    mass, edges, sizes = moved(HOST, *histogram(rows.logits, weight), rows.group_weights())
    mesh = place_knots(mass, edges, knot_count(mass.sum(), 6, 0.15, most=14))
    at_knots, scale = (part[None] for part in smooth_basis(mesh))
    joint, apart = _stages(sizes / mass.sum(), rows.groups.disjoint_runs())

    basis, tiers = on_intervals(at_knots), on_a_grid(BELIEF, scale)
    sent = iter(moved(rows.logits.device, *basis, *tiers, mesh.knots, *joint, *apart))
    basis, tiers = Basis(*islice(sent, len(basis))), Tiers(*islice(sent, len(tiers)))
    fit = _Fit(rows, noise, next(sent), basis, tiers)
    for number, groups in enumerate(islice(sent, len(joint))):
        fit.add_overlapping(groups, with_pairs=number == 0)
    for groups in sent:
        fit.add_disjoint(groups)
    if apart:  # once groups are told apart, everyone's curve is steeper than it was over them all
        fit.add_overlapping(groups[:0], with_pairs=False)
    return fit.corrections(), fit.logits


def _stages(share: Tensor, runs: list[range]) -> tuple[list[Tensor], list[Tensor]]:
    """Sets of overlapping groups, the largest first; and long runs of small, disjoint ones."""
    waiting, apart = (share > 0) & (share < 1 - 1e-9), []
    for run in (run for run in runs if len(run) > MOST_JOINT):
        small = (waiting & (share < 1 / MOST_JOINT))[run.start : run.stop].nonzero()[:, 0]
        if len(small) > MOST_JOINT:
            apart.append(small + run.start)
            waiting[apart[-1]] = False
    rest = waiting.nonzero()[:, 0]
    rest = rest[(share[rest] * 1e9).round().argsort(descending=True, stable=True)]
    return list(rest.tensor_split(-(-len(rest) // MOST_JOINT))) if len(rest) else [], apart


class _Fit:
    """The curves so far. Each set of groups is fitted to what the earlier ones leave."""

    def __init__(
        self, rows: LogitRows, noise: Tensor, knots: Tensor, basis: Basis, tiers: Tiers
    ) -> None:
        self.rows, self.noise = rows, noise
        self.knots, self.basis, self.tiers = knots, basis, tiers
        self.logits, self.intervals = rows.logits, knots.shape[0] - 1
        self.interval = allocate(knots, *rows.logits.shape, dtype=torch.int64)
        self.reach = allocate(knots, *rows.logits.shape)
        for block in row_blocks(rows.logits.shape[0], 4, knots.device):
            self.interval[block], self.reach[block] = locate(rows.logits[block], knots)
        self.terms = [self.interval.new_full((1, 2), rows.groups.num_groups)]
        self.coefficients = [torch.zeros_like(knots)[None]]

    def corrections(self) -> Corrections:
        values = torch.cat(self.coefficients) @ self.basis.at_knots[0].T
        curves = pad(values, (1, 0)).diff()
        mass = self._knot_mass() if could_fall(curves, self.knots) else self.knots[:0]
        return Corrections(torch.cat(self.terms), self.knots, curves, mass)

    def _knot_mass(self) -> Tensor:
        """``(K,)`` shares of the log loss's curvature."""
        lines = self.knots.new_zeros(2, self.intervals)
        whole, at_stop = self._placed(self.interval).sums(lines)[3:5]
        mass = pad(whole - at_stop, (0, 1)) + pad(at_stop, (1, 0))
        return (mass / mass.sum()).nan_to_num(0).clamp(min=1e-6)

    def add_overlapping(self, groups: Tensor, with_pairs: bool) -> None:
        """Fit ``groups`` jointly and perhaps again, with the pairs of them that are still off."""
        place = torch.arange(len(groups) + 1, device=groups.device)
        bits = groups.new_zeros(self.rows.groups.num_groups).scatter_(0, groups, 1 << place[:-1])
        pattern = self.rows.groups.sum_over_groups(bits)
        cell, blocks = find_cells(pattern, self.interval, len(groups), self.intervals)
        placed, terms = self._placed(cell), groups[:, None].expand(-1, 2)
        weight = empty_sums(self.knots, 1, blocks.member[:, 0].numel())
        add_cell_sums(weight, cell, self.rows.weight_or_ones())
        start = self.knots.new_zeros(len(place), self.intervals + 1)
        likelihood, point = self._jointly(placed, blocks, weight, terms, start)
        logits = likelihood.logits(point)
        if with_pairs and len(pairs := self._interacting(likelihood, logits, groups)):
            both = blocks.member[:, pairs[:, 0]] & blocks.member[:, pairs[:, 1]]
            blocks = blocks._replace(member=torch.cat([both, blocks.member], 1))
            start = pad(point.view_as(start), (0, 0, len(pairs), 0))
            terms = torch.cat([groups[pairs], terms])
            likelihood, point = self._jointly(placed, blocks, weight, terms, start)
            logits = likelihood.logits(point)
        coefficients = likelihood.coefficients(point)
        self.coefficients[0] += coefficients[-1]
        self._keep(terms, coefficients[:-1], logits)

    def _jointly(
        self, placed: Placed, blocks: Blocks, weight: Tensor, terms: Tensor, start: Tensor
    ) -> tuple[Together, Tensor]:
        by_block = blocks.by_block(weight)
        totals = [(by_block[some] @ member.mT).sum((0, 1)) for some, member in blocks.chunks()]
        likelihood = Together(placed, blocks, self.basis, torch.stack(totals).sum(0))
        noise = torch.cat([self.noise[terms].amax(1), self.noise[-1:]])
        prior = Shrinkage(self.tiers, noise[None], True)
        return likelihood, minimise(Posterior(likelihood, prior), start.view(1, -1))

    def _interacting(self, fitted: Together, logits: Tensor, groups: Tensor) -> Tensor:
        """``(P, 2)`` pairs of ``groups`` whose shared rows are off by more than chance allows."""
        blocks, count = fitted.blocks, len(groups)
        moments = _moments(fitted.rows, logits, blocks.member[:, 0].numel())
        residual, variance = blocks.by_block(moments).split(1, 1)
        sums = logits.new_zeros(2, count, count)
        for some, member in blocks.chunks():
            centred = member[:, :-1] - fitted.shares[:, None]
            sums[0] += gram_sums(centred, residual[some]).sum((0, 1))
            sums[1] += gram_sums(centred.square_(), variance[some]).sum((0, 1))
        noise = self.noise[groups].maximum(self.noise[groups, None])
        surprise = (sums[0].abs() / (sums[1] * noise + 0.25).sqrt()).triu(1).flatten()
        strongest = surprise.round(decimals=4).sort(descending=True, stable=True)
        found = strongest.indices[
            : min(int((strongest.values > _PAIR_SURPRISE).sum()), _MOST_PAIRS)
        ]
        return torch.stack([found // count, found % count], 1)

    def add_disjoint(self, groups: Tensor) -> None:
        """Fit any number of ``groups`` that share no row, each with a Hessian of its own."""
        count = len(groups)
        from_end = torch.arange(count, 0, -1, device=groups.device)
        numbers = groups.new_zeros(self.rows.groups.num_groups).scatter_(0, groups, from_end)
        term = count - self.rows.groups.sum_over_groups(numbers)  # `count` for a row in none
        placed = self._placed(self.interval.add(term, alpha=self.intervals))
        prior = Shrinkage(self.tiers, self.noise[groups][None], False)
        likelihood = Apart(placed, self.basis)
        start = self.knots.new_zeros(1, count * (self.intervals + 1))
        point = minimise(Posterior(likelihood, prior), start)
        self._keep(groups[:, None].expand(-1, 2), point.view(count, -1), likelihood.logits(point))

    def _placed(self, cell: Tensor) -> Placed:
        return Placed(cell, self.reach, self.logits, self.rows.target, self.rows.weight)

    def _keep(self, terms: Tensor, coefficients: Tensor, logits: Tensor) -> None:
        self.terms.append(terms)
        self.coefficients.append(coefficients)
        self.logits = logits


def _moments(rows: Placed, logits: Tensor, cells: int) -> Tensor:
    """``(2, cells)`` weighted sums of the residual, and of its variance."""
    sums = empty_sums(logits, 2, cells)
    for block in row_blocks(logits.shape[0], 8, logits.device):
        probs = logits[block].sigmoid()
        amounts = torch.stack(
            [rows.target[block] - probs, torch.addcmul(probs, probs, probs, value=-1)]
        )
        add_cell_sums(
            sums, rows.cell[block], amounts if rows.weight is None else amounts * rows.weight[block]
        )
    return sums
