"""What a model's outputs are scored as: one probability and outcome a row, or one an output."""

from typing import Literal

import torch
from torch import Tensor

from torchmc._inputs.arguments import ArrayLike, as_binary_logits, as_tensor, result_dtype
from torchmc._inputs.classes import (
    as_class_logits,
    class_probs,
    class_shares,
    is_right,
    top_logit,
)

TaskName = Literal["binary", "top_label", "multiclass", "multilabel"]


class Task:
    """Label 1 against label 0. Another task overrides what differs.

    ``outputs`` are a model's logits. What is scored is ``(N,)`` or, for a task that has an
    ``output``, ``(N, K)``.
    """

    name = "binary"
    method = "GroupSplines"  # the default head, before any wrapper
    wrapper: str | None = None  # the head that fits a binary head to this task
    output = outputs = ""  # what one of several scored outputs is called, and many
    sums_to_one = False
    example_shape: tuple[int, ...] = ()  # of one row's logits
    axes = "Predicted probability", "Observed rate"
    error = "Calibration error"
    scored = "the probability of label 1"
    failures = "negatives"
    note = ""  # what a reader of any figure must be told

    @property
    def default_head(self) -> str:
        return f"{self.wrapper}({self.method}())" if self.output and self.wrapper else self.method

    def logits(self, outputs: Tensor) -> Tensor:
        """The logits that a head for one outcome is given."""
        return as_binary_logits(outputs)

    def probs(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs).sigmoid()

    def outcome(self, outputs: Tensor, target: ArrayLike) -> Tensor:
        """What the ``probs`` are probabilities of."""
        target = as_tensor(target, "target", outputs.device)
        if target.ndim == 2 and target.shape[1] > 1:
            raise ValueError(
                f"target must have shape ({len(outputs)},), not {tuple(target.shape)}; for "
                'several labels a row, use task="multilabel"'
            )
        return target

    def predicted(self, outputs: Tensor) -> Tensor | None:
        """``(N,)`` the classes that an audit tests apart, if there are any."""
        return None

    def says_yes(self, probs: Tensor) -> Tensor:
        return probs > 0.5

    def from_probs(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs that these probabilities stand for, and those of them that are scored."""
        return probs.double().logit(), probs

    def read_probs(self, probs: Tensor, target: ArrayLike, check: bool) -> tuple[Tensor, Tensor]:
        """What is scored, from probabilities. Without a ``check``, faults become out of range."""
        if probs.ndim == 2 and probs.shape[1] > 2:
            raise ValueError(f"probs must have shape (N,) for a binary task, not {(*probs.shape,)}")
        outcome = self.outcome(probs, target)
        is_pair = probs.ndim == 2 and probs.shape[1] == 2
        return class_probs(probs, check)[:, 1] if is_pair else probs, outcome

    def with_class_axis(self, outputs: Tensor, target: Tensor | None) -> Tensor:
        """Dense outputs of this task, which was asked for by name, as ``(N, C, d1, ...)``."""
        has_none = outputs.ndim > 1 and outputs.shape[1] > 2 and not self.example_shape
        matches = target is None or target.shape == outputs.shape
        return outputs[:, None] if has_none and matches else outputs

    def __reduce__(self) -> str:
        return self.name.upper()  # so that it is the same object in another process


class _TopLabel(Task):
    """Is the predicted one of K classes right?"""

    name = "top_label"
    wrapper = "TopLabel"
    example_shape = (3,)
    axes = "Top-label confidence", "Accuracy"
    error = "Top-label calibration error"
    scored = "the confidence in the top label"
    failures = "mistakes"
    note = "All figures are for top-label confidence: is the predicted class right?"

    def logits(self, outputs: Tensor) -> Tensor:
        return top_logit(as_class_logits(outputs), result_dtype(outputs))

    def outcome(self, outputs: Tensor, target: ArrayLike) -> Tensor:
        return is_right(as_class_logits(outputs), target, torch.float64)

    def predicted(self, outputs: Tensor) -> Tensor | None:
        return outputs.argmax(1) if outputs.ndim == 2 and outputs.shape[1] > 1 else None

    def says_yes(self, probs: Tensor) -> Tensor:
        return torch.ones_like(probs, dtype=torch.bool)  # the predicted class never changes

    def from_probs(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        return probs.double().log(), probs.amax(1)

    def read_probs(self, probs: Tensor, target: ArrayLike, check: bool) -> tuple[Tensor, Tensor]:
        if probs.ndim == 1 or probs.shape[1] == 1:  # a confidence already, as from TopLabel
            return BINARY.read_probs(probs, target, check)
        probs, shares = MULTICLASS.read_probs(probs, target, check)
        return probs.amax(1), shares.gather(1, probs.argmax(1, keepdim=True))[:, 0]


class _Multiclass(Task):
    """Each of K classes against the rest."""

    name = "multiclass"
    method = "GroupSoftmax"
    output, outputs = "class", "classes"
    sums_to_one = True
    example_shape = (3,)
    scored = "the probability of each class"
    failures = "rows of other classes"

    def logits(self, outputs: Tensor) -> Tensor:
        return as_class_logits(outputs)

    def probs(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs).to(result_dtype(outputs)).clamp(max=1e38).softmax(1)

    def outcome(self, outputs: Tensor, target: ArrayLike) -> Tensor:
        return class_shares(target, self.logits(outputs), check=True)

    def says_yes(self, probs: Tensor) -> Tensor:
        return torch.arange(probs.shape[1], device=probs.device) == probs.argmax(1, keepdim=True)

    def from_probs(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        return probs.double().log(), probs

    def read_probs(self, probs: Tensor, target: ArrayLike, check: bool) -> tuple[Tensor, Tensor]:
        shares = class_shares(target, as_class_logits(probs, "probs"), check)
        return class_probs(probs, check), shares


class _Multilabel(Task):
    """Each of L labels, any number of which a row may have."""

    name = "multilabel"
    wrapper = "PerLabel"
    output, outputs = "label", "labels"
    example_shape = (3,)
    scored = "the probability of each label"

    def logits(self, outputs: Tensor) -> Tensor:
        if outputs.ndim != 2 or outputs.shape[1] == 0:
            raise ValueError(
                f"logits must have shape (N, L), one column a label, not {tuple(outputs.shape)}"
            )
        return outputs

    def probs(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs).to(result_dtype(outputs)).sigmoid()

    def outcome(self, outputs: Tensor, target: ArrayLike) -> Tensor:
        target = as_tensor(target, "target", self.logits(outputs).device)
        target = target[:, None] if target.ndim == 1 and outputs.shape[1] == 1 else target
        if target.shape != outputs.shape:
            raise ValueError(
                f"target must have shape {tuple(outputs.shape)}, one column a label, not "
                f"{tuple(target.shape)}"
            )
        return target

    def read_probs(self, probs: Tensor, target: ArrayLike, check: bool) -> tuple[Tensor, Tensor]:
        return probs, self.outcome(probs, target)


BINARY, TOP_LABEL, MULTICLASS, MULTILABEL = Task(), _TopLabel(), _Multiclass(), _Multilabel()
TASKS = {task.name: task for task in (BINARY, TOP_LABEL, MULTICLASS, MULTILABEL)}


def task_named(name: str | None) -> Task | None:
    if name is not None and name not in TASKS:
        raise ValueError(f"task must be one of {', '.join(map(repr, TASKS))}, not {name!r}")
    return None if name is None else TASKS[name]


def task_of(outputs: Tensor, wanted: Task | None = None) -> Task:
    """The task that is ``wanted``, or else the first that can read these outputs."""
    return wanted or (TOP_LABEL if outputs.ndim > 1 and outputs.shape[1] > 2 else BINARY)
