"""Apply many fitted heads to the same rows, those of a kind as one batch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmc._inputs.arguments import shaped_groups
from torchmc._inputs.tasks import Task
from torchmc._ops.policy import at_a_time, in_blocks
from torchmc.heads.base import Head
from torchmc.heads.storage import is_built_in


def scored_by(
    task: Task, head: Head, logits: Tensor, groups: Tensor, features: Any = None
) -> Tensor:
    """The head's probabilities of what the task scores."""
    return (head if task.output else head.confidence)(logits, groups, **head._given(features))


def predict_together(
    heads: Sequence[Head], logits: Tensor, groups: Tensor, features: Any = None
) -> Tensor:
    """``(H, N)`` float64 ``confidence`` of the heads, for checked logits and boolean groups."""
    found: dict[int, Tensor] = {}
    batches: dict[object, list[int]] = {}
    for place, head in enumerate(heads):
        # A user's head may predict in any way.
        if head.uses_features or not all(is_built_in(type(part)) for part in head.modules()):
            found[place] = head.confidence(logits.double(), groups, **head._given(features))
            continue
        if head.uses_groups:
            shaped_groups(groups, logits.shape[0], head.num_groups, logits.device)
        batches.setdefault((type(head), head._serving_key()), []).append(place)
    for places in batches.values():
        read = heads[places[0]]._read_logits(logits)
        width = heads[places[0]]._numbers_a_row(read)
        step = at_a_time(width * read.shape[0], read.device)
        for start in range(0, len(places), step):
            some = places[start : start + step]
            by_row = partial(_by_row, [heads[place]._on(read.device) for place in some])
            found.update(zip(some, in_blocks(by_row, read, groups, width=width).T, strict=True))
    return torch.stack([found[place] for place in range(len(heads))])


def _by_row(heads: Sequence[Head], logits: Tensor, groups: Tensor) -> Tensor:
    return heads[0]._predict_batch(heads, logits.double(), groups).T
