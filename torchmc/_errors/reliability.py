"""The curves of a reliability diagram."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._errors.noise.model import Noise, measured_noise, traits_of
from torchmc._errors.scale import Scale
from torchmc._errors.smooth import MESH, NODES, blur, cosine_spectrum, smooth_error
from torchmc._errors.tally import residuals_by_cell
from torchmc._inputs.arguments import ArrayLike, as_tensor
from torchmc._inputs.batch import Batch, read_labelled
from torchmc._inputs.checking import counted_rows, scored_rows
from torchmc._inputs.rows import ProbRows
from torchmc._inputs.splitting import as_outcomes
from torchmc._ops.policy import in_blocks

_DRAWN_WIDTHS = 0.01, 0.05  # narrower is jagged, and wider bends the diagonal itself
_FEWEST_DRAWN = 5  # rows under a point of a curve
_WIDTH_IN_LOG_ODDS = 0.05  # of the axis


class Reliability(NamedTuple):
    """Each group's smoothed outcome rate, ``(G, T)`` over a ``(T,)`` mesh of scores.

    A calibrated model's ``rate`` lies between ``lower`` and ``upper`` at 95% of the points.
    All three are NaN far from any score. ``density`` integrates to 1; ``smece`` is ``(G,)``.

    For a rare outcome, or scores that crowd at the ends, the mesh takes equal steps in log odds,
    and ``density`` is along those.
    """

    mesh: Tensor
    rate: Tensor
    density: Tensor
    lower: Tensor
    upper: Tensor
    smece: Tensor

    @property
    def in_log_odds(self) -> bool:
        return bool(self.mesh[0] > 0)


def _density_on_mesh(mass: Tensor, width: Tensor) -> Tensor:
    return blur(cosine_spectrum(mass), width)[:, :NODES:4] * 2 * (NODES - 1)


def reliability_curves(
    rows: ProbRows,
    noise: Noise,
    scale: Scale,
    residuals: Tensor,
    smece: Tensor,
    to_draw: bool = False,
) -> Reliability:
    """Curves for checked rows whose mean residuals by score, and smECE, are known.

    ``to_draw``, they end where the nearest row is half the smoothing's width away, or rows are few.
    """

    def spread(block: slice) -> tuple[Tensor, ...]:
        part = rows.take(block)
        amounts = [part.weight_or_ones(), noise.of_rows[block]]
        if scale.in_log_odds:
            amounts += [part.weighted(part.probs), part.weighted(part.probs - part.target)]
        return MESH.spread(scale.drawn(part.probs), torch.stack(amounts))

    sums = residuals.new_zeros(4 if scale.in_log_odds else 2, *residuals.shape)
    sums, total = rows.groups.add_sums(sums, spread), noise.total[:, None]
    mass, nodes = sums[0] / total, scale.mesh(NODES)
    variance = sums[1] * (noise.standard_error.square() / sums[1].sum(1)).nan_to_num()[:, None]
    if scale.in_log_odds:
        width, (scores, residuals) = smece * 0 + _WIDTH_IN_LOG_ODDS, sums[2:] / total
    else:
        width, scores = smece.clamp(*_DRAWN_WIDTHS), mass * nodes

    def smoothed(mass: Tensor, width: Tensor) -> Tensor:
        return in_blocks(_density_on_mesh, mass, width, width=2 * NODES)

    density, mesh = smoothed(mass, width).clamp(min=0), nodes[::4]
    support = density.masked_fill(density < 1e-3 * scale.zoom, math.nan)
    if to_draw:
        node, reach = (
            torch.arange(0, NODES, 4, device=mass.device),
            (width * NODES / 2).nan_to_num().long()[:, None],
        )
        passed = pad((mass > 0).cumsum(1), (1, 0))
        before, through = (
            passed.gather(1, x.clamp(0, NODES)) for x in (node - reach, node + reach + 1)
        )
        share = density * width[:, None] * math.sqrt(2 * math.pi)  # of the rows, in the kernel
        is_thin = (share * rows.observations()[:, None] < _FEWEST_DRAWN) & (share < 0.05)
        support.masked_fill_((before == through) | is_thin, math.nan)
    expected = smoothed(scores, width) / support
    rate = expected - smoothed(residuals, width) / support
    # The kernel's square is a narrower Gaussian, twice as heavy where it meets its reflection.
    place = scale.drawn(mesh)
    overlap = 1 + (-((torch.minimum(place, 1 - place) / width[:, None]) ** 2)).exp()
    squared = smoothed(variance, width / math.sqrt(2)).clamp(min=0)
    margin = 1.96 * (squared * overlap / (2 * math.sqrt(math.pi) * width[:, None])).sqrt() / support
    curves = torch.stack([rate, expected - margin, expected + margin]).clamp_(0, 1)
    if (
        scale.in_log_odds
    ):  # smoothing pulls toward the crowd, which this axis would show as an error
        pull = expected.clamp(mesh[0], mesh[-1]).logit() - mesh.logit()  # none from off the axis
        curves = (curves.logit() - pull).sigmoid()
    return Reliability(mesh, curves[0], density, curves[1], curves[2], smece)


def reliability(
    probs: ArrayLike,
    target: ArrayLike,
    groups: ArrayLike = None,
    *,
    weight: ArrayLike = None,
    count: ArrayLike = None,
    cluster: ArrayLike = None,
) -> Reliability:
    """The curves of a reliability diagram, smoothed at each group's smECE, kept in [0.01, 0.05].

    Arguments are those of :func:`torchmc.audit`; without ``groups`` there is one curve.

    >>> curves = reliability([0.5, 0.5, 0.5, 0.5], [0, 1, 1, 1])
    >>> round(curves.rate[0, 128].item(), 2)
    0.75
    """
    batch = Batch(as_tensor(probs, "probs"), target, groups, weight, count, cluster)
    rows = read_labelled(lambda x: counted_rows(ProbRows, scored_rows(*x[:4]), *x[4:]), batch)
    rows = as_outcomes(rows).with_everyone()
    residuals, noise = residuals_by_cell(rows, MESH), measured_noise(rows, traits_of(rows))
    mesh, *curves = reliability_curves(rows, noise, Scale(rows), residuals, smooth_error(residuals))
    return Reliability(mesh, *(curve[:-1] for curve in curves))
