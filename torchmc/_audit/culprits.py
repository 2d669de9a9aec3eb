"""Which groups would one correction for everyone leave wrong, and which of them say it all?"""

from dataclasses import replace

import torch
from torch import Tensor

from torchmc._audit.results import Culprit
from torchmc._audit.significance import NODES, Settings, Test, error_on_own_scale
from torchmc._errors.noise.model import Traits, measured_noise
from torchmc._errors.scale import Scale
from torchmc._errors.smooth import MESH, smooth_error
from torchmc._errors.tally import residuals_by_cell
from torchmc._inputs.rows import ProbRows
from torchmc._inputs.splitting import in_folds
from torchmc._ops.policy import allocate, in_blocks, true_entries
from torchmc._solvers.splines.overall import fit_global_curves, global_logits
from torchmc._solvers.splines.reweighting import reweighted

_FOLDS = 5
_MOST_NAMED = 3
_NODES_A_BAND = 13


def cross_fitted(rows: ProbRows, traits: Traits) -> tuple[ProbRows, Tensor]:
    """The rows, and their probabilities after a global recalibration that never saw their fold."""
    rows, fold = in_folds(rows, _FOLDS)
    logits = in_blocks(torch.logit, rows.probs)
    evidence, _ = reweighted(replace(rows, groups=rows.groups.none()).with_logits(logits), traits)
    knots, values = fit_global_curves(evidence, fold, _FOLDS)
    probs = allocate(logits, len(logits))
    for number in range(_FOLDS):
        plain = rows.count is None and rows.cluster is None
        held = slice(number, None, _FOLDS) if plain else (fold == number).nonzero()[:, 0]
        probs[held] = global_logits(logits[held], knots[number], values[number]).sigmoid_()
    return rows, probs


def after_global_correction(
    rows: ProbRows,
    names: list[str],
    traits: Traits,
    scale: Scale,
    settings: Settings,
    of_others: Tensor | None,
) -> tuple[list[Culprit], Tensor, Tensor]:
    """The culprits, worst first; and each group's mean score minus outcome, and its error.

    ``of_others`` are the simulated maxima of the outputs that are tested beside this one.
    """
    raw, probs = cross_fitted(rows, traits)
    rows, node = raw.with_probs(probs), scale.at_rank(raw.probs, NODES)
    noise = measured_noise(rows, traits)
    test = Test(settings.null(raw, noise), noise, scale, settings)
    test.maxima = test.maxima if of_others is None else test.maxima.maximum(of_others)
    residuals = test.means(rows, node, torch.sub)
    smece = smooth_error(residuals_by_cell(rows, MESH))
    error = error_on_own_scale(residuals, scale) if scale.is_rare else smece
    surprise, bias = test.surprise(residuals), residuals.sum(1)
    is_off = test.is_off(test.p_value(surprise), error)
    figures = torch.stack([is_off, smece, bias, error, surprise], 1)[:-1].tolist()
    off = {group: rest for group, (is_off, *rest) in enumerate(figures) if is_off}
    named = _distinct({g: rest[-1] for g, rest in off.items()}, residuals, rows, node, test, scale)
    worst_first = sorted(off, key=lambda group: -off[group][2])
    return (
        [Culprit._make([names[g], *off[g][:3], g in named, None]) for g in worst_first],
        bias,
        error,
    )


def _distinct(
    off: dict[int, float], residuals: Tensor, rows: ProbRows, node: Tensor, test: Test, scale: Scale
) -> list[int]:
    """Take the most surprising group, correct it and the rest apart, and see which stay off.

    A correction is one Newton step on the logits in each band of scores. It moves a row by its
    ``p (1 - p)``, so sums of that give what it does to each other group.
    """

    def by_band(means: Tensor) -> Tensor:
        return means.unflatten(-1, (-1, _NODES_A_BAND)).sum(-1).repeat_interleave(_NODES_A_BAND, -1)

    def responses(rows: ProbRows, node: Tensor) -> Tensor:
        return test.means(rows, node, lambda p, _: torch.addcmul(p, p, p, value=-1))

    if len(off) < 2:
        return list(off)
    whole, named = responses(rows, node), []
    while off:
        named.append(worst := max(off, key=off.__getitem__))
        if len(named) == _MOST_NAMED or len(off) == 1:
            break
        members = true_entries(rows.groups.columns(node.new_full((1,), worst)))
        inside = responses(rows.take(members), node[members])
        own = residuals[worst] * (test.noise.total[worst] / test.noise.total[-1])
        for residual, response in ((own, inside), (residuals[-1] - own, whole - inside)):
            step = by_band(residual) / by_band(response[-1]).clamp(min=1e-12)
            residuals = residuals - step * response
        left, error = test.surprise(residuals), error_on_own_scale(residuals, scale)
        surprise = left.where(test.is_off(test.p_value(left), error), 0).tolist()
        off = {group: surprise[group] for group in off if surprise[group] and group != worst}
    return named
