"""What heads share that give a probability for every class."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torchmc._inputs.batch import Batch
from torchmc._inputs.checking import class_rows
from torchmc._inputs.classes import as_class_logits
from torchmc._inputs.positions import is_dense
from torchmc._inputs.rows import LogitRows
from torchmc._inputs.tasks import MULTICLASS, TOP_LABEL, Task
from torchmc._ops.policy import in_blocks
from torchmc.heads.base import Head


class ClassVector(Head):
    """``(N, K)`` logits to ``(N, K)`` probabilities."""

    task: ClassVar[Task] = TOP_LABEL
    other_tasks = TOP_LABEL, MULTICLASS

    def confidence(
        self, logits: Tensor, groups: Tensor | None = None, *, features: Any = None
    ) -> Tensor:
        logits, groups = self._ready(logits, groups)
        if is_dense(logits):
            return self._densely(self.confidence, logits, groups)
        width = self._numbers_a_row(as_class_logits(logits))
        columns = (
            [logits]
            if groups is None or not self.uses_groups
            else [logits, torch.as_tensor(groups)]
        )
        return in_blocks(lambda *some: _of_predicted(self(*some), some[0]), *columns, width=width)

    def _read_logits(self, logits: Tensor) -> Tensor:
        return as_class_logits(logits)

    def _read_rows(self, batch: Batch) -> LogitRows:
        return class_rows(batch)

    @classmethod
    def _predict_batch(cls, heads: Sequence[Self], logits: Tensor, groups: Tensor) -> Tensor:
        return torch.stack([_of_predicted(head._predict(logits, groups), logits) for head in heads])


def _of_predicted(probs: Tensor, logits: Tensor) -> Tensor:
    return probs.gather(1, logits.argmax(1, keepdim=True))[:, 0]
