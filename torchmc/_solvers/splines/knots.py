"""Broken lines: where their knots go, and a basis that tells level, slope and bends apart."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_CELLS = 64
_BEND_LENGTH = 0.5  # as a share of the knots


class Mesh(NamedTuple):
    """``(K,)`` increasing knots, and the share of the rows' weight that each carries."""

    knots: Tensor
    mass: Tensor


def along(position: Tensor, knots: Tensor) -> Tensor:
    """``(N, K - 1)`` how much of each interval between knots lies under each position."""
    return ((position[:, None] - knots[:-1]) / (knots[1:] - knots[:-1])).clamp(0, 1)


def equal_cells(position: Tensor, low: Tensor, high: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """Each position's cell among equal ones from ``low`` to ``high``, and the cells' edges."""
    width = (high - low).clamp(min=1e-6) / cells
    cell = ((position - low) / width).long().clamp_(max=cells - 1)
    return cell, low + width * torch.arange(cells + 1, device=position.device)


def place_knots(position: Tensor, weight: Tensor, count: int) -> Mesh:
    """Knots that span the rows, as dense as the root of their density.

    That lies between quantiles and even steps, so neither a crowd nor a long tail takes them all.
    """
    cell, edges = equal_cells(position, position.min(), position.max(), _CELLS)
    mass = weight.new_zeros(_CELLS).scatter_add_(0, cell, weight / weight.sum())
    progress = pad((mass.sqrt() / mass.sqrt().sum() + 0.1 / _CELLS).cumsum(0), (1, 0)) / 1.1
    goals = torch.linspace(0, 1, count, out=weight.new_empty(count))
    knots = edges[0] + along(goals, progress) @ edges.diff()
    above = mass @ along((edges[1:] + edges[:-1]) / 2, knots)
    return Mesh(knots, -pad(pad(above, (1, 0), value=1), (0, 1)).diff())


def smooth_basis(mesh: Mesh) -> tuple[Tensor, Tensor, Tensor]:
    """``(K, K)`` level, slope and bends at the knots, orthonormal over the rows.

    Also each one's kind (0, 1 or 2) and its share of its kind's spread. The bends are the modes
    of a Matérn process, so the rougher ones have smaller shares.
    """
    knots, count = mesh.knots, mesh.knots.shape[0]
    root = (0.98 * mesh.mass.clamp(min=0) + 0.02 / count).sqrt()[:, None]
    line = torch.linalg.qr(root * torch.stack([torch.ones_like(knots), knots - knots[0]], 1)).Q
    step = torch.linspace(0, 1, count, out=torch.empty_like(knots))
    distance = (step - step[:, None]).abs() / _BEND_LENGTH
    kernel = root * (1 + distance) * (-distance).exp() * root.T
    beside_line = torch.ones_like(knots).diag() - line @ line.T
    power, bends = torch.linalg.eigh(beside_line @ kernel @ beside_line)
    share = pad((power[2:] / power[2:].sum()).clamp(min=1e-12).sqrt(), (2, 0), value=1)
    kind = torch.arange(count, device=knots.device).clamp(max=2)
    return torch.cat([line, bends[:, 2:]], 1) / root, kind, share
