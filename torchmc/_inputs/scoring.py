"""A user's probabilities and labels, of any task and shape, as what that task scores."""

from torchmc._inputs.arguments import as_tensor
from torchmc._inputs.batch import Batch, with_ignored
from torchmc._inputs.tasks import Task


def in_standard_form(batch: Batch, named: Task | None, ignore_index: int) -> Batch:
    """With ``IGNORED`` for labels to leave out, and dense outputs as ``(N, C, d1, ...)``."""
    outputs, target = batch.logits, batch.target
    if target is not None:
        target = with_ignored(as_tensor(target, "target"), ignore_index)
    outputs = outputs if named is None else named.with_class_axis(outputs, target)
    return Batch(outputs, target, *batch[2:])


def as_scored(batch: Batch, task: Task, check: bool) -> Batch:
    """Rows of probabilities as those that the task scores, with their outcomes."""
    return Batch(*task.read_probs(batch.logits, batch.target, check), *batch[2:])
