"""The first stage of ``GroupSoftmax``: one curve, which every class's log probability goes through.

It is a temperature, and as much of a bend as the labels bear out.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._inputs.rows import LogitRows
from torchmc._ops.policy import row_blocks
from torchmc._solvers.logistic import finite, fit_softmax, softmax_stand_in

_BENDS = 2
_NEGLIGIBLE = 20.0  # how far under 0 a log probability is cut, after the temperature
_CHANCE_GAIN = 2.0  # times what a coefficient that is truly 0 gains on average


class Curve(NamedTuple):
    """The size of an infinite logit, the least log probability, and ``(P,)`` coefficients."""

    infinity: Tensor
    floor: Tensor
    curve: Tensor


def _shapes(logits: Tensor, infinity: Tensor, floor: Tensor, axis: int) -> Tensor:
    """``(P, ...)``: the log probability, and functions of it that level off in its tail."""
    log_probs = finite(logits, infinity).log_softmax(axis).maximum(floor)
    return torch.stack([log_probs, -(1 - log_probs).log(), log_probs.exp()])


def curved(logits: Tensor, curve: Curve) -> Tensor:
    """``(n, K)`` log probabilities."""
    shapes = _shapes(logits, curve.infinity, curve.floor, axis=1)
    return (shapes * curve.curve[:, None, None]).sum(0).log_softmax(1)


def fit_curve(rows: LogitRows) -> Curve:
    """A weight of 1 is one observation's worth."""
    infinity, (size, classes) = softmax_stand_in(rows), rows.logits.shape
    blocks = (rows.logits[some].double() for some in row_blocks(size, classes, infinity.device))
    floor = torch.stack([finite(block, infinity).log_softmax(1).min() for block in blocks]).min()
    straight, before = fit_softmax(lambda x: finite(x, infinity)[None], rows)
    # A far tail says nothing more, and its leverage would stall Newton's method.
    floor = floor.maximum(-_NEGLIGIBLE / straight[0].clamp(min=1e-30))
    straight = pad(straight.clamp(min=0), (0, _BENDS))
    bent, after = fit_softmax(lambda x: _shapes(x, infinity, floor, axis=0), rows, straight)
    # As James and Stein do, keep the share of the gain that chance would not have given.
    gain = 2 * (before - after) * rows.weight_or_ones().sum()
    kept = (1 - _CHANCE_GAIN * _BENDS / gain.clamp(min=1e-9)).clamp(min=0)
    return Curve(infinity, floor, torch.lerp(straight, bent, kept))
