"""Isotonic regression as the lower convex hull of the cumulative sums, a whole array a step."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._inputs.rows import LogitRows
from torchmc._ops.policy import HOST, can_look, in_blocks, moved, row_blocks, sort_in_place

_FEW_POINTS = 8192  # these go to the host, where the search for their hull never waits
_TIE = 1e-15  # as in scikit-learn, scores within float64's resolution are ties

# Probabilities, labels and perhaps weights, for a slice of the rows in order of score.
Ordered = Callable[[slice], tuple[Tensor, Tensor, Tensor | None]]


def _in_order(rows: LogitRows) -> Ordered:
    """Non-negative floats sort as their bits do, and integers sort several times faster."""
    logits, target, weight = rows.logits, rows.target, rows.weight
    if weight is None and can_look(target) and not in_blocks(_is_soft, target).any():
        # A 0/1 label rides in its key's last bit, so nothing has to be gathered afterwards.
        keys = sort_in_place(
            in_blocks(lambda z, y: y.long().add_(_bits(z), alpha=2), logits, target)
        )
        return lambda at: ((keys[at] >> 1).view(torch.float64), (keys[at] & 1).double(), None)
    bits, order = in_blocks(_bits, logits).sort()
    return lambda at: (
        bits[at].view(torch.float64),
        target.index_select(0, order[at]),
        None if weight is None else weight.index_select(0, order[at]),
    )


def _bits(logits: Tensor) -> Tensor:
    return logits.sigmoid().view(torch.int64)


def _is_soft(target: Tensor) -> Tensor:
    return target.frac().bool()


def _candidates(rows: LogitRows) -> Iterator[Tensor]:
    """Points that may be on the hull, a block of rows at a time, as ``(4, n)`` tensors.

    There is a point wherever the score rises. It has the weight and the weighted labels up to
    there, and the scores before and after it.
    """
    ordered, count = _in_order(rows), rows.target.shape[0]
    last = pad(ordered(slice(1))[0].expand(2), (2, 0))[:, None]
    yield last
    totals = last[:2]
    for block in row_blocks(count, 4, last.device):
        probs, target, weight = ordered(block)
        following = ordered(slice(block.stop, block.stop + 1))[0]
        points = probs.new_empty(4, probs.shape[0])
        if weight is None:
            torch.arange(1, probs.shape[0] + 1, out=points[0], device=probs.device)
        else:
            torch.cumsum(weight, 0, out=points[0])
        torch.cumsum(target if weight is None else target * weight, 0, out=points[1])
        totals = points[:2].add_(totals)[:, -1:]
        points[2] = probs
        torch.cat([probs[1:], following if len(following) else probs[-1:] + 1], out=points[3])
        yield _pruned(_kept(points, points[3] - points[2] >= _TIE), _FEW_POINTS)


def _kept(points: Tensor, keep: Tensor) -> Tensor:
    return points.gather(1, keep.nonzero().T.expand(4, -1))


def _pruned(points: Tensor, enough: int) -> Tensor:
    """Drop each point that is not under its neighbours' chord, while a quarter of them go."""
    while (count := points.shape[1]) > enough:
        run, rise = points[:2].diff()
        slope = rise / run
        points = _kept(points, pad(~(slope[:-1] >= slope[1:]), (1, 1), value=True))
        if points.shape[1] > 0.75 * count:
            break
    return points


def _lower_hull(points: Tensor) -> Tensor:
    """Quickhull on every chord at once. Pruning alone can need as many passes as points."""
    # A weight can vanish in a long sum. Its row then joins the ones before it.
    points = _pruned(_kept(points, pad(points[0].diff() > 0, (1, 0), value=True)), 2)
    on_hull = pad(torch.zeros_like(points[0, 1:-1], dtype=torch.bool), (1, 1), value=True)
    while not on_hull.all():
        (x, y), (corner_x, corner_y) = points[:2], _kept(points, on_hull)[:2]
        chord = (on_hull.cumsum(0) - 1).clamp_(max=corner_x.shape[0] - 2)
        slope = corner_y.diff() / corner_x.diff()
        height = y - corner_y[chord] - slope[chord] * (x - corner_x[chord])
        height.masked_fill_(on_hull, 0)
        lowest = torch.full_like(slope, math.inf).scatter_reduce_(0, chord, height, "amin")
        keep = on_hull | (height < 0)
        on_hull, points = (on_hull | (height == lowest[chord]))[keep], _kept(points, keep)
    return points


def fit_isotonic(rows: LogitRows) -> tuple[Tensor, ...]:
    """Increasing knots in probability and the fit's values at them; ties are pooled."""
    x, y, before, after = _lower_hull(torch.cat(list(_candidates(rows)), 1).to(HOST))
    values = (y.diff() / x.diff()).cummax(0).values.clamp(0, 1)
    knots = torch.stack([after[:-1], before[1:]], 1).flatten()
    distinct = pad(knots.diff() > 0, (1, 0), value=True)
    return moved(rows.logits.device, knots[distinct], values.repeat_interleave(2)[distinct])


def interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """The broken line through ``(knots, values)``, level beyond its ends."""
    last = knots.shape[0] - 1
    right = torch.bucketize(x, knots).clamp(max=last)
    left = (right - 1).clamp(min=0)
    start, low = knots[left], values[left]
    share = (x - start) / (knots[right] - start).clamp(min=1e-30)
    return low + share.clamp(0, 1) * (values[right] - low)
