"""Many batches joined into one checked table."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.arguments import (
    as_binary_logits,
    as_column,
    as_matrix,
    result_dtype,
    shaped_groups,
)
from torchmc._inputs.checking import Given, mass_of
from torchmc._inputs.faults import check_values
from torchmc._integrations.lightning.reading import Batch
from torchmc._ops.policy import working_device
from torchmc.functional import top_label
from torchmc.heads import Head


class Table(NamedTuple):
    """``logits (N,)`` or ``(N, K)``, ``target (N,)``, ``groups (N, G)`` and three more ``(N,)``."""

    logits: Tensor
    target: Tensor
    groups: Tensor
    weight: Tensor | None
    count: Tensor | None  # type: ignore[assignment]
    cluster: Tensor | None

    @property
    def many_classes(self) -> bool:
        return self.logits.ndim == 2 and self.logits.shape[1] > 2

    def map(self, change: Callable[[Tensor], Tensor]) -> "Table":
        return Table(*(column if column is None else change(column) for column in self))  # type: ignore[arg-type]

    def keywords(self) -> dict[str, Any]:
        """Those of ``weight``, ``count`` and ``cluster`` that the batches had."""
        return {key: x for key, x in zip(self._fields[3:], self[3:], strict=True) if x is not None}

    def to(self, device: torch.device | str) -> "Table":
        return self.map(lambda column: column.to(device))

    def scored(self, top: bool, head: Head | None = None) -> Given:
        """Probabilities of label 1 or, with ``top``, of the predicted class being right."""
        if top:
            logits, target = top_label(self.logits, self.target)
            assert target is not None
        else:
            logits, target = as_binary_logits(self.logits), self.target
        probs = logits.sigmoid() if head is None else head.confidence(self.logits, self.groups)
        return Given(probs, target, self.groups, mass_of(self.weight, self.count))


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


def join(parts: Sequence[Batch] | Sequence[Table], num_groups: int) -> Table:
    """Stack batches in order, on the device of their logits."""
    device = working_device(parts[0].logits.device)
    logits, target, groups, *others = (
        _stacked(name, column, device)
        for name, column in zip(Table._fields, zip(*parts, strict=True), strict=True)
    )
    assert logits is not None
    assert target is not None
    if not logits.is_floating_point():
        raise ValueError(f"logits must be floating point, not {logits.dtype}.")
    logits = logits.to(result_dtype(logits))
    groups = membership(groups if num_groups else None, logits, num_groups)
    named = zip(others, Table._fields[3:], strict=True)
    others = [None if column is None else as_column(column, name) for column, name in named]
    return Table(logits, target.squeeze(1) if target.ndim == 2 else target, groups, *others)


def _stacked(name: str, column: Sequence[Tensor | None], device: torch.device) -> Tensor | None:
    present = [part for part in column if part is not None]
    if not present:
        return None
    if len(present) < len(column):
        raise ValueError(f"Some batches have a {name} and others have none.")
    try:
        return torch.cat(present).to(device)
    except RuntimeError as error:
        shapes = sorted({tuple(part.shape[1:]) for part in present})
        if len(shapes) == 1:
            raise
        raise ValueError(f"A row of {name} changes shape between batches: {shapes}.") from error
