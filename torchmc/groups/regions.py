"""Groups of embeddings, as :func:`torchmc.discover` finds them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmc._inputs.features import Feature
from torchmc._ops.policy import HOST, in_blocks, working_device
from torchmc._solvers.features.directions import Directions, coordinates
from torchmc.groups.definition import Groups
from torchmc.groups.encoding import as_matrix_of


def named_coordinates(directions: Directions, own: list[int]) -> list[Feature]:
    """The columns of :func:`located`."""
    axes = [f"axis {n}" for n in range(1, directions.axes.shape[1])]
    amounts = ["direction", *axes, *(f"x{place}" for place in own)]
    cluster = Feature("cluster", "category", tuple(range(len(directions.centroids))))
    return [cluster, *(Feature(name, "number") for name in amounts)]


def located(embeddings: Tensor, directions: Directions, own: list[int]) -> Tensor:
    """Their coordinates, and then ``own`` columns of them, as they are."""
    place = partial(coordinates, found=Directions(*(x.to(embeddings.device) for x in directions)))
    found = in_blocks(place, embeddings, width=embeddings.shape[1])
    return torch.cat([found, *(embeddings[:, place, None].double() for place in own)], 1)


class Regions:
    """Called on ``(N, D)`` embeddings, it gives ``(N, G)`` membership, as ``Groups`` do on a table.

    Its conditions are on a row's ``cluster``; on its place, in standard deviations, along the
    ``direction`` in which scores go from too high to too low, or along a main ``axis``; and, for up
    to 64 dimensions, on its own coordinates ``x0``, ``x1``, ...

    Attributes:
        directions: The ``centre``, ``axes`` and ``centroids`` that those are measured by.
    """

    def __init__(self, directions: Directions, own: list[int], groups: Groups) -> None:
        self.directions = Directions(*(table.to(HOST) for table in directions))
        self._own, self._groups = own, groups
        self.names, self.conditions = groups.names, groups.conditions

    def __call__(self, embeddings: Any) -> Tensor:
        embeddings = as_matrix_of(embeddings, len(self.directions.centre))
        embeddings = embeddings.to(working_device(embeddings.device))
        names = (feature.name for feature in named_coordinates(self.directions, self._own))
        values = located(embeddings, self.directions, self._own).to(HOST)
        return self._groups(dict(zip(names, values.T, strict=True)))

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Regions({self.names})"
