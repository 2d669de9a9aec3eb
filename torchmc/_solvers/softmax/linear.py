"""The second stage of ``GroupSoftmax``: linear corrections, each kind as large as it has to be.

With u the first stage's log probabilities, v those with their tail cut, and m the membership::

    z[k] = u[k] + bias[k] + scale[k] v[k] + sum_l cross[l, k] v[l]
                + sum_g m[g] (shift[g, k] + slope[g] v[k]) + tilt v[k] + bend exp(u[k])

The last two can take back a bend that the first stage mistook a biased class for.

Each kind of coefficient has a normal prior, and each group's shifts one of their own. Their
variances are estimated by MacKay's (1992) rule: the sum of the squared coefficients, over how many
of them the data determine. One more, of a typical size, is counted in, so that weak evidence
changes little. For n coefficients the divisor is raised by its standard error, ``sqrt(2 / n)`` of
it, so that squares no larger than chance gives shrink the variance away.

Newton's step is solved by conjugate gradients. The Hessian's blocks, one for each class and one for
the terms that classes share, are its preconditioner, and stand in for it in that rule.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._inputs.rows import LogitRows
from torchmc._ops.cells import gram_sums
from torchmc._ops.membership import as_numbers
from torchmc._ops.policy import row_blocks
from torchmc._solvers.logistic import classes_first
from torchmc._solvers.newton import Problem, Quadratic, minimise

_MOST_CROSSED = 100  # classes
_TAIL = 6.0  # how far below an even share a log probability is cut
_BIAS, _SCALE, _CROSS, _SHIFT, _SLOPE = 0.1, 0.05, 0.02, 0.1, 0.05  # typical sizes
_TYPICAL_COUNT, _WIDEST = 1.0, 2.0
_CAUTION = 2.0  # standard errors
_LONGEST_MOVE = (
    1.0  # of a coefficient; a longer one can leave a class with no curvature to return by
)
_ROUNDING = 1e-6  # of blocks that were multiplied in float32, which must stay positive
_PRIOR_ROUNDS, _GRADIENT_ROUNDS = 4, 4  # for each Newton step
_SETTLED = 1.0  # the fall in total log loss under which a step is the last


class Linear(NamedTuple):
    """``mixing`` is ``(1 + G + K or 0, K)``: biases, shifts, then any cross terms."""

    mixing: Tensor
    scales: Tensor
    slopes: Tensor
    bend: Tensor


def _cut(log_probs: Tensor, classes: int) -> Tensor:
    return log_probs.clamp(min=-_TAIL - math.log(classes))


def corrected(log_probs: Tensor, member: Tensor, linear: Linear) -> Tensor:
    """``(n, K)`` logits, given ``(n, G)`` membership as numbers."""
    mixing, scales, slopes, bend = linear
    cut = _cut(log_probs, scales.shape[0])
    inputs = torch.cat([pad(member, (1, 0), value=1), cut], 1)[:, : mixing.shape[0]]
    own = cut * (scales + (member * slopes).sum(1, keepdim=True)) + bend * log_probs.exp()
    return log_probs + inputs @ mixing + own


class _Design(NamedTuple):
    """A block of rows, which are the last axis. Inputs are centred, so that no two overlap much."""

    rows: LogitRows
    offset: Tensor  # (K, n) u
    cut: Tensor  # (K, n) v
    height: Tensor  # (K, n) exp(u)
    own: Tensor  # (K, n) what a class's scale multiplies
    shared: Tensor  # (F - 1, n) 1, the membership, and any cross terms
    member: Tensor  # (1 + G, n) the start of that


class _Posterior(Problem):
    """A point is ``(K + 1, F)``. A class's row ends with its scale; the last row has the bend,
    the tilt and the slopes.
    """

    cheap_steps = False

    def __init__(self, rows: LogitRows, noise: Tensor) -> None:
        self.rows, self.noise = rows, noise
        (size, self.classes), self.groups = rows.logits.shape, rows.groups.num_groups
        self.crossed = self.classes * (self.classes <= _MOST_CROSSED)
        self.shape = self.classes + 1, 2 + self.groups + self.crossed
        self.slopes = slice(1, 2 + self.groups)  # the tilt is that of everyone
        self.blocks = row_blocks(size, 2 * sum(self.shape), noise.device)
        self.shares = rows.group_weights() / rows.weight_or_ones().sum()
        sums = noise.new_zeros(3, self.classes)
        for part in map(rows.take, self.blocks):
            cut, probs = _cut(part.logits.double(), self.classes), part.logits.double().exp()
            curvature = probs * (1 - probs) + 1e-12
            sums += part.weight_or_ones() @ torch.stack([cut, cut * curvature, curvature])
        self.mean, self.pivot = sums[0] / rows.weight_or_ones().sum(), sums[1] / sums[2]
        self.precision = self._precision(noise.new_zeros(self.shape), noise.new_zeros(self.shape))

    def _designs(self) -> Iterator[_Design]:
        every = torch.arange(self.groups, device=self.noise.device)
        for part in map(self.rows.take, self.blocks):
            member = as_numbers(part.groups.columns(every), torch.float64) - self.shares[:, None]
            cut = _cut(offset := classes_first(part.logits), self.classes)
            cross = cut[: self.crossed] - self.mean[: self.crossed, None]
            shared = torch.cat([pad(member, (0, 0, 1, 0), value=1), cross])
            own = cut - self.pivot[:, None]
            yield _Design(part, offset, cut, offset.exp(), own, shared, shared[: 1 + self.groups])

    def _change(self, design: _Design, point: Tensor) -> Tensor:
        """``(K, n)`` what ``point`` adds to the logits."""
        change = (point[:-1, :-1] @ design.shared).addcmul_(design.own, point[:-1, -1:])
        change.addcmul_(design.height, point[-1, 0])
        return change.addcmul_(design.cut, point[-1, self.slopes] @ design.member)

    def _add_transposed(self, sums: Tensor, design: _Design, values: Tensor) -> None:
        """The transpose of ``_change``, for ``(K, n)`` values."""
        sums[:-1, :-1] += values @ design.shared.T
        sums[:-1, -1] += (values * design.own).sum(1)
        sums[-1, 0] += torch.dot(values.flatten(), design.height.flatten())
        sums[-1, self.slopes] += design.member @ (values * design.cut).sum(0)

    def __call__(self, point: Tensor) -> Quadratic:
        point = point.view(self.shape)
        loss, gradient = point.new_zeros(1), torch.zeros_like(point)
        blocks = point.new_zeros(*self.shape, self.shape[1])
        for design in self._designs():
            log_probs = self._change(design, point).add_(design.offset).log_softmax(0)
            probs, labels = log_probs.exp(), _shares(design.rows.target.T, log_probs)
            loss -= design.rows.weighted((log_probs * labels).sum(0)).sum()
            self._add_transposed(gradient, design, design.rows.weighted(probs - labels))
            self._add_blocks(blocks, design, probs)
        return loss, gradient, blocks

    def _add_blocks(self, blocks: Tensor, design: _Design, probs: Tensor) -> None:
        curvature = design.rows.weighted(torch.addcmul(probs, probs, probs, value=-1))
        blocks[:-1, :-1, :-1] += gram_sums(design.shared[None], curvature[None])[0]
        border = torch.zeros_like(blocks[..., 0])
        self._add_transposed(border, design, curvature * design.own)
        blocks[:-1, -1] += border[:-1]
        blocks[:-1, :-1, -1] += border[:-1, :-1]
        height, cut = (each - (probs * each).sum(0) for each in (design.height, design.cut))
        probs = design.rows.weighted(probs)
        blocks[-1, 0, 0] += (probs * height.square()).sum()
        blocks[-1, 0, self.slopes] += (mixed := design.member @ (probs * height * cut).sum(0))
        blocks[-1, self.slopes, 0] += mixed
        spread = (probs * cut.square_()).sum(0)
        blocks[-1, self.slopes, self.slopes] += (design.member * spread) @ design.member.T

    def _times_hessian(self, point: Tensor, direction: Tensor) -> Tensor:
        product = self.precision * direction
        for design in self._designs():
            probs = self._change(design, point).add_(design.offset).softmax(0)
            moved = self._change(design, direction).mul_(probs)
            moved.addcmul_(probs, moved.sum(0), value=-1)
            self._add_transposed(product, design, design.rows.weighted(moved))
        return product

    def _precision(self, squares: Tensor, determined: Tensor) -> Tensor:
        """Of the prior, from each coefficient's square and how far the data determine it."""

        def variance(of: Tensor, typical: Tensor | float) -> Tensor:
            margin = 1 + _CAUTION * (2 / of[2].clamp(min=1)).sqrt()
            estimate = (of[0] + _TYPICAL_COUNT * typical) / (of[1] * margin + _TYPICAL_COUNT)
            return estimate.clamp(max=_WIDEST**2)

        both = torch.stack([squares, determined, torch.ones_like(squares)])
        bias, shifts, cross, scale = both[:, :-1].sum(1).split([1, self.groups, self.crossed, 1], 1)
        variances = [
            variance(bias, _BIAS**2),
            variance(shifts, variance(shifts.sum(1), _SHIFT**2)) / self.noise,
            variance(cross.sum(1), _CROSS**2 / self.classes).expand(self.crossed),
            variance(scale, _SCALE**2),
        ]
        of_everyone, of_groups, unused = both[:, -1].split([2, self.groups, self.crossed], 1)
        shared = [
            variance(of_everyone.sum(1), _SCALE**2).expand(2),
            variance(of_groups.sum(1), _SLOPE**2) / self.noise,
            unused[2],
        ]
        return torch.cat(
            [torch.cat(variances).expand(self.classes, -1), torch.cat(shared)[None]]
        ).reciprocal()

    def penalised(self, loss: Tensor, point: Tensor) -> Tensor:
        return loss + (point.view(self.shape).square() * self.precision).sum() / 2

    def propose(self, point: Tensor, here: Quadratic, taken: Tensor) -> tuple[Tensor, Tensor]:
        if not taken:
            return torch.zeros_like(point), taken
        point, (_, gradient, blocks) = point.view(self.shape), here
        blocks.diagonal(0, 1, 2).mul_(1 + _ROUNDING)
        pull = (blocks @ point[..., None])[..., 0] - gradient
        for done in range(_PRIOR_ROUNDS + 1):
            covariance = torch.linalg.inv_ex(blocks + self.precision.diag_embed()).inverse
            if done < _PRIOR_ROUNDS:
                mean = (covariance @ pull[..., None])[..., 0]
                determined = 1 - covariance.diagonal(0, 1, 2) * self.precision
                self.precision = self._precision(mean.square(), determined.clamp(min=0))
        downhill = -(gradient + self.precision * point)
        move = self._conjugate_gradients(point, downhill, covariance)
        is_last = (move * downhill).sum() < 2 * _SETTLED
        return (move / (move.abs().max() / _LONGEST_MOVE).clamp(min=1)).view(1, -1), is_last[None]

    def _conjugate_gradients(self, point: Tensor, residual: Tensor, covariance: Tensor) -> Tensor:
        move, direction, last = torch.zeros_like(point), torch.zeros_like(point), point.new_ones(())
        for _ in range(_GRADIENT_ROUNDS):
            guess = (covariance @ residual[..., None])[..., 0]
            size = (guess * residual).sum().clamp(min=1e-200)
            direction = guess + direction * (size / last)
            product = self._times_hessian(point, direction)
            step = size / (direction * product).sum().clamp(min=1e-200)
            move, residual, last = move + step * direction, residual - step * product, size
        return move

    def uncentred(self, point: Tensor) -> Linear:
        mixing, scales = point[:-1, :-1].T.clone(), point[:-1, -1]
        bend, tilt, slopes = point[-1, 0], point[-1, 1], point[-1, 2 : 2 + self.groups]
        centres = torch.cat([self.shares, self.mean[: self.crossed]])
        mixing[0] -= centres @ mixing[1:] + self.pivot * scales
        return Linear(mixing, scales + tilt - self.shares @ slopes, slopes, bend)


def _shares(target: Tensor, like: Tensor) -> Tensor:
    """``(K, n)`` from ``(1, n)`` class numbers, or from shares."""
    if target.shape[0] == 1:
        return torch.zeros_like(like).scatter_(0, target, 1)
    return target.double() / target.double().sum(0)


def fit_linear(rows: LogitRows, noise: Tensor) -> Linear:
    """For rows of log probabilities whose weights count observations; ``noise`` is ``(G,)``."""
    posterior = _Posterior(rows, noise)
    point = minimise(posterior, noise.new_zeros(1, math.prod(posterior.shape)))
    return posterior.uncentred(point.view(posterior.shape))
