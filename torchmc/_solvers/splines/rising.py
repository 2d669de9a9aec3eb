"""Keep a row's own curve from falling, however its groups' corrections add up."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._ops.policy import can_look

_LEAST_SLOPE = 0.01


def _deepest_falls(knots: Tensor) -> Tensor:
    """``(K - 1,)`` by how much a correction may fall on each interval, since the logit rises."""
    return (knots[1:] - knots[:-1]) * (1 - _LEAST_SLOPE)


def could_fall(curves: Tensor, knots: Tensor) -> bool:
    """Whether any sum of these ``(T, K)`` curves might."""
    return bool((curves[:, 1:].clamp(max=0).sum(0) + _deepest_falls(knots) < 0).any())


def made_rising(curves: Tensor, knots: Tensor, mass: Tensor) -> Tensor:
    """The ``(N, K)`` curves, each a level and then rises, that are nearest and make no logit fall.

    Nearest is by least squares at the knots, which weigh ``mass``. That is isotonic regression, in
    its closed form: at knot k, the largest over i <= k of the least over j >= k of the mean from
    knot i to knot j.
    """
    allowed = pad(_deepest_falls(knots), (1, 0))
    if can_look(curves):
        falling = (curves[:, 1:] < -allowed[1:]).any(1).nonzero()[:, 0]
        if len(falling) == 0:
            return curves
        return curves.index_put((falling,), _isotonic(curves[falling] + allowed, mass) - allowed)
    return _isotonic(curves + allowed, mass) - allowed


def _isotonic(rises: Tensor, mass: Tensor) -> Tensor:
    count = mass.shape[0]
    knot = torch.arange(count, device=mass.device)
    between = (knot[:, None, None] >= knot[:, None]) & (knot[:, None, None] <= knot)
    weights = between * mass[:, None, None]
    averaging = (weights / weights.sum(0).clamp(min=1e-30)).flatten(1)
    means = (rises.cumsum(1) @ averaging).unflatten(1, (count, count))
    values = torch.stack([means[:, : k + 1, k:].amin(2).amax(1) for k in range(count)], 1)
    return values - pad(values[:, :-1], (1, 0))
