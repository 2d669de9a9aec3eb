"""One outcome: measure each group's error and simulate its noise; then come to a verdict."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchmc._audit.culprits import after_global_correction
from torchmc._audit.null import in_canonical_order
from torchmc._audit.presenting import Audit
from torchmc._audit.results import Culprit, Findings, Verdict
from torchmc._audit.significance import (
    NODES,
    Settings,
    Test,
    default_tolerance,
    error_on_own_scale,
)
from torchmc._errors.binned import binned_error, bins
from torchmc._errors.noise.model import measured_noise, traits_of
from torchmc._errors.reliability import reliability_curves
from torchmc._errors.scale import Scale
from torchmc._errors.smooth import MESH, smooth_error
from torchmc._errors.tally import residuals_by_cell
from torchmc._inputs.rows import ProbRows
from torchmc._inputs.slips import BEYOND_DOUBT, rise_with_score
from torchmc._inputs.splitting import as_outcomes
from torchmc._inputs.tasks import Task
from torchmc._ops.policy import read_numbers

_FLOOR_SIMULATIONS = 200
_FEWEST_FLOOR_SIMULATIONS = 40  # for each of many outputs
_GROSS = 10  # tolerances
_DETECTABLE = 4.0, 5.0  # standard errors, typically


def prepare(rows: ProbRows) -> ProbRows:
    return in_canonical_order(as_outcomes(rows).with_everyone())


class Examination:
    """All that needs every row. It keeps nothing of their size, so many can wait to be judged.

    Args:
        rows: From :func:`prepare`.
        heaviest: What the user's weights were divided by, if there were any.
    """

    def __init__(self, rows: ProbRows, settings: Settings, heaviest: Tensor | None) -> None:
        self.scale, self.traits = scale, traits = Scale(rows), traits_of(rows)
        self.weighted = traits.weighted and rows.count is None
        noise = measured_noise(rows, traits)
        null = settings.null(rows, noise)
        self.test = test = Test(null, noise, scale, settings)
        by_score = residuals_by_cell(rows, MESH)
        by_rank = test.means(rows, scale.at_rank(rows.probs, NODES), torch.sub)
        self.surprise, smece = test.surprise(by_rank), smooth_error(by_score)
        self.reliability = reliability_curves(rows, noise, scale, by_score, smece, to_draw=True)

        events = rows.groups.totals(lambda block: (part := rows.take(block)).weighted(part.target))
        expected = (events + by_rank.sum(1).nan_to_num() * noise.total).clamp(min=0)
        simulations = max(_FLOOR_SIMULATIONS // settings.outputs, _FEWEST_FLOOR_SIMULATIONS)
        floors = null.smooth_errors(min(settings.simulations, simulations)).double()
        self.found = {
            "count": rows.observations(),
            "mean_score": expected / noise.total,
            "observed_rate": events / noise.total,
            "ece": binned_error(residuals_by_cell(rows, bins())),
            "smece": smece,
            "noise_floor": floors.mean(0),
            "noise_ceiling": floors.quantile(0.95, 0),
            "events": events if heaviest is None else events * heaviest,
            "expected": expected if heaviest is None else expected * heaviest,
            "error": error_on_own_scale(by_rank, scale) if scale.is_rare else smece,
        }

    def judge(
        self,
        task: Task,
        rows: Callable[[], ProbRows],
        names: list[str],
        class_names: list[str],
        of_others: Tensor | None = None,
    ) -> Audit:
        """
        Args:
            rows: Gives them again, which is needed only if something is flagged.
            of_others: The simulated maxima of the outputs that are tested beside this one.
        """
        test, found = self.test, dict(self.found)
        test.maxima = test.maxima if of_others is None else test.maxima.maximum(of_others)
        found["p_value"] = test.p_value(self.surprise)
        found["flagged"] = test.is_off(found["p_value"], found["error"])
        detectable = test.detectable(found["mean_score"])
        found["detectable"] = detectable.clamp(max=1)
        overall = found["count"][-1], detectable[-1], test.noise.standard_error[-1]
        any_flagged, *figures = read_numbers([found["flagged"].any(), *overall])

        culprits: list[Culprit] = []
        bias = error = torch.full_like(found["error"], math.nan)
        # No rising curve would mend scores that run backwards.
        backwards = bool(any_flagged) and _runs_backwards(again := rows())
        if any_flagged and not backwards and (tested := names + class_names):
            culprits, bias, error = after_global_correction(
                again, tested, self.traits, self.scale, test.settings, of_others
            )
        found |= {"recalibrated_score": found["observed_rate"] + bias, "recalibrated_error": error}

        verdict: Verdict = (
            "multicalibrate" if culprits else "recalibrate" if any_flagged else "leave"
        )
        # With no tolerance every error is gross, and no number of rows would do.
        gross, rows_needed = _GROSS * (test.tolerance or default_tolerance(self.scale)), None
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
            reliability=self.reliability,
            verdict=verdict,
            culprits=culprits,
            alpha=test.settings.alpha,
            tolerance=test.tolerance,
            soft_labels=self.traits.soft,
            weighted=self.weighted,
            task=task,
            rare=self.scale.is_rare,
            backwards=backwards,
            rows_needed=rows_needed,
            gain=None,
            sampled=1.0,
            searched=0,
        )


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
