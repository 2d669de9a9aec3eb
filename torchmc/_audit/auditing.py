"""Does this model need calibrating, multicalibrating, or neither?"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from torchmc._audit import wording
from torchmc._audit.findings import EVERYONE
from torchmc._audit.null import MAX_SIMULATIONS, CalibratedLabels, in_canonical_order
from torchmc._audit.significance import Comparison, compare_with_noise, cross_fitted_probs
from torchmc._errors.binned import bin_tally, binned_error
from torchmc._errors.smooth import Reliability, node_tally, reliability_curves, smooth_error
from torchmc._inputs.rows import (
    ArrayLike,
    Rows,
    check_count,
    drop_weightless,
    name_groups,
    scored_rows,
    with_everyone,
)
from torchmc._ops.cells import group_sums
from torchmc._ops.tally import mean_residuals

if TYPE_CHECKING:
    import pandas as pd

_FLOOR_SIMULATIONS = 200

Verdict = Literal["leave", "recalibrate", "multicalibrate"]


@dataclass(frozen=True, repr=False, eq=False)
class Findings:
    """What was measured: ``(G,)`` tensors for the groups, or scalars for everyone.

    Attributes:
        count: Rows with a weight above 0.
        noise_floor: The mean smECE of a perfectly calibrated model on these rows.
        noise_ceiling: Its 95th percentile.
        p_value: Adjusted across groups; NaN for an empty group and for soft labels.
        detectable: A shift in the outcome rate smaller than this could have gone unseen.
        flagged: Significant, and off by more than the tolerance.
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


@dataclass(frozen=True, repr=False, eq=False)
class Audit(Findings):
    """The result of :func:`torchmc.audit`: each group's :class:`Findings`, and a verdict.

    Attributes:
        overall: The findings for the whole population.
        reliability: The curves of the groups and, last, of everyone.
        culprits: The groups that are still off after a global recalibration, worst first.
    """

    names: list[str]
    overall: Findings
    reliability: Reliability
    verdict: Verdict
    culprits: list["wording.Culprit"]
    alpha: float
    tolerance: float
    soft_labels: bool
    top_label: bool

    @property
    def summary(self) -> str:
        """The verdict, and what to do about it, in plain words."""
        return wording.summary(self)

    def records(self) -> list[dict[str, Any]]:
        """The findings as plain values, one dictionary for each group and a last for everyone."""
        columns = {
            field.name: [
                *getattr(self, field.name).tolist(),
                getattr(self.overall, field.name).item(),
            ]
            for field in fields(Findings)
        }
        return [
            {"group": name, **{key: values[index] for key, values in columns.items()}}
            for index, name in enumerate([*self.names, EVERYONE])
        ]

    def to_frame(self) -> "pd.DataFrame":
        """One row for each group, and a last one for everyone."""
        import pandas as pd

        return pd.DataFrame(self.records())

    def to_dict(self) -> dict[str, Any]:
        """Everything but the curves, ready for JSON: NaN becomes None."""
        *groups, overall = (
            {key: None if value != value else value for key, value in record.items()}
            for record in self.records()
        )
        keys = ("verdict", "summary", "alpha", "tolerance", "soft_labels", "top_label")
        return {
            **{key: getattr(self, key) for key in keys},
            "culprits": [culprit._asdict() for culprit in self.culprits],
            "overall": overall,
            "groups": groups,
        }

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page: the verdict, errors against noise, and diagrams."""
        from torchmc._audit.report import write_html

        write_html(self, path)

    def __repr__(self) -> str:
        return wording.report(self)


def _is_off(test: Comparison, smece: Tensor, alpha: float, tolerance: float) -> Tensor:
    # Noise can carry an error that is under the tolerance over it, so allow two standard errors.
    return (test.p_value <= alpha) & (smece - 2 * test.standard_error > tolerance)


def _culprits(
    rows: Rows, names: list[str], alpha: float, tolerance: float, simulations: int, seed: int
) -> list["wording.Culprit"]:
    rows = rows._replace(score=cross_fitted_probs(rows))
    residuals = mean_residuals(node_tally(rows))
    smece = smooth_error(residuals)
    test = compare_with_noise(rows, CalibratedLabels(rows), alpha, simulations, seed)
    off = _is_off(test, smece, alpha, tolerance)[:-1].nonzero()[:, 0].tolist()
    off.sort(key=lambda index: -smece[index].item())
    return [wording.Culprit(names[i], smece[i].item(), residuals[i].sum().item()) for i in off]


def audit(
    probs: ArrayLike,
    target: ArrayLike,
    groups: ArrayLike = None,
    *,
    group_names: Sequence[str] | None = None,
    weight: ArrayLike = None,
    alpha: float = 0.05,
    tolerance: float = 0.01,
    seed: int = 0,
    simulations: int = 1000,
    top_label: bool = False,
) -> Audit:
    """Compare each group's calibration error with what sampling noise alone would give.

    The verdict is ``"leave"`` if no group, nor the whole population, is both significant and off
    by more than ``tolerance``; ``"recalibrate"`` if a cross-fitted global recalibration mends
    every group; and ``"multicalibrate"`` otherwise.

    Args:
        probs: ``(N,)`` probabilities of label 1, on rows that the model was not fitted to.
        target: ``(N,)`` labels, 0/1 or soft.
        groups: ``(N, G)`` membership.
        group_names: G names.
        weight: ``(N,)`` non-negative row weights. A row is still one observation.
        alpha: The chance that a calibrated model gets any verdict but ``"leave"``.
        tolerance: The smECE that is too small to act on.
        seed: Seeds the simulated labels.
        simulations: How many sets of labels to simulate.
        top_label: Say that ``probs`` is the confidence in the predicted one of many classes.

    >>> rural = torch.arange(2000) < 400
    >>> target = torch.arange(2000) % 10 < torch.where(rural, 8, 5)
    >>> result = audit(torch.full((2000,), 0.5), target, rural[:, None], group_names=["rural"])
    >>> result.verdict, result.culprits[0].name
    ('multicalibrate', 'rural')
    """
    if not (0 < alpha < 1 and 0 <= tolerance < 1):
        raise ValueError("alpha must lie in (0, 1) and tolerance in [0, 1)")
    if (check_count("simulations", simulations, MAX_SIMULATIONS) + 1) * alpha < 1:
        raise ValueError(f"alpha={alpha} needs simulations={math.ceil(1 / alpha)} or more")
    rows = drop_weightless(scored_rows(probs, target, groups, weight))
    if groups is not None:
        rows = rows._replace(groups=with_everyone(rows.groups))
    names = name_groups(group_names, rows.groups.shape[1] - 1)
    rows = in_canonical_order(rows)

    residuals = mean_residuals(node_tally(rows))
    smece = smooth_error(residuals)
    null = CalibratedLabels(rows)
    noise = null.smooth_errors(min(simulations, _FLOOR_SIMULATIONS), seed).double()
    test = compare_with_noise(rows, null, alpha, simulations, seed)
    flagged = _is_off(test, smece, alpha, tolerance)
    culprits = []
    if flagged.any() and names:
        culprits = _culprits(rows, names, alpha, tolerance, simulations, seed)

    soft_labels = bool(((rows.target > 0) & (rows.target < 1)).any())
    count, mass, scores, outcomes = group_sums(
        rows.groups,
        torch.ones_like(rows.score),
        rows.weight_or_ones(),
        rows.weighted(rows.score),
        rows.weighted(rows.target),
    )
    findings = {
        "count": count.long(),
        "mean_score": scores / mass,
        "observed_rate": outcomes / mass,
        "ece": binned_error(mean_residuals(bin_tally(rows, 10))),
        "smece": smece,
        "noise_floor": noise.mean(0),
        "noise_ceiling": noise.quantile(0.95, 0),
        "p_value": test.p_value + (math.nan if soft_labels else 0),
        "detectable": test.detectable.maximum(tolerance + 2.84 * test.standard_error).clamp(max=1),
        "flagged": flagged,
    }
    return Audit(
        **{name: values[:-1] for name, values in findings.items()},
        names=names,
        overall=Findings(**{name: values[-1] for name, values in findings.items()}),
        reliability=reliability_curves(rows, residuals, smece),
        verdict="multicalibrate" if culprits else "recalibrate" if flagged.any() else "leave",
        culprits=culprits,
        alpha=alpha,
        tolerance=tolerance,
        soft_labels=soft_labels,
        top_label=top_label,
    )
