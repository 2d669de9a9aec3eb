"""The curves of a reliability diagram."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._errors.smooth import MESH, NODES, blur, cosine_spectrum, smooth_error
from torchmc._errors.tally import residuals_by_cell
from torchmc._inputs.arguments import ArrayLike
from torchmc._inputs.rows import Rows, float64_rows, scored_rows
from torchmc._ops.policy import in_blocks

_DRAWN_WIDTHS = 0.01, 0.05  # narrower is jagged, and wider bends the diagonal itself


class Reliability(NamedTuple):
    """Each group's smoothed outcome rate, ``(G, T)`` over a ``(T,)`` mesh of scores.

    A calibrated model's ``rate`` lies between ``lower`` and ``upper`` at 95% of the points.
    All three are NaN far from any score. ``density`` integrates to 1; ``smece`` is ``(G,)``.
    """

    mesh: Tensor
    rate: Tensor
    density: Tensor
    lower: Tensor
    upper: Tensor
    smece: Tensor


def _density_on_mesh(mass: Tensor, width: Tensor) -> Tensor:
    return blur(cosine_spectrum(mass), width)[:, :NODES:4] * 2 * (NODES - 1)


def reliability_curves(rows: Rows, residuals: Tensor, smece: Tensor) -> Reliability:
    """Curves for checked rows whose mean residuals and smECE are known."""

    def mass_and_variance(block: slice) -> tuple[Tensor, ...]:
        part = rows.take(block)
        variance = part.weighted(part.score * (1 - part.score))
        both = torch.stack([torch.ones_like(variance), variance])
        return MESH.spread(part.score, part.weighted(both))

    masses = rows.groups.add_sums(residuals.new_zeros(2, *residuals.shape), mass_and_variance)
    total = masses[0].sum(1, keepdim=True)
    nodes = torch.linspace(0, 1, NODES, dtype=total.dtype, device=total.device)
    width, mesh = smece.clamp(*_DRAWN_WIDTHS), nodes[::4]

    def smoothed(mass: Tensor, width: Tensor) -> Tensor:
        return in_blocks(_density_on_mesh, mass, width, width=2 * NODES)

    density = smoothed(masses[0] / total, width).clamp(min=0)
    support = density.masked_fill(density < 1e-3, math.nan)
    expected = smoothed(masses[0] / total * nodes, width) / support
    rate = expected - smoothed(residuals, width) / support
    # The kernel's square is a narrower Gaussian, twice as heavy where it meets its reflection.
    overlap = 1 + (-((torch.minimum(mesh, 1 - mesh) / width[:, None]) ** 2)).exp()
    squared = smoothed(masses[1] / total**2, width / math.sqrt(2)).clamp(min=0)
    margin = 1.96 * (squared * overlap / (2 * math.sqrt(math.pi) * width[:, None])).sqrt() / support
    rate, lower, upper = (x.clamp(0, 1) for x in (rate, expected - margin, expected + margin))
    return Reliability(mesh, rate, density, lower, upper, smece)


def reliability(
    probs: ArrayLike, target: ArrayLike, groups: ArrayLike = None, *, weight: ArrayLike = None
) -> Reliability:
    """The curves of a reliability diagram, smoothed at each group's smECE, kept in [0.01, 0.05].

    Arguments are those of :func:`smooth_ece`; without ``groups`` there is one curve.

    >>> curves = reliability([0.5, 0.5, 0.5, 0.5], [0, 1, 1, 1])
    >>> round(curves.rate[0, 128].item(), 2)
    0.75
    """
    rows = float64_rows(scored_rows(probs, target, groups, weight))
    residuals = residuals_by_cell(rows, MESH)
    return reliability_curves(rows, residuals, smooth_error(residuals))
