"""Does this model need calibrating, multicalibrating, or neither?"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchmc._audit import wording
from torchmc._audit.findings import EVERYONE
from torchmc._audit.null import MAX_SIMULATIONS, CalibratedLabels, in_canonical_order
from torchmc._audit.significance import Comparison, compare_with_noise, cross_fitted_probs
from torchmc._errors.binned import binned_error, bins
from torchmc._errors.reliability import Reliability, reliability_curves
from torchmc._errors.smooth import MESH, smooth_error
from torchmc._errors.tally import residuals_by_cell
from torchmc._inputs.arguments import MAX_GROUPS, ArrayLike, check_count, name_groups
from torchmc._inputs.rows import Rows, counted_rows, scored_rows
from torchmc._ops.policy import in_blocks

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
    residuals = residuals_by_cell(rows, MESH)
    smece = smooth_error(residuals)
    test = compare_with_noise(rows, CalibratedLabels(rows, simulations, seed), alpha, simulations)
    figures = torch.stack([_is_off(test, smece, alpha, tolerance), smece, residuals.sum(1)], 1)
    groups = zip(names, figures[:-1].tolist(), strict=True)
    culprits = [wording.Culprit(name, error, bias) for name, (off, error, bias) in groups if off]
    return sorted(culprits, key=lambda culprit: -culprit.smece)


def _count(groups: ArrayLike, names: Sequence[str] | None) -> int | None:
    """How many groups ``(N,)`` ids stand for."""
    if groups is None or names is None or np.ndim(groups) != 1:
        return None
    return check_count("len(group_names)", len(names), MAX_GROUPS)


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
        groups: ``(N, G)`` membership or, with ``group_names``, ``(N,)`` ids.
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
    rows = counted_rows(scored_rows(probs, target, groups, weight, _count(groups, group_names)))
    if groups is not None:
        rows = rows._replace(groups=rows.groups.with_everyone())
    names = name_groups(group_names, rows.groups.num_groups - 1)
    rows = in_canonical_order(rows)

    residuals = residuals_by_cell(rows, MESH)
    smece = smooth_error(residuals)
    null = CalibratedLabels(rows, simulations, seed)
    noise = null.smooth_errors(min(simulations, _FLOOR_SIMULATIONS)).double()
    test = compare_with_noise(rows, null, alpha, simulations)
    flagged = _is_off(test, smece, alpha, tolerance)
    is_soft = in_blocks(lambda target: target.frac() > 0, rows.target)
    any_flagged, soft_labels = torch.stack([flagged.any(), is_soft.any()]).tolist()
    culprits = []
    if any_flagged and names:
        culprits = _culprits(rows, names, alpha, tolerance, simulations, seed)

    def score_and_outcome(block: slice) -> Tensor:
        part = rows.take(block)
        return part.weighted(torch.stack([part.score, part.target]))

    mean_score, observed_rate = rows.groups.totals(score_and_outcome) / null.total
    findings = {
        "count": rows.groups.sizes(),
        "mean_score": mean_score,
        "observed_rate": observed_rate,
        "ece": binned_error(residuals_by_cell(rows, bins())),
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
        verdict="multicalibrate" if culprits else "recalibrate" if any_flagged else "leave",
        culprits=culprits,
        alpha=alpha,
        tolerance=tolerance,
        soft_labels=soft_labels,
        top_label=top_label,
    )
