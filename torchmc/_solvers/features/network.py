"""Small networks for what the additive model leaves: the features' interactions.

Each is trained without one fold, side by side with the others as one wide layer. They start at no
correction, stop when their pooled loss on those folds stops falling, and are averaged.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchmc._inputs.rows import LogitRows
from torchmc._ops.policy import product_dtype, row_blocks
from torchmc._ops.replay import repeatable
from torchmc._solvers.features.terms import Terms, design

MOST_CHECKS = 60
_UNITS = 48
_START_SPREAD, _START_BIAS = 1.3, -0.1
_RATE, _MOMENTUM, _MEMORY = 0.01, 0.9, 0.999  # Adam's (Kingma and Ba, 2015)
_SPARSITY = 0.18  # of the rate: how far each step pulls a weight of the first layer to zero
_BATCH, _SMALL = 256, 16_000  # past that many rows, batches grow as their root
_STEPS_A_CHECK = 15, 40  # on few rows a pass is between these; on many, a check each quarter pass
_PATIENCE = 6  # checks
_PROGRESS = 3e-4  # the least fall, as a share of the loss
_LATER = 0.2  # the share of the best gain that a later check may have lost, and still be taken
_CHECKED_ROWS = 2**16


class Network(NamedTuple):
    """``outer @ relu(inner @ terms + bias)``. It has no unit if none was of use."""

    inner: Tensor
    bias: Tensor
    outer: Tensor


def hidden_units(terms: Tensor, network: Network) -> Tensor:
    return torch.addmm(network.bias[:, None], network.inner, terms).relu_()


class _Block(NamedTuple):
    """Some ``rows`` of one ``fold``, and their ``inputs``."""

    fold: int
    rows: Tensor
    inputs: Tensor


class Training:
    """
    Args:
        rows: Shuffled, with ``(I, N)`` ``inputs`` and ``(N,)`` ``fold``.
        offsets: ``(folds, N)`` the logits that each network corrects.
    """

    def __init__(
        self, rows: LogitRows, fold: Tensor, inputs: Tensor, terms: Terms, offsets: Tensor
    ) -> None:
        self.fold, self.inputs, self.terms, self.offsets = fold, inputs, terms, offsets
        weight = rows.weight_or_ones()
        self.target, self.weight = rows.target.float(), (weight / weight.mean()).float()
        self.folds, self.width = len(offsets), len(terms.source)
        self.rng = np.random.default_rng(0)  # on the host, so that devices agree

        units = self.folds * _UNITS
        inner = self.rng.normal(0, _START_SPREAD / math.sqrt(self.width or 1), units * self.width)
        start = np.concatenate([inner, np.full(units, _START_BIAS), np.zeros(units)])
        self.point = torch.from_numpy(start).to(fold.device, product_dtype(fold.device))
        self.average, self.best = self.point.clone(), self.point.clone()
        self.gradient, self.mean, self.square = (torch.zeros_like(self.point) for _ in range(3))

    def run(self, after_check: Callable[[], object]) -> Network:
        """The mean of the networks."""
        size = len(self.target)
        batch = min(size, int(_BATCH * math.sqrt(max(1, size / _SMALL))))
        a_pass = size // batch
        between = max(int(np.clip(a_pass, *_STEPS_A_CHECK)), a_pass // 4)
        steps, checked = self._steps(batch, between), list(self._by_fold(_CHECKED_ROWS))
        first = least = self._loss(checked, self.average)
        waited = 0
        for _ in range(MOST_CHECKS):
            for _ in islice(steps, between):
                pass
            loss = self._loss(checked, self.average)
            waited = 0 if loss < least * (1 - _PROGRESS) else waited + 1
            least = min(loss, least)
            # The networks' mean overfits later than each of them does.
            if loss <= least + _LATER * (first - least):
                self.best.copy_(self.average)
            after_check()
            if waited >= (_PATIENCE if least < first else _PATIENCE // 2):
                break
        inner, bias, outer = self._parts(self.best.double())
        used = slice(None if least < first else 0)
        return Network(inner[used], bias[used], outer[used] / self.folds)

    def held_out_logits(self, rows: int) -> Tensor:
        """Those of the first rows, each by the fit that left out its fold."""
        logits = torch.empty_like(self.target[:rows], dtype=torch.float64)
        for block in self._by_fold(rows):
            logits[block.rows] = self._logits(block, self.best).double()
        return logits

    def _parts(self, flat: Tensor) -> Network:
        units = self.folds * _UNITS
        inner, bias, outer = flat.split([units * self.width, units, units])
        return Network(inner.view(units, self.width), bias, outer)

    def _by_fold(self, rows: int) -> Iterator[_Block]:
        """The first rows."""
        for number in range(self.folds):
            own = (self.fold[:rows] == number).nonzero()[:, 0]
            for block in row_blocks(len(own), self.width, own.device):
                yield _Block(number, own[block], self.inputs[:, own[block]])

    def _logits(self, block: _Block, flat: Tensor) -> Tensor:
        network = Network(*(part.chunk(self.folds)[block.fold] for part in self._parts(flat)))
        terms = design(block.inputs, self.terms).to(flat.dtype)
        return network.outer @ hidden_units(terms, network) + self.offsets[block.fold, block.rows]

    def _loss(self, blocks: list[_Block], flat: Tensor) -> float:
        logits = torch.cat([self._logits(block, flat) for block in blocks]).double()
        own = torch.cat([block.rows for block in blocks])
        return float((softplus(logits) - self.target[own] * logits) @ self.weight[own].double())

    def _steps(self, batch: int, memory: int) -> Iterator[None]:
        """Endless passes. A batch is copied to one place, so that the step can be replayed."""
        size, number = len(self.target), torch.arange(self.folds, device=self.fold.device)[:, None]
        sources = self.inputs, self.offsets, self.target
        given = [source[..., :batch].clone() for source in sources]
        weight, rate = torch.empty_like(given[1]), self.point.new_ones(())
        step = repeatable(partial(self._step, *given, weight, rate, memory), rate.device)  # type: ignore[arg-type, call-arg]
        count = 0
        while True:
            starts = np.arange(-self.rng.integers(batch), size, batch).clip(0, size - batch)
            for start in self.rng.permutation(starts).tolist():
                block, count = slice(start, start + batch), count + 1
                for place, source in zip(given, sources, strict=True):
                    place.copy_(source[..., block])
                torch.mul(self.fold[block] != number, self.weight[block], out=weight)
                rate.fill_(_RATE * math.sqrt(1 - _MEMORY**count) / (1 - _MOMENTUM**count))
                yield step()

    def _step(
        self,
        inputs: Tensor,
        offsets: Tensor,
        target: Tensor,
        weight: Tensor,
        rate: Tensor,
        memory: int,
    ) -> None:
        """One of Adam's, with the gradient written out, so that it runs in inference mode.

        For the loss's slope s at each row's logit, ``outer`` has the gradient ``hidden @ s``, and a
        unit's sum has ``outer * s`` where it is active.
        """
        point, gradient = self._parts(self.point), self._parts(self.gradient)
        terms = design(inputs, self.terms).to(self.point.dtype)
        hidden = hidden_units(terms, point).view(self.folds, _UNITS, -1)
        logits = (point.outer.view(self.folds, 1, _UNITS) @ hidden)[:, 0]
        slope = logits.add_(offsets).sigmoid_().sub_(target).mul_(weight)[:, None]
        torch.bmm(slope, hidden.mT, out=gradient.outer.view(self.folds, 1, _UNITS))
        at_units = hidden.sign_().mul_(slope).flatten(0, 1)
        torch.mm(at_units, terms.T, out=gradient.inner).mul_(point.outer[:, None])
        torch.mul(at_units.sum(1), point.outer, out=gradient.bias)

        self.mean.lerp_(self.gradient, 1 - _MOMENTUM)
        self.square.lerp_(self.gradient.square_().add_(1e-16), 1 - _MEMORY)
        reach = torch.rsqrt(self.square, out=self.gradient).mul_(rate)
        self.point.addcmul_(self.mean, reach, value=-1)
        pull = _SPARSITY * _RATE
        point.inner.sub_(torch.clamp(point.inner, -pull, pull, out=gradient.inner))
        self.average.lerp_(self.point, 1 / max(memory, 50))
