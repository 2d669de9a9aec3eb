"""Any binary head, for a classifier with many classes."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from torchmc._inputs.arguments import result_dtype
from torchmc._inputs.batch import Batch
from torchmc._inputs.checking import rows_to_fit
from torchmc._inputs.classes import as_class_logits, top_logit
from torchmc._inputs.rows import LogitRows
from torchmc._inputs.tasks import BINARY, TOP_LABEL
from torchmc._ops.policy import has_float64
from torchmc.groups.encoding import Encoded, Encoding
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

    task = TOP_LABEL
    head: Head

    def __init__(self, head: Head) -> None:
        if not isinstance(head, Head) or head.task is not BINARY:
            raise TypeError(f"TopLabel wraps a binary head, such as GroupSplines(), not {head!r}")
        super().__init__(head=head)
        self.uses_groups, self.smooth = head.uses_groups, head.smooth
        self.uses_features = head.uses_features

    @property
    def encoding(self) -> Encoding | None:
        return self.head.encoding

    @encoding.setter
    def encoding(self, encoding: Encoding | None) -> None:
        self.head.encoding = encoding

    @property
    def is_fitted(self) -> bool:
        return self.head.is_fitted

    @property
    def num_groups(self) -> int:
        return self.head.num_groups

    def _forward(self, logits: Tensor, groups: Tensor | None, *values: Tensor) -> Tensor:
        # In float64, so that runtimes agree on which side of a bin's edge a row falls.
        dtype = self.head.columns.dtype if has_float64(logits.device) else torch.float32
        top, named = top_logit(as_class_logits(logits), dtype), self._given(*map(Encoded, values))
        return self.head(top, groups, **named).to(result_dtype(logits))

    def _read_logits(self, logits: Tensor) -> Tensor:
        return top_logit(as_class_logits(logits), torch.float64)

    def _on(self, device: torch.device) -> Self:
        return self

    @classmethod
    def _predict_batch(cls, heads: Sequence[Self], logits: Tensor, groups: Tensor) -> Tensor:
        inner = [wrapper.head._on(logits.device) for wrapper in heads]
        return inner[0]._predict_batch(inner, logits, groups)

    def _serving_key(self) -> tuple[object, ...]:
        return type(self.head), self.head._serving_key()

    def _numbers_a_row(self, logits: Tensor) -> int:
        return self.head._numbers_a_row(logits)

    def _batch_key(self) -> tuple[object, ...]:
        return type(self.head), self.head._batch_key()

    def _read_rows(self, batch: Batch) -> LogitRows:
        right = self.task.outcome(batch.logits, batch.target)
        return rows_to_fit(batch._replace(target=right), self._read_logits(batch.logits))

    @classmethod
    def _solve_batch(cls, heads: Sequence[Self], rows: LogitRows) -> list[Tables]:
        return heads[0].head._solve_batch([wrapper.head for wrapper in heads], rows)

    def _store(self, tables: Tables, rows: LogitRows) -> None:
        self.head._store(tables, rows)
