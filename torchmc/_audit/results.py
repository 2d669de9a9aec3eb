"""What an audit finds, as data. All that shows it rests on this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from torch import Tensor

from torchmc._errors.reliability import Reliability
from torchmc._inputs.tasks import Task

EVERYONE = "Everyone"
Verdict = Literal["leave", "recalibrate", "multicalibrate", "undecided"]


class Culprit(NamedTuple):
    """A group that one correction for everyone would leave wrong, and its figures after that.

    ``bias`` is its mean score minus outcome. The few that are ``named`` do not repeat one another.
    """

    name: str
    smece: float
    bias: float
    error: float
    named: bool
    output: str | None = None  # the class or label, if there are many


class Gain(NamedTuple):
    """What the head did whose probabilities were audited."""

    log_loss_before: float
    log_loss_after: float
    reads_groups: bool


@dataclass(frozen=True, repr=False, eq=False)
class Findings:
    """What was measured: ``(G,)`` tensors for the groups, or scalars for everyone.

    Attributes:
        count: Observations with a weight above 0.
        noise_floor: The mean smECE of a perfectly calibrated model on these rows.
        noise_ceiling: Its 95th percentile.
        p_value: Adjusted across groups; NaN for an empty group.
        detectable: A shift in the outcome rate smaller than this could have gone unseen.
        flagged: Significant, and with an ``error`` past the tolerance.
        events: The weighted sum of the labels.
        expected: The weighted sum of the scores.
        error: The smECE or, for a rare outcome, the smECE on that outcome's own scale.
        recalibrated_score: The mean score after one correction for everyone, and
        recalibrated_error: the error after it. Both are NaN unless something is flagged.
    """

    count: Tensor
    mean_score: Tensor
    observed_rate: Tensor
    ece: Tensor
    smece: Tensor
    noise_floor: Tensor
    noise_ceiling: Tensor
    p_value: Tensor
    detectable: Tensor
    flagged: Tensor
    events: Tensor
    expected: Tensor
    error: Tensor
    recalibrated_score: Tensor
    recalibrated_error: Tensor


@dataclass(frozen=True, repr=False, eq=False)
class Judged(Findings):
    """Each group's :class:`Findings`, and a verdict.

    Attributes:
        overall: The findings for the whole population.
        classes: Those for the rows predicted as each of ``class_names``, if that was known.
        reliability: The curves of the groups, the predicted classes and, last, everyone.
        culprits: The groups that are still off after a global recalibration, worst first.
        tolerance: The error that was too small to act on.
        rare: The rarer outcome's rate is under 10%.
        backwards: The higher the score, the rarer label 1 is.
        rows_needed: For ``"undecided"``, about how many rows like these would decide.
        gain: What a head did, where these are known to be its probabilities.
        sampled: About what share of the positions of dense outputs the figures rest on.
        searched: How many other rows the groups were discovered on, if they were.
    """

    names: list[str]
    overall: Findings
    class_names: list[str]
    classes: Findings
    reliability: Reliability
    verdict: Verdict
    culprits: list[Culprit]
    alpha: float
    tolerance: float
    soft_labels: bool
    weighted: bool
    task: Task
    rare: bool
    backwards: bool
    rows_needed: int | None
    gain: Gain | None
    sampled: float
    searched: int = field(default=0, kw_only=True)

    def records(self) -> list[dict[str, Any]]:
        """The findings as plain values: for each group, each predicted class, and last everyone."""
        columns = {
            each.name: [
                *getattr(self, each.name).tolist(),
                *getattr(self.classes, each.name).tolist(),
                getattr(self.overall, each.name).item(),
            ]
            for each in fields(Findings)
        }
        return [
            {"group": name, **{key: values[index] for key, values in columns.items()}}
            for index, name in enumerate([*self.names, *self.class_names, EVERYONE])
        ]


@dataclass(frozen=True, repr=False, eq=False)
class JudgedByOutput(Judged):
    """Of K classes or labels: findings are ``(K, G)``, and ``overall`` ones ``(K,)``.

    Each output has its own default tolerance; ``tolerance`` is the largest.

    Attributes:
        outputs: Each one's own audit, by name, with p-values adjusted over all. An output
            without a label has none, and NaN for its findings.
        worst: The names of those, the worst first.
    """

    output_names: list[str]
    outputs: Mapping[str, Judged]
    worst: list[str]

    def records(self) -> list[dict[str, Any]]:
        """The findings as plain values: for each output, each group and then everyone."""
        return [
            {"output": name, **record}
            for name, audit in self.outputs.items()
            for record in audit.records()
        ]
