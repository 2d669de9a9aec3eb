"""The log loss of logits that get a broken line added for each term that a row is in.

Rows that lie between the same two knots and are in the same terms form a cell, and get the same
straight line. So each row is touched once, to add to its cell's six sums, and the products over
terms see only cells. No rows-by-parameters matrix is ever built.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._ops.cells import add_cell_sums, empty_sums, gram_sums
from torchmc._ops.membership import as_numbers, bits_of
from torchmc._ops.policy import HOST, at_a_time, in_blocks, moved, row_blocks
from torchmc._solvers.logistic import log_loss
from torchmc._solvers.newton import Quadratic

MOST_JOINT = 64  # groups, whose bits are one int64
_BITS_BESIDE_INTERVAL = 59
_LONGEST_BLOCK = 1024


class Basis(NamedTuple):
    """B bases of K broken lines, on each of their I = K - 1 intervals.

    On an interval a function is ``a + b r``, where r goes from 0 to 1.
    """

    at_knots: Tensor  # (B, K, K)
    lines: Tensor  # (B, I, 2, K) a and b
    products: Tensor  # (B, I, 3, K, K) the coefficients of 1, r and r**2 in two functions' product


def on_intervals(at_knots: Tensor) -> Basis:
    start, rise = at_knots[:, :-1], at_knots.diff(dim=1)
    mixed = start[..., :, None] * rise[..., None, :]
    pure = [line[..., :, None] * line[..., None, :] for line in (start, rise)]
    products = torch.stack([pure[0], mixed + mixed.mT, pure[1]], 2)
    return Basis(at_knots, torch.stack([start, rise], 2), products)


class Placed(NamedTuple):
    """``(N,)`` rows in cells. ``reach`` is r, how far along its interval a row lies."""

    cell: Tensor
    reach: Tensor
    offset: Tensor
    target: Tensor
    weight: Tensor | None

    def logits(self, lines: Tensor) -> Tensor:
        """``(N,)`` with each cell's line added; ``lines`` is ``(2, C)``."""
        return in_blocks(lambda *some: _moved_by(lines, *some), *self[:3], width=4)

    def sums(self, lines: Tensor) -> Tensor:
        """``(6, C)``: the loss; the residual times 1 and r; the curvature times 1, r and r**2."""
        sums = empty_sums(lines, 6, lines.shape[1])
        for block in row_blocks(self.cell.shape[0], 8, lines.device):
            cell, reach, offset, target = (column[block] for column in self[:4])
            logits = _moved_by(lines, cell, reach, offset)
            probs, amounts = logits.sigmoid(), logits.new_empty(6, logits.shape[0])
            amounts[0] = log_loss(logits, target, probs)
            torch.sub(probs, target, out=amounts[1])
            torch.addcmul(probs, probs, probs, value=-1, out=amounts[3])
            torch.mul(amounts[1], reach, out=amounts[2])
            torch.mul(amounts[3], reach, out=amounts[4])
            torch.mul(amounts[4], reach, out=amounts[5])
            add_cell_sums(
                sums, cell, amounts if self.weight is None else amounts * self.weight[block]
            )
        return sums


def _moved_by(lines: Tensor, cell: Tensor, reach: Tensor, offset: Tensor) -> Tensor:
    start, rise = lines.gather(1, cell.expand(2, -1))
    return torch.addcmul(offset, rise, reach).add_(start)


class Apart:
    """Terms that share no row, T for each of B problems. Cell ``t * I + i`` is term t's interval i.

    Later cells are for rows in no term. The Hessian is ``(B, T, K, K)``, a block for each term.
    """

    def __init__(self, rows: Placed, basis: Basis) -> None:
        self.rows, self.basis = rows, basis

    def _lines(self, point: Tensor) -> Tensor:
        batch, intervals, _, count = self.basis.lines.shape
        lines = torch.einsum("btk,bijk->jbti", point.view(batch, -1, count), self.basis.lines)
        return pad(lines.flatten(1), (0, intervals))

    def logits(self, point: Tensor) -> Tensor:
        return self.rows.logits(self._lines(point))

    def __call__(self, point: Tensor) -> Quadratic:
        batch, intervals = self.basis.lines.shape[:2]
        sums = self.rows.sums(self._lines(point))[:, :-intervals].view(6, batch, -1, intervals)
        gradient = torch.einsum("jbti,bijk->btk", sums[1:3], self.basis.lines)
        hessian = torch.einsum("jbti,bijkl->btkl", sums[3:], self.basis.products)
        return sums[0].sum((1, 2)), gradient.flatten(1), hessian


class Blocks(NamedTuple):
    """The cells that hold rows, in X blocks of n. A block's cells lie in one interval."""

    member: Tensor  # (X, T, n) booleans
    interval: Tensor  # (X,)

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """As many blocks at a time as suit the device, with their membership as numbers."""
        step = at_a_time(2 * self.member[0].numel(), self.member.device)
        for first in range(0, self.member.shape[0], step):
            some = slice(first, first + step)
            yield some, as_numbers(self.member[some], torch.float64)

    def by_block(self, sums: Tensor) -> Tensor:
        """``(V, C)`` values of the cells as ``(X, V, n)``."""
        return sums.unflatten(1, (self.member.shape[0], -1)).transpose(0, 1)


def find_cells(
    pattern: Tensor, interval: Tensor, num_groups: int, intervals: int
) -> tuple[Tensor, Blocks]:
    """Each row's cell, and the cells. A row's ``pattern`` has a bit for each group.

    Each interval's cells are padded to whole blocks, so one batched product serves them all. The
    blocks have a last term that holds everyone.
    """
    patterns, span = None, 1 << num_groups
    if num_groups > _BITS_BESIDE_INTERVAL:  # number the patterns, to leave room in the key
        patterns, pattern = pattern.unique(return_inverse=True)
        span = patterns.shape[0]
    key = in_blocks(lambda low, high: low.add(high, alpha=span), pattern, interval)
    keys, cell = key.unique(return_inverse=True)
    interval, pattern = keys // span, keys % span if patterns is None else patterns[keys % span]
    starts = torch.searchsorted(interval, torch.arange(intervals + 1, device=key.device)).to(HOST)
    length = min(max(16, keys.shape[0] // (4 * intervals) // 16 * 16), _LONGEST_BLOCK)
    blocks = (starts.diff() + length - 1) // length
    padding = (blocks.cumsum(0) - blocks) * length - starts[:-1]
    padding, of_block = moved(key.device, padding, torch.repeat_interleave(blocks))
    slot = torch.arange(keys.shape[0], device=key.device) + padding[interval]
    laid_out = keys.new_zeros(of_block.shape[0] * length).scatter_(0, slot, pattern)
    member = in_blocks(
        lambda some: pad(bits_of(some, num_groups).mT, (0, 0, 0, 1), value=True).contiguous(),
        laid_out.view(-1, length),
        width=length * num_groups,
    )
    return in_blocks(slot.take, cell), Blocks(member, of_block)


class Together:
    """Overlapping terms, of one problem. The Hessian is ``(1, 1, T K, T K)``.

    The last term is everyone. The others act through centred membership, so that moving one of
    them leaves the mean alone.

    Args:
        mass: ``(T,)`` each term's total weight.
    """

    def __init__(self, rows: Placed, blocks: Blocks, basis: Basis, mass: Tensor) -> None:
        self.rows, self.blocks, self.basis = rows, blocks, basis
        self.lines = basis.lines[0].index_select(0, blocks.interval)
        self.shares, self.centring = mass[:-1] / mass[-1], torch.ones_like(mass).diag()
        self.centring[-1, :-1] = -self.shares

    def coefficients(self, point: Tensor) -> Tensor:
        """``(T, K)`` of the curves that are added for plain membership."""
        return self.centring @ point.view(self.centring.shape[0], -1)

    def _lines(self, point: Tensor) -> Tensor:
        of_terms = self.lines @ self.coefficients(point).T
        lines = point.new_empty(2, self.blocks.member[:, 0].numel())
        for some, member in self.blocks.chunks():
            self.blocks.by_block(lines)[some] = of_terms[some] @ member
        return lines

    def logits(self, point: Tensor) -> Tensor:
        return self.rows.logits(self._lines(point))

    def __call__(self, point: Tensor) -> Quadratic:
        sums = self.rows.sums(self._lines(point))
        by_block, terms = self.blocks.by_block(sums), self.centring.shape[0]
        gradient = point.new_zeros(terms, self.lines.shape[2])
        grams = point.new_zeros(self.basis.lines.shape[1], 3, terms, terms)
        for some, member in self.blocks.chunks():
            pulls = by_block[some, 1:3] @ member.mT
            gradient.addmm_(pulls.flatten(0, 1).T, self.lines[some].flatten(0, 1))
            grams.index_add_(0, self.blocks.interval[some], gram_sums(member, by_block[some, 3:]))
        centred = self.centring.T @ grams @ self.centring
        hessian = torch.einsum("ijtu,ijkl->tkul", centred, self.basis.products[0])
        shape = 1, 1, point.numel(), point.numel()
        return sums[0].sum()[None], (self.centring.T @ gradient).view(1, -1), hessian.reshape(shape)
