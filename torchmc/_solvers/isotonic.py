"""Isotonic regression as the lower convex hull of the cumulative sums, a whole array a step."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


def _prune_corners(x: Tensor, y: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Drop each point that is not under its neighbours' chord, while a quarter of them go."""
    while x.shape[0] > 2:
        slope = y.diff() / x.diff()
        keep = pad(slope[:-1] < slope[1:], (1, 1), value=True).nonzero()[:, 0]
        worthwhile = keep.shape[0] < 0.75 * x.shape[0]
        x, y, index = (values.index_select(0, keep) for values in (x, y, index))
        if not worthwhile:
            break
    return x, y, index


def _lower_hull(x: Tensor, y: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quickhull on every chord at once. Pruning alone can need as many passes as points."""
    x, y, index = _prune_corners(x, y, index)
    on_hull = pad(torch.zeros_like(x[1:-1], dtype=torch.bool), (1, 1), value=True)
    while not on_hull.all():
        corner_x, corner_y = x[on_hull], y[on_hull]
        chord = (on_hull.cumsum(0) - 1).clamp_(max=corner_x.shape[0] - 2)
        slope = corner_y.diff() / corner_x.diff()
        height = (y - corner_y[chord] - slope[chord] * (x - corner_x[chord])).masked_fill(
            on_hull, 0
        )
        lowest = torch.full_like(slope, math.inf).scatter_reduce_(0, chord, height, "amin")
        keep = (on_hull | (height < 0)).nonzero()[:, 0]
        on_hull = (on_hull | (height == lowest[chord]))[keep]
        x, y, index = x[keep], y[keep], index[keep]
    return x, y, index


def _monotone_blocks(target: Tensor, weight: Tensor | None, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The least-squares non-decreasing fit to ordered float64 rows.

    ``ends`` holds the counts of rows after which the fit may step, the last being N.
    Returns the ``(B + 1,)`` boundaries of the fit's blocks and their ``(B,)`` values.
    """
    ends = pad(ends, (1, 0))
    if weight is None:
        x = ends.double()
    else:
        x, target = pad(weight.cumsum(0), (1, 0))[ends], target * weight
        counted = pad(x.diff() > 0, (1, 0), value=True)  # a weight can vanish in a long sum
        x, ends = x[counted], ends[counted]
    x, y, ends = _lower_hull(x, pad(target.cumsum(0), (1, 0)).index_select(0, ends), ends)
    return ends, (y.diff() / x.diff()).cummax(0).values


def fit_isotonic(probs: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Increasing knots and the fit's values at them, for ``(N,)`` float64 rows; ties are pooled."""
    # Non-negative floats sort as their bits do, and integers sort several times faster.
    bits, order = probs.view(torch.int64).sort()
    probs = bits.view(torch.float64)
    # As in scikit-learn, scores within float64's resolution are ties.
    ends = pad(probs.diff() >= 1e-15, (0, 1), value=True).nonzero()[:, 0] + 1
    weight = None if weight is None else weight.index_select(0, order)
    bounds, values = _monotone_blocks(target.index_select(0, order), weight, ends)
    knots = torch.stack([probs[bounds[:-1]], probs[bounds[1:] - 1]], 1).flatten()
    distinct = pad(knots.diff() > 0, (1, 0), value=True)
    return knots[distinct], values.clamp(0, 1).repeat_interleave(2)[distinct]


def interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """The broken line through ``(knots, values)``, level beyond its ends."""
    last = knots.shape[0] - 1
    right = torch.bucketize(x, knots).clamp(max=last)
    left = (right - 1).clamp(min=0)
    start, low = knots[left], values[left]
    share = (x - start) / (knots[right] - start).clamp(min=1e-30)
    return low + share.clamp(0, 1) * (values[right] - low)
