"""Does this model need calibrating, multicalibrating, or neither?"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchmc._audit.culprits import after_global_correction
from torchmc._audit.null import MAX_SIMULATIONS, in_canonical_order
from torchmc._audit.presenting import Audit
from torchmc._audit.results import Culprit, Findings, Verdict
from torchmc._audit.significance import NODES, Settings, Test, error_on_own_scale
from torchmc._errors.binned import binned_error, bins
from torchmc._errors.noise.model import measured_noise, traits_of
from torchmc._errors.reliability import reliability_curves
from torchmc._errors.scale import Scale
from torchmc._errors.smooth import MESH, smooth_error
from torchmc._errors.tally import residuals_by_cell
from torchmc._inputs.arguments import MAX_GROUPS, ArrayLike, as_column, check_count, name_groups
from torchmc._inputs.checking import Given, counted_rows, scored_rows
from torchmc._inputs.rows import ProbRows
from torchmc._inputs.slips import BEYOND_DOUBT, rise_with_score
from torchmc._inputs.splitting import as_outcomes
from torchmc._inputs.tasks import BINARY, TOP_LABEL
from torchmc._ops.policy import read_numbers

_FLOOR_SIMULATIONS = 200
_COMMON_TOLERANCE = 0.01
_GROSS = 10  # tolerances
_DETECTABLE = 4.0, 5.0  # standard errors, typically
_MOST_CLASSES = 1000  # the most often predicted


def check_settings(alpha: float, tolerance: float | None, simulations: int) -> None:
    if not (0 < alpha < 1 and 0 <= (tolerance or 0) < 1):
        raise ValueError("alpha must lie in (0, 1) and tolerance in [0, 1)")
    if (check_count("simulations", simulations, MAX_SIMULATIONS) + 1) * alpha < 1:
        raise ValueError(f"alpha={alpha} needs simulations={math.ceil(1 / alpha)} or more")


def audit(
    probs: ArrayLike,
    target: ArrayLike,
    groups: ArrayLike = None,
    *,
    group_names: Sequence[str] | None = None,
    weight: ArrayLike = None,
    count: ArrayLike = None,
    cluster: ArrayLike = None,
    alpha: float = 0.05,
    tolerance: float | None = None,
    seed: int = 0,
    simulations: int = 1000,
    top_label: bool = False,
    predicted: ArrayLike = None,
) -> Audit:
    """Compare each group's calibration error with what sampling noise alone would give.

    If some group, or the whole population, is both significant and off by more than
    ``tolerance``, the verdict is ``"recalibrate"`` when a cross-fitted global recalibration mends
    every group, and otherwise ``"multicalibrate"``. If none is, it is ``"leave"``; or
    ``"undecided"`` when even ten times the tolerance, over all rows, could have gone unseen.

    Args:
        probs: ``(N,)`` probabilities of label 1, on rows that the model was not fitted to.
        target: ``(N,)`` labels, 0/1 or soft.
        groups: ``(N, G)`` membership or, with ``group_names``, ``(N,)`` ids.
        group_names: G names.
        weight: ``(N,)`` how much each row counts in every mean. It may depend on the label.
        count: ``(N,)`` how many independent observations each row stands for. Its label is then
            their rate.
        cluster: ``(N,)`` ids of any type. Rows that share one are not taken as independent.
        alpha: The chance that a calibrated model is said to need correcting.
        tolerance: The error that is too small to act on. The default is 0.01, or a tenth of the
            rarer outcome's rate if that is less.
        seed: Seeds the simulated labels.
        simulations: How many sets of labels to simulate.
        top_label: Say that ``probs`` is the confidence in the predicted one of many classes.
        predicted: ``(N,)`` the number of that class. Each is then tested as a group too.

    >>> rural = torch.arange(2000) < 400
    >>> target = torch.arange(2000) % 10 < torch.where(rural, 8, 5)
    >>> result = audit(torch.full((2000,), 0.5), target, rural[:, None], group_names=["rural"])
    >>> result.verdict, result.culprits[0].name
    ('multicalibrate', 'rural')
    """
    check_settings(alpha, tolerance, simulations)
    given = scored_rows(probs, target, groups, weight, _ids(groups, group_names), strict=True)
    given = given if groups is not None else given._replace(groups=given.groups[:, :0])
    names = name_groups(group_names, given.groups.shape[1])
    given, class_names = _with_predicted(given, predicted)
    rows = in_canonical_order(
        as_outcomes(counted_rows(ProbRows, given, count, cluster)).with_everyone()
    )

    scale, traits = Scale(rows), traits_of(rows)
    default = _COMMON_TOLERANCE * scale.zoom
    settings = Settings(alpha, default if tolerance is None else tolerance, simulations, seed)
    test = Test(rows, measured_noise(rows, traits), scale, settings)
    by_score, node = residuals_by_cell(rows, MESH), scale.at_rank(rows.probs, NODES)
    found = _findings(rows, by_score, test.means(rows, node, torch.sub), test, scale)
    for name in ("events", "expected") if weight is not None else ():  # back in the user's units
        found[name] *= as_column(weight, "weight", device=rows.probs.device).max()

    overall = found["count"][-1], found["detectable"][-1], test.noise.standard_error[-1]
    any_flagged, *figures = read_numbers([found["flagged"].any(), *overall])
    culprits: list[Culprit] = []
    bias = error = torch.full_like(found["error"], math.nan)
    backwards = bool(any_flagged) and _runs_backwards(rows)  # which no rising curve would mend
    if any_flagged and not backwards and (tested := names + class_names):
        culprits, bias, error = after_global_correction(rows, node, tested, traits, scale, settings)
    found |= {"recalibrated_score": found["observed_rate"] + bias, "recalibrated_error": error}
    found["detectable"] = found["detectable"].clamp(max=1)

    verdict: Verdict = "multicalibrate" if culprits else "recalibrate" if any_flagged else "leave"
    # With no tolerance every error is gross, and no number of rows would do.
    gross, rows_needed = _GROSS * (settings.tolerance or default), None
    if verdict == "leave" and (rows_needed := _rows_needed(*figures, gross=gross)):
        verdict = "undecided"

    def part(index: slice | int) -> dict[str, Tensor]:
        return {name: values[index] for name, values in found.items()}

    return Audit(
        **part(slice(len(names))),
        names=names,
        overall=Findings(**part(-1)),
        class_names=class_names,
        classes=Findings(**part(slice(len(names), -1))),
        reliability=reliability_curves(rows, test.noise, scale, by_score, found["smece"]),
        verdict=verdict,
        culprits=culprits,
        alpha=alpha,
        tolerance=settings.tolerance,
        soft_labels=traits.soft,
        weighted=traits.weighted and count is None,
        task=TOP_LABEL if top_label or predicted is not None else BINARY,
        rare=scale.is_rare,
        backwards=backwards,
        rows_needed=rows_needed,
        gain=None,
    )


def _ids(groups: ArrayLike, names: Sequence[str] | None) -> int | None:
    """How many groups ``(N,)`` ids stand for."""
    if groups is None or names is None or np.ndim(groups) != 1:
        return None
    return check_count("len(group_names)", len(names), MAX_GROUPS)


def _with_predicted(given: Given, predicted: ArrayLike) -> tuple[Given, list[str]]:
    """One more group for each predicted class, since errors of two classes can cancel."""
    if predicted is None:
        return given, []
    predicted = as_column(predicted, "predicted", given.score.shape[0], given.score.device)
    if predicted.is_floating_point():
        raise ValueError("predicted must hold class numbers, such as logits.argmax(1)")
    classes, sizes = predicted.long().unique(return_counts=True)
    classes = classes[sizes.argsort(descending=True, stable=True)[:_MOST_CLASSES].sort().values]
    groups = torch.cat([given.groups.bool(), predicted[:, None] == classes], 1)
    return given._replace(groups=groups), [f"predicted class {k}" for k in classes.tolist()]


def _findings(
    rows: ProbRows, by_score: Tensor, by_rank: Tensor, test: Test, scale: Scale
) -> dict[str, Tensor]:
    events = rows.groups.totals(lambda block: (part := rows.take(block)).weighted(part.target))
    expected = (events + by_rank.sum(1).nan_to_num() * test.noise.total).clamp(min=0)
    smece, p_value = smooth_error(by_score), test.p_value(test.surprise(by_rank))
    error = error_on_own_scale(by_rank, scale) if scale.is_rare else smece
    noise = test.null.smooth_errors(min(test.settings.simulations, _FLOOR_SIMULATIONS)).double()
    return {
        "count": rows.observations(),
        "mean_score": (mean_score := expected / test.noise.total),
        "observed_rate": events / test.noise.total,
        "ece": binned_error(residuals_by_cell(rows, bins())),
        "smece": smece,
        "noise_floor": noise.mean(0),
        "noise_ceiling": noise.quantile(0.95, 0),
        "p_value": p_value,
        "detectable": test.detectable(mean_score),
        "flagged": test.is_off(p_value, error),
        "events": events,
        "expected": expected,
        "error": error,
    }


def _runs_backwards(rows: ProbRows) -> bool:
    rise = rise_with_score(rows, rows.probs, are_probs=True)
    return bool(rise < -BEYOND_DOUBT)


def _rows_needed(rows: float, detectable: float, error: float, *, gross: float) -> int | None:
    """To two digits, how many rows would show a ``gross`` error; None if these would.

    The standard ``error`` falls as the root of the rows. On few rows ``detectable`` is an erratic
    multiple of it, so that is kept near its typical value.
    """
    if min(detectable, 1) <= gross:
        return None
    least, most = (multiple * error for multiple in _DETECTABLE)
    shortfall = (min(max(detectable, least), most) / gross) ** 2 if error else detectable / gross
    return math.ceil(float(f"{rows * max(1.1 * shortfall, 1.2):.2g}"))
