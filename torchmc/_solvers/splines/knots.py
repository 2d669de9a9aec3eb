"""Broken lines: where their knots go, and a basis that tells level, slope and bends apart.

Every function takes leading batch sizes.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._ops.cells import add_cell_sums, empty_sums
from torchmc._ops.policy import row_blocks

_CELLS = 64
_BEND_LENGTH = 0.5  # as a share of the knots


class Mesh(NamedTuple):
    """``(..., K)`` increasing knots, and the share of the rows' weight that each carries."""

    knots: Tensor
    mass: Tensor


def along(position: Tensor, knots: Tensor) -> Tensor:
    """``(..., N, K - 1)`` how much of each interval between knots lies under each position."""
    starts, stops = knots[..., None, :-1], knots[..., None, 1:]
    return ((position[..., None] - starts) / (stops - starts)).clamp(0, 1)


def locate(position: Tensor, knots: Tensor) -> tuple[Tensor, Tensor]:
    """Each position's interval, and how far along that it lies."""
    interval = torch.searchsorted(knots[..., 1:-1].contiguous(), position)
    start, length = knots.gather(-1, interval), knots.diff().gather(-1, interval)
    return interval, (position - start).div_(length).clamp_(0, 1)


def equal_cells(position: Tensor, low: Tensor, high: Tensor, cells: int) -> Tensor:
    """Each position's cell among equal ones from ``low`` to ``high``."""
    return ((position - low) / _width(low, high, cells)).long().clamp_(max=cells - 1)


def _width(low: Tensor, high: Tensor, cells: int) -> Tensor:
    return (high - low).clamp(min=1e-6) / cells


def histogram(position: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weight in equal cells that span the positions, and those cells' edges."""
    low, high = position.amin(-1, keepdim=True), position.amax(-1, keepdim=True)
    mass = empty_sums(weight, *weight.shape[:-1], _CELLS)
    for block in row_blocks(position.shape[-1], 4, position.device):
        add_cell_sums(
            mass, equal_cells(position[..., block], low, high, _CELLS), weight[..., block]
        )
    return mass, low + _width(low, high, _CELLS) * torch.arange(_CELLS + 1, device=low.device)


def knot_count(observations: Tensor, typical: int, growth: float, most: int) -> int:
    """``typical`` knots at 5,000 observations, growing as this power of their number."""
    return min(max(round(typical * (observations.item() / 5000) ** growth), 4), most)


def place_knots(mass: Tensor, edges: Tensor, count: int) -> Mesh:
    """Knots that span a :func:`histogram`, as dense as the root of its density.

    That lies between quantiles and even steps, so neither a crowd nor a long tail takes them all.
    """
    mass = mass / mass.sum(-1, keepdim=True)
    root = mass.sqrt() / mass.sqrt().sum(-1, keepdim=True)
    progress = pad((root + 0.1 / _CELLS).cumsum(-1), (1, 0)) / 1.1
    goals = torch.linspace(0, 1, count, dtype=mass.dtype, device=mass.device)
    knots = edges[..., :1] + (along(goals, progress) * edges.diff()[..., None, :]).sum(-1)
    middles = (edges[..., 1:] + edges[..., :-1]) / 2
    above = (mass[..., None] * along(middles, knots)).sum(-2)
    return Mesh(knots, -pad(pad(above, (1, 0), value=1), (0, 1)).diff())


def smooth_basis(mesh: Mesh) -> tuple[Tensor, Tensor]:
    """``(..., K, K)`` a level, a slope and K - 2 bends at the knots, orthonormal over the rows.

    Also each one's share of its kind's spread. The bends are the modes of a Matérn process, so
    the rougher ones have smaller shares.
    """
    knots, count = mesh.knots, mesh.knots.shape[-1]
    root = (0.98 * mesh.mass.clamp(min=0) + 0.02 / count).sqrt()[..., None]
    straight = torch.stack([torch.ones_like(knots), knots - knots[..., :1]], -1)
    line = torch.linalg.qr(root * straight).Q
    step = torch.linspace(0, 1, count, dtype=knots.dtype, device=knots.device)
    distance = (step - step[:, None]).abs() / _BEND_LENGTH
    kernel = root * (1 + distance) * (-distance).exp() * root.mT
    beside_line = torch.ones_like(step).diag() - line @ line.mT
    power, bends = torch.linalg.eigh(beside_line @ kernel @ beside_line)
    share = (power[..., 2:] / power[..., 2:].sum(-1, keepdim=True)).clamp(min=1e-12).sqrt()
    basis = torch.cat([line, bends[..., 2:]], -1) / root
    # The sign is the library's choice, and a coefficient must mean the same in every basis.
    return basis * (1 - 2 * (basis[..., -1:, :] < 0)), pad(share, (2, 0), value=1)
