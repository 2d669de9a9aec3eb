"""Any binary head, for a classifier with many classes."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from torchmc._inputs.classes import top_label
from torchmc._inputs.rows import ArrayLike, Rows
from torchmc.heads.base import Head, Tables


class TopLabel(Head):
    """``(N, K)`` logits to the ``(N,)`` confidence in the predicted class, which does not change.

    Args:
        head: The binary head that is fitted to whether the prediction is right.

    >>> from torchmc import IsotonicRegression
    >>> logits = torch.tensor([[9.0, 0.0, 0.0]]).repeat(4, 1)
    >>> TopLabel(IsotonicRegression()).fit(logits, [0, 0, 0, 2])(logits[:1])
    tensor([0.7500])
    """

    multiclass = True

    def __init__(self, head: Head) -> None:
        if not isinstance(head, Head) or head.multiclass:
            raise TypeError(f"TopLabel wraps a binary head, such as GroupSplines(), not {head!r}")
        super().__init__(head=head)
        self.head = head
        self.uses_groups = head.uses_groups

    @property
    def is_fitted(self) -> bool:
        return self.head.is_fitted

    @property
    def num_groups(self) -> int:
        return self.head.num_groups

    def forward(self, logits: Tensor, groups: Tensor | None = None) -> Tensor:
        self._check_ready(logits)
        # In float64, so that runtimes agree on which side of a bin's edge a row falls.
        probs = self.head(top_label(logits.double())[0], groups)
        return probs if logits.dtype == torch.float64 else probs.float()

    def _batch_key(self) -> tuple[object, ...]:
        return type(self.head), self.head._batch_key()

    def _read_rows(
        self, logits: Tensor, target: ArrayLike, groups: ArrayLike, weight: ArrayLike
    ) -> Rows:
        return self.head._read_rows(*top_label(logits.double(), target), groups, weight)

    @classmethod
    def _solve_batch(cls, heads: Sequence[Self], rows: Rows) -> list[Tables]:
        return heads[0].head._solve_batch([wrapper.head for wrapper in heads], rows)

    def _store(self, tables: Tables, rows: Rows) -> None:
        self.head._store(tables, rows)
