"""One shrunken curve, or set of levels, for each feature, added to the logit.

The terms are fitted jointly, by Newton's method. Levels too rare for a term of their own have a
diagonal Hessian, and take their steps in turn.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from torchmc._inputs.rows import LogitRows
from torchmc._ops.cells import add_cell_sums
from torchmc._ops.policy import allocate, product_dtype, row_blocks
from torchmc._solvers.features.inputs import Reading
from torchmc._solvers.features.priors import RareLevels, TermPrior
from torchmc._solvers.features.terms import Sets, Terms, design

MOST_STEPS = 12
_SETTLED = 1e-4  # a fall in the loss, as a share of it
_HESSIAN_ROWS = 2**14
_HALVINGS = 10


class Additive(NamedTuple):
    """``(P + 1,)`` coefficients, of the terms and then of 1; and each level's own effect."""

    coefficients: Tensor
    level_effect: Tensor


class AdditiveFit:
    """
    Args:
        rows: Shuffled, and with weights that count observations.
        fold: ``(N,)`` each row's.
    """

    def __init__(
        self,
        rows: LogitRows,
        fold: Tensor,
        folds: int,
        inputs: Tensor,
        reading: Reading,
        terms: Terms,
        sets: Sets,
    ) -> None:
        self.target, self.weight = rows.target, rows.weight_or_ones()
        self.logits, self.fold, self.folds = rows.logits.clone(), fold, folds
        self.inputs, self.terms = inputs, terms
        self.coefficients = self.logits.new_zeros(len(terms.source) + 1)
        self.level_effect = torch.zeros_like(reading.level_score)
        self.is_sampled = len(self.logits) > max(_HESSIAN_ROWS, 8 * len(self.coefficients))
        self.diagonal = torch.zeros_like(self.coefficients)  # of the Hessian over all rows
        self.grams = self._grams()
        self.prior = TermPrior(self.grams.sum(0), *sets)
        has_term = torch.zeros_like(self.level_effect, dtype=torch.bool)
        has_term[terms.start[len(terms.slope) :].long()] = True
        rare = (
            RareLevels(column, has_term)
            for column in inputs[len(inputs) - len(reading.read_levels) :]
        )
        self.rare = [levels for levels in rare if len(levels.numbers) > 1]

    def solve(self, after_step: Callable[[], object]) -> Additive:
        for step in range(MOST_STEPS):
            if step:
                self.grams = self._grams()
            gain = self._step_terms()
            for levels in self.rare:
                gain = gain + self._step_levels(levels)
            after_step()
            if step and gain < _SETTLED:
                break
        for levels in self.rare:
            self.level_effect[levels.numbers] = levels.effect
        return Additive(self.coefficients, self.level_effect)

    def without_each_fold(self) -> Tensor:
        """``(folds, N)`` float32 logits, had each fold been left out of the fit.

        At the minimum all gradients sum to zero, so one Newton step undoes a fold's.
        """
        residual, curvature = self._slopes(slice(None))
        number = torch.arange(self.folds, device=self.fold.device)[:, None]
        pulls = residual.new_zeros(self.folds, len(self.coefficients))
        for block, terms in self._designs():
            own = residual[block] * (self.fold[block] == number)
            pulls[:, :-1] += own.to(terms) @ terms.T
            pulls[:, -1] += own.sum(1)
        others = self._hessian(self.grams.sum(0)) - self.grams
        moves = self.prior.solved(others, pulls)
        logits = self.logits.float() - self._sums(moves).float()
        for levels in self.rare:
            cell, size = levels.cell.long(), len(levels.numbers) + 1
            pull, own = add_cell_sums(
                residual.new_zeros(2, self.folds * size),
                cell + self.fold.long() * size,
                torch.stack([residual, curvature]),
            ).unflatten(1, (self.folds, size))[..., :-1]
            move = pull / (own.sum(0) - own + levels.prior.precision.flatten())
            logits -= pad(move, (0, 1)).float()[:, cell]
        return logits

    def _slopes(self, block: slice) -> tuple[Tensor, Tensor]:
        probs, weight = self.logits[block].sigmoid(), self.weight[block]
        return weight * (self.target[block] - probs), weight * probs * (1 - probs)

    def _designs(self) -> Iterator[tuple[slice, Tensor]]:
        size, dtype = len(self.logits), product_dtype(self.inputs.device)
        for block in row_blocks(size, len(self.terms.source), self.inputs.device):
            yield block, design(self.inputs[:, block], self.terms).to(dtype)

    def _sums(self, coefficients: Tensor) -> Tensor:
        """``(B, N)`` for ``(B, P + 1)``."""
        sums = allocate(coefficients, len(coefficients), len(self.logits))
        for block, terms in self._designs():
            sums[:, block] = coefficients[:, :-1].to(terms) @ terms
        return sums.add_(coefficients[:, -1:])

    def _grams(self) -> Tensor:
        """``(folds, P + 1, P + 1)`` Hessians, estimated from the first rows if there are many."""
        count = len(self.coefficients)
        some = slice(max(_HESSIAN_ROWS, 8 * count))
        curvature, fold = self._slopes(some)[1], self.fold[some]
        grams = curvature.new_empty(self.folds, count, count)
        for number in range(self.folds):
            own = (fold == number).nonzero()[:, 0]
            terms = pad(design(self.inputs[:, own], self.terms), (0, 0, 0, 1), value=1)
            terms = terms.to(product_dtype(terms.device)).mul_(curvature[own].sqrt().float())
            grams[number] = terms @ terms.T
        return grams * (self._slopes(slice(None))[1].sum() / curvature.sum().clamp(min=1e-300))

    def _hessian(self, gram: Tensor) -> Tensor:
        """A term whose few rows the sample has missed gets their curvature back."""
        missed = (self.diagonal - 1.2 * gram.diagonal()).clamp(min=0)
        return gram + (missed + 1e-6 * gram.diagonal()).diag()

    def _step_terms(self) -> Tensor:
        residual, curvature = self._slopes(slice(None))
        sums = residual.new_zeros(2, len(self.coefficients) - 1)
        for block, terms in self._designs():
            sums[0] += terms @ residual[block].to(terms)
            if self.is_sampled:
                sums[1] += terms.square_() @ curvature[block].to(terms)
        self.diagonal = pad(sums[1], (0, 1))
        gradient = torch.cat([sums[0], residual.sum()[None]])
        hessian = self._hessian(self.grams.sum(0))
        goal = self.prior.best(hessian, gradient + hessian @ self.coefficients)
        move = goal - self.coefficients
        share, gain = self._go(
            self._sums(move[None])[0], *self.prior.along(self.coefficients, move)
        )
        self.coefficients += share * move
        return gain

    def _step_levels(self, levels: RareLevels) -> Tensor:
        cell = levels.cell.long()
        sums = self.logits.new_zeros(2, len(levels.numbers) + 1)
        pull, curvature = add_cell_sums(sums, cell, torch.stack(self._slopes(slice(None))))[:, :-1]
        pull = pull + curvature * levels.effect
        precision = levels.reconsidered(pull, curvature)
        move = pull / (curvature + precision) - levels.effect
        penalty = (precision * move) @ levels.effect, (precision * move) @ move
        share, gain = self._go(pad(move, (0, 1))[cell], *penalty)
        levels.effect += share * move
        return gain

    def _go(self, move: Tensor, slope: Tensor, bend: Tensor) -> tuple[Tensor, Tensor]:
        """Take the best share of a ``move`` in the logits, along which the penalty has this slope
        and second derivative. Returns that share, and the share of the loss that it saved.
        """
        shares = pad(0.5 ** torch.arange(_HALVINGS, device=move.device).double(), (1, 0))
        losses = shares * slope + shares.square() * bend / 2
        for block in row_blocks(len(move), 4 * len(shares), move.device):
            logits = torch.addcmul(self.logits[block], shares[:, None], move[block]).float()
            each = softplus(logits).sub_(logits.mul_(self.target[block].float()))
            losses += each.double() @ self.weight[block]
        least, best = losses.nan_to_num(torch.inf).min(0, keepdim=True)
        self.logits.addcmul_(shares[best], move)
        return shares[best], 1 - least / losses[0]
