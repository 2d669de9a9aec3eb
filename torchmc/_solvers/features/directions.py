"""A few coordinates of an embedding that a search can name: its cluster, and where error grows."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.rows import LogitRows
from torchmc._ops.cells import add_cell_sums
from torchmc._ops.policy import HOST, moved

_MOST_CLUSTERS, _ROWS_A_CLUSTER, _ROUNDS = 48, 100, 10
_MAIN_AXES = 3
_MOST_ROWS = 2**14


class Directions(NamedTuple):
    """The ``(D,)`` ``centre``; ``(D, A)`` ``axes``, of the error and then of the most variance,
    along which rows have a spread of 1; and ``(K, D)`` ``centroids``, from the centre.
    """

    centre: Tensor
    axes: Tensor
    centroids: Tensor

    def widened(self, places: list[int], width: int) -> "Directions":
        """For wider embeddings, of which only these coordinates count."""
        spread = torch.eye(width, dtype=torch.float64, device=HOST)[places].to(self.centre.device)
        return Directions(self.centre @ spread, spread.T @ self.axes, self.centroids @ spread)


def centred(embeddings: Tensor, centre: Tensor) -> Tensor:
    return (embeddings.double() - centre).nan_to_num(0, 0, 0)


def coordinates(embeddings: Tensor, found: Directions) -> Tensor:
    """``(N, 1 + A)`` each row's cluster, and its place along the axes."""
    rows = centred(embeddings, found.centre)
    return torch.cat([_nearest(rows, found.centroids)[:, None], rows @ found.axes], 1)


def find_directions(rows: LogitRows) -> tuple[Directions, Tensor]:
    """From the first of the shuffled rows; and where those lie along the error's axis, had each
    been left out of its fit.

    That axis is the ridge regression of the residuals, with the penalty that generalised
    cross-validation prefers. Leaving out a row with leverage l takes its fit from f to
    ``(f - l r) / (1 - l)``.
    """
    rows = rows.take(slice(_MOST_ROWS))
    assert rows.features is not None
    values = rows.features.of(slice(None))
    centre = values.where(values.isfinite(), torch.nan).nanmean(0).nan_to_num()
    values = centred(values, centre)
    power, axes = moved(values.device, *torch.linalg.eigh((values.T @ values).to(HOST)))
    power, turned = power.clamp(min=0), values @ axes
    residual = rows.weighted(rows.target - rows.logits.sigmoid())
    pull = residual @ turned
    ridges = (power.mean() + 1e-300) * torch.logspace(
        -1, 3, 17, dtype=power.dtype, device=power.device
    )[:, None]
    inverse = 1 / (power + ridges)
    left = residual.square().sum() - (pull.square() * inverse * (2 - power * inverse)).sum(1)
    inverse = inverse[(left / (len(values) - inverse @ power).square()).argmin()]
    fit, leverage = turned @ (pull * inverse), turned.square_() @ inverse
    chosen = torch.cat([(axes @ (pull * inverse))[:, None], axes.flip(1)[:, :_MAIN_AXES]], 1)
    spread = (values @ chosen).square().mean(0).sqrt().clamp(min=1e-300)
    left_out = (fit - leverage * residual) / (1 - leverage) / spread[0]
    return Directions(centre, chosen / spread, _clusters(values)), left_out


def _nearest(rows: Tensor, centroids: Tensor) -> Tensor:
    return torch.addmm(centroids.square().sum(1), rows, centroids.T, alpha=-2).argmin(1)


def _clusters(rows: Tensor) -> Tensor:
    """Lloyd's k-means, from the first rows."""
    centroids = rows[: min(max(len(rows) // _ROWS_A_CLUSTER, 2), _MOST_CLUSTERS)]
    for _ in range(_ROUNDS):
        nearest = _nearest(rows, centroids)
        sizes = add_cell_sums(rows.new_zeros(len(centroids)), nearest, torch.ones_like(rows[:, 0]))
        sums = torch.zeros_like(centroids).index_add_(0, nearest, rows)
        centroids = torch.where(sizes[:, None] > 0, sums / sizes[:, None], centroids)
    return centroids
