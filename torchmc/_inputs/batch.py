"""Arguments as the user gave them, and the labels among them that are to be left out."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchmc._inputs.arguments import ArrayLike, as_tensor
from torchmc._inputs.clusters import cluster_keys

IGNORED = -100  # as in torch's losses

T = TypeVar("T")


class Batch(NamedTuple):
    """A model's logits, or probabilities, and what goes with them: one entry an example.

    ``features`` is a tensor, or a table that is indexed by rows as a tensor is.
    """

    logits: Tensor
    target: ArrayLike = None
    groups: ArrayLike = None
    weight: ArrayLike = None
    count: ArrayLike = None  # type: ignore[assignment]
    cluster: ArrayLike = None
    features: Any = None

    def map(self, change: Callable[[Any], Tensor]) -> "Batch":
        return Batch._make(column if column is None else change(column) for column in self)

    def as_tensors(self) -> "Batch":
        """On the device of the logits, and checked to have as many entries."""
        size, columns = self.logits.shape[:1], {}
        for name, column in self._asdict().items():
            if column is not None:
                column = cluster_keys(column) if name == "cluster" else column
                is_table = name == "features" and not isinstance(column, Tensor)
                columns[name] = column if is_table else as_tensor(column, name, self.logits.device)
                if (shape := tuple(columns[name].shape))[:1] != size:
                    raise ValueError(
                        f"{name} has shape {shape}, so the probs or logits must have shape "
                        f"({shape[0] if shape else 'N'}, ...), not {tuple(self.logits.shape)}"
                    )
        return Batch(**columns)


def with_ignored(target: ArrayLike, ignore_index: int) -> ArrayLike:
    """The labels, with ``IGNORED`` in the place of ``ignore_index``."""
    if ignore_index == IGNORED:
        return target
    target = as_tensor(target, "target")
    if not target.is_floating_point() and target.itemsize < 4:  # a byte cannot hold both
        target = target.int()
    return target.masked_fill(target == ignore_index, IGNORED)


def is_labelled(target: Tensor) -> Tensor:
    if not target.dtype.is_signed:  # where -100 would wrap round to 156
        return torch.ones_like(target, dtype=torch.bool)
    return target != IGNORED


def has_a_label(target: Tensor) -> Tensor:
    """``(N,)`` for ``(N,)`` or ``(N, L)`` labels."""
    return is_labelled(target) if target.ndim == 1 else is_labelled(target).any(1)


def labelled(batch: Batch) -> Batch:
    """Without the rows that have no label. It waits for the device."""
    given = batch.as_tensors()
    if given.target.ndim > 2 or (kept := has_a_label(given.target)).all():
        return batch
    rows = kept.nonzero()[:, 0]
    return given.map(lambda column: column[rows])


def read_labelled(read: Callable[[Batch], T], batch: Batch) -> T:
    """``read`` the rows that have a label, for a ``read`` that refuses labels out of range.

    They are looked for only after a refusal, so other batches cost no further pass and no wait.
    """
    try:
        return read(batch)
    except ValueError as refusal:
        try:
            kept = labelled(batch)
        except ValueError:
            kept = batch
        if kept is batch:
            raise refusal from None
    return read(kept)
