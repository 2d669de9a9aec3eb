"""What a model's outputs are scored as. Each task reduces them to one logit and one outcome."""

import torch
from torch import Tensor

from torchmc._inputs.arguments import ArrayLike, as_binary_logits, result_dtype
from torchmc._inputs.classes import as_class_logits, is_right, top_logit


class Task:
    """Label 1 against label 0. Another task overrides what differs."""

    name = "binary"
    wrapper: str | None = None  # the head that fits a binary head to this task
    example_shape: tuple[int, ...] = ()  # of one row's logits
    says_yes_above = 0.5
    axes = "Predicted probability", "Observed rate"
    error = "Calibration error"
    scored = "the probability of label 1"
    failures = "negatives"
    note = ""  # what a reader of any figure must be told

    def logits(self, outputs: Tensor) -> Tensor:
        """``(N,)`` log odds of the outcome."""
        return as_binary_logits(outputs)

    def outcome(self, outputs: Tensor, target: ArrayLike) -> Tensor:
        return target

    def predicted(self, outputs: Tensor) -> Tensor | None:
        """``(N,)`` the classes that an audit tests apart, if there are any."""
        return None

    def from_probs(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs that these probabilities stand for, and the ``(N,)`` outcome's own."""
        return probs.double().logit(), probs

    def __reduce__(self) -> str:
        return self.name.upper()  # so that it is the same object in another process


class _TopLabel(Task):
    """Is the predicted one of K classes right?"""

    name = "top_label"
    wrapper = "TopLabel"
    example_shape = (3,)
    says_yes_above = -1.0  # the predicted class never changes, whatever its confidence
    axes = "Top-label confidence", "Accuracy"
    error = "Top-label calibration error"
    scored = "the confidence in the top label"
    failures = "mistakes"
    note = "All figures are for top-label confidence: is the predicted class right?"

    def logits(self, outputs: Tensor) -> Tensor:
        return top_logit(as_class_logits(outputs), result_dtype(outputs))

    def outcome(self, outputs: Tensor, target: ArrayLike) -> Tensor:
        return is_right(as_class_logits(outputs), target, torch.float64)

    def predicted(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def from_probs(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        return probs.double().log(), probs.amax(1)


BINARY, TOP_LABEL = Task(), _TopLabel()


def task_of(outputs: Tensor, wanted: Task = BINARY) -> Task:
    """The task that a head ``wanted``, unless only another can read these outputs."""
    return TOP_LABEL if outputs.ndim == 2 and outputs.shape[1] > 2 else wanted
