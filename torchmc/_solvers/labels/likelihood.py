"""Each label's log loss, when each term that a row is in adds a broken line of its logit.

The line is of the label's calibrated logit, standardised, so all labels have the same knots. They
have the same groups too, which makes every sum over rows a matrix product.

A line is a level and then a rise on each interval, times features ``a[0] = 1`` and ``a[k]``: how
much of interval k lies under the row. For j < k, ``a[j] a[k] = a[k]``. So the Hessian needs sums
of only the ``a[k]`` and their squares, against each product of two terms. Rows are taken in the
order of their groups, so that those in the same ones are added up before that product.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from torchmc._ops.membership import as_numbers
from torchmc._ops.policy import can_look, in_blocks, row_blocks, without_autocast
from torchmc._solvers.labels.curves import Entries
from torchmc._solvers.logistic import log_loss
from torchmc._solvers.newton import Quadratic

_STALE = 0.25  # logits, by which a label may move before its Hessian is summed again

Index = Tensor | slice


def features_of(logits: Tensor, standard: Tensor, knots: Tensor) -> Tensor:
    """``(N, K - 1, L)`` each ``a[k]`` after the first."""
    starts, lengths = standard[0] + standard[1] * knots[:-1, None], knots[1:] - knots[:-1]
    return ((logits[:, None] - starts) / (standard[1] * lengths[:, None])).clamp(0, 1)


class Lines(NamedTuple):
    """Row k of the ``(K, K)`` ``basis`` has each of its functions' coefficients of ``a[k]``."""

    standard: Tensor
    knots: Tensor
    basis: Tensor


class LabelLoss:
    """The terms are some groups, centred, and last everyone. A point is ``(L, T K)``.

    Args:
        entries: Their position is the calibrated logit.
        offset: ``(N, L)`` that logit with the corrections so far.
        member: ``(T - 1, N)`` booleans, and
        shares: ``(T - 1,)`` their means.
    """

    def __init__(
        self, entries: Entries, offset: Tensor, lines: Lines, member: Tensor, shares: Tensor
    ) -> None:
        self.entries, self.offset, self.member, self.basis = entries, offset, member, lines.basis
        self.standard, self.knots, self.shares = (x.to(offset.dtype) for x in (*lines[:2], shares))
        terms, count, labels = len(member) + 1, len(lines.knots), offset.shape[1]
        self.pairs = torch.triu_indices(terms, terms, device=member.device)
        self.pair_of = self.pairs.new_empty(terms, terms)
        number = torch.arange(self.pairs.shape[1], device=member.device)
        self.pair_of[*self.pairs] = self.pair_of[*self.pairs.flip(0)] = number
        self.products = _products(lines.basis)
        self.blocks = _in_runs(member, count * labels + terms)
        # The last sums, and the points that they are for.
        self.loss, self.pulls = shares.new_zeros(labels), shares.new_zeros(terms, count, labels)
        self.grams = shares.new_zeros(len(number), 2 * count - 1, labels)
        self.summed_at, self.curved_at = shares.new_full((2, labels, terms * count), math.inf)

    def curves(self, point: Tensor) -> Tensor:
        """``(T, K, L)`` coefficients of each ``a[k]``."""
        return torch.einsum("kf,ltf->tkl", self.basis, point.unflatten(1, (-1, len(self.knots))))

    def logits(self, point: Tensor) -> Tensor:
        curves, every = self.curves(point).to(self.offset.dtype), slice(None)
        with without_autocast(curves):
            blocks = row_blocks(len(self.offset), curves[0].numel(), curves.device)
            return torch.cat([self._at(curves, block, every)[2] for block in blocks])

    def __call__(self, point: Tensor) -> Quadratic:
        curves, is_stale = self.curves(point), (point - self.curved_at).abs().amax(1) > _STALE
        if can_look(point):  # then a label that has settled costs nothing
            has_moved = (point != self.summed_at).any(1) & ~is_stale
            for chosen, with_grams in ((is_stale, True), (has_moved, False)):
                if chosen.any():
                    labels = slice(None) if chosen.all() else chosen.nonzero()[:, 0]
                    self._sum(curves, labels, chosen[labels] if with_grams else None)
        else:
            self._sum(curves, slice(None), is_stale)
        self.summed_at.copy_(point)
        torch.where(is_stale[:, None], point, self.curved_at, out=self.curved_at)

        gradient = torch.einsum("kf,tkl->ltf", self.basis, self.pulls).flatten(1)
        by_pair = (self.grams.permute(2, 0, 1) @ self.products).unflatten(2, self.basis.shape)
        hessian = by_pair[:, self.pair_of].transpose(2, 3)
        return self.loss.clone(), gradient, hessian.reshape(len(point), 1, *point.shape[1:] * 2)

    def _sum(self, curves: Tensor, labels: Index, is_stale: Tensor | None) -> None:
        """Renew the sums of these labels, and the Hessian's for those of them that are stale."""
        curves = curves[..., labels].to(self.offset.dtype, memory_format=torch.contiguous_format)
        kept = [self.loss, self.pulls] + [self.grams] * (is_stale is not None)
        sums = [total.new_zeros(*total.shape[:-1], curves.shape[2]) for total in kept]
        with without_autocast(curves):
            for rows, runs in self.blocks:
                parts = self._of_block(curves, rows, labels, None if is_stale is None else runs)
                for total, part in zip(sums, parts, strict=True):
                    total += part.view_as(total)
        if is_stale is not None:
            sums[2] = sums[2].where(is_stale, self.grams[..., labels])
        for table, total in zip(kept, sums, strict=True):
            table[..., labels] = total

    def _at(self, curves: Tensor, rows: Index, labels: Index) -> tuple[Tensor, Tensor, Tensor]:
        """``(T, n)`` terms, ``(n, K - 1, L)`` features and ``(n, L)`` logits."""
        centred = as_numbers(self.member[:, rows], curves.dtype).sub_(self.shares[:, None])
        terms = pad(centred, (0, 0, 0, 1), value=1)
        position = _part(self.entries.position, rows, labels)
        features = features_of(position, self.standard[:, labels], self.knots)
        own = (terms.T @ curves.flatten(1)).unflatten(1, curves.shape[1:])
        own[:, 1:].mul_(features)
        is_first = self.offset is self.entries.position
        offset = position if is_first else _part(self.offset, rows, labels)
        return terms, features, own.sum(1).add_(offset)

    def _of_block(
        self, curves: Tensor, rows: Tensor, labels: Index, runs: Tensor | None
    ) -> list[Tensor]:
        """The loss, the pulls and, given where the ``runs`` start, the Hessian's sums."""
        terms, features, logits = self._at(curves, rows, labels)
        target, weight = (x if x is None else _part(x, rows, labels) for x in self.entries[1:])
        probs, count = logits.sigmoid(), len(self.knots)
        assert target is not None

        def weighted(values: Tensor) -> Tensor:
            return values if weight is None else values.mul_(weight)

        def by_feature(values: Tensor, width: int) -> Tensor:
            products = values.new_empty(len(values), width, values.shape[1])
            products[:, 0] = weighted(values)
            torch.mul(features, products[:, :1], out=products[:, 1:count])
            return products

        loss = weighted(log_loss(logits, target, probs)).sum(0)
        pulls = terms @ by_feature(probs - target, count).flatten(1)
        if runs is None:
            return [loss, pulls]
        curved = by_feature(torch.addcmul(probs, probs, probs, value=-1), 2 * count - 1)
        torch.mul(curved[:, 1:count], features, out=curved[:, count:])
        every = torch.arange(len(rows), device=rows.device)
        of_runs, terms = embedding_bag(every, curved.flatten(1), runs, mode="sum"), terms[:, runs]
        both = terms.index_select(0, self.pairs[0]).mul_(terms.index_select(0, self.pairs[1]))
        return [loss, pulls, both @ of_runs]


def _part(values: Tensor, rows: Index, labels: Index) -> Tensor:
    return (values[rows] if isinstance(rows, slice) else values.index_select(0, rows))[:, labels]


def _in_runs(member: Tensor, width: int) -> list[tuple[Tensor, Tensor]]:
    """Blocks of rows, and where in each a run of rows in the same groups starts."""
    bits = 1 << torch.arange(len(member), device=member.device)
    pattern, order = in_blocks(lambda some: (some * bits).sum(1), member.T, width=32).sort(
        stable=True
    )
    size = row_blocks(len(order), width, order.device)[0].stop
    place = torch.arange(len(order), device=order.device) % size
    starts = pad(pattern.diff() != 0, (1, 0)) | (place == 0)
    counts = pad(starts, (0, -len(order) % size)).view(-1, size).sum(1).tolist()
    return list(zip(order.split(size), place[starts].split(counts), strict=True))


def _products(basis: Tensor) -> Tensor:
    """``(2 K - 1, K K)`` two functions' product, as coefficients of ``a[k]`` and ``a[k]**2``."""
    squares = basis[:, :, None] * basis[:, None]
    mixed = (basis.cumsum(0) - basis)[:, :, None] * basis[:, None]
    return torch.cat([squares[:1], (mixed + mixed.mT)[1:], squares[1:]]).flatten(1)
