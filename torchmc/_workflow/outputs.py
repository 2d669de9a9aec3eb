"""A model's outputs with their labels: many batches, joined and checked."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.arguments import (
    as_column,
    as_matrix,
    result_dtype,
    shaped_groups,
)
from torchmc._inputs.batch import Batch
from torchmc._inputs.checking import mass_of
from torchmc._inputs.faults import check_values
from torchmc._inputs.positions import lowest, sample_size, sampled_share
from torchmc._inputs.tasks import Task
from torchmc._ops.policy import working_device
from torchmc.groups.table import Table


class Outputs(NamedTuple):
    """``logits`` is ``(N,)`` or ``(N, K)``, ``groups`` ``(N, G)`` booleans, and the rest ``(N,)``.

    ``confidence`` is the outcome's probability exactly as it was given, if it was. Rows that are
    a sample of the positions of dense outputs have their ``key``.
    """

    logits: Tensor
    target: Tensor
    groups: Tensor
    weight: Tensor | None = None
    count: Tensor | None = None  # type: ignore[assignment]
    cluster: Tensor | None = None
    features: Any = None  # (N, D), or a Table
    confidence: Tensor | None = None
    key: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Outputs":
        return Outputs._make(column if column is None else change(column) for column in self)

    def take(self, index: Any) -> "Outputs":
        return self.map(lambda column: column[index])

    def to(self, device: torch.device) -> "Outputs":
        return self.map(lambda column: column.to(device))

    def split(self) -> Batch:
        """As a sweep takes them."""
        return Batch._make(getattr(self, name) for name in Batch._fields)

    def keywords(self) -> dict[str, Any]:
        """Those that were given, since a user's own ``fit`` may not take the others."""
        named = {"weight": self.weight, "count": self.count, "cluster": self.cluster}
        named["features"] = self.features
        return {name: column for name, column in named.items() if column is not None}

    def mass(self) -> Tensor | None:
        return mass_of(self.weight, self.count)

    def observations(self) -> int:
        return len(self.target) if self.count is None else int(self.count.sum())

    def sampled_share(self) -> float:
        return 1.0 if self.key is None else sampled_share(self.key, self.logits)

    def scored(self, task: Task) -> tuple[Tensor, Tensor]:
        """The raw model's probabilities, and the outcomes that they are of."""
        probs = task.probs(self.logits) if self.confidence is None else self.confidence
        return probs, task.outcome(self.logits, self.target)


def membership(groups: Tensor | None, logits: Tensor, num_groups: int) -> Tensor:
    """``(N, G)`` booleans on the device of ``logits``; G is 0 when there are no groups."""
    if groups is None:
        return logits.new_zeros((len(logits), 0), dtype=torch.bool)
    if groups.ndim == 2 and groups.shape[1] != num_groups:
        raise ValueError(
            f"groups has {groups.shape[1]} columns, but group_names lists {num_groups} groups."
        )
    groups = shaped_groups(groups, len(logits), num_groups, logits.device)
    check_values(groups=groups, num_groups=num_groups)
    return as_matrix(groups, num_groups)


def join(parts: Sequence[Batch] | Sequence[Outputs], num_groups: int) -> Outputs:
    """Stack batches in order, on the device of their logits. Samples stay a bounded sample."""
    device = working_device(parts[0].logits.device)
    logits, target, groups, *others, features = (
        _stacked(name, column, device)
        for name, column in zip(Batch._fields, zip(*parts, strict=True), strict=False)
    )
    assert logits is not None
    assert target is not None
    if not logits.is_floating_point():
        raise ValueError(f"logits must be floating point, not {logits.dtype}.")
    logits = logits.to(result_dtype(logits))
    groups = membership(groups if num_groups else None, logits, num_groups)
    named = zip(others, Batch._fields[3:-1], strict=True)
    others = [None if column is None else as_column(column, name) for column, name in named]
    rows = Outputs(logits, target.squeeze(1) if target.ndim == 2 else target, groups, *others)
    rows = rows._replace(features=features)
    key = _stacked("position", [getattr(part, "key", None) for part in parts], device)
    return rows if key is None else rows._replace(key=key).take(lowest(key, sample_size(logits)))


def _stacked(name: str, column: Sequence[Any], device: torch.device) -> Any:
    present = [part for part in column if part is not None]
    if not present:
        return None
    if len(present) < len(column):
        raise ValueError(f"Some batches have a {name} and others have none.")
    if isinstance(present[0], Table):
        return Table.joined(present)
    try:
        return torch.cat(present).to(device)
    except RuntimeError as error:
        shapes = sorted({tuple(part.shape[1:]) for part in present})
        if len(shapes) == 1:
            raise
        raise ValueError(f"A row of {name} changes shape between batches: {shapes}.") from error
